//! The rate limits, on a clock that moves only from wake-up to wake-up.

use super::{DOWN, Rig, capacity};
use crate::base::Outcome::{self, *};
use crate::base::{Wait, lock};

const BOTH_KINDS: [[Option<f64>; 2]; 2] = [[Some(10.0), None], [None, Some(10.0)]];

fn limited(rates: [Option<f64>; 2], max_group_size: usize) -> Rig {
    Rig::new(capacity(100, max_group_size), |settings| {
        [settings.rate, settings.rate_by_key] = rates
    })
}

/// Ends the oldest group, whose handler was called.
fn call(rig: &mut Rig, outcome: Outcome) {
    rig.groups[0].iter().for_each(|job| *lock(&job.arrival.allowance) = None);
    rig.end(outcome);
}

/// The milliseconds before each of the next calls.
fn gaps<const N: usize>(rig: &mut Rig) -> [u64; N] {
    [(); N].map(|()| {
        let gap = rig.until_it_runs();
        call(rig, Applied);
        gap
    })
}

#[test]
fn calls_come_evenly_and_a_rest_saves_up_only_a_little() {
    for rates in BOTH_KINDS {
        let mut rig = limited(rates, 9).with("abcdea");
        assert_eq!(gaps(&mut rig), [0, 80, 100, 100, 100, 100]);
        rig.after(10_000);
        rig = rig.with("abc");
        assert_eq!(gaps(&mut rig), [0, 80, 100]);
    }
}

#[test]
fn a_key_with_no_message_still_keeps_its_distance() {
    let mut rig = limited([None, Some(1.0)], 1).with("a");
    call(&mut rig, Applied);
    rig.after(500);
    assert_eq!(gaps(&mut rig.with("b")), [480]);
}

#[test]
fn a_duplicate_gives_its_allowance_back_and_an_unreadable_message_needs_none() {
    for rates in BOTH_KINDS {
        let mut rig = limited(rates, 1).with("abc");
        assert_eq!([rig.end(Duplicate), rig.end(Duplicate)], [[[1]], [[2]]]);
        rig.admit(0, None, None);
        rig.after(0);
        assert_eq!(rig.parking.len(), 1);
    }
}

#[test]
fn a_key_that_is_used_up_holds_up_no_other() {
    let mut rig = limited([None, Some(10.0)], 1).with("ab");
    rig.fill(1, "c");
    assert_eq!(rig.after(0), [[0], [2]]);
}

#[test]
fn what_a_rate_limit_holds_back_says_so_and_is_not_stalled() {
    for rates in [[Some(0.01), None], [None, Some(0.01)]] {
        let mut rig = limited(rates, 1).with("ab");
        call(&mut rig, Applied);
        rig.after(99_000);
        assert_eq!((rig.waits(), rig.problems()), (vec![Wait::RateLimit], vec![]));
    }
}

#[test]
fn a_probe_keeps_the_rate_too() {
    for rates in [[Some(1.0), None], [None, Some(1.0)]] {
        let mut rig = limited(rates, 1).with("a");
        for _ in 0..2 {
            call(&mut rig, DOWN);
            assert!(rig.until_it_runs() >= 980);
        }
    }
}

#[test]
fn behind_a_store_that_stalls_only_two_calls_are_on_their_way() {
    for rates in BOTH_KINDS {
        let mut rig = limited(rates, 1).with("abc");
        rig.until(|rig| rig.groups.len() == 2);
        assert_eq!(rig.after(10_000), [[0], [1]]);
        assert_eq!((rig.scheduler.next_wake(rig.now) - rig.now).as_millis(), 5);
        *lock(&rig.groups[0][0].arrival.allowance) = None;
        assert_eq!(rig.after(5), [[0], [1], [2]]);
    }
}

#[test]
fn a_key_releases_only_as_many_of_its_messages_as_may_start() {
    let mut rig = limited([None, Some(10.0)], 1).with("abcd");
    let due = rig.scheduler.rates.next_release().unwrap();
    assert_eq!(rig.scheduler.rates.release(|_| true, due).len(), 1);
}

#[test]
fn a_key_is_forgotten_once_it_is_open_and_nothing_is_on_its_way() {
    let mut rig = limited([None, Some(10.0)], 1).with("a");
    rig.after(1_000);
    assert_eq!(rig.scheduler.rates.known_keys(), 1);
    call(&mut rig, Applied);
    rig.after(250);
    assert_eq!(rig.scheduler.rates.known_keys(), 0);
}
