//! Decides which call each received message needs next. It takes `now` and does no I/O.
//!
//! Every change of invisibility replaces a message's receipt handle. So a message is in at most one
//! call at a time, and an ack waits for the renewal before it.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::session::Change;
use crate::wire::AckMessageEntry;

const RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    Renew,
    Ack,
    GiveBack,
}

pub(crate) struct Hold<T> {
    /// Whatever the caller needs with the message.
    pub(crate) context: T,
    pub(crate) entry: AckMessageEntry,
    /// Whether the consumer has had it.
    pub(crate) is_seen: bool,
    pub(crate) intent: Intent,
    stream: u64,
    expires: Instant,
    next_call: Instant,
    /// The call that is under way, and when it began.
    call: Option<(Intent, Instant)>,
}

pub(crate) struct Holds<T> {
    invisibility: Duration,
    stream: u64,
    next_position: u64,
    all: BTreeMap<u64, Hold<T>>,
}

impl<T> Holds<T> {
    pub(crate) fn new(invisibility: Duration) -> Self {
        Self { invisibility, stream: 0, next_position: 0, all: BTreeMap::new() }
    }

    pub(crate) fn stream(&self) -> u64 {
        self.stream
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Hold<T>> {
        self.all.values()
    }

    pub(crate) fn get(&mut self, stream: u64, position: u64) -> Option<&mut Hold<T>> {
        self.all.get_mut(&position).filter(|hold| hold.stream == stream)
    }

    /// Returns the message's position in the current stream.
    pub(crate) fn add(&mut self, context: T, entry: AckMessageEntry, now: Instant) -> u64 {
        let hold = Hold {
            context,
            entry,
            is_seen: false,
            intent: Intent::Renew,
            stream: self.stream,
            expires: now + self.invisibility,
            next_call: now + self.invisibility / 2,
            call: None,
        };
        self.next_position += 1;
        self.all.insert(self.next_position, hold);
        self.next_position
    }

    /// Gives back what is not settled of the streams up to this one.
    pub(crate) fn give_back(&mut self, stream: u64, now: Instant) {
        let ended = self.all.values_mut().filter(|hold| hold.stream <= stream);
        ended.for_each(|hold| hold.end(Intent::GiveBack, now));
    }

    /// Forgets the messages whose time is up. If the current stream still wanted one, it ends,
    /// since its later messages must not run without that one. Returns the stream that ended.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<u64> {
        let (stream, mut is_lost) = (self.stream, false);
        for (_, hold) in self.all.extract_if(.., |_, hold| hold.expires <= now) {
            is_lost |= hold.stream == stream && hold.intent == Intent::Renew;
        }
        if !is_lost {
            return None;
        }
        self.stream += 1;
        let unseen = self.all.values_mut().filter(|hold| !hold.is_seen);
        unseen.for_each(|hold| hold.end(Intent::GiveBack, now));
        Some(stream)
    }

    /// Each message that the iterator yields is in a call until [`Self::finish`].
    pub(crate) fn begin(
        &mut self,
        intent: Intent,
        now: Instant,
    ) -> impl Iterator<Item = (u64, &Hold<T>)> {
        let due = self.all.iter_mut().filter(move |(_, hold)| {
            hold.intent == intent && hold.call.is_none() && hold.next_call <= now
        });
        due.map(move |(position, hold)| {
            hold.call = Some((intent, now));
            (*position, &*hold)
        })
    }

    pub(crate) fn finish(&mut self, position: u64, change: Change, now: Instant) {
        let Some(hold) = self.all.get_mut(&position) else { return };
        match (hold.call.take(), change) {
            (Some((Intent::Renew, began)), Change::Made(handle)) => {
                hold.entry.receipt_handle = handle;
                hold.expires = began + self.invisibility;
                if hold.intent == Intent::Renew {
                    hold.next_call = began + self.invisibility / 2;
                }
            }
            (_, Change::Failed) => hold.next_call = now + RETRY_DELAY,
            (_, Change::Made(_) | Change::Expired) => hold.expires = now,
        }
    }
}

impl<T> Hold<T> {
    /// The first ending stands.
    pub(crate) fn end(&mut self, intent: Intent, now: Instant) {
        if self.intent == Intent::Renew {
            (self.intent, self.next_call) = (intent, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn holding(count: usize, now: Instant) -> Holds<()> {
        let mut holds = Holds::new(10 * SECOND);
        for _ in 0..count {
            let entry = AckMessageEntry { receipt_handle: "first".into(), ..Default::default() };
            holds.add((), entry, now);
        }
        holds
    }

    fn handles(holds: &mut Holds<()>, intent: Intent, now: Instant) -> Vec<String> {
        holds.begin(intent, now).map(|(_, hold)| hold.entry.receipt_handle.clone()).collect()
    }

    #[test]
    fn an_ack_during_the_second_renewal_waits_for_the_newest_handle() {
        let start = Instant::now();
        let (mut holds, at) = (holding(1, start), |seconds: u32| start + seconds * SECOND);
        assert!(handles(&mut holds, Intent::Renew, at(4)).is_empty());
        assert_eq!(handles(&mut holds, Intent::Renew, at(5)), ["first"]);
        holds.finish(1, Change::Made("second".into()), at(5));
        assert_eq!(handles(&mut holds, Intent::Renew, at(10)), ["second"]);
        holds.get(0, 1).unwrap().end(Intent::Ack, at(10));
        assert!(handles(&mut holds, Intent::Ack, at(10)).is_empty());
        holds.finish(1, Change::Made("third".into()), at(11));
        assert_eq!(handles(&mut holds, Intent::Ack, at(11)), ["third"]);
        holds.finish(1, Change::Expired, at(11));
        assert_eq!((holds.expire(at(11)), holds.iter().count()), (None, 0));
    }

    #[test]
    fn a_lost_message_ends_the_stream_and_seen_ones_are_kept_until_their_work_stops() {
        let start = Instant::now();
        let (mut holds, now) = (holding(3, start), start + 5 * SECOND);
        holds.get(0, 2).unwrap().is_seen = true;
        holds.begin(Intent::Renew, now).next();
        holds.finish(1, Change::Expired, now);
        assert_eq!((holds.expire(now), holds.stream()), (Some(0), 1));
        let intents = |holds: &Holds<()>| Vec::from_iter(holds.iter().map(|hold| hold.intent));
        assert_eq!(intents(&holds), [Intent::Renew, Intent::GiveBack]);
        holds.give_back(0, now);
        assert_eq!(intents(&holds), [Intent::GiveBack; 2]);
        assert_eq!(holds.expire(start + 10 * SECOND), None);
    }
}
