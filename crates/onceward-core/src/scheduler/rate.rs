//! The rate limits: one for the consumer, and one for each key. A message takes its allowance as it starts, and gives
//! it back if the handler was not called.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use crate::base::{Arrival, Settings, Ticket, lock};

/// How long unused allowance keeps. It makes up for a late timer, and for the round trip that finds a duplicate.
const SLACK: Duration = Duration::from_millis(20);
/// How much allowance may be on its way to the handler. Behind a store that stalls, more would arrive there in a burst.
const ON_ITS_WAY: Duration = Duration::from_millis(250);
const FEWEST_ON_THEIR_WAY: usize = 2;
/// Nothing tells the scheduler that a handler was called.
const RECHECK: Duration = Duration::from_millis(5);

#[derive(Debug)]
struct Gate {
    interval: Duration,
    opens_at: Instant,
    /// Each message on its way has a clone.
    share: Arc<()>,
}

impl Gate {
    fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, opens_at: earliest(now), share: Arc::default() }
    }

    fn on_their_way(&self) -> usize {
        Arc::strong_count(&self.share) - 1
    }

    fn closed_until(&self, now: Instant) -> Option<Instant> {
        let most = FEWEST_ON_THEIR_WAY.max(ON_ITS_WAY.div_duration_f64(self.interval) as usize);
        let recheck = (self.on_their_way() >= most).then(|| now + RECHECK);
        recheck.max(Some(self.opens_at).filter(|opens_at| *opens_at > now))
    }

    fn take(&mut self, now: Instant) -> Arc<()> {
        self.opens_at = self.opens_at.max(earliest(now)) + self.interval;
        self.share.clone()
    }

    fn give_back(&mut self) {
        self.opens_at -= self.interval;
    }
}

fn earliest(now: Instant) -> Instant {
    now.checked_sub(SLACK).unwrap_or(now)
}

#[derive(Debug)]
struct KeyGate {
    gate: Gate,
    /// Each after its turn.
    throttled: BTreeSet<(u64, Ticket)>,
    wakes_at: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct RateLimits {
    overall: Option<Gate>,
    key_interval: Option<Duration>,
    /// A key that is not here is open.
    keys: HashMap<u64, KeyGate>,
    /// One for each key that has throttled messages.
    wakes: BTreeSet<(Instant, u64)>,
}

impl RateLimits {
    pub(super) fn new(settings: &Settings, now: Instant) -> Self {
        let [overall, key_interval] = [settings.rate, settings.rate_by_key]
            .map(|rate| Some(Duration::from_secs_f64(rate?.recip())));
        let overall = overall.map(|interval| Gate::new(interval, now));
        Self { overall, key_interval, keys: HashMap::default(), wakes: BTreeSet::new() }
    }

    /// The longest that all messages may have to wait.
    pub(super) fn longest_interval(&self) -> Duration {
        self.overall.as_ref().map(|gate| gate.interval).max(self.key_interval).unwrap_or_default()
    }

    /// Set while no message may start.
    pub(super) fn closed_until(&self, now: Instant) -> Option<Instant> {
        self.overall.as_ref()?.closed_until(now)
    }

    pub(super) fn allows(&self, key: Option<u64>, now: Instant) -> bool {
        let own = key.and_then(|key| self.keys.get(&key)?.gate.closed_until(now));
        self.closed_until(now).or(own).is_none()
    }

    pub(super) fn take(&mut self, arrival: &Arrival, now: Instant) {
        let own = arrival.rate_key.zip(self.key_interval).map(|(key, interval)| {
            let fresh = || KeyGate {
                gate: Gate::new(interval, now),
                throttled: BTreeSet::new(),
                wakes_at: None,
            };
            &mut self.keys.entry(key).or_insert_with(fresh).gate
        });
        if own.is_some() || self.overall.is_some() {
            *lock(&arrival.allowance) =
                Some([self.overall.as_mut(), own].map(|gate| Some(gate?.take(now))));
        }
    }

    pub(super) fn give_back_if_unused(&mut self, arrival: &Arrival) {
        if self.longest_interval() > Duration::ZERO && lock(&arrival.allowance).take().is_some() {
            self.overall.iter_mut().for_each(Gate::give_back);
            self.change(arrival.rate_key, |own| {
                own.gate.give_back();
                own.gate.opens_at
            });
        }
    }

    /// Keeps a message whose own key is closed, until [`Self::release`] returns it.
    pub(super) fn throttle(&mut self, key: Option<u64>, turn: u64, ticket: Ticket, now: Instant) {
        self.change(key, |own| {
            own.throttled.insert((turn, ticket));
            own.gate.closed_until(now).unwrap_or(now)
        });
    }

    /// Returns as many of each key's messages as it now allows. They take their allowance only as they start.
    pub(super) fn release(
        &mut self,
        is_held: impl Fn(Ticket) -> bool,
        now: Instant,
    ) -> Vec<Ticket> {
        let mut released = Vec::new();
        while let Some(&(_, key)) = self.wakes.first().filter(|(due, _)| *due <= now) {
            self.change(Some(key), |own| {
                let mut due =
                    own.gate.closed_until(now).unwrap_or(own.gate.opens_at.max(earliest(now)));
                while due <= now
                    && let Some((_, ticket)) = own.throttled.pop_first()
                {
                    if is_held(ticket) {
                        due += own.gate.interval;
                        released.push(ticket);
                    }
                }
                due
            });
        }
        // Keys that are due together come in the order of their hashes, and a simulation must repeat.
        released.sort_unstable();
        released
    }

    pub(super) fn next_release(&self) -> Option<Instant> {
        self.wakes.first().map(|(due, _)| *due)
    }

    pub(super) fn forget_open_keys(&mut self, now: Instant) {
        self.keys.retain(|_, own| {
            own.wakes_at.is_some() || own.gate.opens_at > now || own.gate.on_their_way() > 0
        });
    }

    #[cfg(test)]
    pub(super) fn known_keys(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn listed_as_throttled(&self) -> impl Iterator<Item = Ticket> {
        self.wakes.iter().flat_map(|(_, key)| &self.keys[key].throttled).map(|(_, ticket)| *ticket)
    }

    /// `change` returns when the key's throttled messages are next due.
    fn change(&mut self, key: Option<u64>, change: impl FnOnce(&mut KeyGate) -> Instant) {
        let Some((key, own)) = key.and_then(|key| Some((key, self.keys.get_mut(&key)?))) else {
            return;
        };
        let due = Some(change(own)).filter(|_| !own.throttled.is_empty());
        if let Some(earlier) = std::mem::replace(&mut own.wakes_at, due) {
            self.wakes.remove(&(earlier, key));
        }
        self.wakes.extend(due.map(|due| (due, key)));
    }
}
