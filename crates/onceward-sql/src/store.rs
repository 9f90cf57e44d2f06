//! Attempts, leases and parked messages: core's records, read and written under a row lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::store::{Claim, Claimed, DedupStore, Record, Update};
use onceward_core::{BoxError, Error, Key};
use sqlx::{ConnectOptions, Connection, Pool};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::dialect::{Limits, Plan, array, run_steps};
use crate::spare::Spares;
use crate::{Database, Tx};

const POOL_HEAD_START: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The `LIMIT` of each dialect's statements that find expired rows.
const SWEEP_BATCH: usize = 500;

/// Where a database has one write lock, everything in the process queues for it fairly here.
static WRITERS: std::sync::Mutex<BTreeMap<String, Arc<Mutex<()>>>> =
    std::sync::Mutex::new(BTreeMap::new());

/// A dedup store for the leased guarantee, on a SQL database, for services that have no Redis.
///
/// It is as durable as the database, and costs a transaction for each batch of claims or marks. The
/// handler's own writes are no part of those; for that, use an [`Inbox`](crate::Inbox). It does
/// not read the inbox, so copies run again if a consumer changes from there to here.
#[derive(Debug)]
pub struct SqlStore<DB: Database> {
    pub(crate) pool: Pool<DB>,
    spares: Arc<Spares<DB>>,
    writer: Option<Arc<Mutex<()>>>,
}

impl<DB: Database> Clone for SqlStore<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), spares: self.spares.clone(), writer: self.writer.clone() }
    }
}

#[async_trait]
impl<DB: Database> DedupStore for SqlStore<DB> {
    async fn open(&self) -> Result<(), Error> {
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

impl<DB: Database> SqlStore<DB> {
    /// A store on this pool. It creates its tables at start-up if they are missing.
    pub fn new(pool: Pool<DB>) -> Self {
        let writer = DB::HAS_ONE_WRITER.then(|| {
            let mut writers = WRITERS.lock().unwrap_or_else(PoisonError::into_inner);
            writers.entry(DB::address(&pool.connect_options())).or_default().clone()
        });
        Self { pool, spares: Arc::new(Spares::new()), writer }
    }

    pub(crate) async fn reach(&self) -> Result<(), Error> {
        if let Ok(Ok(_)) = timeout(POOL_HEAD_START, self.pool.acquire()).await {
            return Ok(());
        }
        // A pool with connections is only busy.
        if self.pool.size() > 0 {
            return Ok(());
        }
        // The pool would go on retrying a refused connection, and then report only that it timed out.
        let options = self.pool.connect_options();
        let reached =
            timeout(CONNECT_TIMEOUT, async { options.connect().await?.close().await }).await;
        let reached = reached.unwrap_or_else(|elapsed| Err(sqlx::Error::Io(elapsed.into())));
        reached.map_err(|error| self.error("cannot connect", error))
    }

    pub(crate) async fn transaction(&self, begin: String) -> sqlx::Result<Tx<DB>> {
        let writer = match &self.writer {
            Some(writer) => Some(writer.clone().lock_owned().await),
            None => None,
        };
        Tx::begin(self.spares.take(&self.pool).await?, self.spares.clone(), writer, begin).await
    }

    pub(crate) fn error(&self, what: &str, cause: impl Into<BoxError>) -> Error {
        Error::backend(
            format!("the store at {} {what}", DB::address(&self.pool.connect_options())),
            cause,
        )
    }

    async fn with_records<Q: Sync, A: Send>(
        &self,
        questions: &[Q],
        key: fn(&Q) -> &Key,
        answer: fn(&mut Record, &Q, u64) -> A,
    ) -> sqlx::Result<Vec<A>> {
        let keys: BTreeSet<_> = questions.iter().map(|question| key(question).as_str()).collect();
        let mut tx = self.transaction(DB::SQL.begin.to_owned()).await?;
        let rows = run_steps::<DB>(tx.conn(), DB::SQL.lock_claims, array(keys)).await?;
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
        DB::change(tx.conn(), DB::SQL.write_claims, Some(array(written))).await?;
        tx.commit().await?;
        Ok(answers)
    }

    async fn delete_expired(&self) -> sqlx::Result<bool> {
        let mut tx = self.transaction(DB::SQL.begin.to_owned()).await?;
        let mut has_more = false;
        let sql = DB::SQL;
        for (find, delete) in
            [(sql.expired_inbox, sql.delete_inbox), (sql.expired_claims, sql.delete_claims)]
        {
            let expired = DB::rows(tx.conn(), find, None, Plan::Fresh).await?;
            has_more |= expired.len() >= SWEEP_BATCH;
            if !expired.is_empty() {
                DB::change(tx.conn(), delete, Some(array(expired.iter().map(|(key, ..)| key))))
                    .await?;
            }
        }
        tx.commit().await?;
        Ok(has_more)
    }

    /// A missing right should stop the start, not look like an outage later.
    async fn check_rights(&self) -> sqlx::Result<()> {
        let mut tx = self.transaction(DB::SQL.begin.to_owned()).await?;
        let sql = DB::SQL;
        DB::insert_inbox(tx.conn(), &[], Limits::OWN).await?;
        for statement in [sql.delete_inbox, sql.write_claims, sql.delete_claims] {
            DB::change(tx.conn(), statement, Some("[]".to_owned())).await?;
        }
        tx.rollback().await
    }
}
