//! Turns AMQP messages into envelopes and dead letters, and envelopes into AMQP messages.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use onceward_core::{DeadLetter, Envelope, Error, Header, HeaderValue};

use crate::broker::short;

/// AMQP has no record key, so this header stands in for one.
const KEY: &str = "message_key";
/// Other brokers carry the content type as this header.
const CONTENT_TYPE: &str = "content-type";
pub(crate) const DELIVERY_COUNT: &str = "x-delivery-count";
const ACQUIRED_COUNT: &str = "x-acquired-count";
const PERSISTENT: u8 = 2;

/// What a delivery had that an envelope has no place for, kept for its dead letter.
#[derive(Clone)]
pub(crate) struct Native {
    pub(crate) properties: BasicProperties,
    pub(crate) exchange: ShortString,
    pub(crate) routing_key: ShortString,
}

pub(crate) fn to_envelope(body: Vec<u8>, properties: &BasicProperties) -> Envelope {
    let mut envelope = Envelope::new(body);
    let headers = properties.headers().iter().flatten();
    envelope.headers =
        headers.map(|(name, value)| Header::new(name.to_string(), to_header(value))).collect();
    if let Some(content_type) = properties.content_type()
        && envelope.header(CONTENT_TYPE).is_none()
    {
        envelope = envelope.with_header(CONTENT_TYPE, content_type.to_string());
    }
    envelope.record_key = envelope.header(KEY).and_then(HeaderValue::to_bytes);
    envelope.message_id = properties.message_id().as_ref().map(|id| id.to_string().into());
    envelope.timestamp = properties
        .timestamp()
        .and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
    envelope
}

fn to_header(value: &AMQPValue) -> HeaderValue {
    let bytes = |bytes| HeaderValue::Bytes(Bytes::copy_from_slice(bytes));
    match value {
        AMQPValue::Void => HeaderValue::Null,
        AMQPValue::ShortString(text) => bytes(text.as_str().as_bytes()),
        AMQPValue::LongString(text) => bytes(text.as_bytes()),
        AMQPValue::ByteArray(array) => bytes(array.as_slice()),
        AMQPValue::ShortShortInt(number) => HeaderValue::Integer((*number).into()),
        AMQPValue::ShortShortUInt(number) => HeaderValue::Integer((*number).into()),
        AMQPValue::ShortInt(number) => HeaderValue::Integer((*number).into()),
        AMQPValue::ShortUInt(number) => HeaderValue::Integer((*number).into()),
        AMQPValue::LongInt(number) => HeaderValue::Integer((*number).into()),
        AMQPValue::LongUInt(number) => HeaderValue::Integer((*number).into()),
        AMQPValue::LongLongInt(number) => HeaderValue::Integer(*number),
        _ => HeaderValue::Other,
    }
}

fn text(bytes: impl AsRef<[u8]>) -> AMQPValue {
    AMQPValue::LongString(bytes.as_ref().into())
}

pub(crate) fn of_envelope(envelope: &Envelope, id: &[u8]) -> Result<BasicProperties, Error> {
    let mut headers = FieldTable::default();
    for header in &envelope.headers {
        let value = match &header.value {
            HeaderValue::Bytes(bytes) => text(bytes),
            HeaderValue::Integer(number) => AMQPValue::LongLongInt(*number),
            _ => AMQPValue::Void,
        };
        headers.insert(short("a header's name", &header.name)?, value);
    }
    if let Some(key) = &envelope.record_key {
        headers.insert(KEY.into(), text(key));
    }
    let properties =
        BasicProperties::default().with_delivery_mode(PERSISTENT).with_headers(headers);
    let content_type =
        envelope.header_text(CONTENT_TYPE).and_then(|text| short("a content type", text).ok());
    let properties = content_type.into_iter().fold(properties, BasicProperties::with_content_type);
    Ok(properties.with_message_id(short("a message id", id)?))
}

