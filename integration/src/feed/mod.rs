//! A new topic or queue, and how tests fill it.

mod broker;
mod fixture;
mod inspect;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_nats::jetstream::Context;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, ConnectionProperties};
use onceward::source::{Delivery, Event, Room, Subscription};
use onceward::{
    Bytes, Envelope, KafkaPublisher, NatsPublisher, Outgoing, Publisher, RabbitPublisher,
    RocketMqPublisher, SqsPublisher,
};
use onceward_examples::local;
use onceward_testkit::conformance::SourceFixture;
use rdkafka::consumer::BaseConsumer;
use tokio::sync::OnceCell;

pub use self::broker::Broker;
use crate::relay::Relay;
use crate::servers::{NATS, ROCKETMQ, SQS};
use crate::{PATIENCE, eventually, fresh_name, nats, rocketmq, sqs};

/// The order `m-N`, in the lane `o-LANE`, for one of `products`.
pub fn order(number: usize, lane: usize, products: usize) -> Envelope {
    let (id, order_id) = (format!("m-{number}"), format!("o-{lane}"));
    let body = serde_json::json!({
        "messageId": id, "orderId": order_id, "productId": number * 7 % products, "quantity": 1 + number % 3
    });
    Envelope::new(body.to_string()).with_record_key(order_id).with_message_id(id)
}

/// Orders in lanes of their own.
pub fn orders(numbers: impl IntoIterator<Item = usize>) -> Vec<Envelope> {
    numbers.into_iter().map(|number| order(number, number, 1_000)).collect()
}

