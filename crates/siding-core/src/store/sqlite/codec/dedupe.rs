//! The `dedupe.keys` blob: a count, then that many [`DedupeRecord`]s.

use serde::{Deserialize, Serialize};

use super::{DecodeResult, append_checksum, read_items, read_record, verify_checksum, write_record};
use crate::{Timestamp, store::memory::dedupe::DedupeEntry};

#[derive(Serialize, Deserialize)]
struct DedupeRecord<'a> {
    key: &'a str,
    sequence: u64,
    expires_at: i64,
}

pub fn encode_dedupe_entries(entries: &[DedupeEntry]) -> Vec<u8> {
    let mut blob = Vec::new();
    write_record(&mut blob, &entries.len());
    for entry in entries {
        let record =
            DedupeRecord { key: &entry.key, sequence: entry.sequence, expires_at: entry.expires_at.as_micros() };
        write_record(&mut blob, &record);
    }
    append_checksum(blob)
}

pub fn decode_dedupe_entries(blob: &[u8]) -> DecodeResult<Vec<DedupeEntry>> {
    let mut input = verify_checksum(blob)?;
    let entry_count = read_record(&mut input)?;
    read_items(&mut input, entry_count, |input| {
        let DedupeRecord { key, sequence, expires_at } = read_record(input)?;
        Ok(DedupeEntry { key: key.into(), sequence, expires_at: Timestamp::from_micros(expires_at) })
    })
}
