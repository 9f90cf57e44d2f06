//! A RabbitMQ source and publisher, on lapin.

mod broker;
mod dead_letters;
mod properties;
mod publisher;
mod queues;
mod session;
mod source;
mod subscription;

pub use crate::publisher::RabbitPublisher;
pub use crate::source::RabbitSource;
