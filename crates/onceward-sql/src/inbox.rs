use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::store::{Admission, Entry, Fault, TransactionalStore};
use onceward_core::{BoxError, Error, Key};
use sqlx::Pool;
use sqlx::error::DatabaseError;
use tokio::sync::Mutex;

use crate::dialect::{Plan, Trouble, array};
use crate::{Database, Tx};

/// After this long on a lock, a message by itself counts as busy and frees its connection.
const LONE_LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// How much longer than the handler time-out the server waits, before it ends a step by itself.
const SERVER_PATIENCE: Duration = Duration::from_secs(5);

/// Remembers messages in the service's own database, for the transactional guarantee.
///
/// It creates its tables at start-up if they are missing, and deletes expired rows as it runs.
/// Consumers can share one. Keep SQLite in a file, and preferably in WAL mode.
#[derive(Debug)]
pub struct Inbox<DB: Database> {
    pub(crate) pool: Pool<DB>,
    group_lock_timeout: Duration,
    /// Where the database has one write lock, this queues for it fairly.
    writer: Option<Arc<Mutex<()>>>,
}

impl<DB: Database> Clone for Inbox<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), writer: self.writer.clone(), ..*self }
    }
}

impl<DB: Database> Inbox<DB> {
    /// An inbox on this pool. The pool's size is how many transactions run at once, so a handler
    /// that takes a second connection from it needs a lower `concurrency`.
    pub fn new(pool: Pool<DB>) -> Self {
        let writer = DB::HAS_ONE_WRITER.then(Arc::default);
        Self { pool, group_lock_timeout: Duration::from_millis(5), writer }
    }

    /// Sets how long a group of messages waits for a row lock before it splits up. The default is
    /// 5 ms. For a distant database, set a few round trips.
    #[must_use]
    pub fn group_lock_timeout(self, limit: Duration) -> Self {
        Self { group_lock_timeout: limit, ..self }
    }

    pub(crate) async fn transaction(&self, begin: String) -> sqlx::Result<Tx<DB>> {
        let writer = match &self.writer {
            Some(writer) => Some(writer.clone().lock_owned().await),
            None => None,
        };
        Tx::begin(self.pool.acquire().await?, writer, begin).await
    }

    pub(crate) fn error(&self, what: &str, cause: impl Into<BoxError>) -> Error {
        Error::backend(
            format!("the inbox at {} {what}", DB::address(&self.pool.connect_options())),
            cause,
        )
    }

    /// What an error of our own statements means, where no handler can have caused it.
    fn fault(&self, error: sqlx::Error) -> Fault {
        match error.as_database_error().and_then(DB::trouble) {
            Some(Trouble::Contended) => Fault::Contended,
            _ => Fault::Unavailable(self.error("failed", error)),
        }
    }

    /// What an error means once a handler has run.
    fn fault_or_broken(&self, what: &str, error: sqlx::Error) -> Fault {
        match error.as_database_error().map(DB::trouble) {
            Some(None) => Fault::Broken(Error::backend(what, error)),
            _ => self.fault(error),
        }
    }

    async fn verify(&self, tx: &mut Tx<DB>) -> Result<(), Fault> {
        let what = "the handler returned success from a transaction that had failed or ended; \
                    pass SQL errors on with `?`";
        DB::script(tx.conn(), DB::SQL.verify)
            .await
            .map_err(|error| self.fault_or_broken(what, error))
    }
}

#[async_trait]
impl<DB: Database> TransactionalStore for Inbox<DB> {
    type Tx = Tx<DB>;

    fn capacity(&self) -> usize {
        if DB::HAS_ONE_WRITER { 1 } else { self.pool.options().get_max_connections() as usize }
    }

