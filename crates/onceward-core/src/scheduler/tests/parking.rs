//! The way into the dead-letter queue, and lanes that stop behind it.

use std::time::Duration;

use super::{NOTHING, Rig, capacity, failed, holding};
use crate::base::Outcome::{self, *};
use crate::base::{Failure, Problem, Reason, Wait};

fn stopping(places: usize) -> Rig {
    let mut rig = Rig::new(capacity(places, 1), |settings| settings.stop_lane_after_park = true);
    rig.next.retention = Duration::from_secs(20);
    rig
}

fn refused(reason: Reason) -> Outcome {
    Refused(Failure::new(reason, "no"))
}

fn copy_of_parked() -> Outcome {
    CopyOfParked(Failure::new(Reason::CopyOfParked, "no"))
}

#[test]
fn the_store_marks_a_message_as_parked_unless_that_would_keep_a_good_copy_from_running() {
    for (outcome, is_marked) in [
        (failed(5), true),
        (refused(Reason::Undecodable), false),
        (refused(Reason::Conflict), false),
        (copy_of_parked(), false),
    ] {
        let mut rig = holding("a", 1, 1);
        rig.end(outcome.clone());
        assert_eq!(rig.parking[0].mark, is_marked, "{outcome:?}");
    }
    let mut rig = stopping(1).with("a");
    rig.end(refused(Reason::Undecodable));
    assert!(rig.parking[0].mark, "its lane waits for that record to change");
}

#[test]
fn a_dead_letter_that_was_not_stored_is_sent_again_ever_more_slowly() {
    let mut rig = holding("a", 1, 1);
    rig.end(failed(5));
    assert_eq!(rig.problems(), []);
    for longest in [100, 200, 400] {
        rig.parked(false);
        let wait = rig.until(|rig| !rig.parking.is_empty());
        assert!((longest / 2..=longest).contains(&wait), "{wait} ms");
        assert_eq!((rig.waits(), rig.scheduler.counts().parked), (vec![Wait::DeadLetters], 0));
    }
    rig.parked(true);
    assert_eq!((rig.problems(), rig.scheduler.counts().parked), (vec![], 1));
}

#[test]
fn the_dead_letter_queue_is_not_reported_as_down_for_a_message_that_was_revoked() {
    let mut rig = holding("a", 1, 1);
    rig.end(failed(5));
    rig.parked(false);
    assert_eq!(rig.problems(), [Problem::DeadLettersDown]);
    rig.revoke(0);
    assert_eq!(rig.problems(), []);
}

#[test]
fn a_lane_stops_only_behind_a_message_that_a_replay_can_finish() {
    for (lane, id, reason, stops) in [
        (Some(0), Some(0), Reason::Failed, true),
        (None, Some(0), Reason::Failed, false),
        (Some(0), None, Reason::NoId, false),
        (Some(0), Some(0), Reason::Conflict, false),
    ] {
        let mut rig = stopping(1);
        rig.admit(0, lane, id);
        if rig.after(0) != NOTHING {
            rig.end(refused(reason));
        }
        rig.parked(true);
        assert_eq!(rig.scheduler.held(), usize::from(stops), "{lane:?} {id:?} {reason}");
    }
}

#[test]
fn a_stopped_lane_asks_every_second_and_renews_its_mark_until_the_replay_is_done() {
    let mut rig = Rig::new(capacity(1, 4), |settings| settings.stop_lane_after_park = true);
    rig.next.retention = Duration::from_secs(20);
    rig = rig.with("a").with("a");
    rig.end(failed(5));
    rig.parked(true);
    for second in 1..=11 {
        assert_eq!((rig.until_it_runs(), rig.after(0)), (1_000, vec![vec![0]]));
        rig.end(copy_of_parked());
        assert_eq!((rig.kept_parked.len(), rig.parking.len()), (second / 5, 0));
        assert_eq!(rig.waits(), [Wait::Replay]);
    }
    rig.until_it_runs();
    assert_eq!((rig.end(Duplicate), rig.settled), (vec![vec![1]], vec![0]));
}

#[test]
fn a_lane_that_is_found_stopped_after_a_restart_renews_its_mark_at_once_and_lets_the_replay_in() {
    let mut rig = stopping(2).with("a");
    rig.admit(0, None, Some(0));
    assert_eq!((rig.end(copy_of_parked()), rig.kept_parked), (vec![vec![1]], vec![0]));
}
