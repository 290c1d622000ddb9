//! One queue's messages by sequence number.

use std::collections::{BTreeMap, btree_map::Entry};

use super::{
    page_mask::{PAGE_LEN, PageMask, join_sequence, split_sequence},
    slot::Slot,
};

/// Messages in pages of [`PAGE_LEN`] sequence numbers. A page is also the unit that the SQLite store writes.
#[derive(Default)]
pub struct MessageTable {
    pub pages: BTreeMap<u64, Page>,
    /// The pages in which a durable message has changed since the last write.
    pub dirty_page_numbers: Vec<u64>,
}

#[derive(Default)]
pub struct Page {
    /// One slot per member of `allocated`. A removed message leaves an empty slot until the page is sparse.
    slots: Vec<Slot>,
    allocated: PageMask,
    /// The offsets of the messages that exist: a subset of `allocated`.
    pub live: PageMask,
    /// Whether the page is listed in [`MessageTable::dirty_page_numbers`].
    pub is_dirty: bool,
    pub location: PageLocation,
}

/// The database rows that store a page.
///
/// A body row holds the bodies from its start offset up to the next row's start offset.
#[derive(Clone, Copy, Default)]
pub struct PageLocation {
    /// The id of the page's row, or 0 if it has none.
    pub row_id: i64,
    /// The start offset of each body row.
    pub body_row_starts: PageMask,
    /// The offsets of all bodies in those rows, including the bodies of removed messages.
    pub stored_bodies: PageMask,
}

impl PageLocation {
    pub fn is_stored(&self) -> bool {
        self.row_id != 0
    }

    /// Returns the start offset of the body row that covers `offset`.
    pub fn find_body_row_start(&self, offset: u8) -> Option<u8> {
        let later_starts = self.body_row_starts.keep_above(offset);
        (self.body_row_starts & !later_starts).last()
    }

    /// Returns the offsets of the bodies in the row that starts at `row_start`.
    pub fn get_row_bodies(&self, row_start: u8) -> PageMask {
        debug_assert!(self.body_row_starts.contains(row_start));
        let bodies = self.stored_bodies.keep_from(row_start);
        match self.body_row_starts.keep_above(row_start).first() {
            Some(next_row_start) => bodies.keep_below(next_row_start),
            None => bodies,
        }
    }

    /// Removes each body row that holds none of `required_bodies`. Returns the start offsets of the removed rows.
    pub fn remove_unused_body_rows(&mut self, required_bodies: PageMask) -> PageMask {
        let mut removed_starts = PageMask::EMPTY;
        for row_start in self.body_row_starts.iter() {
            let row_bodies = self.get_row_bodies(row_start);
            if (row_bodies & required_bodies).is_empty() {
                removed_starts.insert(row_start);
                self.body_row_starts.remove(row_start);
                self.stored_bodies = self.stored_bodies & !row_bodies;
            }
        }
        removed_starts
    }
}

impl Page {
    fn get_slot_index(&self, offset: u8) -> usize {
        self.allocated.keep_below(offset).len()
    }

    fn get(&self, offset: u8) -> Option<&Slot> {
        self.live.contains(offset).then(|| &self.slots[self.get_slot_index(offset)])
    }

    fn get_mut(&mut self, offset: u8) -> Option<&mut Slot> {
        let slot_index = self.get_slot_index(offset);
        self.live.contains(offset).then(|| &mut self.slots[slot_index])
    }

    /// Iterates over the live messages and their offsets.
    pub fn iter(&self) -> impl Iterator<Item = (u8, &Slot)> {
        self.allocated.iter().zip(&self.slots).filter(|(offset, _)| self.live.contains(*offset))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u8, &mut Slot)> {
        let live = self.live;
        self.allocated.iter().zip(&mut self.slots).filter(move |(offset, _)| live.contains(*offset))
    }

    /// Adds a message. `offset` must be greater than every offset that the page has held.
    pub fn append_slot(&mut self, offset: u8, slot: Slot) {
        debug_assert!(self.allocated.keep_from(offset).is_empty(), "slots are appended in offset order");
        self.slots.push(slot);
        self.allocated.insert(offset);
        self.live.insert(offset);
    }

    pub fn mark_dirty(&mut self, page_number: u64, dirty_page_numbers: &mut Vec<u64>) {
        if !self.is_dirty {
            self.is_dirty = true;
            dirty_page_numbers.push(page_number);
        }
    }

