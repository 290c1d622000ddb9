//! The format of the file's blobs: postcard records, followed by their CRC-32.
//!
//! Postcard encodes fields and variants by position, so **the order in every `*Record` type is the stored format**.
//! Public types are never encoded directly, and can change freely. The golden tests pin the bytes.

mod body;
mod dedupe;
#[cfg(test)]
mod golden_tests;
mod meta;
mod page;

use serde::{Deserialize, Serialize};

pub use self::{
    body::{BodyRow, RowBodies, encode_body_row},
    dedupe::{decode_dedupe_entries, encode_dedupe_entries},
    page::{decode_page, encode_page},
};

/// A blob has a wrong checksum or an invalid record.
#[derive(Debug)]
pub struct DecodeError;

type DecodeResult<T> = Result<T, DecodeError>;

fn write_record(blob: &mut Vec<u8>, record: &impl Serialize) {
    *blob = postcard::to_extend(record, std::mem::take(blob)).expect("writing a record to a vector cannot fail");
}

/// Decodes one record and advances `input` past it.
fn read_record<'a, T: Deserialize<'a>>(input: &mut &'a [u8]) -> DecodeResult<T> {
    let (record, remaining) = postcard::take_from_bytes(input).map_err(|_| DecodeError)?;
    *input = remaining;
    Ok(record)
}

fn read_items<'a, T>(
    input: &mut &'a [u8],
    item_count: usize,
    mut read_item: impl FnMut(&mut &'a [u8]) -> DecodeResult<T>,
) -> DecodeResult<Vec<T>> {
    // Each item takes at least one byte, which bounds the allocation for an invalid count.
    let mut items = Vec::with_capacity(item_count.min(input.len()));
    for _ in 0..item_count {
        items.push(read_item(input)?);
    }
    Ok(items)
}

fn append_checksum(mut blob: Vec<u8>) -> Vec<u8> {
    blob.extend(crc32fast::hash(&blob).to_le_bytes());
    blob
}

/// Returns `blob` without its checksum.
fn verify_checksum(blob: &[u8]) -> DecodeResult<&[u8]> {
    let (records, checksum) = blob.split_last_chunk().ok_or(DecodeError)?;
    if crc32fast::hash(records) != u32::from_le_bytes(*checksum) {
        return Err(DecodeError);
    }
    Ok(records)
}
