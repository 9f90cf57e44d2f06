//! When a message that reports an outage is itself at fault.

use std::time::Duration;

use tokio::time::Instant;

use super::{DOWN, holding};
use crate::base::Outcome::*;
use crate::scheduler::poison::{PoisonDetector, Suspicion};

/// One message, and what happens around it.
struct Case {
    detector: PoisonDetector,
    suspicion: Option<Box<Suspicion>>,
    now: Instant,
}

impl Case {
    fn new() -> Self {
        Self { detector: PoisonDetector::default(), suspicion: None, now: Instant::now() }
    }

    /// Returns whether it is believed.
    fn reports(&mut self, was_sent: bool) -> bool {
        self.detector.report(&mut self.suspicion, false, was_sent, self.now)
    }

    fn another_reports(&mut self) -> Option<Box<Suspicion>> {
        let mut other = None;
        self.detector.report(&mut other, false, true, self.now);
        other
    }

    fn others_succeed(&mut self, count: usize) {
        (0..count).for_each(|_| self.detector.succeeded(None, self.now));
    }

    /// Another reports an outage, and then succeeds.
    fn an_outage_proves_real(&mut self) {
        let other = self.another_reports();
        self.now += Duration::from_millis(1);
        self.detector.succeeded(other.as_deref(), self.now);
        self.detector.forget(other.as_deref());
    }

    fn is_poison_after(&mut self, seconds: u64) -> bool {
        self.now += Duration::from_secs(seconds);
        self.detector.is_poison(self.suspicion.as_ref().unwrap(), self.now)
    }
}

#[test]
fn a_message_is_at_fault_once_it_has_been_sent_and_failed_for_twenty_seconds_beside_a_success() {
    for was_sent in [true, false] {
        let mut case = Case::new();
        case.others_succeed(3);
        assert!(case.reports(was_sent));
        case.others_succeed(1);
        assert_eq!([19, 1].map(|seconds| case.is_poison_after(seconds)), [false, was_sent]);
    }
}

#[test]
fn it_takes_a_success_for_each_suspect_and_twenty_at_most() {
    for (suspects, witnesses) in [(1, 1), (3, 3), (50, 20)] {
        let mut case = Case::new();
        case.others_succeed(7);
        case.reports(true);
        (1..suspects).for_each(|_| drop(case.another_reports()));
        case.others_succeed(witnesses - 1);
        assert!(!case.is_poison_after(3_600));
        case.others_succeed(1);
        assert!(case.is_poison_after(0));
    }
}

#[test]
fn a_report_after_a_success_is_doubted_and_one_more_with_none_between_is_believed_unless_contradicted()
 {
    for (successes, is_believed) in [(1, true), (2, false)] {
        let mut case = Case::new();
        assert!(case.reports(true) && case.reports(true));
        case.another_reports();
        case.others_succeed(successes);
        assert_eq!([case.reports(true), case.reports(true)], [false, is_believed]);
    }
}

#[test]
fn a_report_that_a_neighbour_can_have_caused_puts_no_message_at_fault() {
    let mut case = Case::new();
    for _ in 0..40 {
        case.detector.report(&mut case.suspicion, true, true, case.now);
        case.others_succeed(5);
    }
    assert!(!case.is_poison_after(3_600));
}

#[test]
fn after_a_real_outage_the_case_begins_anew_and_waits_five_minutes() {
    for reports_again in [true, false] {
        let mut case = Case::new();
        case.reports(true);
        case.others_succeed(5);
        case.an_outage_proves_real();
        if reports_again {
            case.reports(true);
        }
        case.others_succeed(5);
        assert_eq!([299, 1].map(|seconds| case.is_poison_after(seconds)), [false, reports_again]);
    }
}

#[test]
fn where_outages_keep_coming_it_takes_thirty_failures_while_most_others_succeeded() {
    for (successes, was_sent, expected) in [(1, true, Some(30)), (0, true, None), (1, false, None)]
    {
        let mut case = Case::new();
        case.reports(true);
        let is_poison = |_: &u32| {
            case.an_outage_proves_real();
            case.others_succeed(successes);
            case.reports(was_sent);
            case.is_poison_after(1)
        };
        assert_eq!((1..100).find(is_poison), expected);
    }
}

#[test]
fn after_thirty_such_failures_it_is_never_believed_again() {
    let mut case = Case::new();
    case.reports(true);
    let is_doubted = |_: &u32| {
        case.an_outage_proves_real();
        case.others_succeed(1);
        case.reports(true);
        !case.reports(true)
    };
    assert_eq!((1..100).find(is_doubted), Some(30));
}

#[test]
fn neither_the_time_nor_the_successes_count_while_a_message_cannot_be_sent() {
    for successes_afterwards in [0, 1] {
        let mut case = Case::new();
        case.others_succeed(3);
        case.reports(true);
        case.is_poison_after(5);
        case.reports(true);
        for _ in 0..2 {
            case.others_succeed(4);
            case.is_poison_after(7);
            case.reports(false);
        }
        case.others_succeed(successes_afterwards);
        assert_eq!(
            [14, 1].map(|seconds| case.is_poison_after(seconds)),
            [false, successes_afterwards > 0]
        );
    }
}

#[test]
fn the_scheduler_blames_no_message_for_a_shared_or_an_unsent_call_nor_a_probe() {
    let report = |is_shared, was_sent| DependencyDown {
        is_shared,
        was_sent,
        outcome_unknown: false,
        pause: None,
    };
    for (outcome, is_probe, is_poison) in [
        (DOWN, false, true),
        (DOWN, true, false),
        (report(true, true), false, false),
        (report(false, false), false, false),
    ] {
        let mut rig = holding("ab", 2, 1);
        rig.end(outcome.clone());
        rig.end(Applied);
        rig.until_it_runs();
        rig.end(Busy);
        rig = rig.with("b");
        rig.end(Applied);
        rig.after(20_000);
        rig.end(if is_probe { StoreDown } else { NotRun });
        rig.until_it_runs();
        assert_eq!(rig.groups[0][0].is_poison, is_poison, "{outcome:?}");
    }
}