/// A channel on a new connection, which must be kept for as long.
pub async fn channel_to(url: &str) -> (Connection, Channel) {
    let connection = Connection::connect(url, ConnectionProperties::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    (connection, channel)
}

/// How many of a queue's messages are ready, and how many consumers it has.
pub async fn look_up(url: &str, queue: &str) -> Option<(u32, u32)> {
    let (_connection, channel) = channel_to(url).await;
    let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
    let found = channel.queue_declare(queue.into(), passive, FieldTable::default()).await.ok()?;
    Some((found.message_count(), found.consumer_count()))
}

/// Sends messages, which must all be confirmed.
pub async fn publish(publisher: &dyn Publisher, destination: &str, envelopes: Vec<Envelope>) {
    let messages = Vec::from_iter(envelopes.into_iter().map(|one| Outgoing::new(destination, one)));
    publisher.publish(&messages).await.into_iter().for_each(Result::unwrap);
}

/// Waits for at least this many deliveries, and passes over other events.
pub async fn receive(subscription: &dyn Subscription, count: usize) -> Vec<Delivery> {
    let mut all = Vec::new();
    while all.len() < count {
        let event =
            tokio::time::timeout(PATIENCE, subscription.receive(Room::new(1_000, usize::MAX)));
        if let Event::Deliveries(deliveries) = event.await.expect("the messages come").unwrap() {
            all.extend(deliveries);
        }
    }
    all
}

fn destination(broker: Broker, name: &str) -> String {
    if broker == Broker::SqsFifo { format!("{name}.fifo") } else { name.to_owned() }
}

/// A topic or queue that has the name of the consumer that reads it.
pub struct Feed {
    /// Where it is.
    pub broker: Broker,
    /// Its name, and the consumer's.
    pub name: String,
    group_id: String,
    partitions: i32,
    publisher: Box<dyn Publisher>,
    group: OnceCell<Arc<BaseConsumer>>,
    relay: OnceCell<Relay>,
    jetstream: OnceCell<Context>,
    sent_ids: Mutex<HashSet<Option<Bytes>>>,
}

impl Feed {
    /// Creates one under a new name. RabbitMQ has no partitions.
    pub async fn new(broker: Broker, partitions: i32) -> Self {
        Self::create(broker, &fresh_name(), partitions).await
    }

    /// Creates one under this name.
    pub async fn create(broker: Broker, name: &str, partitions: i32) -> Self {
        let publisher: Box<dyn Publisher> = if broker.is_kafka() {
            local::create_topic(broker.address(), name, partitions).await.unwrap();
            Box::new(KafkaPublisher::builder(broker.address()).build().unwrap())
        } else if broker.is_rocketmq() {
            rocketmq::create_topic(name, partitions, broker == Broker::RocketMqFifo).await;
            rocketmq::create_consumer(name, broker == Broker::RocketMqFifo).await;
            rocketmq::start_at_oldest(name, name).await;
            Box::new(RocketMqPublisher::new(ROCKETMQ))
        } else if broker == Broker::Nats {
            nats::jetstream().await.create_stream(nats::stream_named(name)).await.unwrap();
            Box::new(NatsPublisher::new(NATS))
        } else if broker.is_sqs() {
            sqs::create_queue(&destination(broker, name)).await;
            Box::new(SqsPublisher::new(sqs::url(name)).client(sqs::client(SQS)))
        } else {
            let mut arguments = FieldTable::default();
            if broker == Broker::SingleActive {
                arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
            } else if broker != Broker::Classic {
                arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
                arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
            }
            local::declare_queue(broker.first_node(), name, arguments).await.unwrap();
            Box::new(RabbitPublisher::new(broker.address()))
        };
        let (group, relay, jetstream, sent_ids) = Default::default();
        let feed = Self {
            broker,
            name: name.to_owned(),
            group_id: name.to_owned(),
            partitions,
            publisher,
            group,
            relay,
            jetstream,
            sent_ids,
        };
        if broker.is_kafka() {
            eventually("the topic has leaders", async || feed.log_ends().await.is_some()).await;
        }
        feed
    }

    /// The same topic, as another group sees it.
    pub fn as_group(self, group: &str) -> Self {
        Self { group_id: group.to_owned(), group: OnceCell::default(), ..self }
    }

    /// Reads it as its consumer.
    pub async fn subscribe(&self) -> Box<dyn Subscription> {
        self.source().subscribe(&self.name).await.unwrap()
    }

    /// The flags that make `orders-mixed` read it.
    pub fn flags(&self) -> Vec<String> {
        let flags = if self.broker.is_sqs() {
            return vec!["--sqs".to_owned(), self.queue_url()];
        } else if self.broker == Broker::Nats {
            ["--nats", NATS, "--stream"]
        } else if self.broker.is_kafka() {
            ["--kafka", self.broker.address(), "--topic"]
        } else if self.broker.is_rocketmq() {
            ["--rocketmq", ROCKETMQ, "--rocketmq-topic"]
        } else {
            ["--amqp", self.broker.address(), "--queue"]
        };
        [flags[0], flags[1], flags[2], &self.name].map(str::to_owned).into()
    }

    /// What a publisher knows it by.
    pub fn destination(&self) -> String {
        destination(self.broker, &self.name)
    }

    /// Its URL, on SQS.
    pub fn queue_url(&self) -> String {
        sqs::url(&self.destination())
    }

    fn addressed(&self, envelopes: Vec<Envelope>) -> Vec<Outgoing> {
        let address = |envelope: Envelope| {
            // A stream would drop a resend to the same subject, and tests want their duplicates.
            let is_resend = self.broker == Broker::Nats
                && !self.sent_ids.lock().unwrap().insert(envelope.message_id.clone());
            let destination = if is_resend {
                format!("{}.{}", self.name, fresh_name())
            } else {
                self.destination()
            };
            Outgoing::new(destination, envelope)
        };
        envelopes.into_iter().map(address).collect()
    }

    /// Sends again what the broker did not confirm, as a producer must where servers are overloaded or coming back.
    pub async fn send_until_confirmed(&self, envelopes: Vec<Envelope>) {
        let (mut unsent, deadline) = (self.addressed(envelopes), Instant::now() + PATIENCE);
        loop {
            let results = self.publisher.publish(&unsent).await;
            let Some(error) = results.iter().find_map(|result| result.as_ref().err()) else {
                return;
            };
            assert!(Instant::now() < deadline, "{error}");
            let mut results = results.iter();
            unsent.retain(|_| results.next().is_some_and(Result::is_err));
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Sends to another topic or queue of the same broker.
    pub async fn send_to(&self, destination: &str, envelopes: Vec<Envelope>) {
        publish(&*self.publisher, destination, envelopes).await;
    }

    /// Sends dead letters back to the consumer.
    pub async fn replay(&self, letters: Vec<Envelope>) {
        let suffix = match self.broker {
            Broker::Kafka | Broker::KafkaNewProtocol | Broker::KafkaCluster => ".replay",
            Broker::RocketMq | Broker::RocketMqFifo | Broker::Sqs | Broker::SqsFifo => "-replay",
            Broker::Nats => return nats::replay(&self.name, letters).await,
            _ => "",
        };
        self.send_to(&format!("{}{suffix}", self.name), letters).await;
    }
}
