//! Finds a message's id, and makes its dedup key and lane.

mod content;
mod key;
mod lanes;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use sha2::{Digest, Sha256};

pub use self::content::Content;
pub use self::key::Key;
pub(crate) use self::key::MAX_NAME_BYTES;
pub use self::lanes::Lanes;
use crate::json::{self, JsonError, Pointer};
use crate::source::Delivery;
use crate::{Envelope, HeaderValue};

const MAX_ID_BYTES: usize = 64 * 1024;

/// Where a message's id is. It is declared, never guessed.
///
/// Ids are bytes, compared exactly: `7` and `"7"` are one id, while `007` and `AbC` differ from
/// `7` and `abc`. A message whose id is missing, null, blank or over 64 KiB is parked.
#[derive(Clone, Debug)]
pub struct Id {
    place: Place,
    namespace: String,
}

#[derive(Clone)]
enum Place {
    Json(Pointer),
    Header(String),
    RecordKey,
    MessageId,
    Position,
    ContentHash,
    Custom(Arc<Extractor>),
}

type Extractor = dyn Fn(&Delivery) -> Option<Bytes> + Send + Sync;

#[derive(Debug, thiserror::Error)]
pub(crate) enum IdError {
    #[error(transparent)]
    Body(#[from] JsonError),
    #[error("no id: {0}")]
    Unusable(String),
}

impl Id {
    fn at(place: Place) -> Self {
        Self { place, namespace: String::new() }
    }

    /// A string or number in a JSON body, at a JSON Pointer such as `/messageId`.
    pub fn json(pointer: &str) -> Self {
        Self::at(Place::Json(Pointer::new(pointer)))
    }

    /// A header. If it repeats, the values must agree.
    pub fn header(name: impl Into<String>) -> Self {
        Self::at(Place::Header(name.into()))
    }

    /// The record key. Right only where each key is sent once.
    pub fn record_key() -> Self {
        Self::at(Place::RecordKey)
    }

    /// The broker's own message id field. Many producers make a new one when they resend.
    pub fn message_id() -> Self {
        Self::at(Place::MessageId)
    }

    /// The topic, partition and offset. It catches redeliveries but not a producer's resend, and
    /// it mistakes a recreated topic's messages for duplicates.
    pub fn position() -> Self {
        Self::at(Place::Position)
    }

    /// The SHA-256 of the body. Two events with the same bytes count as one.
    pub fn content_hash() -> Self {
        Self::at(Place::ContentHash)
    }

    /// Whatever a function finds. It runs on the consumer's own task, so it must not block.
    pub fn from_fn<I: Into<Bytes>>(
        find: impl Fn(&Delivery) -> Option<I> + Send + Sync + 'static,
    ) -> Self {
        Self::at(Place::Custom(Arc::new(move |delivery| find(delivery).map(Into::into))))
    }

    /// Keeps these ids apart from another producer's, where the two could overlap. It is part of
    /// the dedup key, so changing it makes every old message new.
    #[must_use]
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        match &self.place {
            _ if self.namespace.len() > MAX_NAME_BYTES => {
                Err(format!("an id's namespace is over {MAX_NAME_BYTES} bytes; shorten it"))
            }
            Place::Json(pointer) => pointer.check(),
            _ => Ok(()),
        }
    }

    pub(crate) fn key(&self, consumer: &str, id: &[u8]) -> Key {
        Key::new(consumer, &self.namespace, id)
    }

    pub(crate) fn read(&self, delivery: &Delivery) -> Result<Bytes, IdError> {
        let place = &self.place;
        let unusable = |problem| IdError::Unusable(format!("{place:?} {problem}"));
        let mut values = place.values(delivery)?.into_iter();
        let first = values.next().unwrap_or(Err("is missing"));
        if values.any(|other| other != first) {
            return Err(unusable("repeats with different values"));
        }
        match first.map_err(unusable)? {
            id if id.len() > MAX_ID_BYTES => Err(unusable("is over 64 KiB")),
            id if str::from_utf8(&id).is_ok_and(|id| id.trim().is_empty()) => {
                Err(unusable("is blank"))
            }
            id => Ok(id),
        }
    }
}

/// A value, or what is wrong with it.
type Found = Result<Bytes, &'static str>;

impl Place {
    fn values(&self, delivery: &Delivery) -> Result<Vec<Found>, JsonError> {
        let Delivery { envelope, origin, .. } = delivery;
        let single = match self {
            Self::Json(pointer) => {
                let values = pointer.find(json::text(envelope)?)?;
                return Ok(values.into_iter().map(json_scalar).collect());
            }
            Self::Header(name) => return Ok(header_values(envelope, name)),
            Self::RecordKey => envelope.key.clone(),
            Self::MessageId => envelope.message_id.clone(),
            Self::Position => (origin.partition.zip(origin.offset))
                .map(|(partition, offset)| format!("{}/{partition}/{offset}", origin.name).into()),
            Self::ContentHash => {
                let body = envelope.body.as_deref().unwrap_or_default();
                Some(hex::encode(Sha256::digest(body)).into())
            }
            Self::Custom(find) => find(delivery),
        };
        Ok(single.into_iter().map(Ok).collect())
    }
}

fn json_scalar(written: &str) -> Found {
    match written.as_bytes().first() {
        Some(b'"') => {
            let text: String = serde_json::from_str(written).map_err(|_| "is not valid Unicode")?;
            Ok(text.into())
        }
        // The digits as written: a float would round a large id into its neighbour.
        Some(b'-' | b'0'..=b'9') => Ok(Bytes::copy_from_slice(written.as_bytes())),
        Some(b'n') => Err("is null"),
        _ => Err("is neither a string nor a number"),
    }
}

fn header_values(envelope: &Envelope, name: &str) -> Vec<Found> {
    let headers = envelope.headers.iter().filter(|header| header.name == name);
    let values = headers.map(|header| match &header.value {
        HeaderValue::Null => Err("is null"),
        value => value.to_bytes().ok_or("is neither text, bytes nor an integer"),
    });
    values.collect()
}

impl fmt::Debug for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Json(pointer) => write!(f, "the JSON field {pointer}"),
            Self::Header(name) => write!(f, "the header {name}"),
            Self::RecordKey => f.write_str("the record key"),
            Self::MessageId => f.write_str("the broker's message id"),
            Self::Position => f.write_str("the position, which only log brokers have,"),
            Self::ContentHash => f.write_str("the content hash"),
            Self::Custom(_) => f.write_str("the id function's result"),
        }
    }
}
