//! A message's properties as AMQP encodes them. Names and texts are bytes, as they are to the broker.

use bytes::{Buf, BufMut, Bytes};

/// The properties that have names here, by their place in the encoding.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    ContentType = 0,
    ContentEncoding = 1,
    DeliveryMode = 3,
    Expiration = 7,
    MessageId = 8,
    Timestamp = 9,
    UserId = 11,
}

const HEADERS: usize = 2;
const SHORT: Width = Width::Prefixed(1);
const LONG: Width = Width::Prefixed(4);
const OCTET: Width = Width::Fixed(1);
#[rustfmt::skip]
const WIDTHS: [Width; 14] =
    [SHORT, SHORT, LONG, OCTET, OCTET, SHORT, SHORT, SHORT, SHORT, Width::Fixed(8), SHORT, SHORT, SHORT, SHORT];

/// A frame's own bytes, and the class, weight and body size that precede the properties.
const FRAME_OVERHEAD: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Properties {
    /// Without the headers.
    fields: [Option<Bytes>; WIDTHS.len()],
    pub(crate) headers: Vec<(Bytes, Value)>,
}

/// A header's value. Tables and arrays stay encoded, so their depth and content cannot matter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Value {
    kind: u8,
    data: Bytes,
}

#[derive(Clone, Copy)]
enum Width {
    Fixed(usize),
    /// By a length of this many bytes.
    Prefixed(usize),
}

impl Width {
    /// RabbitMQ's codes for the types, which differ from the standard's.
    fn of(kind: u8) -> Option<Self> {
        Some(match kind {
            b'V' => Self::Fixed(0),
            b't' | b'b' | b'B' => Self::Fixed(1),
            b's' | b'U' | b'u' => Self::Fixed(2),
            b'I' | b'i' | b'f' => Self::Fixed(4),
            b'D' => Self::Fixed(5),
            b'l' | b'L' | b'd' | b'T' => Self::Fixed(8),
            b'S' | b'x' | b'A' | b'F' => LONG,
            _ => return None,
        })
    }

    fn take(self, input: &mut Bytes) -> Option<Bytes> {
        let length = match self {
            Self::Fixed(length) => length,
            Self::Prefixed(prefix) => input.try_get_uint(prefix).ok()? as usize,
        };
        (length <= input.len()).then(|| input.split_to(length))
    }

    fn put(self, data: &[u8], output: &mut Vec<u8>) {
        if let Self::Prefixed(prefix) = self {
            output.put_uint(data.len() as u64, prefix);
        }
        output.put_slice(data);
    }
}

impl Value {
    pub(crate) const VOID: Self = Self { kind: b'V', data: Bytes::new() };

    pub(crate) fn text(text: impl Into<Bytes>) -> Self {
        Self { kind: b'S', data: text.into() }
    }

    pub(crate) fn integer(number: i64) -> Self {
        Self { kind: b'l', data: Bytes::copy_from_slice(&number.to_be_bytes()) }
    }

    pub(crate) fn as_bytes(&self) -> Option<&Bytes> {
        matches!(self.kind, b'S' | b'x').then_some(&self.data)
    }

    pub(crate) fn as_integer(&self) -> Option<i64> {
        let (mut data, width) = (&self.data[..], self.data.len());
        match self.kind {
            b'b' | b's' | b'U' | b'I' | b'l' | b'L' => Some(data.get_int(width)),
            b'B' | b'u' | b'i' => Some(data.get_uint(width).cast_signed()),
            _ => None,
        }
    }
}

/// Takes a field table, with its length, off the input.
pub(crate) fn take_table(input: &mut Bytes) -> Option<Vec<(Bytes, Value)>> {
    let (mut table, mut entries) = (LONG.take(input)?, Vec::new());
    while !table.is_empty() {
        let (name, kind) = (SHORT.take(&mut table)?, table.try_get_u8().ok()?);
        entries.push((name, Value { kind, data: Width::of(kind)?.take(&mut table)? }));
    }
    Some(entries)
}

fn flag(place: usize) -> u16 {
    0x8000 >> place
}

impl Properties {
    /// What cannot be read, which no known broker sends, is kept in one header.
    pub(crate) fn decode(encoded: &Bytes) -> Self {
        Self::take(&mut encoded.clone()).unwrap_or_else(|| {
            let whole = Value { kind: b'x', data: encoded.clone() };
            Self { headers: vec![("x-original-properties".into(), whole)], ..Self::default() }
        })
    }

