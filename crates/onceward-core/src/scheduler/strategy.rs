//! Chooses how transactions share the database, once their groups collide.
//!
//! Many small groups, a few large ones in turn, and a commit for each message are all ways to go. Which is
//! fastest depends on the rows, the handler and the network, so each gets a short trial now and then.

use std::time::Duration;

use tokio::time::Instant;

use super::group_size::{GroupSize, Sample};
use crate::base::{Capacity, Commits, Grouping};

/// How long a strategy is measured before it is compared.
const TRIAL: Duration = Duration::from_millis(100);
/// A strategy must be this much faster to take over.
const MARGIN: f64 = 1.05;
/// The share of throughput that the trials of a slower strategy may cost in the long run.
const TRIAL_COST: f64 = 0.01;
/// One trial can be unlucky, so the next comes soon, and each further one four times later.
const FIRST_REST: Duration = Duration::from_secs(3);
/// The handler time of one group. Within a trial, several must end.
const LONGEST_TURN: Duration = Duration::from_millis(40);
const LONGEST_CHAIN: Duration = Duration::from_millis(80);
/// Its commits take time too.
const CHAIN_MESSAGES: usize = 32;
/// If no group of a narrow strategy ends for this long, one is stuck, and must not hold up the rest.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Debug)]
struct Strategy {
    commits: Commits,
    places: usize,
    size: GroupSize,
    /// Over its recent groups.
    finished: f64,
    seconds: f64,
    rest: Duration,
    next_trial: Instant,
}

impl Strategy {
    /// By Little's law, so that a group counts whole, whenever it began.
    fn rate(&self) -> f64 {
        self.places as f64 * self.finished / self.seconds.max(f64::MIN_POSITIVE)
    }

    fn measured_for(&self) -> Duration {
        Duration::from_secs_f64(self.seconds / self.places as f64)
    }
}

#[derive(Debug)]
pub(super) struct Strategies {
    /// The first is the one to start with, and the only one outside shared transactions.
    all: Vec<Strategy>,
    current: usize,
    /// During a trial: the one to beat.
    incumbent: Option<usize>,
    changed_at: Instant,
    measures_from: Instant,
    /// Set until a narrow strategy's groups have ended, whose locks every new group would meet.
    is_widening: bool,
    last_end: Instant,
    /// The time of a handler that waits for no lock and no core, as near as can be told.
    quickest: Option<Duration>,
}

impl Strategies {
    pub(super) fn new(capacity: Capacity, now: Instant) -> Self {
        let Capacity { grouping, places, max_group_size, abilities, .. } = capacity;
        let mut ways = vec![(Commits::Together, places, GroupSize::new(capacity))];
        if grouping == Grouping::Transaction && places > 1 && max_group_size > 1 {
            // With turns, one transaction begins or commits while the other runs its handlers.
            let (narrow, few) =
                if abilities.takes_turns { (Commits::InTurn, 2) } else { (Commits::Together, 1) };
            ways.push((narrow, few, GroupSize::without_collisions(capacity, LONGEST_TURN)));
            let short = Capacity { max_group_size: max_group_size.min(CHAIN_MESSAGES), ..capacity };
            ways.push((
                Commits::Chained,
                places,
                GroupSize::without_collisions(short, LONGEST_CHAIN),
            ));
        }
        let strategy = |(commits, places, size)| Strategy {
            commits,
            places,
            size,
            finished: 0.0,
            seconds: 0.0,
            rest: FIRST_REST,
            next_trial: now,
        };
        Self {
            all: ways.into_iter().map(strategy).collect(),
            current: 0,
            incumbent: None,
            changed_at: now,
            measures_from: now,
            is_widening: false,
            last_end: now,
            quickest: None,
        }
    }

    pub(super) fn places(&self) -> usize {
        if self.is_widening { 0 } else { self.all[self.current].places }
    }

    pub(super) fn commits(&self) -> Commits {
        self.all[self.current].commits
    }

    pub(super) fn group_size(&self) -> usize {
        self.all[self.current].size.get()
    }

    pub(super) fn saves_every(&self, size: usize) -> Option<usize> {
        self.all[self.current].size.saves_every(size).filter(|_| self.commits() != Commits::Chained)
    }

    /// Whether the first strategy's groups have been too small for some time.
    pub(super) fn has_tried_others(&self) -> bool {
        self.all.iter().skip(1).any(|other| other.seconds > 0.0)
    }

    /// Leaves out of the measurement what has started so far.
    pub(super) fn measure_after(&mut self, now: Instant) {
        self.measures_from = now + Duration::from_nanos(1);
    }

