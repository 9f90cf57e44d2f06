//! Messages that cannot be identified or decoded, and ids that only look alike.

use onceward_core::memory::{MemorySource, MemoryStore};
use onceward_core::{Bytes, Consumer, Content, Envelope, Id, Key, Message, Raw, Reason};
use onceward_testkit::Harness;
use serde_json::json;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn payments_with_an_absent_null_empty_or_blank_id_are_each_parked_as_no_id() {
    let rig = Rig::new(Guarantee::Leased);
    for body in ["{}", r#"{"id": null}"#, r#"{"id": ""}"#, r#"{"id": "  "}"#] {
        rig.send([Envelope::new(body), Envelope::new(body)]);
    }
    assert_eq!(rig.settled().await.counts.duplicates, 0);
    assert_eq!(rig.reasons(), [Reason::NoId; 8]);
}

#[tokio::test(start_paused = true)]
async fn input_past_a_limit_is_parked_without_a_handler_call_and_the_rest_goes_on() {
    for guarantee in BOTH {
        let rig = Rig::with(guarantee, |consumer| consumer.max_body_bytes(300_000));
        let deep =
            format!(r#"{{"id": "deep", "x": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
        rig.send([
            Envelope::new(vec![b' '; 300_001]),
            plain("x".repeat(65_537)),
            Envelope::new(deep),
        ]);
        rig.send([plain("x".repeat(65_536))]);
        assert_eq!(rig.settled().await.counts.applied, 1);
        assert_eq!(rig.reasons(), [Reason::TooLarge, Reason::NoId, Reason::Undecodable]);
        assert_eq!(rig.world.lock().calls.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_undecodable_message_leaves_the_store_untouched_so_that_a_corrected_one_runs() {
    for guarantee in BOTH {
        let rig = Rig::new(guarantee);
        rig.send([task("a", json!({"millis": "soon"})), plain("a")]);
        rig.settled().await;
        assert_eq!(
            (rig.reasons(), rig.effects()),
            (vec![Reason::Undecodable], vec!["a".to_owned()])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_same_json_with_and_without_a_byte_order_mark_has_one_effect() {
    let rig = Rig::new(Guarantee::Leased);
    rig.send([Envelope::new("\u{feff}{\"id\": \"a\"}"), plain("a")]);
    assert_eq!(rig.settled().await.counts.duplicates, 1);
    assert_eq!(rig.effects(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_an_id_function_or_a_codec_parks_only_its_message() {
    let harness = Harness::new(|consumer, store| {
        let id = Id::from_fn(|delivery| {
            delivery.envelope.body.clone().inspect(|body| assert_ne!(body, "bad id"))
        });
        let codec = |envelope: &Envelope| {
            assert_ne!(envelope.body.as_deref(), Some(&b"bad body"[..]));
            Ok::<_, String>(())
        };
        consumer.id(id).codec(codec).leased(store, async |_: Message<()>| Ok(()))
    });
    for body in ["bad id", "bad body", "fine"] {
        harness.deliver(body);
    }
    assert_eq!(harness.settled().await.counts.applied, 1);
    let reasons: Vec<_> = harness.dead_letters().iter().map(|letter| letter.reason()).collect();
    assert_eq!(reasons, [Reason::NoId, Reason::Undecodable]);
}

#[tokio::test(start_paused = true)]
async fn one_business_key_under_two_broker_ids_has_one_effect_and_with_other_content_is_a_conflict()
{
    for guarantee in BOTH {
        let rig = Rig::with(guarantee, |consumer| {
            consumer.fingerprint(Content::json_fields(["/amount"]))
        });
        let payment =
            |amount, broker_id| task("a", json!({"amount": amount})).with_message_id(broker_id);
        rig.send([payment(5, "one"), payment(5, "two"), payment(6, "three"), payment(5, "four")]);
        assert_eq!(rig.settled().await.counts.duplicates, 2);
        assert_eq!((rig.reasons(), rig.effects().len()), (vec![Reason::Conflict], 1));
    }
}

#[tokio::test(start_paused = true)]
async fn consumers_and_namespaces_that_share_a_store_each_have_their_own_effect() {
    let store = MemoryStore::new();
    let run = async |name: &str, namespace: &str, id: &'static str| {
        let queue = MemorySource::new();
        queue.push(Envelope::new("").with_message_id(id));
        queue.finish();
        let consumer = Consumer::builder(name)
            .source_with_id(queue, Id::message_id().namespace(namespace))
            .codec(Raw)
            .leased(store.clone(), async |_: Message<Bytes>| Ok(()));
        let handle = consumer.handle();
        consumer.run_until(std::future::pending()).await.unwrap();
        handle.status().counts.applied
    };
    assert_eq!(tokio::join!(run("billing", "", "c"), run("shipping", "", "c")), (1, 1));
    assert_eq!(
        tokio::join!(run("a:b", "", "c"), run("a", "", "b:c"), run("a", "b", "c")),
        (1, 1, 1)
    );
    assert_eq!(run("billing", "", "c").await, 0);
    assert!(store.record(&Key::new("a", "b", b"c")).is_some());
}
