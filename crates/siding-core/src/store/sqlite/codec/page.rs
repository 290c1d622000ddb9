//! The `page.slots` blob: a [`LocationRecord`], then a [`SlotRecord`] for each durable message.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    DecodeError, DecodeResult, append_checksum, meta::DeathReasonRecord, read_record, verify_checksum, write_record,
};
use crate::{
    DeliveryState, LeaseKind, Timestamp,
    store::memory::{
        page_mask::{PAGE_LEN, PageMask},
        slot::{Slot, SlotExtension},
        table::{Page, PageLocation},
    },
};

#[derive(Serialize, Deserialize)]
struct LocationRecord {
    body_row_starts: u128,
    stored_bodies: u128,
}

/// Times are stored as microseconds relative to another time, which usually takes one or two bytes.
#[derive(Serialize, Deserialize)]
struct SlotRecord<'a> {
    offset: u8,
    /// Relative to the previous record's `enqueued_at`, or to the epoch.
    enqueued_at: i64,
    /// Relative to `enqueued_at`, as are the times in `extension`.
    ready_at: i64,
    size_bytes: u32,
    priority: u8,
    #[serde(borrow)]
    extension: Option<ExtensionRecord<'a>>,
}

#[derive(Serialize, Deserialize)]
struct ExtensionRecord<'a> {
    /// Tokens are random, so a varint would be longer.
    lease_token: [u8; 8],
    lease_kind: Option<LeaseKindRecord>,
    /// `None` is [`Timestamp::NEVER`].
    deadline: Option<i64>,
    delivery_count: u32,
    failure_count: u32,
    last_error: Option<&'a str>,
    pending_dead_letter_reason: Option<DeathReasonRecord>,
    first_delivered_at: Option<i64>,
    expires_at: Option<i64>,
    group: Option<&'a str>,
    unique_key: Option<&'a str>,
}

#[derive(Serialize, Deserialize)]
enum LeaseKindRecord {
    Timed,
    Worker,
    Relay,
}

impl From<LeaseKind> for LeaseKindRecord {
    fn from(kind: LeaseKind) -> Self {
        match kind {
            LeaseKind::Timed => Self::Timed,
            LeaseKind::Worker => Self::Worker,
            LeaseKind::Relay => Self::Relay,
        }
    }
}

impl From<LeaseKindRecord> for LeaseKind {
    fn from(record: LeaseKindRecord) -> Self {
        match record {
            LeaseKindRecord::Timed => Self::Timed,
            LeaseKindRecord::Worker => Self::Worker,
            LeaseKindRecord::Relay => Self::Relay,
        }
    }
}

/// Wraps on overflow, so that [`to_absolute_time`] is its exact inverse for every pair of times.
fn to_relative_time(time: Timestamp, base: Timestamp) -> i64 {
    time.as_micros().wrapping_sub(base.as_micros())
}

fn to_absolute_time(relative_time: i64, base: Timestamp) -> Timestamp {
    Timestamp::from_micros(base.as_micros().wrapping_add(relative_time))
}

impl<'a> ExtensionRecord<'a> {
    fn from_extension(extension: &'a SlotExtension, enqueued_at: Timestamp) -> Self {
        let encode_time = |time| to_relative_time(time, enqueued_at);
        Self {
            lease_token: extension.lease_token.to_le_bytes(),
            lease_kind: extension.lease_kind.map(Into::into),
            deadline: extension.deadline.to_finite().map(encode_time),
            delivery_count: extension.delivery_state.deliveries,
            failure_count: extension.delivery_state.failures,
            last_error: extension.delivery_state.last_error.as_deref(),
            pending_dead_letter_reason: extension.delivery_state.pending_dead_letter_reason.map(Into::into),
            first_delivered_at: extension.first_delivered_at.map(encode_time),
            expires_at: extension.expires_at.map(encode_time),
            group: extension.group.as_deref(),
            unique_key: extension.unique_key.as_deref(),
        }
    }

    fn into_extension(self, enqueued_at: Timestamp) -> SlotExtension {
        let decode_time = |time| to_absolute_time(time, enqueued_at);
        SlotExtension {
            lease_token: u64::from_le_bytes(self.lease_token),
            lease_kind: self.lease_kind.map(Into::into),
            deadline: self.deadline.map_or(Timestamp::NEVER, decode_time),
            delivery_state: DeliveryState {
                deliveries: self.delivery_count,
                failures: self.failure_count,
                last_error: self.last_error.map(Arc::from),
                pending_dead_letter_reason: self.pending_dead_letter_reason.map(Into::into),
            },
            first_delivered_at: self.first_delivered_at.map(decode_time),
            expires_at: self.expires_at.map(decode_time),
            group: self.group.map(Arc::from),
            unique_key: self.unique_key.map(Arc::from),
        }
    }
}

pub fn encode_page(page: &Page) -> Vec<u8> {
    let mut blob = Vec::with_capacity(64 + 8 * page.live.len());
    let location = LocationRecord {
        body_row_starts: page.location.body_row_starts.to_bits(),
        stored_bodies: page.location.stored_bodies.to_bits(),
    };
    write_record(&mut blob, &location);
    let mut previous_enqueued_at = Timestamp::EPOCH;
    for (offset, slot) in page.iter().filter(|(_, slot)| slot.is_durable) {
        let extension = slot.extension.as_deref();
        let record = SlotRecord {
            offset,
            enqueued_at: to_relative_time(slot.enqueued_at, previous_enqueued_at),
            ready_at: to_relative_time(slot.ready_at, slot.enqueued_at),
            size_bytes: slot.size_bytes,
            priority: slot.priority,
            extension: extension.map(|extension| ExtensionRecord::from_extension(extension, slot.enqueued_at)),
        };
        write_record(&mut blob, &record);
        previous_enqueued_at = slot.enqueued_at;
    }
    append_checksum(blob)
}

pub fn decode_page(row_id: i64, blob: &[u8]) -> DecodeResult<Page> {
    let mut input = verify_checksum(blob)?;
    let location: LocationRecord = read_record(&mut input)?;
    let mut page = Page::default();
    page.location = PageLocation {
        row_id,
        body_row_starts: PageMask::from_bits(location.body_row_starts),
        stored_bodies: PageMask::from_bits(location.stored_bodies),
    };
    let mut enqueued_at = Timestamp::EPOCH;
    while !input.is_empty() {
        let record: SlotRecord<'_> = read_record(&mut input)?;
        if u64::from(record.offset) >= PAGE_LEN {
            return Err(DecodeError);
        }
        enqueued_at = to_absolute_time(record.enqueued_at, enqueued_at);
        let slot = Slot {
            enqueued_at,
            ready_at: to_absolute_time(record.ready_at, enqueued_at),
            size_bytes: record.size_bytes,
            priority: record.priority,
            is_durable: true,
            extension: record.extension.map(|extension| Box::new(extension.into_extension(enqueued_at))),
            ..Slot::default()
        };
        page.append_slot(record.offset, slot);
    }
    Ok(page)
}
