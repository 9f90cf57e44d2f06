//! Messages that commit with a transaction's writes, and are published afterwards.

mod plain;
mod refusals;
mod relay;
mod row;
#[cfg(all(test, feature = "sqlite"))]
mod tests;

use std::sync::Arc;

use onceward_core::store::DedupStore;
use onceward_core::{Bytes, Error, MessageIds, Outgoing, Publisher};
use sqlx::{Connection, Pool};
use tokio::sync::Notify;

pub use self::refusals::Refusal;
use self::relay::Relay;
use crate::dialect::{Database, QueryPlan, array};
use crate::migrate::WITH_PLAIN_ROWS;
use crate::store::SqlStore;

const MAX_NAME_BYTES: usize = 100;
const MAX_DESTINATION_BYTES: usize = 255;

/// Sends messages if and only if a transaction commits.
///
/// A relay publishes each at least once, always under the id that it got when it was enqueued, so that
/// its consumers can drop the repeats. Messages with one record key and destination first arrive in the order
/// of their inserts. Clones share their relay's wake-up.
///
/// ```
/// # #[cfg(feature = "postgres")]
/// # mod example {
/// use onceward_core::{BoxError, Envelope, Outgoing, Publisher, shutdown_signal};
/// use onceward_sql::{Outbox, sqlx::PgPool};
///
/// async fn ship(pool: PgPool, publisher: impl Publisher) -> Result<(), BoxError> {
///     let outbox = Outbox::open(pool.clone(), "shipments").await?;
///     let mut tx = pool.begin().await?;
///     outbox.enqueue(&mut tx, Outgoing::new("shipments", Envelope::new("{}"))).await?;
///     tx.commit().await?;
///     outbox.relay(publisher, shutdown_signal()).await?;
///     Ok(())
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Outbox<DB: Database> {
    store: SqlStore<DB>,
    name: String,
    ids: MessageIds,
    enqueued: Arc<Notify>,
    has_plain_rows: bool,
}

impl<DB: Database> Clone for Outbox<DB> {
    fn clone(&self) -> Self {
        Self {
            store: self.store.clone(),
            name: self.name.clone(),
            ids: self.ids.clone(),
            enqueued: self.enqueued.clone(),
            ..*self
        }
    }
}

impl<DB: Database> Outbox<DB> {
    /// Opens the outbox with this name, and creates its table if it is missing. All its messages go to
    /// one broker, so use a name for each.
    pub async fn open(pool: Pool<DB>, name: impl Into<String>) -> Result<Self, Error> {
        let (store, name) = (SqlStore::within(pool), name.into());
        if !is_name(&name, MAX_NAME_BYTES) {
            return Err(Error::config(format!(
                "an outbox's name must be 1 to {MAX_NAME_BYTES} bytes of printable text"
            )));
        }
        store.open().await?;
        Ok(Self {
            store,
            name,
            ids: MessageIds::default(),
            enqueued: Arc::default(),
            has_plain_rows: false,
        })
    }

    /// Sets the ids for messages that have none.
    #[must_use]
    pub fn message_ids(self, ids: MessageIds) -> Self {
        Self { ids, ..self }
    }

    /// Makes its relay also send the rows that programs in any language insert into the table `onceward_outgoing`, which
    /// is created if it is missing.
    pub async fn with_plain_rows(self) -> Result<Self, Error> {
        self.store.migrate_to(WITH_PLAIN_ROWS).await?;
        // A missing right should stop the start, not look like an outage later.
        let probe = async {
            let mut tx = self.store.own_transaction().await?;
            DB::change(tx.conn(), DB::SQL.delete_outgoing, Some("[]".to_owned())).await?;
            tx.rollback().await
        };
        probe.await.map_err(|error| {
            self.store.error("cannot read and delete from onceward_outgoing", error)
        })?;
        Ok(Self { has_plain_rows: true, ..self })
    }

    /// Adds a message to the transaction that is open on `conn`, and returns its id. Pass a handler's
    /// `tx.conn()`, or any sqlx transaction.
    pub async fn enqueue(
        &self,
        conn: &mut DB::Connection,
        mut message: Outgoing,
    ) -> sqlx::Result<Bytes> {
        let refusal = if !conn.is_in_transaction() {
            "an outbox message must be enqueued inside a transaction; begin one first"
        } else if !is_name(&message.destination, MAX_DESTINATION_BYTES) {
            "an outbox message's destination must be 1 to 255 bytes of printable text"
        } else {
            message.envelope = message.envelope.with_current_trace();
            let id = self.ids.stamp(&mut message.envelope);
            // The connection may be the service's own, whose prepared statements a pooler can mix up.
            let plan =
                if self.store.connections.is_pooled() { QueryPlan::Fresh } else { QueryPlan::Kept };
            DB::enqueue(conn, self.name.clone(), row::write(message), plan).await?;
            self.enqueued.notify_one();
            return Ok(id);
        };
        Err(sqlx::Error::InvalidArgument(refusal.to_owned()))
    }

    /// How many messages are waiting for a broker's confirm.
    pub async fn backlog(&self) -> Result<u64, Error> {
        let count = async {
            let (mut tx, name) = (self.store.reading().await?, array([&self.name]));
            let rows =
                DB::rows(tx.conn(), DB::SQL.count_outbox, Some(name), QueryPlan::Fresh).await?;
            tx.commit().await.map(|()| rows)
        };
        let rows =
            count.await.map_err(|error| self.store.error("cannot count its outbox", error))?;
        Ok(rows.iter().map(|(_, _, count)| count.unsigned_abs()).sum())
    }

    /// Publishes until `shutdown` resolves, and deletes each row once its broker has confirmed it.
    ///
    /// A wrong address or password is an error at the start, except on RocketMQ, which needs a topic to
    /// check. Later outages are waited out, and a message that is refused is tried again, at least once a
    /// minute, until `onceward outbox skip` deletes it. It holds up only its own record key.
    ///
    /// Run a relay in every process: one works, and another takes over within 6 s of its death.
    pub async fn relay(
        self,
        publisher: impl Publisher,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        publisher.open().await?;
        Relay::new(&self, &publisher).run_until(shutdown).await;
        Ok(())
    }
}

fn is_name(text: &str, longest: usize) -> bool {
    (1..=longest).contains(&text.len()) && !text.contains(char::is_control)
}
