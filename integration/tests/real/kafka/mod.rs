//! What is particular to Kafka.

mod child;
mod cluster;
mod cut_log;
mod exit;
mod large_letters;
mod positions;
mod publishing;
mod topics;

use std::collections::BTreeSet;

use onceward::source::{Delivery, Event, Room, Subscription};
use onceward::{Header, HeaderValue, KafkaSource};
use onceward_integration::servers::kafka_client;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};

use crate::common::*;

fn admin_of(servers: &str) -> AdminClient<DefaultClientContext> {
    kafka_client(servers).create().unwrap()
}

/// With one partition. It waits for a topic of that name to be gone.
async fn create_topic(servers: &str, name: &str, settings: &[(&str, &str)]) {
    let (admin, topic) = (admin_of(servers), NewTopic::new(name, 1, TopicReplication::Fixed(1)));
    let topic = settings.iter().fold(topic, |topic, (name, value)| topic.set(name, value));
    eventually("the topic is made", async || {
        admin.create_topics([&topic], &AdminOptions::new()).await.unwrap()[0].is_ok()
    })
    .await;
    eventually("the topic has a leader", async || log_end(&admin, name).is_some()).await;
}

/// Open transactions included.
fn log_end(admin: &AdminClient<DefaultClientContext>, topic: &str) -> Option<i64> {
    admin.inner().fetch_watermarks(topic, 0, SECOND).ok().map(|(_, end)| end)
}

fn offsets_of(deliveries: &[Delivery]) -> Vec<i64> {
    deliveries.iter().flat_map(|delivery| delivery.origin.offset).collect()
}

async fn settle(subscription: &dyn Subscription, deliveries: impl IntoIterator<Item = &Delivery>) {
    let receipts: Vec<_> = deliveries.into_iter().map(|delivery| delivery.receipt).collect();
    subscription.settle(&receipts).await;
}

async fn until_committed(feed: &Feed, offsets: &[i64]) {
    let expected: Vec<_> = offsets.iter().copied().map(Some).collect();
    eventually("the offsets are committed", async || feed.committed().await == expected).await;
}

#[tokio::test]
async fn a_handler_blocked_on_offset_0_past_the_commit_interval_gets_it_again_after_a_kill() {
    let _servers = servers::shared().await;
    let rig = Rig::new(Broker::Kafka, Store::Postgres, 1).await;
    rig.send(orders(0..10)).await;
    let blocked = async |call: Call| if call.id == "m-0" { pending().await } else { Ok(()) };
    let first = rig.start(rig.consumer().max_group_size(1), blocked);
    first.until(|status| status.counts.applied == 9).await;
    until_committed(&rig.feed, &[0]).await;
    drop(first);
    let second = rig.start(rig.consumer(), succeed);
    until_committed(&rig.feed, &[10]).await;
    assert_eq!(second.stop().await.counts.applied, 1);
    rig.assert_each_once(10).await;
}

#[tokio::test]
async fn automatic_offset_storing_as_a_raw_option_is_refused_at_start_up() {
    let source = KafkaSource::new(KAFKA).topic("orders").option("enable.auto.offset.store", "true");
    let error = source.subscribe("billing").await.err().unwrap().to_string();
    assert!(
        error.contains("enable.auto.offset.store") && error.contains("before they are handled"),
        "{error}"
    );
}

#[tokio::test]
async fn when_0_fails_and_1_succeeds_the_commit_stays_at_0_until_0_is_parked() {
    let _servers = servers::shared().await;
    let rig = Rig::new(Broker::Kafka, Store::Redis, 1).await;
    rig.send(orders(0..2)).await;
    let fail_0 = async |call: Call| match &*call.id {
        "m-0" => Err(HandlerError::retry_after(600 * SECOND, "no")),
        _ => Ok(()),
    };
    let first = rig.start(rig.consumer().max_attempts(2), fail_0);
    first.until(|status| status.counts.applied == 1 && status.counts.retried == 1).await;
    first.stop().await;
    assert_eq!(rig.feed.committed().await, [Some(0)]);
    rig.start(rig.consumer().max_attempts(2), fail_0).finish(1).await;
    assert_eq!(
        (rig.feed.committed().await, rig.feed.dead_letters(1).await.len()),
        (vec![Some(2)], 1)
    );
    rig.assert_each_once(1).await;
}

