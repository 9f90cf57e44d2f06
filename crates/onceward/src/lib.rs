//! One effect per message on Kafka, RabbitMQ and RocketMQ, through crashes, rebalances and outages.
//!
//! Write one handler, attach it to your brokers, and choose a guarantee. Start at
//! [`Consumer::builder`].
//!
//! ```
//! use onceward::memory::{MemorySource, MemoryStore};
//! use onceward::{Consumer, Envelope, HandlerError, Id, Message};
//!
//! #[derive(serde::Deserialize)]
//! struct Payment {
//!     cents: u64,
//! }
//!
//! async fn charge(payment: Message<Payment>) -> Result<(), HandlerError> {
//!     println!("charging {} cents under the key {}", payment.cents, payment.key());
//!     Ok(())
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), onceward::Error> {
//! let queue = MemorySource::new();
//! queue.push(Envelope::new(r#"{"id": "p-1", "cents": 500}"#));
//! queue.push(Envelope::new(r#"{"id": "p-1", "cents": 500}"#));
//! queue.finish();
//!
//! let consumer = Consumer::builder("billing")
//!     .source(queue)
//!     .id(Id::json("/id"))
//!     .leased(MemoryStore::new(), charge);
//! let handle = consumer.handle();
//! consumer.run_until(onceward::shutdown_signal()).await?;
//!
//! let counts = handle.status().counts;
//! assert_eq!((counts.applied, counts.duplicates), (1, 1));
//! # Ok(())
//! # }
//! ```
//!
//! Each broker and store is a cargo feature, and none is on by default: `kafka`, `rabbitmq`,
//! `rocketmq`, `redis`, `postgres`, `mysql`, `sqlite` and `cache`. So are `tls`, `http` (routers for
//! metrics and health) and `opentelemetry` (trace context).

#[cfg(feature = "http")]
pub mod http;

pub use onceward_core::*;
#[cfg(feature = "kafka")]
pub use onceward_kafka::*;
#[cfg(feature = "rabbitmq")]
pub use onceward_rabbitmq::*;
#[cfg(feature = "redis")]
pub use onceward_redis::*;
#[cfg(feature = "rocketmq")]
pub use onceward_rocketmq::*;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub use onceward_sql::*;
