//! Whether transactions run side by side, or one at a time.
//!
//! Groups whose handlers share rows must shrink to run side by side. One large group at a time meets no
//! lock, but is slow if its handlers wait. Only trying tells which is faster.

use std::time::Duration;

use tokio::time::Instant;

/// How long a rate is measured, and how long one group may keep all others waiting.
const WINDOW: Duration = Duration::from_millis(200);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(32);
/// One at a time must be this much faster to be chosen.
const MARGIN: f64 = 1.15;

#[derive(Debug)]
pub(super) struct Width {
    is_narrow: bool,
    /// During a trial, the rate of the other width.
    to_beat: Option<f64>,
    /// The window starts once the groups from before a narrowing have ended.
    is_settling: bool,
    window_start: Instant,
    finished: usize,
    is_contended: bool,
    last_ending: Instant,
    next_trial: Instant,
    pause: Duration,
}

impl Width {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            is_narrow: false,
            to_beat: None,
            is_settling: false,
            window_start: now,
            finished: 0,
            is_contended: false,
            last_ending: now,
            next_trial: now,
            pause: FIRST_PAUSE,
        }
    }

    pub(super) fn is_narrow(&self) -> bool {
        self.is_narrow
    }

    /// Whether a group that ends now has run by itself.
    pub(super) fn ran_narrow(&self) -> bool {
        self.is_narrow && !self.is_settling
    }

    pub(super) fn group_ended(
        &mut self,
        finished: usize,
        is_contended: bool,
        still_running: usize,
        now: Instant,
    ) {
        self.last_ending = now;
        if self.is_settling {
            self.is_settling = still_running > 0;
            self.window_start = now;
            return;
        }
        self.finished += finished;
        self.is_contended |= is_contended;
        let elapsed = now - self.window_start;
        if elapsed < WINDOW {
            return;
        }
        let rate = self.finished as f64 / elapsed.as_secs_f64();
        let mut is_narrow = self.is_narrow;
        if let Some(other) = self.to_beat.take() {
            is_narrow = if self.is_narrow { rate > other * MARGIN } else { other > rate * MARGIN };
            self.end_trial(is_narrow == self.is_narrow, now);
        } else if now >= self.next_trial && (self.is_narrow || self.is_contended) {
            (self.to_beat, is_narrow) = (Some(rate), !self.is_narrow);
        }
        self.start_window(is_narrow, still_running, now);
    }

    /// A handler that hangs must not hold up the rest.
    pub(super) fn widen_if_stuck(&mut self, now: Instant) {
        if self.is_narrow && now > self.last_ending + WINDOW * 2 {
            self.to_beat = None;
            self.end_trial(false, now);
            self.start_window(false, 0, now);
        }
    }

    fn end_trial(&mut self, has_won: bool, now: Instant) {
        self.pause = if has_won { FIRST_PAUSE } else { (self.pause * 2).min(LONGEST_PAUSE) };
        self.next_trial = now + self.pause;
    }

    fn start_window(&mut self, is_narrow: bool, still_running: usize, now: Instant) {
        self.is_settling = is_narrow && still_running > 0;
        (self.is_narrow, self.window_start, self.finished, self.is_contended) =
            (is_narrow, now, 0, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(50);

    /// Runs for a minute at these rates, and returns the share of it that was narrow.
    fn narrow_share(wide: usize, narrow: usize, is_contended: bool) -> f64 {
        let start = Instant::now();
        let mut width = Width::new(start);
        let is_narrow_after = |step: &u32| {
            let finished = if width.is_narrow() { narrow } else { wide };
            width.group_ended(
                finished,
                is_contended && !width.is_narrow(),
                0,
                start + STEP * *step,
            );
            width.is_narrow()
        };
        (1..=1_200).filter(is_narrow_after).count() as f64 / 1_200.0
    }

    #[test]
    fn under_contention_the_faster_width_gets_nearly_all_the_time() {
        assert!(narrow_share(100, 500, true) > 0.97);
        assert!(narrow_share(500, 100, true) < 0.03);
        assert!(narrow_share(100, 100, true) < 0.03);
        assert_eq!(narrow_share(100, 500, false), 0.0);
    }

    #[test]
    fn a_group_that_does_not_end_lets_others_start() {
        let start = Instant::now();
        let mut width = Width::new(start);
        width.group_ended(0, true, 0, start + WINDOW);
        assert!(width.is_narrow());
        width.widen_if_stuck(start + WINDOW * 4);
        assert!(!width.is_narrow());
    }
}
