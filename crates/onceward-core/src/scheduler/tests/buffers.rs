//! How much a source may deliver, and which streams pause.

use std::time::Duration;

use super::{DOWN, Rig, capacity, failed};
use crate::base::Outcome::*;
use crate::base::{Failure, Isolation, Load, Reason};
use crate::contracts::source::Room;

/// Its buffer takes 64 messages of 100 bytes.
fn small(places: usize) -> Rig {
    Rig::new(capacity(places, 1), |settings| {
        settings.buffer = Load { messages: 64, bytes: 6_400 };
        settings.stop_lane_after_park = true;
    })
}

#[test]
fn each_source_may_fill_half_of_its_own_buffer() {
    let rig = small(1).with("aaa");
    assert_eq!(
        [0, 1].map(|source| rig.scheduler.room(source)),
        [Room::new(29, 3_188), Room::new(32, 3_200)]
    );
}

#[test]
fn the_fullest_stream_pauses_when_places_stay_empty_and_resumes_at_a_quarter() {
    let mut rig = small(9);
    rig.fill(0, &"a".repeat(20));
    rig.fill(1, &"b".repeat(11));
    rig.after(0);
    rig.after(250);
    assert_eq!(rig.pauses, [], "there is still room");
    rig.fill(1, "b");
    assert_eq!((rig.until(|rig| !rig.pauses.is_empty()), &rig.pauses), (250, &vec![(0, true)]));
    assert_eq!(rig.scheduler.room(0), Room::new(22 - 12, 3_160 - 48));
    while rig.pauses.len() == 1 {
        let place = rig.groups.iter().position(|jobs| jobs[0].arrival.delivery.receipt.stream == 0);
        rig.end_group(place.unwrap(), [Applied]);
        rig.after(0);
        rig.after(250);
    }
    assert_eq!((rig.pauses, rig.settled.len()), (vec![(0, true), (0, false)], 15));
}

#[test]
fn the_fullest_stream_is_the_one_with_the_largest_share_of_the_messages_or_of_the_bytes() {
    for (messages, bytes_each, fullest) in [(10, 100, 1), (31, 4, 0)] {
        let mut rig = small(9);
        rig.next.bytes = bytes_each;
        rig.fill(0, &"a".repeat(messages));
        rig.next.bytes = 2_200;
        rig.fill(1, "b");
        rig.after(0);
        rig.after(250);
        assert_eq!(rig.pauses, [(fullest, true)]);
    }
}

#[test]
fn a_stream_with_few_messages_and_more_bytes_than_any_other_is_the_fullest() {
    let mut rig = small(9);
    rig.fill(0, &"a".repeat(30));
    rig.next.bytes = 2_000;
    rig.fill(1, "bb");
    rig.after(0);
    rig.after(250);
    assert_eq!(rig.pauses, [(1, true)]);
}

#[test]
fn no_stream_pauses_while_every_place_is_taken_or_work_waits_for_an_outage_to_end() {
    let mut rig = small(1).with(&"a".repeat(32));
    rig.after(250);
    rig.end(DroppedInOutage { pause: Some(Duration::from_mins(1)) });
    rig.fill(0, "a");
    rig.after(250);
    assert!(rig.scheduler.room(0).is_empty() && rig.pauses.is_empty());
}

#[test]
fn a_message_that_would_only_ask_again_does_not_keep_its_stream_from_pausing() {
    let (stopped, suspected) =
        (CopyOfParked(Failure::new(Reason::CopyOfParked, "")), Suspected(Isolation::Consumer));
    for (outcomes, pauses) in [
        (vec![Busy], 1),
        (vec![stopped], 1),
        (vec![DOWN, suspected.clone()], 1),
        (vec![suspected], 0),
        (vec![DOWN, failed(1)], 0),
    ] {
        let mut rig = small(2).with("a");
        for outcome in &outcomes {
            rig.until_it_runs();
            rig.end_group(0, [outcome.clone()]);
        }
        rig.scheduler.set_paused(true, rig.now);
        rig.fill(0, &"a".repeat(31));
        rig.after(5_000);
        assert_eq!(rig.pauses.len(), pauses, "{outcomes:?}");
    }
}

#[test]
fn nor_does_a_message_whose_move_to_the_waiting_room_was_put_off() {
    for deferrals in [0, 1] {
        let mut rig = small(2).with("a");
        rig.scheduler.queue[rig.groups[0][0].ticket].history.deferrals = deferrals;
        rig.end_group(0, [NotRun]);
        rig.scheduler.set_paused(true, rig.now);
        rig.fill(0, &"a".repeat(31));
        rig.after(250);
        assert_eq!(rig.pauses.len(), deferrals as usize);
    }
}

#[test]
fn however_many_streams_are_stuck_the_next_gets_a_share() {
    let mut rig = small(99);
    for stream in 0..20 {
        assert!(!rig.scheduler.room(0).is_empty(), "{stream}");
        while !rig.scheduler.room(0).is_empty() {
            rig.admit(stream, Some(stream), Some(rig.sent));
        }
        rig.after(0);
        rig.after(250);
    }
    assert_eq!(rig.scheduler.held(), 32 + 16 + 8 + 4 + 16 * 2);
}

#[test]
fn a_source_that_cannot_pause_a_stream_still_ends_at_the_limit() {
    let mut rig = small(9);
    for _ in 0..200 {
        if !rig.scheduler.room(0).is_empty() {
            rig.fill(0, "a");
        }
        rig.after(250);
    }
    assert_eq!(rig.scheduler.held(), 64);
}

#[test]
fn a_stream_pauses_while_its_oldest_message_is_half_the_shortest_retention_old() {
    let mut rig = small(9);
    for (lane, seconds) in [("a", 60), ("b", 10), ("c", 60)] {
        rig.next.retention = Duration::from_secs(seconds);
        rig = rig.with(lane);
        rig.after(1_000);
    }
    assert_eq!(rig.until(|rig| !rig.pauses.is_empty()), 2_000);
    rig.end(Applied);
    rig.after(250);
    assert_eq!(rig.pauses, [(0, true), (0, false)]);
}

#[test]
fn enough_could_start_once_there_are_two_for_each_place_or_four_groups() {
    for (places, max_group_size, ample) in [(1, 1, 512), (400, 1, 800), (1, 200, 800)] {
        let rig = Rig::new(capacity(places, max_group_size), |_| {});
        assert_eq!(rig.scheduler.room(0), Room::new(ample, 32 << 20));
    }
}
