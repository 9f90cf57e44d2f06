//! The way into the waiting room.

use std::time::Duration;

use super::{DOWN, NOTHING, Rig, capacity, failed, failure};
use crate::base::Outcome::*;
use crate::base::{Entered, Problem, Stay, Step, Wait};

/// A second failure is tried again from the room, a minute later, and a third stops the lane.
fn with_room(places: usize) -> Rig {
    let mut rig = Rig::new(capacity(places, 1), |settings| {
        (settings.max_attempts, settings.retry_later) = (2, Some(vec![Duration::from_mins(1)]));
        settings.stop_lane_after_park = true;
    });
    rig.scheduler.use_room();
    rig
}

fn is_moving(rig: &Rig) -> bool {
    !rig.moving.is_empty()
}

#[test]
fn a_message_moves_with_its_followers_and_all_are_settled_only_once_the_room_has_them() {
    let mut rig = with_room(1).with("aaba");
    assert!(rig.groups[0][0].waiting_lane.is_some());
    rig.end(failed(2));
    assert!(
        matches!(rig.moving[0].stay, Stay::Retry(_, due) if due == rig.now + Duration::from_mins(1))
    );
    assert_eq!((rig.settled.len(), rig.waits()), (0, vec![Wait::WaitingRoom]));
    assert_eq!((rig.moved(Entered::Stored), &rig.settled), (vec![0, 1, 3], &vec![0, 1, 3]));
    rig.end(LaneWaits);
    assert_eq!(rig.scheduler.counts().duplicates, 0);
    assert_eq!((rig.moved(Entered::Duplicate), rig.scheduler.counts().duplicates), (vec![2], 1));
}

#[test]
fn one_write_has_at_most_five_hundred_followers_or_a_mebibyte_of_them() {
    for (bytes, followers) in [(4, 500), (1 << 18, 4), ((1 << 18) + 1, 3)] {
        let mut rig = with_room(1);
        rig.next.bytes = bytes;
        rig = rig.with(&"a".repeat(followers + 3));
        rig.end(LaneWaits);
        assert_eq!(rig.moving[0].messages.len(), 1 + followers);
    }
}

#[test]
fn an_unreadable_follower_stays_behind_to_be_parked() {
    let mut rig = with_room(1).with("aa");
    rig.admit(0, Some(b'a'.into()), None);
    rig.end(LaneWaits);
    assert_eq!((rig.moved(Entered::Stored), rig.parking.len()), (vec![0, 1], 1));
}

#[test]
fn a_copy_waits_for_a_message_whose_attempt_is_due_later_but_not_for_a_follower() {
    for (outcome, running) in [(failed(2), vec![]), (LaneWaits, vec![vec![1]])] {
        let mut rig = with_room(2).with("a");
        rig.admit(0, None, Some(0));
        assert_eq!(rig.end(outcome), running);
    }
}

#[test]
fn a_head_that_the_room_does_not_take_tries_again_alone_and_is_reported_until_it_is_in() {
    for (refusal, problem) in
        [(Entered::Full, Problem::WaitingRoomFull), (Entered::Failed, Problem::StoreDown)]
    {
        let mut rig = with_room(1).with("aa");
        rig.end(LaneWaits);
        assert!(!rig.moving[0].is_suspect);
        for (longest, moving) in [(100, vec![0, 1]), (200, vec![0]), (400, vec![0]), (800, vec![0])]
        {
            assert_eq!(rig.moved(refusal), moving);
            assert_eq!(rig.waits(), [Wait::WaitingRoom]);
            let wait = rig.until(is_moving);
            assert!((longest / 2..=longest).contains(&wait), "{wait} ms");
            assert_eq!(
                (rig.problems(), rig.moving[0].is_suspect),
                (vec![problem], refusal == Entered::Failed)
            );
        }
        rig.moved(Entered::Stored);
        assert_eq!((rig.problems(), rig.after(0)), (vec![], vec![vec![1]]));
    }
}

