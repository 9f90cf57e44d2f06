//! Attempts, leases and parked messages: core's records, read and written under a row lock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::store::{Claim, Claimed, DedupStore, Record, Update};
use onceward_core::{Error, Key};
use sqlx::{ConnectOptions, Connection};
use tokio::time::timeout;

use crate::dialect::{Plan, array};
use crate::{Database, Inbox};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SWEEP_BATCH: u64 = 500;

#[async_trait]
impl<DB: Database> DedupStore for Inbox<DB> {
    async fn open(&self) -> Result<(), Error> {
        // The pool would retry a refused connection, and then report only that it timed out.
        let options = self.pool.connect_options();
        let reached =
            timeout(CONNECT_TIMEOUT, async { options.connect().await?.close().await }).await;
        let reached = reached.unwrap_or_else(|elapsed| Err(sqlx::Error::Io(elapsed.into())));
        reached.map_err(|error| self.error("cannot connect", error))?;
        self.migrate().await?;
        self.check_rights()
            .await
            .map_err(|error| self.error("cannot read and write its tables", error))
    }

    async fn claim(&self, claims: &[Claim]) -> Result<Vec<Claimed>, Error> {
        let answers = self.with_records(claims, |claim| &claim.key, Record::claim).await;
        answers.map_err(|error| self.error("cannot claim messages", error))
    }

    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>, Error> {
        let answers = self.with_records(updates, |update| &update.claim.key, Record::update).await;
        answers.map_err(|error| self.error("cannot record outcomes", error))
    }

    async fn sweep(&self) -> Result<bool, Error> {
        self.delete_expired().await.map_err(|error| self.error("cannot delete expired rows", error))
    }
}

impl<DB: Database> Inbox<DB> {
    async fn with_records<Q: Sync, A: Send>(
        &self,
        questions: &[Q],
        key: fn(&Q) -> &Key,
        answer: fn(&mut Record, &Q, u64) -> A,
    ) -> sqlx::Result<Vec<A>> {
        let keys: BTreeSet<_> = questions.iter().map(|question| key(question).as_str()).collect();
        let mut tx = self.transaction(DB::SQL.begin.to_owned()).await?;
        let rows = DB::rows(tx.conn(), DB::SQL.lock_claims, Some(array(keys)), Plan::Kept).await?;
        let now = rows.iter().map(|(_, _, now)| now.unsigned_abs()).max().unwrap_or_default();

        let mut records = BTreeMap::<&str, Record>::new();
        for (key, stored, _) in &rows {
            let stored = stored.as_deref().map(serde_json::from_str).transpose();
            records.insert(key, stored.map_err(sqlx::Error::decode)?.unwrap_or_default());
        }
        let ask =
            |question| answer(records.entry(key(question).as_str()).or_default(), question, now);
        let answers = questions.iter().map(ask).collect();

        let mut written = Vec::new();
        for (key, record) in records {
            written.push((
                key,
                serde_json::to_string(&record).map_err(sqlx::Error::decode)?,
                record.expires_at,
            ));
        }
        DB::change(tx.conn(), DB::SQL.write_claims, array(written)).await?;
        tx.commit().await?;
        Ok(answers)
    }

    async fn delete_expired(&self) -> sqlx::Result<bool> {
        let mut tx = self.transaction(DB::SQL.begin.to_owned()).await?;
        let mut has_more = false;
        for statement in DB::SQL.sweep {
            has_more |=
                DB::change(tx.conn(), statement, array([SWEEP_BATCH])).await? == SWEEP_BATCH;
        }
        tx.commit().await?;
        Ok(has_more)
    }

    /// A missing right should stop the start, not look like an outage later.
    async fn check_rights(&self) -> sqlx::Result<()> {
        let mut tx = self.transaction(DB::SQL.begin.to_owned()).await?;
        let sql = DB::SQL;
        for statement in [sql.insert_inbox, sql.delete_inbox, sql.write_claims, sql.delete_claims] {
            DB::change(tx.conn(), statement, "[]".to_owned()).await?;
        }
        tx.rollback().await
    }
}
