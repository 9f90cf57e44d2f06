use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::store::{
    Admission, Claim, Claimed, DedupStore, Entry, Fault, Terms, TransactionalStore, Update,
};
use onceward_core::{Error, Key};
use sqlx::Pool;
use sqlx::error::DatabaseError;

use crate::dialect::{Limits, Plan, Trouble, array};
use crate::{Database, SqlStore, Tx};

/// After this long on a lock, a message by itself counts as busy and frees its connection.
const LONE_LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// How many times longer than a group a batch waits for a lock: enough to queue behind other batches.
const BATCH_PATIENCE: u32 = 10;
/// How much longer than the handler time-out the server waits, before it ends a step by itself.
const SERVER_PATIENCE: Duration = Duration::from_secs(5);

const SWALLOWED: &str = "the handler returned success from a transaction that had failed or ended; \
                         pass SQL errors on with `?`";
const NOT_COMMITTED: &str = "the handler's writes did not commit";

/// Remembers messages in the service's own database, for the transactional guarantee.
///
/// It creates its tables at start-up if they are missing, and deletes expired rows as it runs.
/// Consumers can share one. Keep SQLite in a file, and preferably in WAL mode.
#[derive(Debug)]
pub struct Inbox<DB: Database> {
    store: SqlStore<DB>,
    group_lock_timeout: Duration,
    dedup_constraints: Vec<String>,
}

impl<DB: Database> Clone for Inbox<DB> {
    fn clone(&self) -> Self {
        Self {
            store: self.store.clone(),
            dedup_constraints: self.dedup_constraints.clone(),
            ..*self
        }
    }
}

impl<DB: Database> Inbox<DB> {
    /// An inbox on this pool. The pool's size is how many transactions run at once, so a handler
    /// that takes a second connection from it needs a lower `concurrency`.
    pub fn new(pool: Pool<DB>) -> Self {
        Self {
            store: SqlStore::new(pool),
            group_lock_timeout: Duration::from_millis(20),
            dedup_constraints: Vec::new(),
        }
    }

    /// Sets how long a group of messages waits for a row lock before it splits up. The default is
    /// 20 ms, and a batch waits ten times as long. For a distant database, set some twenty round trips.
    ///
    /// MySQL counts whole seconds, and at least one. SQLite has one writer, and ignores it.
    #[must_use]
    pub fn group_lock_timeout(self, limit: Duration) -> Self {
        Self { group_lock_timeout: limit, ..self }
    }

    /// Counts a violation of this unique constraint as "already applied": the handler's writes roll back,
    /// and the message is a duplicate. Any other violation stays an error. Pass it on with `?`.
    ///
    /// On SQLite, name the columns as its errors do: `"payments.id"`, or `"t.a, t.b"`.
    #[must_use]
    pub fn already_applied_on(mut self, constraint: impl Into<String>) -> Self {
        self.dedup_constraints.push(constraint.into());
        self
    }

    fn is_dedup_violation(&self, error: &dyn DatabaseError) -> bool {
        self.dedup_constraints.iter().any(|constraint| DB::violates(error, constraint))
    }

    /// What an error of our own statements means, where no handler can have caused it.
    fn fault(&self, error: sqlx::Error) -> Fault {
        match error.as_database_error().and_then(DB::trouble) {
            Some(Trouble::Contended) => Fault::Contended,
            _ => Fault::Unavailable(self.store.error("failed", error)),
        }
    }

    /// What an error means once a handler has run.
    fn fault_or_broken(&self, what: &str, error: sqlx::Error) -> Fault {
        match error.as_database_error().map(DB::trouble) {
            // A deferred constraint is checked at the commit.
            _ if error.as_database_error().is_some_and(|error| self.is_dedup_violation(error)) => {
                Fault::AlreadyApplied
            }
            Some(None) => Fault::Broken(Error::backend(what, error)),
            _ => self.fault(error),
        }
    }

