//! What a broker says about a feed: its backlog, its offsets and its messages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward::source::MessageSource;
use onceward::{Envelope, KafkaSource, NatsSource, RabbitSource, RocketMqSource, SqsSource};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use super::{Broker, Feed, look_up, receive};
use crate::servers::{AMQP, KAFKA, NATS, ROCKETMQ, SQS, kafka_client};
use crate::{PATIENCE, fresh_name, nats, rocketmq, sqs};

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

impl Feed {
    /// What a new consumer would get: on Kafka all that is not committed, on RabbitMQ what is ready.
    pub async fn backlog(&self) -> i64 {
        if self.broker.is_rocketmq() {
            return rocketmq::backlog(&self.name, &self.name).await;
        }
        if self.broker == Broker::Nats {
            return nats::backlog(self.jetstream.get_or_init(nats::jetstream).await, &self.name)
                .await;
        }
        if self.broker.is_sqs() {
            return sqs::backlog(&self.queue_url()).await;
        }
        if !self.broker.is_kafka() {
            return look_up(self.broker.first_node(), &self.name).await.unwrap().0.into();
        }
        // While leaders and coordinators move, nothing says that it is empty.
        let (Ok(committed), Some(ends)) = (self.try_committed().await, self.log_ends().await)
        else {
            return i64::MAX;
        };
        ends - committed.into_iter().flatten().sum::<i64>()
    }

    /// The group's offset in each partition.
    pub async fn committed(&self) -> Vec<Option<i64>> {
        self.try_committed().await.unwrap()
    }

    async fn try_committed(&self) -> rdkafka::error::KafkaResult<Vec<Option<i64>>> {
        let committed = self.ask_group(Offset::Invalid, |group, list| {
            let committed = group.committed_offsets(list, QUERY_TIMEOUT)?;
            Ok(committed
                .elements()
                .iter()
                .map(|element| element.offset().to_raw().filter(|offset| *offset >= 0))
                .collect())
        });
        committed.await
    }

    /// Sets the group's offset in every partition, as an operator would.
    pub async fn reset_to(&self, offset: i64) {
        let commit =
            |group: &BaseConsumer, list| group.commit(&list, rdkafka::consumer::CommitMode::Sync);
        self.ask_group(Offset::Offset(offset), commit).await.unwrap();
    }

    pub(super) async fn log_ends(&self) -> Option<i64> {
        let ends = self.ask_group(Offset::End, |group, list| {
            let ends = group.offsets_for_times(list, QUERY_TIMEOUT).ok()?;
            ends.elements()
                .iter()
                .map(|element| element.offset().to_raw().filter(|end| *end >= 0))
                .sum()
        });
        ends.await
    }

    async fn ask_group<R: Send + 'static>(
        &self,
        offset: Offset,
        ask: fn(&BaseConsumer, TopicPartitionList) -> R,
    ) -> R {
        let mut config = kafka_client(self.broker.address());
        config.set("group.id", &self.group_id).set("enable.auto.commit", "false");
        let group =
            self.group.get_or_init(async || Arc::new(config.create().unwrap())).await.clone();
        let mut list = TopicPartitionList::new();
        (0..self.partitions)
            .for_each(|number| list.add_partition_offset(&self.name, number, offset).unwrap());
        tokio::task::spawn_blocking(move || ask(&group, list)).await.unwrap()
    }

    /// Waits for this many dead letters, as `onceward dlq` reads them.
    pub(super) async fn browse(&self, count: usize) -> Vec<Envelope> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let pass = match self.broker {
                Broker::Nats => NatsSource::new(NATS).dead_letters(&self.name).await,
                _ => {
                    SqsSource::new(self.queue_url())
                        .client(sqs::client(SQS))
                        .dead_letters(&self.name)
                        .await
                }
            };
            let (mut pass, mut letters) = (pass.unwrap(), Vec::new());
            while letters.len() < count
                && let page @ [_, ..] = &pass.read().await.unwrap()[..]
            {
                letters.extend(page.iter().map(|letter| letter.envelope.clone()));
            }
            pass.close().await;
            if letters.len() >= count {
                return letters;
            }
            assert!(Instant::now() < deadline, "only {} dead letters came", letters.len());
        }
    }

    /// Waits for this many messages of another topic or queue, and leaves them there.
    pub async fn peek(&self, name: &str, count: usize) -> Vec<Envelope> {
        let mut consumer = "peek".to_owned();
        let source: Box<dyn MessageSource> = if self.broker.is_kafka() {
            Box::new(KafkaSource::new(KAFKA).topic(name).option("group.id", fresh_name()))
        } else if self.broker.is_rocketmq() {
            consumer = fresh_name();
            rocketmq::create_consumer(&consumer, false).await;
            rocketmq::start_at_oldest(&consumer, name).await;
            Box::new(RocketMqSource::new(ROCKETMQ).topic(name))
        } else if self.broker == Broker::Nats {
            consumer = fresh_name();
            Box::new(NatsSource::new(NATS).stream(name))
        } else if self.broker.is_sqs() {
            Box::new(SqsSource::new(sqs::url(name)).client(sqs::client(SQS)).prefetch(count))
        } else {
            Box::new(RabbitSource::new(AMQP).queue(name).prefetch(count.try_into().unwrap()))
        };
        let reader = source.subscribe(&consumer).await.unwrap();
        let mut deliveries = receive(&*reader, count).await;
        deliveries.truncate(count);
        reader.close().await;
        deliveries.into_iter().map(|delivery| delivery.envelope).collect()
    }
}
