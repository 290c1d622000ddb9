//! A message's metadata: its headers, a [`KeysRecord`], its route, its envelope and its deaths, in that order.
//!
//! A collection is stored as a count followed by its items. So every record borrows from its source, and none allocates.

use bytes::Bytes;
use serde::{Deserialize, Serialize, Serializer};

use super::{DecodeResult, read_items, read_record, write_record};
use crate::{Death, DeathReason, Envelope, Header, Headers, Key, MessageId, Meta, QueueId, Route, Timestamp};

/// Writes its bytes with one copy, where a plain slice would be written byte by byte.
#[derive(Deserialize)]
struct BytesRecord<'a>(&'a [u8]);

impl Serialize for BytesRecord<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

#[derive(Serialize, Deserialize)]
enum HeaderRecord<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// Followed by the items.
    List {
        item_count: usize,
    },
    Bytes(#[serde(borrow)] BytesRecord<'a>),
    Decimal(&'a str),
    Timestamp(i64),
    /// Followed by a header table.
    Table,
}

#[derive(Serialize, Deserialize)]
struct KeysRecord<'a> {
    group: Option<&'a str>,
    #[serde(borrow)]
    key: Option<KeyRecord<'a>>,
}

#[derive(Serialize, Deserialize)]
enum KeyRecord<'a> {
    Dedupe(&'a str),
    Unique(&'a str),
}

/// Followed by the routing keys.
#[derive(Serialize, Deserialize)]
struct RouteRecord<'a> {
    exchange: &'a str,
    key_count: usize,
}

#[derive(Serialize, Deserialize)]
struct EnvelopeRecord<'a> {
    protocol: &'a str,
    #[serde(borrow)]
    data: BytesRecord<'a>,
}

/// Followed by an optional route.
#[derive(Serialize, Deserialize)]
struct DeathRecord<'a> {
    queue_name: &'a str,
    queue_id: u64,
    sequence: u64,
    reason: DeathReasonRecord,
    error: Option<&'a str>,
    delivery_count: u32,
    death_count: u32,
    enqueued_at: i64,
    first_delivered_at: Option<i64>,
    died_at: i64,
}

#[derive(Serialize, Deserialize)]
pub enum DeathReasonRecord {
    DeliveryLimit,
    Rejected,
    Expired,
    Overflow,
}

impl From<DeathReason> for DeathReasonRecord {
    fn from(reason: DeathReason) -> Self {
        match reason {
            DeathReason::DeliveryLimit => Self::DeliveryLimit,
            DeathReason::Rejected => Self::Rejected,
            DeathReason::Expired => Self::Expired,
            DeathReason::Overflow => Self::Overflow,
        }
    }
}

impl From<DeathReasonRecord> for DeathReason {
    fn from(record: DeathReasonRecord) -> Self {
        match record {
            DeathReasonRecord::DeliveryLimit => Self::DeliveryLimit,
            DeathReasonRecord::Rejected => Self::Rejected,
            DeathReasonRecord::Expired => Self::Expired,
            DeathReasonRecord::Overflow => Self::Overflow,
        }
    }
}

pub fn write_meta(blob: &mut Vec<u8>, meta: &Meta) {
    // An exhaustive pattern, so that a new field does not compile until the format stores it.
    let Meta { headers, group, key, route, envelope, deaths } = meta;
    write_header_table(blob, headers);
    let key = key.as_ref().map(|key| match key {
        Key::Dedupe(key) => KeyRecord::Dedupe(key),
        Key::Unique(key) => KeyRecord::Unique(key),
    });
    write_record(blob, &KeysRecord { group: group.as_deref(), key });
    write_route(blob, route.as_ref());
    let envelope =
        envelope.as_ref().map(|Envelope { protocol, data }| EnvelopeRecord { protocol, data: BytesRecord(data) });
    write_record(blob, &envelope);
    write_record(blob, &deaths.len());
    for death in deaths {
        write_death(blob, death);
    }
}

pub fn read_meta(input: &mut &[u8]) -> DecodeResult<Meta> {
    let headers = read_header_table(input)?;
    let keys: KeysRecord<'_> = read_record(input)?;
    let route = read_route(input)?;
    let envelope: Option<EnvelopeRecord<'_>> = read_record(input)?;
    let death_count = read_record(input)?;
    Ok(Meta {
        headers,
        group: keys.group.map(Into::into),
        key: keys.key.map(|record| match record {
            KeyRecord::Dedupe(key) => Key::Dedupe(key.into()),
            KeyRecord::Unique(key) => Key::Unique(key.into()),
        }),
        route,
        envelope: envelope
            .map(|record| Envelope { protocol: record.protocol.into(), data: Bytes::copy_from_slice(record.data.0) }),
        deaths: read_items(input, death_count, read_death)?,
    })
}

