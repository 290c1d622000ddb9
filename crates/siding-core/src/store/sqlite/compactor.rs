//! Reclaims space in the file, in steps that are short enough not to delay callers.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use rusqlite::{Connection, params};

use super::{
    body_reader::{compute_body_row_id, read_body_row},
    codec::{self, RowBodies},
    error::{SqliteError, SqliteResult},
    file::read_pragma,
};
use crate::{
    QueueId, Timestamp,
    store::memory::{page_mask::PageMask, state::StoreState, table::PageLocation},
};

pub const MAX_STEP_DURATION: Duration = Duration::from_millis(3);
/// Each changed row adds about one page to the step's commit, which takes longer than the change itself.
const MAX_STEP_ROWS: u64 = 100;
/// A sparse page that has not changed for this long is assumed not to be draining.
const SPARSE_PAGE_MIN_AGE: Duration = Duration::from_secs(5);
const MAX_QUEUED_COMPACTIONS: usize = 2000;
/// The file is shrunk once its free pages exceed this count and a quarter of the file.
const MAX_FREE_PAGES: u32 = 1024;
/// The free pages that shrinking leaves, so that consumers' writes need no new disk space when the disk is full.
const RETAINED_FREE_PAGES: u32 = 128;
/// Truncating a file takes time in proportion to the pages removed.
const SHRINK_STEP_PAGES: u32 = 256;

const HAS_EXPIRED_ROWS_SQL: &str = "
    SELECT 1 FROM dedupe WHERE until <= ?1
    UNION ALL SELECT 1 FROM rate_window WHERE expires_at <= ?1";
const DELETE_EXPIRED_ROWS_SQL: [&str; 2] = [
    "DELETE FROM dedupe WHERE id IN (SELECT id FROM dedupe WHERE until <= ? LIMIT 16)",
    "DELETE FROM rate_window
     WHERE (expires_at, queue) IN (SELECT expires_at, queue FROM rate_window WHERE expires_at <= ? LIMIT 64)",
];

#[derive(Default)]
pub struct Compactor {
    /// The pages of purged and deleted queues.
    pub garbage_pages: Vec<PageLocation>,
    /// When each sparse page last changed, by queue and page number.
    pub sparse_pages: HashMap<(QueueId, u64), Instant>,
    /// The pages whose body rows are to keep only the bodies in `stored_bodies`.
    pages_to_compact: Vec<PageLocation>,
    /// Set while dedupe or rate window rows that expired by this time remain.
    expiry_cutoff: Option<Timestamp>,
    is_shrinking_file: bool,
}

impl Compactor {
    pub fn has_work(&self) -> bool {
        !self.garbage_pages.is_empty()
            || !self.pages_to_compact.is_empty()
            || self.expiry_cutoff.is_some()
            || self.is_shrinking_file
    }

    /// Queues the sparse pages that have stopped changing. `store` must have no pending writes, so that every message
    /// missing from it is also missing from the file once the current delta is committed.
    pub fn select_sparse_pages(&mut self, store: &mut StoreState) {
        debug_assert!(store.tracker.pending_writes.dirty_queue_ids.is_empty());
        let capacity = MAX_QUEUED_COMPACTIONS.saturating_sub(self.pages_to_compact.len());
        let stable_pages = self.sparse_pages.extract_if(|_, changed_at| changed_at.elapsed() > SPARSE_PAGE_MIN_AGE);
        for ((queue_id, page_number), _) in stable_pages.take(capacity) {
            if let Some(queue) = store.queues.get_mut(&queue_id)
                && let Some(page) = queue.table.pages.get_mut(&page_number)
            {
                page.location.stored_bodies = page.location.stored_bodies & page.live;
                self.pages_to_compact.push(page.location);
            }
        }
    }

    /// Checks for expired rows and excess free pages.
    pub fn find_work(&mut self, connection: &Connection, is_disk_low: bool, now: Timestamp) -> SqliteResult<()> {
        if connection.prepare_cached(HAS_EXPIRED_ROWS_SQL)?.exists([now.as_micros()])? {
            self.expiry_cutoff = Some(now);
        }
        let max_free_pages = if is_disk_low {
            RETAINED_FREE_PAGES
        } else {
            MAX_FREE_PAGES.max(read_pragma(connection, "page_count")? / 4)
        };
        self.is_shrinking_file |= read_pragma(connection, "freelist_count")? > max_free_pages;
        Ok(())
    }

