//! Turns Kafka records into envelopes, and back.

use std::ffi::CStr;
use std::time::{Duration, UNIX_EPOCH};
use std::{ptr, slice};

use bytes::BytesMut;
use onceward_core::{Envelope, Header, HeaderValue};
use rdkafka::Timestamp;
use rdkafka::bindings::{
    rd_kafka_header_get_all, rd_kafka_message_headers, rd_kafka_message_leader_epoch,
};
use rdkafka::message::{BorrowedMessage, Message, OwnedHeaders};
use rdkafka::producer::FutureRecord;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as OK;

/// Kafka's protocol has no message id, so this header stands in for one.
const MESSAGE_ID: &str = "message_id";

/// Tells a record from another that took its offset after the log was cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RecordId {
    offset: i64,
    pub(crate) leader_epoch: Option<i32>,
    /// For brokers that have no epochs.
    timestamp: Timestamp,
}

impl RecordId {
    #[expect(unsafe_code, reason = "rdkafka does not give a record's leader epoch")]
    pub(crate) fn of(message: &BorrowedMessage<'_>) -> Self {
        // SAFETY: the message is alive, and came from a consumer.
        let epoch = unsafe { rd_kafka_message_leader_epoch(message.ptr()) };
        let leader_epoch = (epoch >= 0).then_some(epoch);
        Self { offset: message.offset(), leader_epoch, timestamp: message.timestamp() }
    }
}

pub(crate) fn to_envelope(message: &BorrowedMessage<'_>) -> Envelope {
    let (body, key) = (message.payload(), message.key());
    let headers = || (0..).map_while(|place| header(message, place));
    let parts =
        || headers().flat_map(|(name, value)| [Some(name), value]).chain([key, body]).flatten();
    // One buffer for all parts, which then only count references.
    let mut buffer = BytesMut::with_capacity(parts().map(<[u8]>::len).sum());
    let mut copy = |part: &[u8]| {
        buffer.extend_from_slice(part);
        buffer.split().freeze()
    };
    let mut envelope = Envelope::default();
    let own = |(name, value): (_, Option<_>)| {
        Header::new(copy(name), value.map(&mut copy).map_or(HeaderValue::Null, HeaderValue::Bytes))
    };
    envelope.headers = headers().map(own).collect();
    (envelope.record_key, envelope.body) = (key.map(&mut copy), body.map(&mut copy));
    envelope.message_id = envelope.header(MESSAGE_ID).and_then(HeaderValue::to_bytes);
    let millis = message.timestamp().to_millis().and_then(|millis| millis.try_into().ok());
    envelope.timestamp =
        millis.and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis)));
    envelope
}

#[expect(unsafe_code, reason = "rdkafka's own reader panics on a name that is not UTF-8")]
fn header<'a>(
    message: &'a BorrowedMessage<'_>,
    place: usize,
) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    let (mut list, mut name, mut value, mut size) = (ptr::null_mut(), ptr::null(), ptr::null(), 0);
    // SAFETY: the list, its NUL-terminated names and its values of `size` bytes belong to the
    // message, which outlives the result. Each pointer is read only after the call that set it
    // succeeded.
    unsafe {
        let exists = rd_kafka_message_headers(message.ptr(), &mut list) == OK
            && rd_kafka_header_get_all(list, place, &mut name, &mut value, &mut size) == OK;
        exists.then(|| {
            let value = (!value.is_null()).then(|| slice::from_raw_parts(value.cast(), size));
            (CStr::from_ptr(name).to_bytes(), value)
        })
    }
}

pub(crate) fn to_record<'a>(
    topic: &'a str,
    envelope: &'a Envelope,
) -> FutureRecord<'a, [u8], [u8]> {
    let mut headers = OwnedHeaders::new_with_capacity(envelope.headers.len() + 1);
    for header in &envelope.headers {
        headers = with_header(headers, &header.name, header.value.to_bytes().as_deref());
    }
    if envelope.message_id.is_some()
        && envelope.header(MESSAGE_ID).and_then(HeaderValue::to_bytes) != envelope.message_id
    {
        headers = with_header(headers, MESSAGE_ID.as_bytes(), envelope.message_id.as_deref());
    }
    let mut record = FutureRecord::to(topic).headers(headers);
    (record.key, record.payload) = (envelope.record_key.as_deref(), envelope.body.as_deref());
    record
}

#[expect(
    unsafe_code,
    reason = "rdkafka takes a name only as text, and a dead letter must keep any name"
)]
fn with_header(headers: OwnedHeaders, name: &[u8], value: Option<&[u8]>) -> OwnedHeaders {
    // SAFETY: `insert` hands the name's pointer and length to C, and never reads it as text.
    let key = unsafe { str::from_utf8_unchecked(name) };
    headers.insert(rdkafka::message::Header { key, value })
}