#[tokio::test]
async fn membership_holds_through_a_backoff_longer_than_the_poll_interval() {
    let _servers = servers::shared().await;
    let rig = Rig::new(Broker::Kafka, Store::Memory, 1).await;
    rig.send((0..3_000).map(|number| order(number, 0, 1)).collect()).await;
    let source = KafkaSource::new(KAFKA).topic(&rig.feed.name);
    let source = source.option("session.timeout.ms", "6000").option("max.poll.interval.ms", "6000");
    let wait_once = async |call: Call| match (&*call.id, call.attempt) {
        ("m-0", 1) => Err(HandlerError::retry_after(9 * SECOND, "later")),
        _ => Ok(()),
    };
    rig.start(rig.without_source().source(source).buffer(10, usize::MAX), wait_once)
        .finish(3_000)
        .await;
    // A member that was thrown out would have got the message again, and not waited.
    let calls = rig.calls();
    assert!(calls[1].at - calls[0].at >= 9 * SECOND);
    assert!(calls[1..].iter().zip(0..).all(|(call, number)| call.id == format!("m-{number}")));
    rig.assert_each_once(3_000).await;
}

#[tokio::test]
async fn a_stuck_partition_is_paused_and_the_others_go_on() {
    let _servers = servers::shared().await;
    let rig = Rig::new(Broker::Kafka, Store::Memory, 2).await;
    // The keys "21" and "abc" are in partitions 0 and 1.
    rig.send((0..2_000).map(|number| order(number, 0, 1).with_record_key("21")).collect()).await;
    let stuck = async |call: Call| if call.id == "m-0" { pending().await } else { Ok(()) };
    let running = rig.start(rig.consumer().buffer(100, usize::MAX), stuck);
    running.until(|status| status.held >= 50).await;
    rig.send(orders(2_000..4_000).into_iter().map(|order| order.with_record_key("abc")).collect())
        .await;
    assert!(running.until(|status| status.counts.applied == 2_000).await.held <= 100);
}

#[tokio::test]
async fn fifteen_paused_streams_deliver_nothing_while_another_flows_and_then_go_on_where_they_were()
{
    const EACH: usize = 2_500;
    let _servers = servers::shared().await;
    let feed = Feed::new(Broker::Kafka, 16).await;
    let producer: FutureProducer = kafka_client(KAFKA).create().unwrap();
    let send = async |partitions: std::ops::Range<i32>| {
        let record = |number| FutureRecord::<(), _>::to(&feed.name).partition(number).payload("x");
        let sent = partitions.flat_map(|number| std::iter::repeat_n(number, EACH));
        let sent: Vec<_> = sent.map(|to| producer.send_result(record(to)).unwrap()).collect();
        for confirm in sent {
            confirm.await.unwrap().unwrap();
        }
    };
    // More than the source queues for a partition, so that it pauses the fetching too.
    send(0..15).await;
    let reader = feed.subscribe().await;
    let (mut all, mut paused) = (Vec::new(), BTreeSet::new());
    while paused.len() < 15 {
        if let Event::Deliveries(one) = reader.receive(Room::new(1, usize::MAX)).await.unwrap() {
            assert!(paused.insert(one[0].receipt.stream), "a paused stream delivered");
            reader.set_paused(one[0].receipt.stream, true);
            all.extend(one);
        }
    }
    send(15..16).await;
    all.extend(receive(&*reader, EACH).await);
    assert!(all[15..].iter().all(|delivery| delivery.origin.partition == Some(15)));

    paused.iter().for_each(|stream| reader.set_paused(*stream, false));
    all.extend(receive(&*reader, 15 * (EACH - 1)).await);
    all.sort_by_key(|delivery| delivery.origin.partition);
    assert!(offsets_of(&all).into_iter().eq((0..16).flat_map(|_| 0..EACH as i64)));
    reader.close().await;
}