    pub(crate) fn take(input: &mut Bytes) -> Option<Self> {
        let (flags, mut properties) = (input.try_get_u16().ok()?, Self::default());
        for place in (0..WIDTHS.len()).filter(|place| flags & flag(*place) != 0) {
            match place {
                HEADERS => properties.headers = take_table(input)?,
                _ => properties.fields[place] = Some(WIDTHS[place].take(input)?),
            }
        }
        Some(properties)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut table = Vec::new();
        for (name, Value { kind, data }) in &self.headers {
            SHORT.put(name, &mut table);
            table.put_u8(*kind);
            Width::of(*kind).expect("no value is made with another type").put(data, &mut table);
        }
        let (mut flags, mut output) = (0, vec![0; 2]);
        for (place, field) in self.fields.iter().enumerate() {
            if let Some(data) = if place == HEADERS { Some(&table[..]) } else { field.as_deref() } {
                flags |= flag(place);
                WIDTHS[place].put(data, &mut output);
            }
        }
        output[..2].copy_from_slice(&flags.to_be_bytes());
        output
    }

    /// The size of the one frame that must carry them.
    pub(crate) fn frame_size(&self) -> usize {
        frame_size(&self.encode())
    }

    pub(crate) fn get(&self, field: Field) -> Option<&Bytes> {
        self.fields[field as usize].as_ref()
    }

    /// The data must suit the field: a text has at most 255 bytes.
    pub(crate) fn set(&mut self, field: Field, data: impl Into<Bytes>) {
        self.fields[field as usize] = Some(data.into());
    }

    pub(crate) fn unset(&mut self, field: Field) -> Option<Bytes> {
        self.fields[field as usize].take()
    }

    pub(crate) fn persistent(mut self) -> Self {
        self.set(Field::DeliveryMode, &[2][..]);
        self
    }

    pub(crate) fn header(&self, name: &str) -> Option<&Value> {
        self.headers.iter().rfind(|(own, _)| own == name).map(|(_, value)| value)
    }

    /// Replaces any header of that name, which has at most 255 bytes.
    pub(crate) fn insert(&mut self, name: impl Into<Bytes>, value: Value) {
        let name = name.into();
        self.headers.retain(|(own, _)| *own != name);
        self.headers.push((name, value));
    }

    pub(crate) fn remove(&mut self, name: &str) -> Option<Value> {
        self.headers.extract_if(.., |(own, _)| own == name).last().map(|(_, value)| value)
    }
}

pub(crate) fn frame_size(encoded: &[u8]) -> usize {
    encoded.len() + FRAME_OVERHEAD
}

#[cfg(test)]
mod tests {
    use lapin::BasicProperties;
    use lapin::types::{AMQPValue, FieldTable};

    use super::*;

    fn by_lapin() -> Bytes {
        let mut headers = FieldTable::default();
        headers.insert("a".into(), AMQPValue::ShortShortInt(-2));
        headers.insert("b".into(), AMQPValue::LongUInt(u32::MAX));
        headers.insert("c".into(), AMQPValue::FieldTable(headers.clone()));
        let properties = BasicProperties::default()
            .with_headers(headers)
            .with_priority(4)
            .with_message_id("id".into())
            .with_timestamp(7)
            .with_cluster_id("last".into());
        let written = lapin::protocol::basic::gen_properties(&properties)(Vec::new().into());
        written.unwrap().write.into()
    }

    #[test]
    fn what_lapin_encodes_is_read_and_written_again_byte_for_byte() {
        let properties = Properties::decode(&by_lapin());
        let numbers = ["a", "b", "c"].map(|name| properties.header(name).unwrap().as_integer());
        assert_eq!(numbers, [Some(-2), Some(u32::MAX.into()), None]);
        assert_eq!(properties.get(Field::MessageId).unwrap(), "id");
        assert_eq!(properties.encode(), by_lapin());
    }

    #[test]
    fn properties_that_are_cut_short_anywhere_are_kept_whole_in_a_header() {
        for cut in (0..by_lapin().len()).map(|length| by_lapin().slice(..length)) {
            let kept = Properties::decode(&cut);
            assert_eq!(kept.header("x-original-properties").unwrap().as_bytes(), Some(&cut));
        }
    }
}
