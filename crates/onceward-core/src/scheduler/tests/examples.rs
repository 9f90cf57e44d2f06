//! The scheduler's specification, by example.

use super::{DOWN, NOTHING, Rig, capacity, failed, holding};
use crate::base::Outcome::*;
use crate::base::{Failure, Isolation, Problem, Reason, Receipt, Redelivery};

#[test]
fn lanes_run_side_by_side_within_the_places_and_each_in_order() {
    let mut rig = holding("aabc", 2, 1);
    assert_eq!(rig.after(0), [[0], [2]]);
    assert_eq!(rig.end(Applied), [[2], [1]]);
    assert_eq!(rig.end(Duplicate), [[1], [3]]);
    assert_eq!(rig.settled, [0, 2]);
}

#[test]
fn streams_take_turns_and_a_copy_waits_for_the_first_of_its_key() {
    let mut rig = Rig::new(capacity(9, 1), |_| {});
    for (stream, id) in [(0, 7), (0, 8), (1, 9), (1, 7)] {
        rig.admit(stream, None, Some(id));
    }
    assert_eq!(rig.after(0), [[0], [2], [1]]);
    assert_eq!(rig.end(Applied), [[2], [1], [3]]);
}

#[test]
fn a_group_takes_the_heads_and_then_their_followers_and_is_halved_when_it_fails() {
    let mut rig = holding("aaab", 1, 4);
    assert_eq!(rig.after(0), [[0, 3, 1, 2]]);
    assert_eq!(rig.end(GroupFailed), [[0, 3]]);
    assert_eq!(rig.end(GroupFailed), [[0]]);
    assert_eq!((rig.settled.len(), rig.scheduler.counts().retried), (0, 0));
}

#[test]
fn a_backlog_is_watched_for_crashes_in_small_groups_that_grow_with_each_duplicate() {
    let mut rig = Rig::new(capacity(1, 100), |_| {});
    rig.scheduler.counts.applied = 1_000;
    rig.next.redelivery = Redelivery::Possibly;
    (0..250).for_each(|id| rig.admit(0, None, Some(id)));
    rig.after(0);
    let watched_of_all = |outcome| {
        let watched = rig.groups[0].iter().filter(|job| job.counts_crashes).count();
        let size = rig.groups[0].len();
        rig.end(outcome);
        (watched, size)
    };
    let groups = [Duplicate, Duplicate, Applied, Applied].map(watched_of_all);
    assert_eq!(groups, [(16, 16), (32, 32), (64, 64), (0, 100)]);
}

#[test]
fn a_failure_holds_its_lane_through_the_backoff_and_runs_again_alone() {
    let mut rig = holding("a", 1, 4);
    rig.admit(0, Some(b'a'.into()), Some(1));
    assert_eq!(rig.end(failed(1)), NOTHING);
    assert_eq!(rig.after(99), NOTHING);
    assert_eq!((rig.after(101), rig.groups[0][0].attempts), (vec![vec![0]], 1));
}

#[test]
fn after_its_last_attempt_a_message_is_settled_only_once_its_dead_letter_is_stored() {
    let mut rig = holding("aa", 1, 1);
    assert_eq!(rig.end(failed(5)), NOTHING);
    rig.parked(false);
    assert_eq!((rig.after(100), rig.settled.len()), (vec![], 0));
    assert_eq!(rig.problems(), [Problem::DeadLettersDown]);
    rig.parked(true);
    assert_eq!((rig.after(0), rig.settled), (vec![vec![1]], vec![0]));
}

#[test]
fn a_follower_that_escaped_its_transaction_is_parked_in_its_turn_and_never_runs_again() {
    let mut rig = holding("aaa", 1, 4);
    rig.end_group(0, [GroupFailed, Escaped(Failure::new(Reason::Failed, "COMMIT")), GroupFailed]);
    assert_eq!((rig.after(0), rig.parking.len()), (vec![vec![0]], 0));
    assert_eq!(rig.end(Applied), NOTHING);
    rig.parked(true);
    assert_eq!((rig.after(0), rig.settled), (vec![vec![2]], vec![0, 1]));
}

#[test]
fn a_revoked_stream_drops_what_is_queued_and_stops_once_what_is_in_flight_has_ended() {
    let mut rig = holding("aab", 2, 1);
    rig.revoke(0);
    assert_eq!((rig.end(Applied), rig.stopped.len()), (vec![vec![2]], 0));
    assert_eq!(rig.end(failed(1)), NOTHING);
    assert_eq!((rig.settled, rig.stopped, rig.scheduler.held()), (vec![0], vec![0], 0));
}

#[test]
fn a_lost_delivery_is_dropped_unless_it_runs_or_its_lane_would_lose_its_order() {
    let mut rig = holding("abbccd", 1, 1);
    rig.scheduler.lose(0, &[0, 1, 3, 4].map(|position| Receipt { stream: 0, position }));
    while rig.end(Applied) != NOTHING {}
    assert_eq!((rig.settled, rig.scheduler.held()), (vec![0, 1, 2, 5], 0));
}

