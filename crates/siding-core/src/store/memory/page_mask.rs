//! Sequence numbers as a page number and an offset, and sets of offsets as bitmaps.

use std::ops::{BitAnd, BitOr, Not};

/// The number of consecutive sequence numbers in a page: the width of a [`PageMask`].
pub const PAGE_LEN: u64 = u128::BITS as u64;

/// Returns the number of the page that contains `sequence`, and its offset in that page.
pub fn split_sequence(sequence: u64) -> (u64, u8) {
    (sequence / PAGE_LEN, (sequence % PAGE_LEN) as u8)
}

/// The inverse of [`split_sequence`].
pub fn join_sequence(page_number: u64, offset: u8) -> u64 {
    page_number * PAGE_LEN + u64::from(offset)
}

/// A set of offsets in one page. Every `offset` parameter must be less than [`PAGE_LEN`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageMask(u128);

impl PageMask {
    pub const EMPTY: Self = Self(0);

    pub fn from_bits(bits: u128) -> Self {
        Self(bits)
    }

    pub fn to_bits(self) -> u128 {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn contains(self, offset: u8) -> bool {
        self.0 & (1 << offset) != 0
    }

    pub fn insert(&mut self, offset: u8) {
        self.0 |= 1 << offset;
    }

    pub fn remove(&mut self, offset: u8) {
        self.0 &= !(1 << offset);
    }

    pub fn first(self) -> Option<u8> {
        (!self.is_empty()).then(|| self.0.trailing_zeros() as u8)
    }

    pub fn last(self) -> Option<u8> {
        self.0.checked_ilog2().map(|offset| offset as u8)
    }

    pub fn pop_first(&mut self) -> Option<u8> {
        let offset = self.first()?;
        // Subtracting 1 clears the lowest set bit and sets only bits below it.
        self.0 &= self.0 - 1;
        Some(offset)
    }

    /// Returns the members that are less than `offset`.
    pub fn keep_below(self, offset: u8) -> Self {
        Self(self.0 & ((1 << offset) - 1))
    }

    /// Returns the members that are `offset` or greater.
    pub fn keep_from(self, offset: u8) -> Self {
        Self(self.0 & (u128::MAX << offset))
    }

    /// Returns the members that are greater than `offset`.
    pub fn keep_above(self, offset: u8) -> Self {
        let mut mask = self.keep_from(offset);
        mask.remove(offset);
        mask
    }

    /// Iterates over the offsets in ascending order.
    pub fn iter(mut self) -> impl Iterator<Item = u8> {
        std::iter::from_fn(move || self.pop_first())
    }

    /// Iterates over the members as sequence numbers in page `page_number`, omitting those below `min_sequence`.
    pub fn iter_sequences(self, page_number: u64, min_sequence: u64) -> impl Iterator<Item = u64> {
        let (min_page_number, min_offset) = split_sequence(min_sequence);
        debug_assert!(page_number >= min_page_number);
        let mask = if page_number == min_page_number { self.keep_from(min_offset) } else { self };
        mask.iter().map(move |offset| join_sequence(page_number, offset))
    }
}

impl BitAnd for PageMask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for PageMask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Not for PageMask {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}

impl FromIterator<u8> for PageMask {
    fn from_iter<I: IntoIterator<Item = u8>>(offsets: I) -> Self {
        Self(offsets.into_iter().fold(0, |bits, offset| bits | 1 << offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn range_filters_match_comparisons_at_every_offset() {
        for mask in [PageMask::EMPTY, !PageMask::EMPTY, PageMask::from_iter([0, 1, 63, 64, 100, 127])] {
            for offset in 0..128 {
                assert!(mask.keep_below(offset).iter().eq(mask.iter().filter(|member| *member < offset)));
                assert!(mask.keep_from(offset).iter().eq(mask.iter().filter(|member| *member >= offset)));
                assert!(mask.keep_above(offset).iter().eq(mask.iter().filter(|member| *member > offset)));
            }
        }
    }

    #[test]
    fn first_and_last_return_the_extreme_members() {
        assert_eq!(PageMask::EMPTY.first(), None);
        assert_eq!(PageMask::EMPTY.last(), None);
        let mut mask = PageMask::from_iter([127, 0, 64]);
        assert_eq!(mask.pop_first(), Some(0));
        assert_eq!(mask.first(), Some(64));
        assert_eq!(mask.last(), Some(127));
        assert_eq!(mask.len(), 2);
    }

    #[test]
    fn iter_sequences_filters_only_the_page_of_min_sequence() {
        let mask = PageMask::from_iter([0, 5, 127]);
        assert!(mask.iter_sequences(2, 261).eq([261, 383]));
        assert!(mask.iter_sequences(3, 261).eq([384, 389, 511]));
    }
}
