//! The changes to the state machine since the last commit, and the statements that write them.

use std::{collections::btree_map::Entry, sync::Arc};

use rusqlite::{Connection, ToSql, params};

use super::{
    body_reader::compute_body_row_id,
    codec::{self, RowBodies},
    error::SqliteResult,
};
use crate::{
    QueueId,
    store::{
        Document, DocumentKey, Lifetime,
        memory::{
            dedupe::DedupeEntry,
            page_mask::PageMask,
            queue::{PurgedData, QueueState},
            rate_limiter::RateWindowEntry,
            state::StoreState,
            table::{Page, PageLocation},
        },
    },
};

/// Bodies share a row up to this size. A larger row would slow down the read of a single body.
const MAX_BODY_ROW_BYTES: u64 = 32 << 10;

#[derive(Default)]
pub struct Delta {
    pub needs_fsync: bool,
    /// `None` deletes the document.
    documents: Vec<(DocumentKey, Option<Arc<Document>>)>,
    /// The new generation of each purged queue, or `None` if the queue was deleted.
    queue_generations: Vec<(QueueId, Option<u32>)>,
    page_rows: Vec<PageRow>,
    deleted_page_row_ids: Vec<i64>,
    body_rows: Vec<NewBodyRow>,
    deleted_body_row_ids: Vec<i64>,
    dedupe_rows: Vec<DedupeRow>,
    rate_entries: Vec<(QueueId, RateWindowEntry)>,
    /// For each changed queue, the first sequence number that this delta does not include.
    pub end_sequences: Vec<(QueueId, u64)>,
    /// The queue and number of each page whose stored bodies mostly belong to removed messages.
    pub sparse_pages: Vec<(QueueId, u64)>,
    pub purged_data: Vec<PurgedData>,
    /// The size of the new bodies. An empty body counts as 1, so 0 means that there is no new message.
    pub body_bytes: u64,
}

struct PageRow {
    row_id: i64,
    queue_id: QueueId,
    generation: u32,
    page_number: u64,
    blob: Vec<u8>,
}

struct NewBodyRow {
    row_id: i64,
    bodies: RowBodies,
}

struct DedupeRow {
    queue_id: QueueId,
    generation: u32,
    entries: Vec<DedupeEntry>,
}

impl Delta {
    /// Takes the pending writes out of `store`. This runs under the store's lock, so bodies are only shared here, and
    /// are copied later by [`Self::write_rows`].
    pub fn take_from_store(store: &mut StoreState, next_page_row_id: &mut i64) -> Self {
        let pending = &mut store.tracker.pending_writes;
        let mut delta = Self {
            needs_fsync: std::mem::take(&mut pending.needs_fsync),
            purged_data: std::mem::take(&mut store.purged_data),
            ..Self::default()
        };
        for key in pending.document_keys.drain(..) {
            // A durable document may have been deleted and replaced by a process-lifetime one with the same key.
            let document = store.catalog.documents.get(&key).filter(|document| document.lifetime == Lifetime::Durable);
            delta.documents.push((key, document.cloned()));
        }
        for queue_id in pending.purged_queue_ids.drain(..) {
            let generation = store.queues.get(&queue_id).map(|queue| queue.generation);
            delta.queue_generations.push((queue_id, generation));
        }
        for queue_id in pending.dirty_queue_ids.drain(..) {
            if let Some(queue) = store.queues.get_mut(&queue_id) {
                delta.take_queue_changes(queue, next_page_row_id);
            }
        }
        delta
    }

    fn take_queue_changes(&mut self, queue: &mut QueueState, next_page_row_id: &mut i64) {
        debug_assert!(queue.is_durable);
        queue.is_listed_as_dirty = false;
        self.end_sequences.push((queue.id, queue.next_sequence));
        if !queue.pending_dedupe_entries.is_empty() {
            let entries = std::mem::take(&mut queue.pending_dedupe_entries);
            self.dedupe_rows.push(DedupeRow { queue_id: queue.id, generation: queue.generation, entries });
        }
        if let Some(entry) = queue.pending_rate_entry.take() {
            self.rate_entries.push((queue.id, entry));
        }
        for page_number in queue.table.dirty_page_numbers.drain(..) {
            let Entry::Occupied(mut entry) = queue.table.pages.entry(page_number) else { continue };
            let page = entry.get_mut();
            page.is_dirty = false;
            let durable_offsets: PageMask =
                page.iter().filter(|(_, slot)| slot.is_durable).map(|(offset, _)| offset).collect();
            for row_start in page.location.remove_unused_body_rows(durable_offsets).iter() {
                self.deleted_body_row_ids.push(compute_body_row_id(page.location.row_id, row_start));
            }

            if durable_offsets.is_empty() {
                if page.location.is_stored() {
                    self.deleted_page_row_ids.push(page.location.row_id);
                }
                page.location = PageLocation::default();
                if page.live.is_empty() {
                    entry.remove();
                }
                continue;
            }

            if !page.location.is_stored() {
                page.location.row_id = *next_page_row_id;
                *next_page_row_id += 1;
            }
            self.take_new_bodies(page, durable_offsets);
            if durable_offsets.len() * 4 <= page.location.stored_bodies.len() {
                self.sparse_pages.push((queue.id, page_number));
            }
            self.page_rows.push(PageRow {
                row_id: page.location.row_id,
                queue_id: queue.id,
                generation: queue.generation,
                page_number,
                blob: codec::encode_page(page),
            });
        }
    }

