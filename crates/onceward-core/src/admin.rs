//! What the `onceward` command needs from stores and brokers. It is no part of the public API, which is
//! why the crates require each other's exact version.

use std::collections::HashSet;
use std::time::Duration;

use async_trait::async_trait;
use sha2::{Digest, Sha256};

use crate::source::{Delivery, Origin, Receipt, Redelivery};
use crate::store::{Owner, Record, State, Tally};
use crate::{Bytes, Envelope, Error, Id, Key, Reason};

/// The id that a consumer would find in this envelope.
pub fn read_id(id: &Id, envelope: Envelope) -> Result<Bytes, String> {
    let (origin, receipt) = (Origin::new("file", ""), Receipt { stream: 0, position: 0 });
    id.check()?;
    id.read(&Delivery::new(envelope, origin, Redelivery::No, receipt))
        .map_err(|error| error.to_string())
}

/// The key that this text spells, if it is one of the consumer's.
pub fn parse_key(consumer: &str, text: &str) -> Option<Key> {
    Key::parse(consumer, text)
}

/// A record that has not expired. Times are milliseconds since 1970, on the store's clock.
#[derive(Clone, Debug)]
pub struct Found {
    pub key: String,
    pub record: Record,
    pub now: u64,
}

/// An operator's decision about one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    Forget,
    Release,
    Done { retention: Duration },
}

impl Ruling {
    /// The record after it. A new owner shuts out the one that may still be running.
    pub fn apply(self, before: Option<&Record>, now: u64) -> Option<Record> {
        let record = before.cloned().unwrap_or_default();
        let owner = Some(Owner::random());
        match self {
            Self::Forget => None,
            Self::Release if before.is_none() || record.state == State::Done => before.cloned(),
            Self::Release => {
                let outcome_unknown =
                    record.tally.outcome_unknown || record.state == State::Claimed;
                let tally =
                    Tally { round: record.tally.round, outcome_unknown, ..Tally::default() };
                Some(Record { state: State::Open, owner, tally, ..record })
            }
            Self::Done { retention } => {
                let expires_at =
                    now.saturating_add(retention.as_millis().try_into().unwrap_or(u64::MAX));
                Some(Record { state: State::Done, owner, expires_at, ..record })
            }
        }
    }
}

#[async_trait]
pub trait Records: Send + Sync {
    async fn read(&self, key: &Key) -> Result<Option<Found>, Error>;

    /// One page of the records whose keys start with `prefix`, and the cursor of the next. A key
    /// can come twice. Finished ones may be left out unless `with_done` is set.
    async fn scan(
        &self,
        prefix: &str,
        with_done: bool,
        cursor: Option<String>,
    ) -> Result<(Vec<Found>, Option<String>), Error>;

    /// Applies the ruling atomically, and returns the record before it.
    async fn settle(&self, key: &Key, ruling: Ruling) -> Result<Option<Found>, Error>;
}

/// Every value of the `onceward-reason` header.
pub fn reasons() -> impl Iterator<Item = &'static str> {
    Reason::ALL.into_iter().map(Reason::as_str)
}

/// A dead letter as it was read back.
#[derive(Clone, Debug)]
pub struct Letter {
    pub envelope: Envelope,
    /// What the reader that gave it knows it by.
    pub position: u64,
}

impl Letter {
    /// Tells it from every other letter. One that was too large for its own id is known by its content.
    pub fn id(&self) -> String {
        let Self { envelope, .. } = self;
        envelope.header_text(crate::dead_letter::LETTER).map_or_else(
            || {
                let mut digest = Sha256::new();
                let parked_at = envelope.header("onceward-parked-at").and_then(|at| at.to_bytes());
                for part in [&envelope.body, &envelope.message_id, &parked_at] {
                    digest.update(Sha256::digest(part.as_deref().unwrap_or_default()));
                }
                hex::encode(&digest.finalize()[..16])
            },
            str::to_owned,
        )
    }
}

/// One pass over a consumer's dead letters, which leaves them as they are.
#[async_trait]
pub trait DeadLetters: Send {
    /// The ids of the letters that earlier replays have sent.
    async fn replayed(&mut self) -> Result<HashSet<String>, Error>;

    /// The next few letters, or none at the end. Those parked since the pass began may be left out.
    async fn read(&mut self) -> Result<Vec<Letter>, Error>;

    /// Sends letters of the latest [`Self::read`] to their consumer, and then records that it has.
    async fn replay(&mut self, letters: &[Letter]) -> Result<(), Error>;

    async fn close(&mut self);
}

/// The message that records which letters were sent, if any were: their ids, one on each line.
pub fn replay_note(letters: &[Letter], results: &[Result<(), Error>]) -> Option<Envelope> {
    let sent = letters.iter().zip(results).filter(|(_, result)| result.is_ok());
    let ids: Vec<_> = sent.map(|(letter, _)| letter.id()).collect();
    (!ids.is_empty()).then(|| Envelope::new(ids.join("\n")))
}

pub fn ids_in(note: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(note).lines().map(str::to_owned).collect()
}

/// A setting that would lose or repeat messages.
#[derive(Clone, Debug)]
pub struct Risk {
    pub problem: String,
    pub fix: String,
}

impl Risk {
    pub fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replay_note_has_the_id_of_each_sent_letter_on_a_line() {
        let letter = |id| Letter {
            envelope: Envelope::new("").with_header("onceward-letter", id),
            position: 0,
        };
        let results = [Ok(()), Err(Error::config("refused")), Ok(())];
        let note = replay_note(&["a1", "b2", "c3"].map(letter), &results).unwrap();
        assert_eq!(note.body.unwrap(), "a1\nc3");
        assert_eq!(ids_in(b"a1\nc3"), ["a1", "c3"]);
    }
}
