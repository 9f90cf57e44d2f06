use std::time::Duration;

use tokio::time::Instant;

/// Handler time that one group may fill. Slower handlers run alone, and so in parallel.
const TIME_BUDGET: Duration = Duration::from_millis(25);
const QUIET_SPELL: Duration = Duration::from_millis(250);
const FIRST_GUESS: usize = 16;

/// How many messages share a transaction. Groups whose handlers share rows deadlock, so the size
/// halves at each sign of contention and grows by half after each quiet spell.
#[derive(Debug)]
pub(super) struct GroupSize {
    largest: usize,
    uncontended: usize,
    changed_at: Instant,
    handler_time: Option<Duration>,
}

impl GroupSize {
    pub(super) fn new(largest: usize, now: Instant) -> Self {
        Self { largest, uncontended: FIRST_GUESS.min(largest), changed_at: now, handler_time: None }
    }

    pub(super) fn get(&self) -> usize {
        let Some(handler_time) = self.handler_time else { return 1 };
        let in_budget = TIME_BUDGET.as_nanos() / handler_time.as_nanos().max(1);
        self.uncontended.min(in_budget.try_into().unwrap_or(usize::MAX)).max(1)
    }

    pub(super) fn contended(&mut self, now: Instant) {
        self.uncontended = (self.get() / 2).max(1);
        self.changed_at = now;
    }

    /// Takes the mean handler time of a group that met no contention.
    pub(super) fn went_through(&mut self, handler_time: Duration, now: Instant) {
        let smoothed = |earlier: Duration| (earlier * 3 + handler_time) / 4;
        self.handler_time = Some(self.handler_time.map_or(handler_time, smoothed));
        if now >= self.changed_at + QUIET_SPELL {
            self.uncontended = (self.uncontended + self.uncontended.div_ceil(2)).min(self.largest);
            self.changed_at = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_halves_under_contention_and_grows_back_while_it_is_quiet() {
        let start = Instant::now();
        let mut size = GroupSize::new(256, start);
        size.went_through(Duration::from_micros(10), start);
        size.contended(start);
        assert_eq!(size.get(), 8);
        size.went_through(Duration::from_micros(10), start + QUIET_SPELL / 2);
        assert_eq!(size.get(), 8);
        size.went_through(Duration::from_micros(10), start + QUIET_SPELL);
        assert_eq!(size.get(), 12);
    }

    #[test]
    fn slow_handlers_run_alone() {
        let mut size = GroupSize::new(256, Instant::now());
        size.went_through(Duration::from_millis(20), Instant::now());
        assert_eq!(size.get(), 1);
    }
}
