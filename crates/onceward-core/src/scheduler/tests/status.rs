//! What the scheduler tells an operator.

use std::time::Duration;

use super::{DOWN, Rig, capacity, failed, holding};
use crate::base::Outcome::*;
use crate::base::{Counts, Problem, Wait};

#[test]
fn each_outcome_moves_its_own_count() {
    let mut rig = holding("abcde", 9, 1);
    rig.next.is_old = true;
    rig.fill(0, "fg");
    rig.scheduler.ignored(3);
    rig.after(70);
    assert_eq!(rig.scheduler.in_flight(), 7);
    [Applied, Duplicate, Dropped, failed(1), LeaseLost]
        .into_iter()
        .for_each(|outcome| drop(rig.end(outcome)));
    let expected = Counts {
        applied: 1,
        duplicates: 1,
        retried: 1,
        parked: 0,
        dropped: 1,
        ignored: 3,
        lost_leases: 1,
        older_than_retention: 2,
    };
    assert_eq!(
        (rig.scheduler.counts(), rig.latencies),
        (expected, vec![Duration::from_millis(70)])
    );
}

#[test]
fn a_consumer_is_stalled_when_it_has_had_work_for_a_handlers_time_and_settled_none() {
    let mut rig = Rig::new(capacity(1, 1), |_| {});
    let is_stalled_in_time = |rig: &mut Rig| {
        rig.after(20_000);
        rig.fill(0, "a");
        rig.scheduler.set_paused(false, rig.now);
        assert_eq!(rig.until(|rig| rig.problems() == [Problem::Stalled]), 10_000);
    };
    rig.after(60_000);
    assert_eq!(rig.problems(), []);
    rig.fill(0, "a");
    is_stalled_in_time(&mut rig);
    rig.end(Applied);
    is_stalled_in_time(&mut rig);
    rig.scheduler.set_paused(true, rig.now);
    assert_eq!((rig.scheduler.is_paused(), rig.problems()), (true, vec![]));
    rig.scheduler.set_paused(false, rig.now);
    assert!(!rig.scheduler.is_paused());
    is_stalled_in_time(&mut rig);
}

#[test]
fn an_outage_is_not_reported_with_nothing_left_to_probe_with() {
    let mut rig = holding("a", 1, 1);
    rig.end(StoreDown);
    rig.revoke(0);
    assert_eq!(rig.problems(), []);
}

#[test]
fn the_oldest_message_of_each_stream_is_shown_with_its_age_and_its_attempts() {
    let mut rig = holding("ab", 2, 1);
    rig.after(40);
    rig.end_group(1, [Applied]);
    rig.fill(1, "c");
    rig.fill(0, "d");
    rig.end(failed(2));
    rig.after(10);
    let oldest = rig.scheduler.oldest(false, rig.now);
    assert!(
        oldest
            .iter()
            .map(|oldest| (oldest.age.as_millis(), oldest.attempts))
            .eq([(50, 2), (10, 0)])
    );
}

#[test]
fn the_oldest_message_is_found_wherever_the_queue_keeps_it() {
    let mut rig = holding("ab", 2, 1);
    rig.after(40);
    rig.end(Applied);
    rig.fill(0, "c");
    assert_eq!(rig.scheduler.oldest(false, rig.now)[0].age, Duration::from_millis(40));
}

#[test]
fn a_message_says_what_it_waits_for_before_its_first_run() {
    let mut rig = holding("a", 1, 1);
    rig.fill(1, "a");
    rig.admit(2, None, Some(0));
    rig.fill(3, "b");
    assert_eq!(rig.waits(), [Wait::Handler, Wait::Lane, Wait::Copy, Wait::Turn]);
    let stuck = rig.scheduler.oldest(true, rig.now).into_iter().map(|oldest| oldest.waits_for);
    assert!(stuck.eq([Wait::Store, Wait::Lane, Wait::Copy, Wait::Store]));
    rig.scheduler.set_paused(true, rig.now);
    assert_eq!(rig.waits()[3], Wait::Resume);
}

#[test]
fn a_message_says_what_it_waits_for_after_a_run() {
    for (outcomes, expected) in [
        (&[failed(1)][..], Wait::Retry),
        (&[failed(5)], Wait::DeadLetters),
        (&[Busy], Wait::Owner),
        (&[StoreDown], Wait::Store),
        (&[DOWN], Wait::Dependency),
        (&[failed(1), DOWN], Wait::Retry),
    ] {
        let mut rig = holding("ab", 2, 1);
        outcomes.iter().for_each(|outcome| drop(rig.end(outcome.clone())));
        assert_eq!(rig.waits(), [expected], "{outcomes:?}");
    }
}