fn write_header_table(blob: &mut Vec<u8>, headers: &Headers) {
    write_record(blob, &headers.len());
    for (name, header) in headers {
        write_record(blob, name);
        write_header(blob, header);
    }
}

fn read_header_table(input: &mut &[u8]) -> DecodeResult<Headers> {
    let header_count: usize = read_record(input)?;
    let mut headers = Headers::new();
    for _ in 0..header_count {
        let name = read_record(input)?;
        headers.insert(name, read_header(input)?);
    }
    Ok(headers)
}

fn write_header(blob: &mut Vec<u8>, header: &Header) {
    match header {
        Header::Null => write_record(blob, &HeaderRecord::Null),
        Header::Bool(value) => write_record(blob, &HeaderRecord::Bool(*value)),
        Header::Int(value) => write_record(blob, &HeaderRecord::Int(*value)),
        Header::Float(value) => write_record(blob, &HeaderRecord::Float(*value)),
        Header::Text(text) => write_record(blob, &HeaderRecord::Text(text)),
        Header::Bytes(bytes) => write_record(blob, &HeaderRecord::Bytes(BytesRecord(bytes))),
        Header::Decimal(text) => write_record(blob, &HeaderRecord::Decimal(text)),
        Header::Timestamp(time) => write_record(blob, &HeaderRecord::Timestamp(time.as_micros())),
        Header::List(items) => {
            write_record(blob, &HeaderRecord::List { item_count: items.len() });
            for item in items {
                write_header(blob, item);
            }
        }
        Header::Table(table) => {
            write_record(blob, &HeaderRecord::Table);
            write_header_table(blob, table);
        }
    }
}

fn read_header(input: &mut &[u8]) -> DecodeResult<Header> {
    Ok(match read_record(input)? {
        HeaderRecord::Null => Header::Null,
        HeaderRecord::Bool(value) => Header::Bool(value),
        HeaderRecord::Int(value) => Header::Int(value),
        HeaderRecord::Float(value) => Header::Float(value),
        HeaderRecord::Text(text) => Header::Text(text.into()),
        HeaderRecord::Bytes(bytes) => Header::Bytes(Bytes::copy_from_slice(bytes.0)),
        HeaderRecord::Decimal(text) => Header::Decimal(text.into()),
        HeaderRecord::Timestamp(microseconds) => Header::Timestamp(Timestamp::from_micros(microseconds)),
        HeaderRecord::List { item_count } => Header::List(read_items(input, item_count, read_header)?),
        HeaderRecord::Table => Header::Table(read_header_table(input)?),
    })
}

fn write_route(blob: &mut Vec<u8>, route: Option<&Route>) {
    write_record(blob, &route.map(|Route { exchange, keys }| RouteRecord { exchange, key_count: keys.len() }));
    for key in route.iter().flat_map(|route| &route.keys) {
        write_record(blob, key);
    }
}

fn read_route(input: &mut &[u8]) -> DecodeResult<Option<Route>> {
    let Some(RouteRecord { exchange, key_count }) = read_record(input)? else { return Ok(None) };
    Ok(Some(Route { exchange: exchange.into(), keys: read_items(input, key_count, read_record)? }))
}

fn write_death(blob: &mut Vec<u8>, death: &Death) {
    let record = DeathRecord {
        queue_name: &death.queue,
        queue_id: death.id.queue.0,
        sequence: death.id.sequence,
        reason: death.reason.into(),
        error: death.error.as_deref(),
        delivery_count: death.deliveries,
        death_count: death.count,
        enqueued_at: death.enqueued_at.as_micros(),
        first_delivered_at: death.first_delivered_at.map(Timestamp::as_micros),
        died_at: death.died_at.as_micros(),
    };
    write_record(blob, &record);
    write_route(blob, death.route.as_ref());
}

fn read_death(input: &mut &[u8]) -> DecodeResult<Death> {
    let record: DeathRecord<'_> = read_record(input)?;
    Ok(Death {
        queue: record.queue_name.into(),
        id: MessageId { queue: QueueId(record.queue_id), sequence: record.sequence },
        reason: record.reason.into(),
        error: record.error.map(Into::into),
        deliveries: record.delivery_count,
        count: record.death_count,
        enqueued_at: Timestamp::from_micros(record.enqueued_at),
        first_delivered_at: record.first_delivered_at.map(Timestamp::from_micros),
        died_at: Timestamp::from_micros(record.died_at),
        route: read_route(input)?,
    })
}