#[tokio::test]
async fn null_repeated_and_non_utf8_headers_survive_parking_and_replay() {
    let _servers = servers::shared().await;
    let rig = Rig::new(Broker::Kafka, Store::Redis, 1).await;
    let mut odd = orders([0])
        .remove(0)
        .with_header("twice", "1")
        .with_header("twice", "")
        .with_header(&b"\xff\xfe"[..], "x");
    odd.headers.push(Header::new("null", HeaderValue::Null));
    rig.send(vec![odd.clone()]).await;
    let reject = async |_| Err(HandlerError::permanent("no"));
    let running = rig.start(rig.consumer(), reject);
    running.until(|status| status.counts.parked == 1).await;
    rig.feed.replay(rig.feed.dead_letters(1).await).await;
    running.finish(2).await;
    let letter = rig.feed.dead_letters(2).await.remove(1);
    assert_eq!((&letter.headers[..4], &letter.record_key), (&odd.headers[..], &odd.record_key));
    let origin = ["onceward-origin", "onceward-partition", "onceward-offset"]
        .map(|name| letter.header_text(name));
    assert_eq!(origin, [Some(&*rig.feed.name), Some("0"), Some("0")]);
}

#[tokio::test]
async fn a_message_near_the_size_limit_is_parked_with_a_huge_error_in_a_topic_that_never_expires() {
    let _servers = servers::shared().await;
    let rig = Rig::new(Broker::Kafka, Store::Memory, 1).await;
    let large = orders([0]).remove(0).with_header("padding", vec![b'x'; 1_048_200]);
    rig.send(vec![large]).await;
    let running =
        rig.start(rig.consumer(), async |_| Err(HandlerError::permanent("€".repeat(350_000))));
    running.until(|status| status.counts.parked == 1).await;
    rig.feed.replay(rig.feed.dead_letters(1).await).await;
    assert_eq!(running.finish(2).await.counts.parked, 2);

    let admin = admin_of(KAFKA);
    let topic = format!("{}.dlq", rig.feed.name);
    let config =
        admin.describe_configs([&ResourceSpecifier::Topic(&topic)], &AdminOptions::new()).await;
    assert_eq!(
        config.unwrap().remove(0).unwrap().get("retention.ms").unwrap().value.as_deref(),
        Some("-1")
    );
}

#[tokio::test]
async fn aborted_transactions_are_not_read_and_their_holes_do_not_hold_the_commit_back() {
    let _servers = servers::shared().await;
    let rig = Rig::new(Broker::Kafka, Store::Memory, 1).await;
    let producer: FutureProducer =
        kafka_client(KAFKA).set("transactional.id", fresh_name()).create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    for (number, envelope) in orders(0..3).into_iter().enumerate() {
        producer.begin_transaction().unwrap();
        let record =
            FutureRecord::<(), _>::to(&rig.feed.name).payload(envelope.body.as_deref().unwrap());
        producer.send(record, PATIENCE).await.unwrap();
        if number == 1 {
            producer.abort_transaction(PATIENCE)
        } else {
            producer.commit_transaction(PATIENCE)
        }
        .unwrap();
    }
    rig.start(rig.consumer(), succeed).finish(2).await;
    assert_eq!((rig.calls_of("m-1").len(), rig.feed.committed().await), (0, vec![Some(5)]));
}

#[tokio::test]
async fn a_tombstone_is_parked_unless_the_source_skips_it() {
    let _servers = servers::shared().await;
    for skip in [false, true] {
        let rig = Rig::new(Broker::Kafka, Store::Memory, 1).await;
        rig.send([vec![Envelope::default().with_record_key("gone")], orders([0])].concat()).await;
        let source = KafkaSource::new(KAFKA).topic(&rig.feed.name).skip_tombstones(skip);
        let running = rig.start(rig.without_source().source(source), succeed);
        until_committed(&rig.feed, &[2]).await;
        assert_eq!(running.stop().await.counts.parked, u64::from(!skip));
    }
}

#[tokio::test]
async fn keys_are_partitioned_as_java_does() {
    let _servers = servers::shared().await;
    // Each key with its murmur2 hash from Kafka's Java client.
    let hashes = [
        ("21", -973_932_308),
        ("foobar", -790_332_482),
        ("a-little-bit-long-string", -985_981_536),
        ("abc", 479_470_107),
    ];
    let feed = Feed::new(Broker::Kafka, 13).await;
    feed.send(hashes.map(|(key, _)| Envelope::new("").with_record_key(key)).to_vec()).await;
    let reader = feed.subscribe().await;
    for delivery in receive(&*reader, hashes.len()).await {
        let (_, hash) = hashes
            .iter()
            .find(|(key, _)| delivery.envelope.record_key.as_deref() == Some(key.as_bytes()))
            .unwrap();
        assert_eq!(delivery.origin.partition, Some((hash & i32::MAX) % 13));
    }
    reader.close().await;
}
