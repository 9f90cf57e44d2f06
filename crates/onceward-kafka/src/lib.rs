//! An Apache Kafka source and publisher, on librdkafka.

mod assignment;
mod offsets;
mod options;
mod poller;
mod publisher;
mod record;
mod source;
mod topics;

pub use crate::publisher::{KafkaPublisher, KafkaPublisherBuilder};
pub use crate::source::KafkaSource;
