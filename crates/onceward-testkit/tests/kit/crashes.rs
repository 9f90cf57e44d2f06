//! A process that dies, at every step and because of a message.

use onceward_core::{Id, Message, Reason};
use onceward_testkit::{Harness, Step};
use serde_json::json;

use crate::support::*;

const STEPS: [Step; 5] =
    [Step::BeforeClaim, Step::AfterClaim, Step::BeforeMark, Step::AfterMark, Step::BeforeSettle];

#[tokio::test(start_paused = true)]
async fn a_kill_at_each_step_leaves_one_transactional_effect() {
    for step in STEPS {
        let rig = Rig::new(Guarantee::Transactional);
        rig.crash_at(step);
        rig.send([plain("a")]);
        rig.settled().await;
        assert_eq!((rig.starts(), rig.effects()), (2, vec!["a".to_owned()]), "{step:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_kill_before_completion_warns_the_next_attempt_and_gives_it_the_same_key() {
    for step in STEPS {
        let rig = Rig::new(Guarantee::Leased);
        rig.crash_at(step);
        rig.send([plain("a")]);
        rig.settled().await;
        let calls = rig.calls_of("a");
        let warnings: Vec<_> = calls.iter().map(|call| call.outcome_unknown).collect();
        match step {
            Step::AfterClaim => assert_eq!(warnings, [true]),
            Step::BeforeMark => assert_eq!(warnings, [false, true]),
            _ => assert_eq!(warnings, [false], "{step:?}"),
        }
        assert!(
            calls.iter().all(|call| call.key == calls[0].key
                && call.key.ends_with("::a")
                && call.attempt == 1),
            "{calls:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_kill_after_the_claim_holds_the_message_until_the_lease_ends() {
    let rig = Rig::with(Guarantee::Leased, |consumer| consumer.max_attempts(1));
    rig.crash_at(Step::AfterClaim);
    rig.send([plain("a")]);
    rig.advance(9 * SECOND).await;
    assert_eq!((rig.unsettled(), rig.effects().len()), (1, 0));
    rig.advance(2 * SECOND).await;
    assert_eq!((rig.unsettled(), rig.effects().len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_policy_parks_an_unknown_outcome_and_a_replay_runs_it() {
    let rig = Rig::with(Guarantee::Leased, |consumer| consumer.park_unknown_outcomes(true));
    rig.crash_at(Step::BeforeMark);
    rig.send([plain("a")]);
    rig.settled().await;
    assert_eq!((rig.reasons(), rig.effects().len()), (vec![Reason::OutcomeUnknown], 1));
    rig.send([rig.dead_letters()[0].to_envelope()]);
    rig.settled().await;
    assert!(rig.calls_of("a")[1].outcome_unknown);
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_is_unsure_of_its_effect_warns_the_next_attempt_and_a_plain_error_does_not()
{
    let rig = Rig::new(Guarantee::Leased);
    rig.send([
        task("unsure", json!({"act": "unsure once"})),
        task("sure", json!({"act": "fail once"})),
    ]);
    rig.settled().await;
    assert!(rig.calls_of("unsure")[1].outcome_unknown && !rig.calls_of("sure")[1].outcome_unknown);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_kills_the_process_is_parked_and_the_nine_beside_it_are_not() {
    for guarantee in BOTH {
        let rig = Rig::with(guarantee, |consumer| consumer.max_attempts(3));
        rig.send([task("killer", json!({"act": "kill", "millis": 10}))]);
        rig.send((0..9).map(|id| task(id, json!({"millis": 50}))));
        rig.settled().await;
        assert_eq!(
            (rig.reasons(), rig.effects().len()),
            (vec![Reason::Crashed], 9),
            "{guarantee:?}"
        );
        // Two crashes make it a suspect and three convict it. A transaction's first crash leaves no trace.
        assert_eq!(rig.starts() - 1, if guarantee == Guarantee::Leased { 5 } else { 6 });
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_are_counted_across_restarts() {
    for guarantee in BOTH {
        let rig = Rig::with(guarantee, |consumer| consumer.backoff(2 * SECOND, 2 * SECOND));
        rig.send([task("a", json!({"act": "fail"}))]);
        rig.wait_until(|status| status.counts.retried == 2).await;
        rig.crash();
        rig.settled().await;
        assert_eq!((rig.starts(), rig.attempts_of("a")), (2, vec![1, 2, 3, 4, 5]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_kill_while_parking_leaves_at_least_one_letter() {
    for (guarantee, step) in
        BOTH.into_iter().flat_map(|g| [(g, Step::BeforeDeadLetter), (g, Step::AfterDeadLetter)])
    {
        let rig = Rig::new(guarantee);
        rig.crash_at(step);
        rig.send([task("a", json!({"act": "fail"}))]);
        rig.settled().await;
        let letter = rig.dead_letters().pop().unwrap();
        assert_eq!(
            (letter.error(), letter.attempts(), rig.calls_of("a").len()),
            ("it failed", 5, 5)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn at_most_once_loses_a_message_rather_than_repeat_it() {
    let world = Shared::default();
    let shared = world.clone();
    let harness = Harness::new(move |consumer, store| {
        let shared = shared.clone();
        consumer.id(Id::json("/id")).at_most_once(store, |task: Message<Task>| shared.handle(task))
    });
    harness.crash_at(Step::AfterMark);
    harness.deliver_envelope(plain("crashed"));
    harness.settled().await;
    for envelope in
        [task("failed", json!({"act": "fail"})), plain("failed"), plain("fine"), plain("fine")]
    {
        harness.deliver_envelope(envelope);
    }
    assert_eq!(harness.settled().await.counts.dropped, 1);
    assert_eq!(world.lock().calls.len(), 2);
    assert_eq!(world.lock().effects, ["fine"]);
}

#[tokio::test(start_paused = true)]
async fn a_replay_after_the_retention_still_knows_that_the_outcome_is_unknown() {
    let rig =
        Rig::with(Guarantee::Leased, |consumer| consumer.max_attempts(1).retention(60 * SECOND));
    rig.send([task("a", json!({"act": "hang"}))]);
    rig.settled().await;
    rig.advance(120 * SECOND).await;
    rig.world.lock().is_fixed = true;
    rig.send([rig.dead_letters()[0].to_envelope()]);
    rig.settled().await;
    assert!(rig.calls_of("a")[1].outcome_unknown);
}

#[tokio::test(start_paused = true)]
async fn a_replay_that_loses_its_lease_is_parked_again_under_the_policy() {
    let rig = Rig::with(Guarantee::Leased, |consumer| consumer.park_unknown_outcomes(true));
    rig.send([task("a", json!({"millis": 15_000}))]);
    for round in 1..=2 {
        rig.fail_at(Step::BeforeUpdate);
        rig.advance(12 * SECOND).await;
        rig.recover();
        rig.settled().await;
        assert_eq!(
            (rig.reasons(), rig.calls_of("a").len()),
            (vec![Reason::OutcomeUnknown; round], round)
        );
        rig.send([rig.dead_letters()[round - 1].to_envelope()]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_blocks_past_its_lease_spends_its_attempts() {
    let harness = Harness::new(|consumer, store| {
        consumer.id(Id::json("/id")).leased(store, async |_: Message<Task>| {
            // The clock jumps with nothing else running, as it does over a blocking call.
            tokio::time::advance(11 * SECOND).await;
            tokio::time::sleep(SECOND).await;
            Ok(())
        })
    });
    harness.deliver_envelope(plain("a"));
    harness.wait_until(|status| status.counts.parked == 1).await;
    assert!(harness.dead_letters()[0].error().contains("blocked its thread"));
}
