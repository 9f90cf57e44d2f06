//! An Apache Kafka source, publisher and transactions, on librdkafka.

mod assignment;
mod committer;
mod dead_letters;
mod membership;
mod offsets;
mod options;
mod poller;
mod positions;
mod producer;
mod publisher;
mod record;
mod source;
mod topics;
mod transform;

pub use crate::publisher::{KafkaPublisher, KafkaPublisherBuilder};
pub use crate::source::KafkaSource;
pub use crate::transform::KafkaTransaction;
