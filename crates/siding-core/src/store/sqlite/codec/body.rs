//! The `body.messages` blob: for each message, a [`BodyRecord`], its metadata if that is new, and its body.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    DecodeError, DecodeResult, append_checksum,
    meta::{read_meta, write_meta},
    read_record, verify_checksum, write_record,
};
use crate::{Content, Meta, store::memory::page_mask::PageMask};

/// The contents of one row, each with its offset in the page, in offset order.
pub type RowBodies = Vec<(u8, Arc<Content>)>;

#[derive(Serialize, Deserialize)]
struct BodyRecord {
    offset: u8,
    meta: MetaPresenceRecord,
    body_length: usize,
}

#[derive(Serialize, Deserialize)]
enum MetaPresenceRecord {
    None,
    SameAsPrevious,
    /// The length lets a reader skip the metadata without decoding it.
    New {
        length: usize,
    },
}

pub fn encode_body_row(bodies: &[(u8, Arc<Content>)]) -> Vec<u8> {
    let mut blob = Vec::with_capacity(bodies.iter().map(|(_, content)| content.body.len() + 8).sum());
    let mut previous_meta = None;
    let mut encoded_meta = Vec::new();
    for (offset, content) in bodies {
        let meta = match &content.meta {
            None => MetaPresenceRecord::None,
            Some(meta) if previous_meta.is_some_and(|previous_meta| Arc::ptr_eq(previous_meta, meta)) => {
                MetaPresenceRecord::SameAsPrevious
            }
            Some(meta) => {
                write_meta(&mut encoded_meta, meta);
                MetaPresenceRecord::New { length: encoded_meta.len() }
            }
        };
        previous_meta = content.meta.as_ref();
        write_record(&mut blob, &BodyRecord { offset: *offset, meta, body_length: content.body.len() });
        blob.append(&mut encoded_meta);
        blob.extend_from_slice(&content.body);
    }
    append_checksum(blob)
}

/// A body row that is decoded lazily, because round-robin over groups reads few messages from each row.
#[derive(Default)]
pub struct BodyRow {
    blob: Bytes,
    entries: Vec<BodyEntry>,
    /// The metadata that was decoded last, and its range in `blob`.
    cached_meta: Option<(Range<usize>, Arc<Meta>)>,
}

/// The location of one message in [`BodyRow::blob`].
struct BodyEntry {
    offset: u8,
    meta_range: Option<Range<usize>>,
    body_range: Range<usize>,
}

impl BodyRow {
    pub fn decode_blob(blob: Bytes) -> DecodeResult<Self> {
        let mut input = verify_checksum(&blob)?;
        let total_length = input.len();
        let skip_bytes = |input: &mut &[u8], length: usize| -> DecodeResult<Range<usize>> {
            let start = total_length - input.len();
            input.split_off(..length).ok_or(DecodeError)?;
            Ok(start..start + length)
        };
        let mut entries = Vec::new();
        let mut meta_range = None;
        while !input.is_empty() {
            let record: BodyRecord = read_record(&mut input)?;
            match record.meta {
                MetaPresenceRecord::None => meta_range = None,
                MetaPresenceRecord::SameAsPrevious => {}
                MetaPresenceRecord::New { length } => meta_range = Some(skip_bytes(&mut input, length)?),
            }
            let body_range = skip_bytes(&mut input, record.body_length)?;
            entries.push(BodyEntry { offset: record.offset, meta_range: meta_range.clone(), body_range });
        }
        Ok(Self { blob, entries, cached_meta: None })
    }

    pub fn get_offsets(&self) -> PageMask {
        self.entries.iter().map(|entry| entry.offset).collect()
    }

    pub fn decode_content(&mut self, offset: u8) -> DecodeResult<Arc<Content>> {
        let index = self.entries.binary_search_by_key(&offset, |entry| entry.offset).map_err(|_| DecodeError)?;
        let body = self.blob.slice(self.entries[index].body_range.clone());
        let meta = match self.entries[index].meta_range.clone() {
            Some(meta_range) => Some(self.decode_meta(meta_range)?),
            None => None,
        };
        Ok(Arc::new(Content { body, meta }))
    }

    fn decode_meta(&mut self, meta_range: Range<usize>) -> DecodeResult<Arc<Meta>> {
        if let Some((cached_range, meta)) = &self.cached_meta
            && *cached_range == meta_range
        {
            return Ok(meta.clone());
        }
        let meta = Arc::new(read_meta(&mut &self.blob[meta_range.clone()])?);
        self.cached_meta = Some((meta_range, meta.clone()));
        Ok(meta)
    }
}
