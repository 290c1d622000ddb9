//! Conversions to the parameters of the SQL functions.

use std::time::Duration;

use foldhash::HashMap;
use serde::Serialize;

use crate::{QueueId, limits::MAX_DURATION, time::to_micros};

/// A sequence number's low bits are the message's offset in its batch, and the rest is the batch id.
const OFFSET_BITS: u32 = 6;

pub fn get_batch_id(sequence: u64) -> i64 {
    (sequence >> OFFSET_BITS).cast_signed()
}

/// The bit that selects the message with `sequence` in its batch's masks.
pub fn get_mask_bit(sequence: u64) -> i64 {
    (1u64 << (sequence % (1 << OFFSET_BITS))).cast_signed()
}

pub fn get_first_sequence(batch_id: i64) -> u64 {
    batch_id.cast_unsigned() << OFFSET_BITS
}

/// Microseconds, limited so that adding them to a time cannot overflow.
pub fn encode_duration(duration: Duration) -> i64 {
    to_micros(duration.min(MAX_DURATION))
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("parameters have only string keys, so they always serialize")
}

/// The queues of one statement. Batches and settlements refer to them by index, so the SQL looks each up once.
#[derive(Default)]
pub struct QueueList {
    pub ids: Vec<i64>,
    indexes: HashMap<QueueId, usize>,
}

impl QueueList {
    /// Adds `queue` unless it is present, and returns its 1-based index.
    pub fn insert_queue(&mut self, queue: QueueId) -> usize {
        *self.indexes.entry(queue).or_insert_with(|| {
            self.ids.push(queue.0.cast_signed());
            self.ids.len()
        })
    }
}
