//! A broker that comes back without the end of its log, as after a power cut or an unclean election.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use onceward::source::{Delivery, Subscription};
use onceward::{KafkaPublisher, KafkaSource, KafkaTransaction};
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};

use super::cluster::Cluster;
use super::positions::commit_of;
use super::{admin_of, offsets_of, settle};
use crate::common::*;

async fn create_on_broker(servers: &str, name: &str, broker: i32) {
    let (admin, replicas) = (admin_of(servers), [&[broker][..]]);
    let topic = NewTopic::new(name, 1, TopicReplication::Variable(&replicas));
    eventually("the topic is made", async || {
        admin.create_topics([&topic], &AdminOptions::new()).await.unwrap()[0].is_ok()
    })
    .await;
}

async fn send(servers: &str, topic: &str, numbers: Range<usize>) {
    let record = |number: usize| Outgoing::new(topic, Envelope::new(number.to_string()));
    let publisher = KafkaPublisher::builder(servers).build().unwrap();
    let results = publisher.publish(&Vec::from_iter(numbers.map(record))).await;
    results.into_iter().for_each(Result::unwrap);
}

/// Makes a topic of the numbers below 20 on the second broker. Returns what cuts it to the first ten.
async fn topic_to_cut(cluster: &Cluster, name: &str) -> impl FnOnce() + use<> {
    create_on_broker(&cluster.address, name, 1).await;
    send(&cluster.address, name, 0..10).await;
    let segment = File::options().write(true).open(cluster.segment_on_second(name)).unwrap();
    let length_of_ten = segment.metadata().unwrap().len();
    send(&cluster.address, name, 10..20).await;
    move || segment.set_len(length_of_ten).unwrap()
}

fn number_in(delivery: &Delivery) -> usize {
    str::from_utf8(delivery.envelope.body.as_deref().unwrap()).unwrap().parse().unwrap()
}

async fn receive_up_to(reader: &dyn Subscription, last: usize) -> Vec<Delivery> {
    let mut all = Vec::new();
    while all.last().map(number_in) != Some(last) {
        all.extend(receive(reader, 1).await);
    }
    all
}

#[tokio::test]
async fn what_was_unfinished_below_the_cut_comes_again_and_old_receipts_settle_no_new_record() {
    let _servers = servers::shared().await;
    let mut cluster = Cluster::start("").await;
    let (servers, name) = (cluster.address.clone(), fresh_name());
    // The group's coordinator stays up, so that the member keeps its partition.
    create_on_broker(&servers, "__consumer_offsets", 0).await;
    let cut = topic_to_cut(&cluster, &name).await;
    let reader = KafkaSource::new(&servers).topic(&name).subscribe(&name).await.unwrap();
    let before = receive(&*reader, 20).await;
    settle(&*reader, &before[..4]).await;

    cluster.crash_second(cut).await;
    send(&servers, &name, 100..115).await;
    let after = receive_up_to(&*reader, 114).await;
    assert_eq!(
        Vec::from_iter(after.iter().map(number_in)),
        Vec::from_iter((4..10).chain(100..115))
    );
    assert_eq!(offsets_of(&after), Vec::from_iter(4..25));

    settle(&*reader, before.iter().chain(&after[..8])).await;
    eventually("the commit follows", async || commit_of(&servers, &name).await.0 == 12).await;
    reader.close().await;
}

/// Finishes the numbers from `first` to 19, and leaves the group.
async fn finish_from(servers: &str, name: &str, first: usize) {
    let reader = KafkaSource::new(servers).topic(name).subscribe(name).await.unwrap();
    settle(&*reader, &receive_up_to(&*reader, 19).await[first..]).await;
    reader.close().await;
}

/// Returns the numbers that a new member is given, once `added` are in the topic.
async fn read_after_adding(servers: &str, name: &str, added: Range<usize>) -> Vec<usize> {
    send(servers, name, added.clone()).await;
    let reader = KafkaSource::new(servers).topic(name).subscribe(name).await.unwrap();
    let deliveries = receive_up_to(&*reader, added.end - 1).await;
    reader.close().await;
    deliveries.iter().map(number_in).collect()
}

/// Returns the numbers that a transactional member handles until it has committed `end`.
async fn transform_up_to(servers: &str, name: &str, end: i64) -> Vec<usize> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    let note = async move |number: Message<usize>| {
        noted.lock().unwrap().push(*number);
        Ok(Vec::new())
    };
    let source = KafkaSource::new(servers).topic(name);
    let running = Running::start(Consumer::builder(name).kafka_transaction(source, note));
    eventually("it commits", async || commit_of(servers, name).await.0 == end).await;
    running.stop().await;
    let mut seen = seen.lock().unwrap().clone();
    seen.sort_unstable();
    seen
}

#[tokio::test]
async fn a_member_that_starts_after_the_cut_reads_the_new_records_at_offsets_that_were_finished() {
    let _servers = servers::shared().await;
    let mut cluster = Cluster::start("").await;
    let (servers, names) = (cluster.address.clone(), [(); 5].map(|()| fresh_name()));
    for internal in ["__consumer_offsets", "__transaction_state"] {
        create_on_broker(&servers, internal, 0).await;
    }
    let mut cuts = join_all(names.iter().map(|name| topic_to_cut(&cluster, name))).await;
    let [refilled, still_short, listed, transformed, uncut] = &names;
    cuts.pop();
    let firsts = [(refilled, 0), (still_short, 0), (listed, 4), (uncut, 0)];
    join_all(firsts.map(|(name, first)| finish_from(&servers, name, first))).await;
    transform_up_to(&servers, transformed, 20).await;

    cluster.crash_second(|| cuts.into_iter().for_each(|cut| cut())).await;
    let new = Vec::from_iter(100..115);
    assert_eq!(read_after_adding(&servers, refilled, 100..115).await, new);
    assert_eq!(read_after_adding(&servers, still_short, 100..103).await, new[..3]);
    assert_eq!(
        read_after_adding(&servers, listed, 100..115).await,
        Vec::from_iter((0..4).chain(100..115))
    );
    assert_eq!(read_after_adding(&servers, uncut, 100..115).await, new);
    send(&servers, transformed, 100..115).await;
    assert_eq!(transform_up_to(&servers, transformed, 25).await, new);
}