    async fn verify(&self, tx: &mut Tx<DB>) -> Result<(), Fault> {
        DB::script(tx.conn(), DB::SQL.verify)
            .await
            .map_err(|error| self.fault_or_broken(SWALLOWED, error))
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl<DB: Database> DedupStore for Inbox<DB> {
    async fn open(&self) -> Result<(), Error> {
        self.store.open().await
    }

    async fn claim(&self, claims: &[Claim]) -> Result<Vec<Claimed>, Error> {
        self.store.claim(claims).await
    }

    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>, Error> {
        self.store.update(updates).await
    }

    async fn sweep(&self) -> Result<bool, Error> {
        self.store.sweep().await
    }
}

#[async_trait]
impl<DB: Database> TransactionalStore for Inbox<DB> {
    type Tx = Tx<DB>;

    fn capacity(&self) -> usize {
        if DB::HAS_ONE_WRITER {
            1
        } else {
            self.store.pool.options().get_max_connections() as usize
        }
    }

    async fn begin(
        &self,
        entries: &[Entry],
        terms: Terms,
    ) -> Result<(Tx<DB>, Vec<Admission>), Fault> {
        let lock_timeout = match entries {
            [_] => LONE_LOCK_TIMEOUT,
            _ if terms.is_batch => self.group_lock_timeout.saturating_mul(BATCH_PATIENCE),
            _ => self.group_lock_timeout,
        };
        let limits = Limits { lock: lock_timeout, step: terms.handler_timeout + SERVER_PATIENCE };
        let mut tx =
            self.store.transaction(DB::begin(limits)).await.map_err(|error| self.fault(error))?;
        tx.restore = DB::SQL.restore;
        match admit(&mut tx, entries, limits).await {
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
        if let Some(script) =
            DB::SQL.verify_and_commit.filter(|_| unrun.is_empty() && finished.is_empty())
        {
            return tx.commit_by(script).await.map_err(|error| {
                // The standard's classes for a constraint's or a trigger's refusal.
                let code = error.as_database_error().and_then(|error| error.code());
                let is_refusal =
                    code.is_some_and(|code| code.starts_with("23") || code.starts_with("P0"));
                self.fault_or_broken(if is_refusal { NOT_COMMITTED } else { SWALLOWED }, error)
            });
        }
        if !DB::SQL.verify_each {
            self.verify(&mut tx).await?;
        }
        for (statement, keys) in [(DB::SQL.delete_inbox, unrun), (DB::SQL.delete_claims, finished)]
        {
            if !keys.is_empty() {
                let keys = array(keys.iter().map(Key::as_str));
                DB::change(tx.conn(), statement, Some(keys))
                    .await
                    .map_err(|error| self.fault(error))?;
            }
        }
        tx.commit().await.map_err(|error| self.fault_or_broken(NOT_COMMITTED, error))
    }

    async fn rollback(&self, tx: Tx<DB>) -> Result<(), Error> {
        tx.rollback().await.map_err(|error| self.store.error("lost a connection", error))
    }

    /// A lost connection needs no excuse: the rollback fails too.
    fn excuse(&self, error: &(dyn std::error::Error + 'static)) -> Option<Fault> {
        // anyhow and transparent wrappers hide sqlx's own error, but not its source.
        let error = &**error.downcast_ref::<Box<dyn DatabaseError>>()?;
        if self.is_dedup_violation(error) {
            return Some(Fault::AlreadyApplied);
        }
        Some(match DB::trouble(error)? {
            Trouble::Contended => Fault::Contended,
            Trouble::Unavailable => {
                Fault::Unavailable(self.store.error("failed", error.to_string()))
            }
        })
    }
}

async fn admit<DB: Database>(
    tx: &mut Tx<DB>,
    entries: &[Entry],
    limits: Limits,
) -> sqlx::Result<Vec<Admission>> {
    let mut admissions = vec![Admission::New; entries.len()];
    // Sorted, so that two groups take their shared keys in one order and cannot deadlock on them.
    let mut open: BTreeMap<_, _> =
        entries.iter().map(|entry| entry.key.as_str()).zip(0..).collect();
    loop {
        let sorted: Vec<_> = open.values().map(|&place| &entries[place]).collect();
        let mut answers = DB::insert_inbox(tx.conn(), &sorted, limits).await?.into_iter();
        open.retain(|_, place| {
            let answer = answers.next().flatten();
            answer.inspect(|admission| admissions[*place] = *admission).is_none()
        });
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
        DB::change(tx.conn(), DB::SQL.expire_inbox, Some(array(open.keys()))).await?;
    }
}