    /// `others` is how many groups are still in flight. Only a backlog shows what a strategy can do.
    pub(super) fn ended(&mut self, sample: Sample, others: usize, has_backlog: bool, now: Instant) {
        self.last_end = now;
        if let Some(time) = sample.handler_time() {
            // It drifts up, since handlers can become slower.
            let drift = |known: Duration| known + known / 256 + Duration::from_micros(1);
            self.quickest = Some(self.quickest.map_or(time, |known| time.min(drift(known))));
        }
        if self.is_widening || sample.took > now - self.changed_at {
            self.is_widening &= others > 0;
            return;
        }
        let strategy = &mut self.all[self.current];
        strategy.size.ended(&sample, now);
        if now < self.measures_from + sample.took {
            return;
        }
        if strategy.measured_for() > 3 * TRIAL {
            (strategy.finished, strategy.seconds) =
                (strategy.finished / 2.0, strategy.seconds / 2.0);
        }
        strategy.finished += sample.finished as f64;
        strategy.seconds += sample.took.as_secs_f64();
        if strategy.measured_for() >= TRIAL && has_backlog {
            match self.incumbent.take() {
                Some(incumbent) => self.end_trial(incumbent, others > 0, now),
                None => self.begin_trial(others > 0, now),
            }
        }
    }

    /// Gives up a narrow strategy whose groups do not end.
    pub(super) fn watch(&mut self, groups_in_flight: usize, now: Instant) {
        if groups_in_flight == 0 {
            self.last_end = now;
        } else if now - self.last_end >= PATIENCE && self.places() < self.all[0].places {
            self.all[self.current].next_trial = now + TRIAL.div_f64(TRIAL_COST);
            self.incumbent = None;
            self.change_to(0, false, now);
        }
    }

    fn begin_trial(&mut self, has_groups: bool, now: Instant) {
        let collides = self.current > 0 || self.all[0].size.is_held_down();
        let Some(quickest) = self.quickest.filter(|_| collides) else { return };
        let to_beat = self.all[self.current].rate();
        let is_worth_a_trial = |(place, strategy): &(usize, &Strategy)| {
            let at_best = match strategy.commits {
                // It only saves round trips, and groups that hold up save more.
                Commits::Chained if self.all[0].size.get() > 3 => 0.0,
                Commits::Chained => 1.5 * self.all[0].rate(),
                Commits::InTurn => quickest.as_secs_f64().recip(),
                Commits::Together => strategy.places as f64 / quickest.as_secs_f64(),
            };
            let is_due = now >= strategy.next_trial || strategy.rate() > 2.0 * to_beat;
            *place != self.current && is_due && at_best > to_beat * MARGIN
        };
        if let Some((challenger, _)) = self.all.iter().enumerate().find(is_worth_a_trial) {
            // Side by side, handlers also wait for cores.
            let is_narrow = self.all[challenger].places < self.all[0].places;
            let side_by_side = self.all[0].size.time_each.filter(|_| !is_narrow);
            self.all[challenger].size.time_each = side_by_side.max(Some(quickest));
            self.incumbent = Some(self.current);
            self.change_to(challenger, has_groups, now);
        }
    }

    fn end_trial(&mut self, incumbent: usize, has_groups: bool, now: Instant) {
        let [rate, to_beat] = [self.current, incumbent].map(|place| self.all[place].rate());
        tracing::debug!(
            tried = ?self.commits(), rate, beside = ?self.all[incumbent].commits, its_rate = to_beat,
            "a way to commit had its trial"
        );
        let (winner, loser) = if rate > to_beat * MARGIN {
            (self.current, incumbent)
        } else {
            (incumbent, self.current)
        };
        let loss = 1.0 - rate.min(to_beat) / rate.max(to_beat).max(f64::MIN_POSITIVE);
        let longest = TRIAL.mul_f64(loss / TRIAL_COST).max(FIRST_REST);
        let rest = self.all[loser].rest.min(longest);
        (self.all[loser].next_trial, self.all[loser].rest) = (now + rest, rest * 4);
        self.all[winner].rest = FIRST_REST;
        if winner != self.current {
            self.change_to(winner, has_groups, now);
        }
    }

