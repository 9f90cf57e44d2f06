//! A RabbitMQ source and publisher, on lapin.

mod broker;
mod properties;
mod publisher;
mod session;
mod source;
mod subscription;

pub use crate::publisher::RabbitPublisher;
pub use crate::source::RabbitSource;