#[test]
fn an_attempt_that_falls_due_while_the_room_is_full_runs_in_place_and_on_time() {
    let mut rig = with_room(1).with("a");
    let due = rig.now + Duration::from_mins(1);
    rig.end(failed(2));
    while rig.groups.is_empty() {
        rig.moved(Entered::Full);
        rig.until(|rig| is_moving(rig) || !rig.groups.is_empty());
    }
    assert_eq!(rig.now, due);
    rig.after(250);
    assert!(!rig.problems().contains(&Problem::WaitingRoomFull));
}

#[test]
fn a_revoked_head_is_no_longer_reported() {
    let mut rig = with_room(1).with("a");
    rig.end(LaneWaits);
    rig.moved(Entered::Full);
    rig.revoke(0);
    rig.after(250);
    assert_eq!(rig.problems(), []);
}

#[test]
fn a_follower_whose_lane_has_left_the_room_runs_after_all() {
    let mut rig = with_room(1).with("aa");
    rig.end(LaneWaits);
    rig.moved(Entered::NoLane);
    assert_eq!((rig.after(0), rig.settled), (vec![vec![0]], vec![]));
}

#[test]
fn during_an_outage_nothing_moves_and_a_follower_runs_again_every_five_seconds() {
    let mut rig = with_room(2).with("ab");
    rig.end_group(1, [DOWN]);
    rig.end(LaneWaits);
    assert_eq!(rig.until(|rig| rig.waits() == [Wait::Dependency]), 4_750);
    assert!(!is_moving(&rig));
}

#[test]
fn an_outage_holds_a_move_back_only_while_there_is_something_to_probe_with() {
    let pause = Some(Duration::from_secs(10));
    let down = DependencyDown { is_shared: false, was_sent: true, outcome_unknown: false, pause };
    let dropped = DroppedInOutage { pause };
    // It is in flight, is ready, has reported the outage, or is not there.
    for (lanes, places, outage, moves) in [
        ("abc", 3, &dropped, false),
        ("abc", 2, &dropped, false),
        ("ab", 2, &down, false),
        ("ab", 2, &dropped, true),
    ] {
        let mut rig = with_room(places).with(lanes);
        rig.end(outage.clone());
        rig.end(failed(2));
        (0..30).for_each(|_| drop(rig.after(250)));
        assert_eq!(is_moving(&rig), moves, "{lanes} in {places} after {outage:?}");
        assert_eq!(rig.waits()[0] == Wait::WaitingRoom, matches!(outage, DroppedInOutage { .. }));
    }
}

#[test]
fn a_parked_head_moves_alone_during_an_outage_and_stays_marked_while_the_room_refuses_it() {
    let mut rig = with_room(2);
    rig.next.retention = Duration::from_mins(1);
    rig = rig.with("abb");
    rig.end(DOWN);
    rig.end(failed(3));
    rig.parked(true);
    rig.after(0);
    assert!(matches!(rig.moving[0].stay, Stay::Stop(_)));
    assert_eq!(
        (rig.moved(Entered::Full), rig.kept_parked, rig.settled),
        (vec![1], vec![1], vec![])
    );
}

#[test]
fn what_came_from_the_room_and_must_wait_again_stays_there() {
    let mut rig = with_room(1);
    rig.next.waited = Some((Step::Run, Some(failure(1))));
    rig = rig.with("aa");
    assert_eq!((rig.end(failed(2)), rig.waits()), (vec![], vec![]));
    assert_eq!((rig.postponed, rig.moving.len(), rig.settled), (vec![0], 0, vec![]));
}

#[test]
fn what_an_operator_has_given_up_is_parked_without_a_run() {
    let mut rig = with_room(1);
    rig.next.waited = Some((Step::Park, Some(failure(1))));
    rig = rig.with("a");
    assert_eq!(rig.after(0), NOTHING);
    assert_eq!(rig.parking[0].failure, failure(1));
}
