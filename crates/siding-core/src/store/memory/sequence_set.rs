use std::collections::{BTreeMap, btree_map::Entry};

use super::page_mask::{PAGE_LEN, PageMask, join_sequence, split_sequence};

/// An ordered set of sequence numbers, stored as one bitmap per non-empty page.
#[derive(Default)]
pub struct SequenceSet {
    masks_by_page: BTreeMap<u64, PageMask>,
    len: u64,
}

impl SequenceSet {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn insert(&mut self, sequence: u64) {
        let (page_number, offset) = split_sequence(sequence);
        let mask = self.masks_by_page.entry(page_number).or_default();
        self.len += u64::from(!mask.contains(offset));
        mask.insert(offset);
    }

    pub fn remove(&mut self, sequence: u64) {
        let (page_number, offset) = split_sequence(sequence);
        let Entry::Occupied(mut entry) = self.masks_by_page.entry(page_number) else { return };
        let mask = entry.get_mut();
        self.len -= u64::from(mask.contains(offset));
        mask.remove(offset);
        if mask.is_empty() {
            entry.remove();
        }
    }

    pub fn first(&self) -> Option<u64> {
        let (page_number, mask) = self.masks_by_page.first_key_value()?;
        debug_assert!(!mask.is_empty(), "empty pages are removed");
        Some(join_sequence(*page_number, mask.first()?))
    }

    pub fn iter_from(&self, min_sequence: u64) -> impl Iterator<Item = u64> {
        let pages = self.masks_by_page.range(min_sequence / PAGE_LEN..);
        pages.flat_map(move |(page_number, mask)| mask.iter_sequences(*page_number, min_sequence))
    }
}