#[test]
fn an_open_breaker_lets_one_probe_through_and_only_a_probe_closes_it() {
    for outage in [StoreDown, DOWN] {
        let mut rig = holding("abcd", 2, 1);
        assert_eq!(rig.end(outage), [[1]]);
        assert_eq!(rig.end(Applied), NOTHING);
        assert_eq!(rig.after(200).len(), 1);
        assert_eq!(rig.end(Applied).len(), 2);
    }
}

#[test]
fn a_message_that_reports_an_outage_while_others_succeed_becomes_poison() {
    let mut rig = holding("ab", 1, 1);
    rig.end(DOWN);
    assert_eq!(rig.after(200), [[1]]);
    rig.end(Applied);
    for (millis, is_poison) in [(10_000, false), (10_000, true)] {
        rig.end(DOWN);
        assert_eq!(rig.problems(), [], "its report is not believed");
        assert_eq!((rig.after(millis).len(), rig.groups[0][0].is_poison), (1, is_poison));
    }
}

#[test]
fn a_suspect_of_crashes_waits_until_nothing_is_in_flight_and_runs_with_nothing_beside_it() {
    let mut rig = holding("abc", 2, 1);
    assert_eq!(rig.end(Suspected(Isolation::Consumer)), [[1]]);
    assert_eq!(rig.end(Applied), [[0]]);
    assert_eq!(rig.end(Applied), [[2]]);
}

#[test]
fn suspects_of_crashes_that_keep_reporting_an_outage_leave_room_for_other_streams() {
    let mut rig = Rig::new(capacity(3, 1), |settings| settings.buffer.messages = 6);
    (0..3).for_each(|id| rig.admit(id, None, Some(id)));
    rig.after(0);
    assert!(rig.scheduler.room(0).is_empty());
    for _ in 0..1_000 {
        while !rig.groups.is_empty() {
            let is_isolated = rig.groups[0][0].isolation.is_some();
            rig.end(if is_isolated { DOWN } else { Suspected(Isolation::Consumer) });
        }
        rig.after(100);
    }
    assert!(!rig.scheduler.room(0).is_empty());
}

#[test]
fn a_message_that_reported_an_outage_gets_a_turn_among_endless_duplicates() {
    let mut rig = holding("a", 1, 1);
    rig.end(DOWN);
    let has_its_turn = |id| {
        rig.admit(0, None, Some(id));
        let is_running = rig.after(200) == [[0]];
        if !rig.groups.is_empty() {
            rig.end_group(0, [Duplicate]);
        }
        is_running
    };
    assert!((1..100).any(has_its_turn));
}

#[test]
fn messages_with_one_affinity_key_share_a_group_or_follow_each_other_unless_one_hangs() {
    let mut rig = Rig::new(capacity(9, 2), |_| {});
    rig.next.affinity = Some(1);
    for id in 0..5 {
        rig.admit(0, None, Some(id));
    }
    assert_eq!(rig.after(0), [[0, 1]]);
    rig.next.affinity = Some(2);
    rig.admit(0, None, Some(5));
    assert_eq!(rig.after(0), [vec![0, 1], vec![5]]);
    assert_eq!(rig.end(Applied), [vec![5], vec![2, 3]]);
    assert_eq!(rig.after(500), [vec![5], vec![2, 3]]);
    assert_eq!(rig.after(1_000), [vec![5], vec![2, 3], vec![4]]);
}

#[test]
fn a_source_delivers_until_enough_could_start_and_then_only_what_must_wait() {
    let mut rig = Rig::new(capacity(1, 1), |settings| settings.deduplicates = false);
    (0..2_000).for_each(|_| rig.admit(0, Some(0), Some(0)));
    assert!(!rig.scheduler.room(0).is_empty());
    (0..511).for_each(|_| rig.admit(0, None, Some(0)));
    assert!(rig.scheduler.room(0).is_empty() && !rig.scheduler.room(1).is_empty());
    rig.after(0);
    assert!(!rig.scheduler.room(0).is_empty());
}

#[test]
fn under_a_rate_limit_few_messages_gather_behind_a_store_that_stalls() {
    for rates in [[Some(10.0), None], [None, Some(10.0)]] {
        let mut rig =
            Rig::new(capacity(100, 1), |settings| [settings.rate, settings.rate_by_key] = rates);
        (0..100).for_each(|id| rig.admit(0, None, Some(id)));
        (0..50).for_each(|_| drop(rig.after(100)));
        assert_eq!(rig.after(100), [[0], [1]]);
        *crate::base::lock(&rig.groups[0][0].arrival.allowance) = None;
        assert_eq!(rig.after(5), [[0], [1], [2]], "a call of the handler makes way for the next");
    }
}
