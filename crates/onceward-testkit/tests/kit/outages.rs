//! The store, the dead letters or the handler's dependency is down.

use onceward_core::{Problem, Reason};
use onceward_testkit::Step;
use serde_json::json;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_store_that_is_down_before_the_claim_means_no_handler_call_and_no_attempt_spent() {
    for guarantee in BOTH {
        let rig = Rig::with(guarantee, |consumer| consumer.max_attempts(1));
        rig.fail_store();
        rig.send((0..20).map(plain));
        rig.advance(3_600 * SECOND).await;
        assert!(rig.status().problems.contains(&Problem::StoreDown));
        assert_eq!((rig.world.lock().calls.len(), rig.unsettled()), (0, 20));
        rig.recover();
        assert!(rig.settled().await.is_healthy());
        assert_eq!(rig.effects().len(), 20);
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_down_between_effect_and_completion_retries_only_the_completion() {
    let rig = Rig::new(Guarantee::Leased);
    rig.fail_at(Step::BeforeMark);
    rig.send([plain("a")]);
    rig.wait_until(|status| status.problems == [Problem::StoreDown]).await;
    rig.send([plain("b")]);
    rig.advance(600 * SECOND).await;
    assert_eq!((rig.effects(), rig.unsettled()), (vec!["a".to_owned()], 2));
    rig.recover();
    rig.settled().await;
    assert_eq!(rig.effects(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_from_the_store_repeats_nothing() {
    for (guarantee, step) in
        BOTH.into_iter().flat_map(|g| [(g, Step::AfterClaim), (g, Step::AfterMark)])
    {
        let rig = Rig::new(guarantee);
        rig.fail_at(step);
        rig.send([plain("a")]);
        rig.advance(60 * SECOND).await;
        rig.recover();
        rig.settled().await;
        assert_eq!(rig.effects(), ["a"]);
        assert!(
            rig.calls_of("a").iter().all(|call| !call.outcome_unknown),
            "{guarantee:?} {step:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_outlives_its_lease_by_renewing_and_is_cancelled_when_it_cannot() {
    let rig = Rig::new(Guarantee::Leased);
    rig.send([task("renewed", json!({"millis": 25_000}))]);
    assert_eq!(rig.settled().await.counts.lost_leases, 0);

    rig.fail_at(Step::BeforeUpdate);
    rig.send([task("cancelled", json!({"millis": 11_000}))]);
    rig.advance(20 * SECOND).await;
    assert_eq!(rig.effects(), ["renewed"]);
    rig.recover();
    assert_eq!(rig.settled().await.counts.lost_leases, 1);
    let second = &rig.calls_of("cancelled")[1];
    assert_eq!((second.attempt, second.outcome_unknown), (1, true));
}

#[tokio::test(start_paused = true)]
async fn dead_letters_that_are_down_hold_the_message_and_its_lane_but_no_other() {
    let rig = Rig::new(Guarantee::Leased);
    rig.fail_at(Step::BeforeDeadLetter);
    rig.send([
        task("bad", json!({"act": "reject", "lane": 1})),
        task("behind", json!({"lane": 1})),
        plain("beside"),
    ]);
    rig.advance(10 * SECOND).await;
    assert_eq!((rig.status().problems, rig.unsettled()), (vec![Problem::DeadLettersDown], 2));
    rig.recover();
    assert!(rig.settled().await.is_healthy());
    assert_eq!(
        (rig.effects(), rig.calls_of("bad").len()),
        (vec!["beside".to_owned(), "behind".to_owned()], 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_dependency_that_is_down_pauses_the_consumer_and_spends_no_attempt() {
    for guarantee in BOTH {
        let rig = Rig::with(guarantee, |consumer| consumer.max_attempts(1).concurrency(4));
        rig.world.lock().is_dependency_down = true;
        rig.send((0..100).map(plain));
        rig.advance(100 * SECOND).await;
        assert!(rig.status().problems.contains(&Problem::DependencyDown));
        assert!(rig.world.lock().calls.len() < 60, "only probes run");
        rig.world.lock().is_dependency_down = false;
        assert_eq!(rig.settled().await.counts.applied, 100);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_blames_a_dependency_while_others_succeed_is_charged() {
    for guarantee in BOTH {
        let rig = Rig::with(guarantee, |consumer| consumer.concurrency(1));
        rig.send([task("liar", json!({"act": "blame"})), plain("a"), plain("b")]);
        assert_eq!(rig.settled().await.counts.applied, 2);
        assert_eq!(rig.reasons(), [Reason::Failed]);
    }
}