    async fn begin(
        &self,
        entries: &[Entry],
        handler_timeout: Duration,
    ) -> Result<(Tx<DB>, Vec<Admission>), Fault> {
        let lock_timeout =
            if entries.len() > 1 { self.group_lock_timeout } else { LONE_LOCK_TIMEOUT };
        let begin = DB::begin(lock_timeout, handler_timeout + SERVER_PATIENCE);
        let mut tx = self.transaction(begin).await.map_err(|error| self.fault(error))?;
        match admit(&mut tx, entries).await {
            Ok(admissions) => Ok((tx, admissions)),
            Err(error) => {
                // The first error says more than a second would.
                let _ = tx.rollback().await;
                Err(self.fault(error))
            }
        }
    }

    async fn check(&self, tx: &mut Tx<DB>) -> Result<(), Fault> {
        if !tx.is_balanced() {
            let cause = "a nested transaction failed, was cancelled or was left open";
            return Err(Fault::Broken(Error::backend("the handler broke its transaction", cause)));
        }
        if DB::SQL.verify_each { self.verify(tx).await } else { Ok(()) }
    }

    async fn commit(&self, mut tx: Tx<DB>, unrun: &[Key], finished: &[Key]) -> Result<(), Fault> {
        if !DB::SQL.verify_each {
            self.verify(&mut tx).await?;
        }
        for (statement, keys) in [(DB::SQL.delete_inbox, unrun), (DB::SQL.delete_claims, finished)]
        {
            if !keys.is_empty() {
                let keys = array(keys.iter().map(Key::as_str));
                DB::change(tx.conn(), statement, keys).await.map_err(|error| self.fault(error))?;
            }
        }
        tx.commit()
            .await
            .map_err(|error| self.fault_or_broken("the handler's writes did not commit", error))
    }

    async fn rollback(&self, tx: Tx<DB>) -> Result<(), Error> {
        tx.rollback().await.map_err(|error| self.error("lost a connection", error))
    }

    /// A lost connection needs no excuse: the rollback fails too.
    fn excuse(&self, error: &(dyn std::error::Error + 'static)) -> Option<Fault> {
        // anyhow and transparent wrappers hide sqlx's own error, but not its source.
        let error = &**error.downcast_ref::<Box<dyn DatabaseError>>()?;
        Some(match DB::trouble(error)? {
            Trouble::Contended => Fault::Contended,
            Trouble::Unavailable => Fault::Unavailable(self.error("failed", error.to_string())),
        })
    }
}

async fn admit<DB: Database>(tx: &mut Tx<DB>, entries: &[Entry]) -> sqlx::Result<Vec<Admission>> {
    let mut admissions = vec![Admission::New; entries.len()];
    // Sorted, so that two groups take their shared keys in one order and cannot deadlock on them.
    let mut open: BTreeMap<_, _> =
        entries.iter().map(|entry| entry.key.as_str()).zip(0..).collect();
    loop {
        let rows = array(open.iter().map(|(key, &place)| {
            let entry: &Entry = &entries[place];
            (key, entry.fingerprint.as_deref(), entry.retention.as_millis())
        }));
        for (key, _, records) in
            DB::rows(tx.conn(), DB::SQL.insert_inbox, Some(rows), Plan::Kept).await?
        {
            if let Some(place) = open.remove(&*key).filter(|_| records > 0) {
                admissions[place] = Admission::Tried;
            }
        }
        if open.is_empty() {
            return Ok(admissions);
        }
        // The insert cannot see a row that it waited for, but the next statement can.
        let keys = Some(array(open.keys()));
        for (key, known, _) in DB::rows(tx.conn(), DB::SQL.read_inbox, keys, Plan::Fresh).await? {
            let Some(place) = open.remove(&*key) else { continue };
            let differs = known
                .zip(entries[place].fingerprint.as_deref())
                .is_some_and(|(known, new)| known != new);
            admissions[place] = if differs { Admission::Conflict } else { Admission::Done };
        }
        if open.is_empty() {
            return Ok(admissions);
        }
        DB::change(tx.conn(), DB::SQL.expire_inbox, array(open.keys())).await?;
    }
}