    /// Does one step of work in the caller's transaction. Returns whether it shrank the database.
    pub fn run_step(&mut self, connection: &Connection) -> SqliteResult<bool> {
        let started_at = Instant::now();
        let initial_change_count = connection.total_changes();
        while started_at.elapsed() < MAX_STEP_DURATION
            && connection.total_changes() - initial_change_count < MAX_STEP_ROWS
        {
            if !self.garbage_pages.is_empty() {
                self.delete_next_garbage_row(connection)?;
            } else if !self.pages_to_compact.is_empty() {
                self.compact_next_body_row(connection)?;
            } else if let Some(cutoff) = self.expiry_cutoff {
                self.delete_expired_rows(connection, cutoff)?;
            } else if self.is_shrinking_file {
                return self.shrink_file(connection);
            } else {
                break;
            }
        }
        Ok(false)
    }

    /// Deletes a page's own row last, so that a restart can still find its remaining body rows.
    fn delete_next_garbage_row(&mut self, connection: &Connection) -> SqliteResult<()> {
        let Some(page) = self.garbage_pages.last_mut() else { return Ok(()) };
        if let Some(row_start) = page.body_row_starts.pop_first() {
            let row_id = compute_body_row_id(page.row_id, row_start);
            connection.prepare_cached("DELETE FROM body WHERE id = ?")?.execute([row_id])?;
        } else {
            connection.prepare_cached("DELETE FROM page WHERE id = ?")?.execute([page.row_id])?;
            self.garbage_pages.pop();
        }
        Ok(())
    }

    fn compact_next_body_row(&mut self, connection: &Connection) -> SqliteResult<()> {
        let Some(page) = self.pages_to_compact.last_mut() else { return Ok(()) };
        if let Some(row_start) = page.body_row_starts.pop_first() {
            compact_body_row(connection, compute_body_row_id(page.row_id, row_start), page.stored_bodies)?;
        } else {
            self.pages_to_compact.pop();
        }
        Ok(())
    }

    fn delete_expired_rows(&mut self, connection: &Connection, cutoff: Timestamp) -> SqliteResult<()> {
        let mut deleted_count = 0;
        for sql in DELETE_EXPIRED_ROWS_SQL {
            deleted_count += connection.prepare_cached(sql)?.execute([cutoff.as_micros()])?;
        }
        if deleted_count == 0 {
            self.expiry_cutoff = None;
        }
        Ok(())
    }

    fn shrink_file(&mut self, connection: &Connection) -> SqliteResult<bool> {
        let excess_pages = read_pragma(connection, "freelist_count")?.saturating_sub(RETAINED_FREE_PAGES);
        self.is_shrinking_file = excess_pages > SHRINK_STEP_PAGES;
        // `incremental_vacuum(0)` would remove every free page.
        if excess_pages == 0 {
            return Ok(false);
        }
        connection.pragma(None, "incremental_vacuum", excess_pages.min(SHRINK_STEP_PAGES), |_| Ok(()))?;
        Ok(true)
    }
}

/// Rewrites a body row with only the bodies in `required_bodies`.
fn compact_body_row(connection: &Connection, row_id: i64, required_bodies: PageMask) -> SqliteResult<()> {
    let mut row = match read_body_row(connection, row_id) {
        Ok(row) => row,
        // The row was deleted after it was selected, or it is damaged, which the next read of its messages reports.
        Err(SqliteError::DamagedRow { .. }) => return Ok(()),
        Err(error) => return Err(error),
    };
    let retained_offsets = row.get_offsets() & required_bodies;
    if retained_offsets == row.get_offsets() {
        return Ok(());
    }
    let mut bodies = RowBodies::new();
    for offset in retained_offsets.iter() {
        // A damaged row is left unchanged, as above.
        let Ok(content) = row.decode_content(offset) else { return Ok(()) };
        bodies.push((offset, content));
    }
    let values = params![codec::encode_body_row(&bodies), row_id];
    connection.prepare_cached("UPDATE body SET messages = ? WHERE id = ?")?.execute(values)?;
    Ok(())
}
