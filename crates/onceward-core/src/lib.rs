//! Onceward's pipeline, and the traits that brokers and stores implement.
//!
//! Services depend on the `onceward` crate, which re-exports this one beside the adapters. This
//! crate names no broker and no database.

mod codec;
mod consumer;
mod dead_letter;
mod envelope;
mod error;
mod guarantee;
mod handler;
mod identity;
mod json;
mod message;
mod message_ids;
mod pipeline;
mod publisher;
mod scheduler;
mod telemetry;

#[doc(hidden)]
pub mod admin;
pub mod memory;
pub mod source;
pub mod store;

pub use async_trait::async_trait;
pub use bytes::Bytes;

pub use crate::codec::{Codec, Json, Raw};
pub use crate::consumer::{
    Consumer, ConsumerBuilder, Counts, Handle, Oldest, Problem, Status, Wait, shutdown_signal,
};
pub use crate::dead_letter::{DeadLetter, Reason};
pub use crate::envelope::{Envelope, Header, HeaderValue};
pub use crate::error::{BoxError, Error, redact_url};
pub use crate::guarantee::{Once, Turn, run_once};
pub use crate::handler::{Handler, HandlerError, Input, TransactionalHandler};
pub use crate::identity::{CloudEvents, Content, DebeziumOutbox, Id, IdType, Key, Lanes};
pub use crate::message::Message;
pub use crate::message_ids::MessageIds;
pub use crate::publisher::{Outgoing, Publisher};
