//! A broker that comes back without the end of its log, as after a power cut or an unclean election.

use std::fs::File;
use std::ops::Range;

use onceward::source::{Delivery, Subscription};
use onceward::{KafkaPublisher, KafkaSource};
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
    create_on_broker(&servers, &name, 1).await;

    send(&servers, &name, 0..10).await;
    let segment = File::options().write(true).open(cluster.segment_on_second(&name)).unwrap();
    let length_of_ten = segment.metadata().unwrap().len();
    send(&servers, &name, 10..20).await;
    let reader = KafkaSource::new(&servers).topic(&name).subscribe(&name).await.unwrap();
    let before = receive(&*reader, 20).await;
    settle(&*reader, &before[..4]).await;

    cluster.crash_second(|| segment.set_len(length_of_ten).unwrap()).await;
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
