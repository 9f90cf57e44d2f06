//! Turns Kafka records into envelopes, and back.

use std::ffi::CStr;
use std::time::{Duration, UNIX_EPOCH};
use std::{ptr, slice};

use bytes::Bytes;
use onceward_core::{Envelope, Header, HeaderValue};
use rdkafka::bindings::{rd_kafka_header_get_all, rd_kafka_message_headers};
use rdkafka::message::{BorrowedMessage, Message, OwnedHeaders};
use rdkafka::producer::FutureRecord;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as OK;

/// Kafka's protocol has no message id, so this header stands in for one.
const MESSAGE_ID: &str = "message_id";

pub(crate) fn to_envelope(message: &BorrowedMessage<'_>) -> Envelope {
    let mut envelope = Envelope::default();
    envelope.body = message.payload().map(Bytes::copy_from_slice);
    envelope.record_key = message.key().map(Bytes::copy_from_slice);
    envelope.headers = read_headers(message);
    envelope.message_id = envelope.header(MESSAGE_ID).and_then(HeaderValue::to_bytes);
    let millis = message.timestamp().to_millis().and_then(|millis| millis.try_into().ok());
    envelope.timestamp =
        millis.and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis)));
    envelope
}

#[expect(unsafe_code, reason = "rdkafka's own reader panics on a name that is not UTF-8")]
fn read_headers(message: &BorrowedMessage<'_>) -> Vec<Header> {
    let (mut list, mut headers) = (ptr::null_mut(), Vec::new());
    let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
    // SAFETY: the list, its NUL-terminated names and its values of `size` bytes belong to the
    // message, which outlives this block. Each pointer is read only after the call that set it
    // succeeded.
    unsafe {
        if rd_kafka_message_headers(message.ptr(), &mut list) != OK {
            return headers;
        }
        while rd_kafka_header_get_all(list, headers.len(), &mut name, &mut value, &mut size) == OK {
            let value = if value.is_null() {
                HeaderValue::Null
            } else {
                HeaderValue::Bytes(Bytes::copy_from_slice(slice::from_raw_parts(
                    value.cast(),
                    size,
                )))
            };
            headers
                .push(Header::new(Bytes::copy_from_slice(CStr::from_ptr(name).to_bytes()), value));
        }
    }
    headers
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