    /// Packs the durable bodies that are not stored yet into new rows, and records those in the page's location.
    fn take_new_bodies(&mut self, page: &mut Page, durable_offsets: PageMask) {
        let mut location = page.location;
        let new_offsets = durable_offsets & !location.stored_bodies;
        debug_assert!(
            new_offsets.first().is_none_or(|first| location.stored_bodies.keep_from(first).is_empty()),
            "new bodies follow all stored bodies"
        );
        let mut free_row_bytes = 0;
        for (offset, slot) in page.iter().filter(|(offset, _)| new_offsets.contains(*offset)) {
            let size_bytes = u64::from(slot.size_bytes).max(1);
            if size_bytes > free_row_bytes {
                let row_id = compute_body_row_id(location.row_id, offset);
                self.body_rows.push(NewBodyRow { row_id, bodies: Vec::new() });
                location.body_row_starts.insert(offset);
                free_row_bytes = MAX_BODY_ROW_BYTES;
            }
            free_row_bytes = free_row_bytes.saturating_sub(size_bytes);
            self.body_bytes += size_bytes;
            let content = slot.content.clone().expect("a body is not evicted before its commit");
            let row = self.body_rows.last_mut().expect("the first body starts a row");
            row.bodies.push((offset, content));
        }
        location.stored_bodies = location.stored_bodies | new_offsets;
        page.location = location;
    }

    /// Returns whether there is nothing to write. Body rows change only together with their page's row.
    pub fn is_empty(&self) -> bool {
        self.page_rows.is_empty()
            && self.deleted_page_row_ids.is_empty()
            && self.documents.is_empty()
            && self.queue_generations.is_empty()
            && self.dedupe_rows.is_empty()
            && self.rate_entries.is_empty()
    }

    /// Writes the delta in the caller's transaction.
    pub fn write_rows(&self, connection: &Connection) -> SqliteResult<()> {
        self.write_messages(connection)?;
        self.write_windows(connection)?;
        self.write_catalog(connection)
    }

    /// Deletes first, so that the inserts reuse the freed space.
    fn write_messages(&self, connection: &Connection) -> SqliteResult<()> {
        for row_id in &self.deleted_body_row_ids {
            execute_statement(connection, "DELETE FROM body WHERE id = ?", params![row_id])?;
        }
        for row_id in &self.deleted_page_row_ids {
            execute_statement(connection, "DELETE FROM page WHERE id = ?", params![row_id])?;
        }
        for row in &self.body_rows {
            let values = params![row.row_id, codec::encode_body_row(&row.bodies)];
            execute_statement(connection, "INSERT INTO body (id, messages) VALUES (?, ?)", values)?;
        }
        for row in &self.page_rows {
            execute_statement(
                connection,
                "INSERT OR REPLACE INTO page (id, queue, generation, number, slots) VALUES (?, ?, ?, ?, ?)",
                params![
                    row.row_id,
                    row.queue_id.0.cast_signed(),
                    row.generation,
                    row.page_number.cast_signed(),
                    row.blob
                ],
            )?;
        }
        Ok(())
    }

    fn write_windows(&self, connection: &Connection) -> SqliteResult<()> {
        for row in &self.dedupe_rows {
            let last_expiry = row.entries.iter().map(|entry| entry.expires_at.as_micros()).max();
            let blob = codec::encode_dedupe_entries(&row.entries);
            execute_statement(
                connection,
                "INSERT INTO dedupe (queue, generation, until, keys) VALUES (?, ?, ?, ?)",
                params![row.queue_id.0.cast_signed(), row.generation, last_expiry, blob],
            )?;
        }
        for (queue_id, entry) in &self.rate_entries {
            execute_statement(
                connection,
                "INSERT INTO rate_window (expires_at, queue, delivery_count) VALUES (?, ?, ?)
                 ON CONFLICT DO UPDATE SET delivery_count = delivery_count + excluded.delivery_count",
                params![entry.expires_at.as_micros(), queue_id.0.cast_signed(), entry.delivery_count as i64],
            )?;
        }
        Ok(())
    }

    fn write_catalog(&self, connection: &Connection) -> SqliteResult<()> {
        for (queue_id, generation) in &self.queue_generations {
            let queue_id = queue_id.0.cast_signed();
            match generation {
                Some(generation) => execute_statement(
                    connection,
                    "INSERT OR REPLACE INTO purge (queue, generation) VALUES (?, ?)",
                    params![queue_id, generation],
                )?,
                None => execute_statement(connection, "DELETE FROM purge WHERE queue = ?", params![queue_id])?,
            }
        }
        for (DocumentKey { kind, app, name }, document) in &self.documents {
            match document {
                Some(document) => execute_statement(
                    connection,
                    "INSERT OR REPLACE INTO document (kind, app, name, version, value) VALUES (?, ?, ?, ?, ?)",
                    params![kind, app, name, document.version.cast_signed(), document.value.to_string()],
                )?,
                None => execute_statement(
                    connection,
                    "DELETE FROM document WHERE (kind, app, name) = (?, ?, ?)",
                    params![kind, app, name],
                )?,
            }
        }
        Ok(())
    }
}

fn execute_statement(connection: &Connection, sql: &str, values: &[&dyn ToSql]) -> SqliteResult<()> {
    connection.prepare_cached(sql)?.execute(values)?;
    Ok(())
}
