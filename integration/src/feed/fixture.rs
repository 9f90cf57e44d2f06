//! A feed, as the conformance suite uses it.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use onceward::source::MessageSource;
use onceward::{Envelope, KafkaSource, NatsSource, RabbitSource, RocketMqSource, SqsSource};
use onceward_testkit::conformance::SourceFixture;
use rdkafka::consumer::{BaseConsumer, Consumer};

use super::{Broker, Feed};
use crate::relay::Relay;
use crate::servers::{AMQP, KAFKA, NATS, ROCKETMQ, SQS, kafka_client};
use crate::sqs;

#[async_trait]
impl SourceFixture for Feed {
    fn source(&self) -> Box<dyn MessageSource> {
        let kafka = KafkaSource::new(self.broker.address()).topic(&self.name);
        match self.broker {
            Broker::Kafka | Broker::KafkaCluster => Box::new(kafka),
            Broker::KafkaNewProtocol => Box::new(kafka.option("group.protocol", "consumer")),
            Broker::Classic | Broker::Quorum | Broker::QuorumCluster | Broker::SingleActive => {
                Box::new(RabbitSource::new(self.broker.address()).queue(&self.name))
            }
            Broker::RocketMq | Broker::RocketMqFifo => {
                Box::new(RocketMqSource::new(ROCKETMQ).topic(&self.name))
            }
            Broker::Nats => Box::new(NatsSource::new(NATS).stream(&self.name)),
            Broker::Sqs | Broker::SqsFifo => {
                Box::new(SqsSource::new(self.queue_url()).client(sqs::client(SQS)))
            }
        }
    }

    async fn send(&self, envelopes: Vec<Envelope>) {
        let results = self.publisher.publish(&self.addressed(envelopes)).await;
        results.into_iter().for_each(Result::unwrap);
    }

    async fn revocable_source(&self) -> Option<(Box<dyn MessageSource>, BoxFuture<'_, ()>)> {
        if self.broker.is_kafka() {
            // The source also reads the replay topic, so a fair share for a rival is all of this one.
            let (mut config, topic) = (kafka_client(KAFKA), self.name.clone());
            config.set("group.id", &topic).set("enable.auto.commit", "false");
            match self.broker {
                Broker::Kafka => config.set("partition.assignment.strategy", "cooperative-sticky"),
                _ => config.set("group.protocol", "consumer"),
            };
            let rival = async move {
                let rival: BaseConsumer = config.create().unwrap();
                rival.subscribe(&[&topic]).unwrap();
                // The suite's deadline bounds this wait.
                while rival.poll(Duration::ZERO).is_none_or(|read| read.is_err()) {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            };
            return Some((self.source(), Box::pin(rival)));
        }
        let server = self.broker.address();
        let relay = self.relay.get_or_init(|| Relay::to(server)).await;
        let (url, name) = (relay.reroute(server), &self.name);
        let source: Box<dyn MessageSource> = match server {
            AMQP => {
                return Some((
                    Box::new(RabbitSource::new(url).queue(name)),
                    Box::pin(async { relay.cut() }),
                ));
            }
            NATS => Box::new(NatsSource::new(url).stream(name)),
            SQS => Box::new(SqsSource::new(self.queue_url()).client(sqs::client(&url))),
            _ => Box::new(RocketMqSource::new(url).topic(name)),
        };
        Some((source, Box::pin(relay.stall())))
    }

    async fn dead_letters(&self, count: usize) -> Vec<Envelope> {
        if self.broker == Broker::Nats || self.broker.is_sqs() {
            return self.browse(count).await;
        }
        let separator = if self.broker.is_rocketmq() { '-' } else { '.' };
        self.peek(&format!("{}{separator}dlq", self.name), count).await
    }
}
