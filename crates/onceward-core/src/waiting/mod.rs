//! The waiting room: two tables in which messages wait, in order, once their broker has let go of them.
//!
//! [`enter`] writes them, [`drain`] is the source that gives them back, [`watch`] keeps the sums, and [`sweep`]
//! deletes what was applied elsewhere.
//! `docs/architecture.md` has the races, and what settles each.

mod drain;
mod enter;
mod lanes;
#[doc(hidden)]
pub(crate) mod operator;
mod row;
mod sweep;
mod watch;

use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

pub(crate) use self::drain::Drain;
pub(crate) use self::enter::{Newcomer, Party};
use self::watch::Sums;
use crate::base::{Error, Identity, Key, Settings, clean};
use crate::contracts::store::{DedupStore, Flag, Record, State, WaitingTables, call_store};

pub(crate) struct WaitingRoom {
    settings: Arc<Settings>,
    tables: Arc<dyn WaitingTables>,
    store: Arc<dyn DedupStore>,
    /// Set if the tables are apart from the store.
    flag: Option<Flag>,
    sums: Mutex<Sums>,
    /// Asks for a survey before its time.
    is_stale: Notify,
}

impl WaitingRoom {
    /// Opens the store's own tables, or those `apart` from it. A consumer that does not retry later can do
    /// without, and otherwise has them only to drain what is left there. It changes no record; a survey must follow
    /// before the room is used.
    pub(crate) async fn open(
        settings: &Arc<Settings>,
        store: &Arc<dyn DedupStore>,
        apart: Option<Arc<dyn WaitingTables>>,
    ) -> Result<Option<Arc<Self>>, Error> {
        let flag = Flag::has_waiting_room(&settings.name);
        let (is_apart, own) = (apart.is_some(), store.waiting_tables());
        let Some(tables) = apart.or(own) else {
            return match flag.is_set(&**store).await {
                Ok(true) => Err(Error::config(
                    "messages may be left in this consumer's waiting room, which its settings no longer name; \
                     put `waiting_room` back, and run without `retry_later` and `stop_lane_after_park` until \
                     the room is empty",
                )),
                // The second is a store that cannot be peeked into, and so never had a room.
                Ok(false) | Err(Error::Config(_)) => Ok(None),
                Err(error) => Err(error),
            };
        };
        match tables.open().await {
            Err(Error::Config(error)) if !is_apart && settings.retry_later.is_none() => {
                if settings.stop_lane_after_park {
                    tracing::warn!(
                        error = clean(&error),
                        "stopped lanes will wait with their broker"
                    );
                }
                return Ok(None);
            }
            opened => opened?,
        }
        let room = Self {
            settings: settings.clone(),
            tables,
            store: store.clone(),
            flag: is_apart.then_some(flag),
            sums: Mutex::default(),
            is_stale: Notify::new(),
        };
        Ok(Some(Arc::new(room)))
    }

    pub(crate) fn tables(&self) -> Arc<dyn WaitingTables> {
        self.tables.clone()
    }

    /// The record of each message.
    async fn peek<'a>(
        &self,
        messages: impl Iterator<Item = &'a Identity>,
    ) -> Result<Vec<Record>, Error> {
        let keys = Vec::from_iter(messages.map(|identity| identity.key.clone()));
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let records = call_store(self.store.peek(&keys)).await??;
        if records.len() != keys.len() {
            return Err(Error::backend("the store failed", "it gave the wrong number of answers"));
        }
        Ok(records)
    }

    /// The consumer as its lanes name it.
    fn consumer(&self) -> String {
        Key::escape(&self.settings.name)
    }

    fn failed(&self, error: &Error) {
        self.settings.metrics().waiting_room.failed(error);
    }
}

/// Other content under the same key is no duplicate, but a conflict.
fn is_done(identity: &Identity, record: &Record) -> bool {
    let fingerprints = record.fingerprint.as_deref().zip(identity.fingerprint.as_deref());
    record.state == State::Done && fingerprints.is_none_or(|(known, new)| known == new)
}