    fn change_to(&mut self, place: usize, has_groups: bool, now: Instant) {
        self.is_widening = has_groups && self.all[place].places > self.all[self.current].places;
        (self.current, self.changed_at) = (place, now);
        (self.all[place].finished, self.all[place].seconds) = (0.0, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Abilities;

    const CAPACITY: Capacity = Capacity {
        grouping: Grouping::Transaction,
        places: 16,
        max_group_size: 256,
        follows_lanes: true,
        abilities: Abilities { takes_turns: true, has_savepoints: true },
    };

    /// Ends groups for a minute, in a world where groups of two or more collide and each way has this rate.
    /// Returns the share of the messages that each way had.
    fn shares(
        handler: Duration,
        collides: bool,
        [together, in_turn, chained]: [f64; 3],
    ) -> [f64; 3] {
        let (start, mut counts) = (Instant::now(), [0.0; 3]);
        let (mut strategies, mut now) = (Strategies::new(CAPACITY, start), start);
        while now < start + Duration::from_mins(1) {
            let (way, size, places) =
                (strategies.current, strategies.group_size(), strategies.places());
            let took =
                Duration::from_secs_f64((size * places) as f64 / [together, in_turn, chained][way]);
            let is_contended = collides && way == 0 && size > 1;
            let (finished, time_each) =
                if is_contended { (0, None) } else { (size, Some(handler)) };
            now += took;
            for others in (0..places).rev() {
                let sample = Sample {
                    size,
                    finished,
                    applied: finished,
                    took,
                    time_each,
                    is_contended,
                    failures: 0,
                };
                strategies.ended(sample, others, true, now);
                counts[way] += finished as f64;
            }
        }
        counts.map(|count| count / counts.iter().sum::<f64>())
    }

    #[test]
    fn the_fastest_way_gets_nearly_all_and_without_collisions_no_other_is_tried() {
        let (quick, slow) = (Duration::from_micros(100), Duration::from_millis(3));
        assert_eq!(shares(quick, false, [9_000.0, 7_000.0, 4_000.0]), [1.0, 0.0, 0.0]);
        assert!(shares(quick, true, [2_500.0, 7_000.0, 3_000.0])[1] > 0.97);
        assert!(shares(quick, true, [6_000.0, 3_000.0, 3_000.0])[0] > 0.95);
        let [_, in_turn, chained] = shares(slow, true, [2_000.0, 300.0, 3_000.0]);
        assert!(in_turn < 0.01 && chained > 0.95, "{in_turn} {chained}");
    }

    #[test]
    fn duplicates_do_not_make_the_handler_look_quick() {
        let (now, took) = (Instant::now(), Duration::from_millis(10));
        let mut strategies = Strategies::new(CAPACITY, now);
        for (applied, time_each, quickest) in
            [(0, Duration::ZERO, None), (2, took / 100, Some(took / 2))]
        {
            let time_each = Some(time_each);
            let sample = Sample {
                size: 100,
                finished: 100,
                applied,
                took,
                time_each,
                is_contended: false,
                failures: 0,
            };
            strategies.ended(sample, 0, true, now + took);
            assert_eq!(strategies.quickest, quickest);
        }
    }

    fn one_message(took: Duration) -> Sample {
        Sample {
            size: 1,
            finished: 1,
            applied: 1,
            took,
            time_each: Some(took),
            is_contended: false,
            failures: 0,
        }
    }

    #[test]
    fn a_wider_way_starts_only_when_the_narrow_ones_groups_have_ended() {
        let (now, took) = (Instant::now(), Duration::from_millis(1));
        let mut strategies = Strategies::new(CAPACITY, now);
        for (way, has_groups, places) in
            [(2, true, 16), (1, true, 2), (0, false, 16), (1, false, 2), (0, true, 0)]
        {
            strategies.change_to(way, has_groups, now);
            assert_eq!(strategies.places(), places, "way {way}");
        }
        for (others, places) in [(1, 0), (0, 16)] {
            strategies.ended(one_message(took), others, true, now + took);
            assert_eq!(strategies.places(), places);
        }
    }

    #[test]
    fn a_group_that_began_before_the_measurement_is_left_out_of_it() {
        let (now, took) = (Instant::now(), Duration::from_millis(1));
        let mut strategies = Strategies::new(CAPACITY, now);
        strategies.measure_after(now);
        for (end, counted) in [(now + took, 0), (now + 2 * took, 1)] {
            strategies.ended(one_message(took), 0, true, end);
            assert_eq!(strategies.all[0].finished as usize, counted);
        }
    }

    #[test]
    fn a_group_that_hangs_in_its_turn_does_not_hold_up_the_rest() {
        let now = Instant::now();
        let mut strategies = Strategies::new(CAPACITY, now);
        strategies.change_to(1, false, now);
        strategies.watch(2, now + PATIENCE / 2);
        assert_eq!((strategies.places(), strategies.commits()), (2, Commits::InTurn));
        strategies.watch(2, now + PATIENCE);
        assert_eq!((strategies.places(), strategies.commits()), (16, Commits::Together));
    }
}