/// The original's properties, with their types, and the letter's headers.
///
/// What would make the broker drop, refuse or copy the letter moves to an `x-original-` header.
pub(crate) fn of_letter(letter: &DeadLetter, native: &Native, frame_max: usize) -> BasicProperties {
    let original = &native.properties;
    let mut headers =
        original.headers().as_ref().map(|table| table.inner().clone()).unwrap_or_default();
    headers.retain(|name, _| {
        !DeadLetter::replaces(name.as_str().as_bytes()) && name.as_str() != DELIVERY_COUNT
    });
    // lapin reads some names and nestings that it refuses to write.
    headers.retain(|name, value| header_size(name, value) < usize::MAX);
    let moved = [
        ("x-original-exchange", Some(text(native.exchange.as_str()))),
        ("x-original-routing-key", Some(text(native.routing_key.as_str()))),
        ("x-original-expiration", original.expiration().as_ref().map(|value| text(value.as_str()))),
        ("x-original-user-id", original.user_id().as_ref().map(|value| text(value.as_str()))),
        ("x-original-cc", headers.remove("CC")),
        ("x-original-bcc", headers.remove("BCC")),
    ];
    let moved = moved.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let own = letter.headers().into_iter().map(|(name, value)| (name, text(value)));

    let kept = without_expiry_and_user(original).with_delivery_mode(PERSISTENT);
    // All properties share one frame. Where the original nearly fills it, the letter says less.
    let mut room =
        frame_max.saturating_sub(frame_size(&kept.clone().with_headers(headers.clone().into())));
    for (name, value) in own.chain(moved) {
        if let Some(left) = room.checked_sub(header_size(&name.into(), &value)) {
            room = left;
            headers.entry(name.into()).or_insert(value);
        }
    }
    kept.with_headers(headers.into())
}

/// A letter's properties, without what reading it has added.
pub(crate) fn of_replay(letter: &BasicProperties) -> BasicProperties {
    let mut headers =
        letter.headers().as_ref().map(|table| table.inner().clone()).unwrap_or_default();
    headers.retain(|name, _| ![DELIVERY_COUNT, ACQUIRED_COUNT].contains(&name.as_str()));
    letter.clone().with_headers(headers.into())
}

/// lapin can set a property but not clear one.
fn without_expiry_and_user(original: &BasicProperties) -> BasicProperties {
    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let texts: [(_, Setter); 8] = [
        (original.content_type(), BasicProperties::with_content_type),
        (original.content_encoding(), BasicProperties::with_content_encoding),
        (original.correlation_id(), BasicProperties::with_correlation_id),
        (original.reply_to(), BasicProperties::with_reply_to),
        (original.message_id(), BasicProperties::with_message_id),
        (original.kind(), BasicProperties::with_type),
        (original.app_id(), BasicProperties::with_app_id),
        (original.cluster_id(), BasicProperties::with_cluster_id),
    ];
    let mut kept = BasicProperties::default();
    for (value, set) in texts {
        // A NUL can be received, but not sent.
        kept = value.iter().map(|text| text.as_str().replace('\0', " ").into()).fold(kept, set);
    }
    let kept = original.priority().iter().copied().fold(kept, BasicProperties::with_priority);
    original.timestamp().iter().copied().fold(kept, BasicProperties::with_timestamp)
}

fn header_size(name: &ShortString, value: &AMQPValue) -> usize {
    let mut alone = FieldTable::default();
    alone.insert(name.clone(), value.clone());
    frame_size(&BasicProperties::default().with_headers(alone))
}

/// The size of the frame that carries these properties, or the most if none can.
pub(crate) fn frame_size(properties: &BasicProperties) -> usize {
    const FRAME_OVERHEAD: usize = 20;
    let written = lapin::protocol::basic::gen_properties(properties)(Vec::new().into());
    written.map_or(usize::MAX, |written| written.write.len() + FRAME_OVERHEAD)
}
