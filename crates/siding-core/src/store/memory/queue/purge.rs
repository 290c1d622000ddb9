//! Emptying a queue.

use std::sync::Arc;

use foldhash::HashMap;

use super::QueueState;
use crate::{
    MessageState, Timestamp,
    store::memory::{dedupe::DedupeWindow, index::QueueIndex, page_mask::PAGE_LEN, table::MessageTable, usage::Usage},
};

/// Purged data with more pages than this is freed on a separate thread.
const MAX_PAGES_FREED_INLINE: usize = 64;

/// What a purge removed. It can be large, so it is freed by [`free_purged_data`].
pub struct PurgedData {
    pub message_count: u64,
    pub table: MessageTable,
    index: QueueIndex,
    _dedupe_window: DedupeWindow,
    _sequences_by_unique_key: HashMap<Arc<str>, u64>,
}

impl QueueState {
    /// Swaps every collection for an empty one, so that the cost depends only on the messages that are kept.
    pub fn purge_messages(&mut self, include_in_flight: bool, now: Timestamp) -> PurgedData {
        let waiting_count = self.count_uncommitted()
            + self.index.count_messages(MessageState::Ready)
            + self.index.count_messages(MessageState::Delayed);
        let mut purged = PurgedData {
            message_count: waiting_count,
            table: std::mem::take(&mut self.table),
            index: std::mem::replace(&mut self.index, QueueIndex::new(self.record.settings.ordered)),
            _dedupe_window: std::mem::take(&mut self.dedupe_window),
            _sequences_by_unique_key: std::mem::take(&mut self.sequences_by_unique_key),
        };
        self.replace_usage(self.queue_usage.get_usage(), Usage::default());
        self.pending_dedupe_entries.clear();
        self.generation += 1;
        // New messages start on a new page, so that they never share a row with purged ones.
        self.next_sequence = self.next_sequence.next_multiple_of(PAGE_LEN);
        self.first_uncommitted_sequence = self.next_sequence;
        self.uncommitted_bytes = 0;
        self.uncommitted_delayed_count = 0;

        if include_in_flight {
            purged.message_count += purged.index.count_messages(MessageState::InFlight);
        } else {
            self.restore_in_flight_messages(&mut purged, now);
        }
        purged
    }

    /// Moves the in-flight messages from `purged` back into the queue. Their pages keep their rows, which are
    /// rewritten with the new generation so that they do not become garbage.
    fn restore_in_flight_messages(&mut self, purged: &mut PurgedData, now: Timestamp) {
        for sequence in purged.index.get_messages(MessageState::InFlight).iter_from(0) {
            let purged_slot = purged.table.get_mut(sequence).expect("every indexed message is in the table");
            let mut slot = std::mem::take(purged_slot);
            self.restore_message(sequence, &mut slot, now);
            self.table.append_slot(sequence, slot);
        }
        for (page_number, page) in &mut self.table.pages {
            let purged_page = purged.table.pages.remove(page_number).expect("the messages came from this page");
            page.location = purged_page.location;
            if page.location.is_stored() {
                page.mark_dirty(*page_number, &mut self.table.dirty_page_numbers);
            }
        }
    }
}

/// Frees purged messages without blocking the caller for long.
pub fn free_purged_data(purged_data: Vec<PurgedData>) {
    let page_count: usize = purged_data.iter().map(|purged| purged.table.pages.len()).sum();
    if page_count <= MAX_PAGES_FREED_INLINE {
        return;
    }
    let thread = std::thread::Builder::new().name("siding-purge".into());
    if let Err(error) = thread.spawn(|| drop(purged_data)) {
        // `spawn` dropped the closure, and the data with it.
        tracing::debug!(%error, page_count, "cannot start the purge thread; freed the pages inline");
    }
}
