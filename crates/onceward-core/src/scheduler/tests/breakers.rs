//! When the circuit breakers open, how they probe, and what closes them.

use std::time::Duration;

use super::{DOWN, NOTHING, Rig, capacity, failed, failure, holding};
use crate::base::Outcome::{self, *};
use crate::base::{Isolation, Problem, Settings, Ticket, Wait};
use crate::scheduler::breakers::{Breakers, Circuit};

/// The number of the message that opens the breaker for parking, from 1.
fn brakes_at(is_on: bool, outcome: fn(u32) -> Outcome) -> Option<u32> {
    let (settings, now) = (Settings::new("test".to_owned()), tokio::time::Instant::now());
    let mut breakers = Breakers::new(is_on);
    (1..=5_000).find(|number| {
        breakers.observe(Ticket::default(), &outcome(*number).rule(&settings), false, now);
        breakers.circuit(now) != Circuit::Closed
    })
}

fn parked_if(is_parked: bool) -> Outcome {
    if is_parked { failed(5) } else { Applied }
}

#[test]
fn parking_stops_after_two_hundred_in_a_row_or_half_of_the_last_thousand() {
    assert_eq!(brakes_at(true, |_| failed(5)), Some(200));
    assert_eq!(brakes_at(true, |n| if n % 2 == 0 { failed(5) } else { Duplicate }), Some(400));
    assert_eq!(brakes_at(true, |n| parked_if(n % 2 == 0)), Some(1_000));
    assert_eq!(brakes_at(true, |n| parked_if(n > 1_000 && n % 100 != 0)), Some(1_505));
    assert_eq!(brakes_at(true, |n| parked_if(n % 3 == 0)), None);
    assert_eq!(brakes_at(false, |_| failed(5)), None);
}

#[test]
fn once_parking_has_stopped_a_probe_starts_every_half_minute_until_one_is_applied() {
    let mut rig = Rig::new(capacity(1, 1), |_| {});
    (0..200).for_each(|_| rig.admit(0, None, None));
    rig.after(0);
    (0..200).for_each(|_| rig.parked(true));
    assert_eq!(rig.problems(), [Problem::Braked], "also with nothing held");
    rig.fill(0, "abc");
    assert_eq!((rig.after(29_999), rig.waits()), (vec![], vec![Wait::Brake]));
    assert_eq!(rig.after(1), [[200]]);
    rig.end(failed(1));
    assert_eq!(rig.until_it_runs(), 30_000);
    assert_eq!((rig.end(Applied).len(), rig.problems()), (1, vec![]));
}

#[test]
fn probes_slow_down_and_most_where_each_costs_a_message() {
    let dropped = DroppedInOutage { pause: None };
    for (outage, problem, waits) in [
        (StoreDown, Problem::StoreDown, [100, 200, 400]),
        (TransactionLost { is_shared: false }, Problem::StoreDown, [100, 200, 400]),
        (DOWN, Problem::DependencyDown, [200, 400, 800]),
        (dropped, Problem::DependencyDown, [1_000, 2_000, 4_000]),
    ] {
        let mut rig = holding("abcdef", 1, 1);
        for longest in waits {
            rig.end(outage.clone());
            assert_eq!(rig.problems(), [problem]);
            let wait = rig.until_it_runs();
            assert!((longest / 2..=longest).contains(&wait), "{outage:?} waits {wait} ms");
        }
    }
}

#[test]
fn a_probe_that_says_nothing_leaves_the_breaker_open_and_its_turn_to_the_next() {
    let mut rig = holding("abc", 1, 1);
    rig.end(StoreDown);
    assert_eq!(rig.after(100), [[0]]);
    assert_eq!((rig.end(NotRun), rig.problems()), (vec![vec![1]], vec![Problem::StoreDown]));
}

#[test]
fn a_failure_that_began_before_the_breaker_opened_does_not_put_off_the_probe() {
    let mut rig = holding("abcd", 4, 1);
    (0..4).for_each(|_| drop(rig.end(StoreDown)));
    assert_eq!(rig.after(100).len(), 1);
}

#[test]
fn a_pause_that_a_dependency_asks_for_outlasts_a_probe_that_is_in_flight() {
    let pause = Some(Duration::from_secs(3));
    let asks = DependencyDown { is_shared: false, was_sent: true, outcome_unknown: false, pause };
    for asks in [asks, DroppedInOutage { pause }] {
        let mut rig = holding("abcd", 2, 1);
        rig.end(DOWN);
        assert_eq!(rig.after(200), [[1], [2]]);
        rig.end(asks);
        assert_eq!(rig.end(Applied), NOTHING);
        assert_eq!(rig.until_it_runs(), 3_000);
    }
}

#[test]
fn those_that_reported_an_outage_take_turns_with_the_rest_as_probes_and_go_first_after_it() {
    let mut rig = holding("abcd", 1, 1);
    let mut probe_after = |outcome| {
        rig.end(outcome);
        rig.until_it_runs();
        rig.after(0)[0][0]
    };
    assert_eq!([DOWN, DOWN, DOWN, DOWN, Applied].map(&mut probe_after), [1, 0, 2, 1, 0]);
}

/// Message 0 has reported an outage, and message 1 is the probe.
fn probing() -> Rig {
    let mut rig = holding("abcd", 1, 1);
    rig.end(DOWN);
    assert_eq!(rig.after(200), [[1]]);
    rig
}

#[test]
fn a_backlog_that_needs_no_handler_is_passed_without_a_wait_while_a_dependency_is_down() {
    for outcome in [Duplicate, Busy, CopyOfParked(failure(1)), Refused(failure(5))] {
        let mut rig = probing();
        let probes = [(); 3].map(|()| rig.end(outcome.clone()));
        assert_eq!(probes, [[[2]], [[3]], [[0]]], "{outcome:?}");
    }
    assert_eq!(probing().end(Suspected(Isolation::Consumer)), [[2]]);
}

#[test]
fn after_a_probe_that_failed_it_is_the_turn_of_one_that_reported_the_outage() {
    assert_eq!(probing().end(failed(1)), [[0]]);
    let mut rig = probing();
    rig.end(StoreDown);
    assert_eq!(rig.after(100), [[0]]);
}

/// Message 0 has reported an outage twice, and message 1 succeeded in between.
fn doubted() -> Rig {
    let mut rig = holding("ab", 2, 1);
    rig.end(DOWN);
    rig.end(Applied);
    rig.until_it_runs();
    rig.end(Busy);
    rig.fill(0, "b");
    rig.after(0);
    rig.end(Applied);
    rig.until_it_runs();
    rig.end(DOWN);
    rig
}

#[test]
fn a_report_that_is_doubted_opens_nothing_and_is_repeated_ever_more_slowly() {
    let mut rig = doubted();
    for longest in [200, 400, 800] {
        assert_eq!(rig.problems(), []);
        let wait = rig.until_it_runs();
        assert!((longest / 2..=longest).contains(&wait), "{wait} ms");
        rig.end(DOWN);
    }
}

#[test]
fn a_message_in_doubt_is_not_the_first_probe_of_a_later_outage() {
    let mut rig = doubted().with("c");
    rig.end(StoreDown);
    assert_eq!(rig.after(1_000), [[3]]);
    assert_eq!(rig.end(Applied), [[0]]);
}

#[test]
fn a_message_that_has_not_reported_an_outage_is_a_probe_in_its_usual_turn() {
    let mut rig = holding("ab", 2, 1);
    rig.end(failed(1));
    rig.end(StoreDown);
    assert_eq!(rig.after(1_000), [[0]]);
}
