//! Reading and replaying a broker's dead letters.

use std::collections::HashSet;

use async_trait::async_trait;
use sha2::{Digest, Sha256};

use super::header;
use crate::{Envelope, Error, Reason};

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
        envelope.header_text(header::LETTER).map_or_else(
            || {
                let mut digest = Sha256::new();
                let parked_at = envelope.header(header::PARKED_AT).and_then(|at| at.to_bytes());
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
