use std::time::Duration;

use tokio::time::Instant;

use crate::guarantee::{Capacity, Grouping};

/// Handler time that one transaction may fill. Slower handlers run alone, and so in parallel.
const TRANSACTION_BUDGET: Duration = Duration::from_millis(80);
/// Thread time that one wave may fill. Handlers that compute get tasks of their own.
const WAVE_BUDGET: Duration = Duration::from_millis(2);
const QUIET_SPELL: Duration = Duration::from_millis(250);
const LONGEST_SPELL: Duration = Duration::from_secs(8);
const FIRST_GUESS: usize = 16;

/// How many messages form a group. Transactions whose handlers share rows deadlock, so the size halves
/// at each sign of contention and grows by half after each quiet spell.
#[derive(Debug)]
pub(super) struct GroupSize {
    largest: usize,
    budget: Option<Duration>,
    uncontended: usize,
    /// `None` until the first contention. Before that, the size grows with every group.
    changed_at: Option<Instant>,
    /// It doubles whenever a growth brings contention, and halves whenever one does not.
    spell: Duration,
    has_grown: bool,
    time_each: Option<Duration>,
}

impl GroupSize {
    pub(super) fn new(capacity: Capacity) -> Self {
        let largest = capacity.largest_group;
        let (budget, uncontended) = match capacity.grouping {
            Grouping::Wave => (Some(WAVE_BUDGET), largest),
            Grouping::Transaction => (Some(TRANSACTION_BUDGET), FIRST_GUESS.min(largest)),
            Grouping::Batch => (None, largest),
        };
        Self {
            largest,
            budget,
            uncontended,
            changed_at: None,
            spell: QUIET_SPELL,
            has_grown: false,
            time_each: None,
        }
    }

    pub(super) fn get(&self) -> usize {
        let in_budget = match (self.budget, self.time_each) {
            (None, _) => usize::MAX,
            (Some(_), None) => 1,
            (Some(budget), Some(each)) => budget.div_duration_f64(each) as usize,
        };
        self.uncontended.min(in_budget).max(1)
    }

    pub(super) fn contended(&mut self, now: Instant) {
        self.uncontended = (self.get() / 2).max(1);
        self.changed_at = Some(now);
        if std::mem::take(&mut self.has_grown) {
            self.spell = (self.spell * 2).min(LONGEST_SPELL);
        }
    }

    /// Takes the time for each message of a group that met no contention.
    pub(super) fn went_through(&mut self, time_each: Duration, now: Instant) {
        let smoothed = |earlier: Duration| (earlier * 3 + time_each) / 4;
        self.time_each = Some(self.time_each.map_or(time_each, smoothed));
        if self.changed_at.is_none_or(|changed_at| now >= changed_at + self.spell) {
            if std::mem::replace(&mut self.has_grown, self.changed_at.is_some()) {
                self.spell = (self.spell / 2).max(QUIET_SPELL);
            }
            self.uncontended =
                self.uncontended.saturating_add(self.uncontended.div_ceil(2)).min(self.largest);
            self.changed_at = self.changed_at.and(Some(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(grouping: Grouping) -> GroupSize {
        GroupSize::new(Capacity { grouping, places: 16, largest_group: 256, follows_lanes: true })
    }

    #[test]
    fn the_size_halves_under_contention_and_grows_back_while_it_is_quiet() {
        let (start, mut size) = (Instant::now(), of(Grouping::Transaction));
        size.went_through(Duration::from_micros(10), start);
        size.contended(start);
        assert_eq!(size.get(), 12);
        size.went_through(Duration::from_micros(10), start + QUIET_SPELL / 2);
        assert_eq!(size.get(), 12);
        size.went_through(Duration::from_micros(10), start + QUIET_SPELL);
        assert_eq!(size.get(), 18);
        size.contended(start + QUIET_SPELL);
        size.went_through(Duration::from_micros(10), start + QUIET_SPELL * 2);
        assert_eq!(size.get(), 9, "after a growth that failed, the next waits longer");
    }

    #[test]
    fn slow_handlers_run_alone_unless_they_take_batches() {
        for (grouping, expected) in
            [(Grouping::Wave, 1), (Grouping::Transaction, 1), (Grouping::Batch, 256)]
        {
            let mut size = of(grouping);
            size.went_through(Duration::from_millis(50), Instant::now());
            assert_eq!(size.get(), expected);
        }
    }
}
