//! Decoding the binary records that the SQL functions return.

use std::{fmt::Display, sync::Arc};

use bytes::{Buf, Bytes};
use tokio_postgres::{
    Row,
    types::{FromSql, Type},
};

use super::{
    database::get_column,
    encode::get_first_sequence,
    records::{decode_death_reason, decode_metadata, decode_state},
};
use crate::{
    Content, DeliveryState, Error, MessageId, Meta, QueueId, Result, StoredMessage, Timestamp,
    store::memory::page_mask::PageMask,
};

pub fn build_decode_error(cause: impl Display) -> Error {
    Error::Unavailable(format!("cannot decode a result from Postgres: {cause}"))
}

/// The elements of `row`'s column `records`.
pub fn get_records(row: &Row) -> Result<Vec<&[u8]>> {
    get_column(row, "records")
}

/// Reads the fields of a record in Postgres's binary form: a field count, and then each one's type, length and value.
///
/// An unnamed statement does not know the ids of composite types, so the driver cannot decode them.
pub struct RecordReader<'a> {
    unread_bytes: &'a [u8],
}

impl<'a> RecordReader<'a> {
    pub fn new(record: &'a [u8]) -> Self {
        Self { unread_bytes: record.get(size_of::<i32>()..).unwrap_or_default() }
    }

    /// A reader for the first of `records`.
    pub fn from_first(records: &[&'a [u8]]) -> Self {
        Self::new(records.first().copied().unwrap_or_default())
    }

    /// Reads the next field. `name` is used only in errors.
    pub fn read_field<T: FromSql<'a>>(&mut self, name: &str) -> Result<T> {
        self.try_read_field()
            .ok_or_else(|| build_decode_error(format_args!("field {name} is missing, or has the wrong type")))
    }

    fn try_read_field<T: FromSql<'a>>(&mut self) -> Option<T> {
        let field_type = Type::from_oid(self.unread_bytes.try_get_u32().ok()?).filter(T::accepts)?;
        let value = match usize::try_from(self.unread_bytes.try_get_i32().ok()?) {
            Ok(length) => Some(self.unread_bytes.split_off(..length)?),
            // A negative length stands for null.
            Err(_) => None,
        };
        T::from_sql_nullable(&field_type, value).ok()
    }

    pub fn read_time(&mut self, name: &str) -> Result<Timestamp> {
        self.read_field(name).map(Timestamp::from_micros)
    }

    pub fn read_optional_time(&mut self, name: &str) -> Result<Option<Timestamp>> {
        Ok(self.read_field::<Option<i64>>(name)?.map(Timestamp::from_micros))
    }

    /// Reads `delivery_count`, `failure_count` and `pending_dead_letter_reason`.
    pub fn read_delivery_state(&mut self) -> Result<DeliveryState> {
        let delivery_count: i64 = self.read_field("delivery_count")?;
        let failure_count: i64 = self.read_field("failure_count")?;
        let reason: Option<&str> = self.read_field("pending_dead_letter_reason")?;
        Ok(DeliveryState {
            deliveries: u32::try_from(delivery_count).unwrap_or(u32::MAX),
            failures: u32::try_from(failure_count).unwrap_or(u32::MAX),
            last_error: None,
            pending_dead_letter_reason: reason.map(decode_death_reason).transpose()?,
        })
    }
}

/// Iterates over the indexes of the set bits of `bits`, in ascending order.
fn iter_set_bits(bits: u128) -> impl Iterator<Item = u64> {
    PageMask::from_bits(bits).iter().map(u64::from)
}

/// The ids of the messages that `mask` selects in a batch.
pub fn list_message_ids(queue: QueueId, batch_id: i64, mask: i64) -> impl Iterator<Item = MessageId> {
    let first_sequence = get_first_sequence(batch_id);
    iter_set_bits(mask.cast_unsigned().into()).map(move |offset| MessageId { queue, sequence: first_sequence + offset })
}

/// Removes one message's metadata and body from the front of a segment's `contents`.
fn split_off_message<'a>(contents: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let metadata_length = contents.try_get_u32().ok()?;
    let body_length = contents.try_get_u32().ok()?;
    let metadata = contents.split_off(..metadata_length as usize)?;
    let body = contents.split_off(..body_length as usize)?;
    Some((metadata, body))
}

/// Reads the fields that a segment's messages share, after `batch_id` and `mask`.
fn read_segment_state(reader: &mut RecordReader<'_>) -> Result<StoredMessage> {
    let mut delivery_state = reader.read_delivery_state()?;
    delivery_state.last_error = reader.read_field::<Option<&str>>("last_error")?.map(Arc::from);
    Ok(StoredMessage {
        delivery_state,
        priority: u8::try_from(reader.read_field::<i16>("priority")?).unwrap_or(u8::MAX),
        state: decode_state(reader.read_field("state")?)?,
        enqueued_at: reader.read_time("enqueued_at")?,
        due_at: reader.read_optional_time("due_at")?,
        expires_at: reader.read_optional_time("expires_at")?,
        first_delivered_at: reader.read_optional_time("first_delivered_at")?,
        token: reader.read_field::<i64>("lease_token")?.cast_unsigned(),
        ..StoredMessage::default()
    })
}

/// Decodes the result of the SQL function `read_segments`, which has a state record and the contents for each segment.
pub fn decode_messages(queue: QueueId, records: &[&[u8]]) -> Result<Vec<StoredMessage>> {
    debug_assert!(records.len().is_multiple_of(2), "each segment is two records");
    let mut messages = Vec::new();
    // Consecutive messages often have equal metadata, and then share one parsed copy.
    let mut previous_json: &[u8] = &[];
    let mut metadata: Option<Arc<Meta>> = None;
    for &[state_record, mut contents] in records.as_chunks().0 {
        let mut reader = RecordReader::new(state_record);
        let batch_id = reader.read_field("batch_id")?;
        let mask = reader.read_field("mask")?;
        let shared_state = read_segment_state(&mut reader)?;
        let mut previous_sequence = None;
        for id in list_message_ids(queue, batch_id, mask) {
            // `contents` also has the messages in the gaps of `mask`.
            let skipped_count = previous_sequence.map_or(0, |previous| id.sequence - previous - 1);
            previous_sequence = Some(id.sequence);
            let (json, body) = std::iter::from_fn(|| split_off_message(&mut contents))
                .nth(skipped_count as usize)
                .ok_or_else(|| build_decode_error(format_args!("the contents of message {id} are truncated")))?;
            if json != previous_json {
                metadata = if json.is_empty() { None } else { Some(Arc::new(decode_metadata(json, id)?)) };
                previous_json = json;
            }
            let content = Arc::new(Content { body: Bytes::copy_from_slice(body), meta: metadata.clone() });
            messages.push(StoredMessage {
                id,
                content,
                delivery_state: shared_state.delivery_state.clone(),
                ..shared_state
            });
        }
    }
    Ok(messages)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncated_record_returns_error() {
        let record =
            [&1_i32.to_be_bytes()[..], &Type::INT8.oid().to_be_bytes(), &8_i32.to_be_bytes(), &[0; 8]].concat();
        assert_eq!(RecordReader::new(&record).read_field::<i64>("batch_id"), Ok(0));
        assert!(RecordReader::new(&record).read_field::<bool>("batch_id").is_err());
        for length in 0..record.len() {
            let error = RecordReader::new(&record[..length]).read_field::<i64>("batch_id").unwrap_err();
            assert!(error.to_string().contains("batch_id"), "{error}");
        }
    }
}