    /// Frees the empty slots once at most an eighth are live, so that a few long-lived messages do not retain the
    /// memory of a whole page.
    fn shrink_if_sparse(&mut self) {
        const MIN_SLOT_COUNT: usize = 16;
        if self.slots.len() < MIN_SLOT_COUNT || self.live.is_empty() || self.live.len() > self.slots.len() / 8 {
            return;
        }
        let mut offsets = self.allocated.iter();
        self.slots.retain(|_| offsets.next().is_some_and(|offset| self.live.contains(offset)));
        self.slots.shrink_to_fit();
        self.allocated = self.live;
        debug_assert_eq!(self.slots.len(), self.allocated.len());
    }
}

impl MessageTable {
    pub fn get(&self, sequence: u64) -> Option<&Slot> {
        let (page_number, offset) = split_sequence(sequence);
        self.pages.get(&page_number)?.get(offset)
    }

    /// Returns a slot for a change that does not need to be persisted.
    pub fn get_mut(&mut self, sequence: u64) -> Option<&mut Slot> {
        let (page_number, offset) = split_sequence(sequence);
        self.pages.get_mut(&page_number)?.get_mut(offset)
    }

    /// Returns a slot for a change that must be persisted, and marks its page dirty if the message is durable.
    pub fn get_for_update(&mut self, sequence: u64) -> Option<&mut Slot> {
        let (page_number, offset) = split_sequence(sequence);
        let page = self.pages.get_mut(&page_number)?;
        if page.get(offset)?.is_durable {
            page.mark_dirty(page_number, &mut self.dirty_page_numbers);
        }
        page.get_mut(offset)
    }

    pub fn append_slot(&mut self, sequence: u64, slot: Slot) {
        let (page_number, offset) = split_sequence(sequence);
        let page = self.pages.entry(page_number).or_default();
        if slot.is_durable {
            page.mark_dirty(page_number, &mut self.dirty_page_numbers);
        }
        page.append_slot(offset, slot);
    }

    pub fn remove(&mut self, sequence: u64) -> Option<Slot> {
        let (page_number, offset) = split_sequence(sequence);
        let Entry::Occupied(mut entry) = self.pages.entry(page_number) else { return None };
        let page = entry.get_mut();
        let slot = std::mem::take(page.get_mut(offset)?);
        page.live.remove(offset);
        if slot.is_durable {
            page.mark_dirty(page_number, &mut self.dirty_page_numbers);
        }
        // An empty dirty page stays until the next write, which needs its location to delete its rows.
        if page.live.is_empty() && !page.is_dirty {
            entry.remove();
        } else {
            page.shrink_if_sparse();
        }
        Some(slot)
    }

    /// Iterates over the messages and their sequence numbers, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &Slot)> {
        self.pages.iter().flat_map(|(page_number, page)| {
            page.iter().map(move |(offset, slot)| (join_sequence(*page_number, offset), slot))
        })
    }

    pub fn iter_sequences_from(&self, min_sequence: u64) -> impl Iterator<Item = u64> {
        let pages = self.pages.range(min_sequence / PAGE_LEN..);
        pages.flat_map(move |(page_number, page)| page.live.iter_sequences(*page_number, min_sequence))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three body rows: {2, 3}, {11} (its first body was compacted away) and {127}.
    fn build_location() -> PageLocation {
        PageLocation {
            row_id: 1,
            body_row_starts: PageMask::from_iter([2, 10, 127]),
            stored_bodies: PageMask::from_iter([2, 3, 11, 127]),
        }
    }

    #[test]
    fn find_body_row_start_returns_nearest_start_at_or_below_offset() {
        let location = build_location();
        let row_starts = [1, 2, 9, 10, 126, 127].map(|offset| location.find_body_row_start(offset));
        assert_eq!(row_starts, [None, Some(2), Some(2), Some(10), Some(10), Some(127)]);
    }

    #[test]
    fn remove_unused_body_rows_keeps_every_row_with_a_required_body() {
        let mut location = build_location();
        assert_eq!(location.remove_unused_body_rows(PageMask::from_iter([3, 127])), PageMask::from_iter([10]));
        assert_eq!(location.body_row_starts, PageMask::from_iter([2, 127]));
        assert_eq!(location.stored_bodies, PageMask::from_iter([2, 3, 127]));

        assert_eq!(location.remove_unused_body_rows(PageMask::EMPTY), PageMask::from_iter([2, 127]));
        assert!(location.stored_bodies.is_empty());
    }
}
