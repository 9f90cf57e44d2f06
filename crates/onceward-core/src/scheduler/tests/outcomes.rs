//! The rows of the table of outcomes that have a condition.

use std::sync::Arc;
use std::time::Duration;

use super::{Rig, capacity, failure, holding};
use crate::base::Isolation::{Consumer, Process};
use crate::base::{Failure, Job, Next, Outcome, Reason, Settings, Step, Tally};

/// Three attempts in place, and one from the waiting room.
fn settings() -> Settings {
    let retry_later = Some(vec![Duration::from_mins(1)]);
    Settings { max_attempts: 3, retry_later, ..Settings::new("test".to_owned()) }
}

#[test]
fn a_failure_is_tried_again_in_place_and_then_later_unless_no_attempt_can_help() {
    let next = |attempts, reason| match Outcome::Failed(Failure { reason, ..failure(attempts) })
        .rule(&settings())
        .next
    {
        Next::Retry(_) => "in place",
        Next::Later(_) => "later",
        Next::Park(_) => "parked",
        other => panic!("{other:?}"),
    };
    assert_eq!(
        [2, 3, 4, 5].map(|attempts| next(attempts, Reason::Failed)),
        ["in place", "later", "parked", "parked"]
    );
    for attempts in [1, 3] {
        assert_eq!(
            [Reason::Rejected, Reason::Undecodable].map(|reason| next(attempts, reason)),
            ["parked"; 2]
        );
    }
}

fn verdict(job: &Job, [failures, interruptions, crashes]: [u32; 3]) -> String {
    let tally = Tally { failures, interruptions, crashes, ..Tally::default() };
    match Outcome::before_run(job, &tally, &settings()) {
        None => "runs".to_owned(),
        Some(Outcome::Refused(failure)) => format!("{:?}", failure.reason),
        Some(other) => format!("{other:?}"),
    }
}

#[test]
fn a_claimed_message_runs_is_isolated_or_is_refused_by_what_the_store_has_counted() {
    let mut job = holding("a", 1, 1).groups.remove(0).remove(0);
    for (isolation, counted, expected) in [
        (None, [3, 1, 0], "runs"),
        (None, [4, 0, 0], "Failed"),
        (None, [0, 2, 0], "Suspected(Consumer)"),
        (Some(Consumer), [0, 2, 0], "runs"),
        (Some(Consumer), [0, 4, 2], "Suspected(Process)"),
        (Some(Process), [0, 4, 2], "runs"),
        (Some(Process), [0, 2, 0], "runs"),
        (None, [0, 5, 3], "Crashed"),
        (None, [3, 3, 1], "Crashed"),
    ] {
        job.isolation = isolation;
        assert_eq!(verdict(&job, counted), expected, "{isolation:?} {counted:?}");
    }
    Arc::make_mut(&mut job.identity).is_too_old = true;
    assert_eq!(verdict(&job, [0; 3]), "TooOld");
}

#[test]
fn a_message_that_has_waited_gets_its_attempt_although_the_schedule_was_shortened() {
    let mut rig = Rig::new(capacity(1, 1), |_| {});
    rig.next.waited = Some((Step::Run, Some(failure(7))));
    let job = &rig.with("a").groups[0][0];
    assert_eq!([verdict(job, [7, 0, 0]), verdict(job, [8, 0, 0])], ["runs", "Failed"]);
}
