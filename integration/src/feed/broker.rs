//! The brokers and their modes.

use crate::servers::{self, AMQP, AMQP_CLUSTER, KAFKA, KAFKA_CLUSTER, NATS, ROCKETMQ, SQS};

/// A broker, in one of its modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Broker {
    /// Kafka, with the classic cooperative group protocol.
    Kafka,
    /// Kafka, with `group.protocol=consumer`.
    KafkaNewProtocol,
    /// Kafka with three nodes.
    KafkaCluster,
    /// A classic RabbitMQ queue.
    Classic,
    /// A quorum queue without a delivery limit.
    Quorum,
    /// The same on three nodes.
    QuorumCluster,
    /// A classic queue with one active consumer.
    SingleActive,
    /// A normal RocketMQ topic.
    RocketMq,
    /// A RocketMQ FIFO topic, read by an ordered group.
    RocketMqFifo,
    /// A JetStream stream.
    Nats,
    /// A standard queue of ElasticMQ.
    Sqs,
    /// A FIFO queue of ElasticMQ.
    SqsFifo,
}

impl Broker {
    /// The ones that differ in how they deliver again.
    pub const ALL: [Self; 6] =
        [Self::Kafka, Self::Classic, Self::Quorum, Self::RocketMq, Self::Nats, Self::Sqs];

    /// Kafka with each group protocol that the server has. The new one came with Kafka 4.
    pub fn kafka_protocols() -> Vec<Self> {
        if servers::are_oldest() {
            vec![Self::Kafka]
        } else {
            vec![Self::Kafka, Self::KafkaNewProtocol]
        }
    }

    /// Whether it keeps a log with offsets.
    pub fn is_kafka(self) -> bool {
        matches!(self, Self::Kafka | Self::KafkaNewProtocol | Self::KafkaCluster)
    }

    /// Whether a key's order holds across processes and crashes.
    pub fn keeps_order(self) -> bool {
        self.is_kafka() || matches!(self, Self::SingleActive | Self::RocketMqFifo | Self::SqsFifo)
    }

    /// Where its servers are.
    pub fn address(self) -> &'static str {
        match self {
            Self::Kafka | Self::KafkaNewProtocol => KAFKA,
            Self::KafkaCluster => KAFKA_CLUSTER,
            Self::Classic | Self::Quorum | Self::SingleActive => AMQP,
            Self::QuorumCluster => AMQP_CLUSTER,
            Self::RocketMq | Self::RocketMqFifo => ROCKETMQ,
            Self::Nats => NATS,
            Self::Sqs | Self::SqsFifo => SQS,
        }
    }

    pub(super) fn first_node(self) -> &'static str {
        self.address().split(',').next().unwrap()
    }

    pub(super) fn is_sqs(self) -> bool {
        matches!(self, Self::Sqs | Self::SqsFifo)
    }

    pub(super) fn is_rocketmq(self) -> bool {
        matches!(self, Self::RocketMq | Self::RocketMqFifo)
    }
}
