//! Rebuilds the state machine from the file, without reading any body.

use std::sync::Arc;

use foldhash::HashMap;
use rusqlite::{Connection, Row};

use super::{
    codec::{self, DecodeError},
    error::{SqliteError, SqliteResult},
};
use crate::{
    LeaseKind, QueueId, Timestamp,
    store::{
        Document, DocumentKey, Lifetime, QueueRecord,
        memory::{
            page_mask::join_sequence,
            queue::QueueState,
            rate_limiter::RateWindowEntry,
            state::StoreState,
            table::{Page, PageLocation},
        },
    },
};

/// What the writer needs besides the state machine.
pub struct LoadSummary {
    pub next_page_row_id: i64,
    /// The pages of purged or deleted queues that are still in the file.
    pub garbage_pages: Vec<PageLocation>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoadReason {
    /// The process that held the file's worker and relay leases has ended, so those leases expire.
    Startup,
    /// This process reloads after a failed write, and still holds its leases.
    Recovery,
}

pub fn load_store(
    connection: &Connection,
    store: &mut StoreState,
    reason: LoadReason,
    now: Timestamp,
) -> SqliteResult<LoadSummary> {
    load_documents(connection, store, now)?;
    load_generations(connection, store)?;
    let summary = load_pages(connection, store, reason, now)?;
    load_dedupe_windows(connection, store, now)?;
    load_rate_windows(connection, store, now)?;
    Ok(summary)
}

fn load_documents(connection: &Connection, store: &mut StoreState, now: Timestamp) -> SqliteResult<()> {
    visit_rows(connection, "SELECT rowid, kind, app, name, version, value FROM document", |row| {
        let damaged_error = SqliteError::DamagedRow { table: "document", row_id: row.get("rowid")? };
        let key = DocumentKey { kind: row.get("kind")?, app: row.get("app")?, name: row.get("name")? };
        let version = row.get::<_, i64>("version")?.cast_unsigned();
        let Ok(value) = serde_json::from_str(&row.get::<_, String>("value")?) else { return Err(damaged_error) };
        let document = Document::new(key, version, Lifetime::Durable, value);
        // Skipping an unreadable queue would make the compactor delete its pages as garbage.
        if document.key.kind == QueueRecord::KIND && document.parse_value::<QueueRecord>().is_none() {
            return Err(damaged_error);
        }
        store.restore_document(Arc::new(document), now);
        Ok(())
    })
}

fn load_generations(connection: &Connection, store: &mut StoreState) -> SqliteResult<()> {
    visit_rows(connection, "SELECT queue, generation FROM purge", |row| {
        if let Some(queue) = store.queues.get_mut(&read_queue_id(row)?) {
            queue.generation = row.get("generation")?;
        }
        Ok(())
    })
}

fn load_pages(
    connection: &Connection,
    store: &mut StoreState,
    reason: LoadReason,
    now: Timestamp,
) -> SqliteResult<LoadSummary> {
    let mut summary = LoadSummary { next_page_row_id: 1, garbage_pages: Vec::new() };
    let mut pages_by_queue: HashMap<QueueId, Vec<(u64, Page)>> = HashMap::default();
    visit_rows(connection, "SELECT id, queue, generation, number, slots FROM page", |row| {
        let page = decode_blob(row, "page", "slots", codec::decode_page)?;
        summary.next_page_row_id = summary.next_page_row_id.max(page.location.row_id + 1);
        match find_current_queue(row, store)? {
            Some(queue) => {
                let page_number = row.get::<_, i64>("number")?.cast_unsigned();
                pages_by_queue.entry(queue.id).or_default().push((page_number, page));
            }
            None => summary.garbage_pages.push(page.location),
        }
        Ok(())
    })?;
    for (queue_id, pages) in pages_by_queue {
        store
            .update_queue(queue_id, now, |queue| restore_pages(queue, pages, reason, now))
            .expect("only the pages of existing queues were collected");
    }
    Ok(summary)
}

fn restore_pages(queue: &mut QueueState, mut pages: Vec<(u64, Page)>, reason: LoadReason, now: Timestamp) {
    pages.sort_unstable_by_key(|(page_number, _)| *page_number);
    for (page_number, page) in &mut pages {
        for (offset, slot) in page.iter_mut() {
            let has_process_lease = slot.get_extension().lease_kind.is_some_and(|kind| kind != LeaseKind::Timed);
            if has_process_lease && reason == LoadReason::Startup {
                slot.get_extension_mut().deadline = Timestamp::EPOCH;
            }
            queue.restore_message(join_sequence(*page_number, offset), slot, now);
        }
    }
    queue.table.pages = pages.into_iter().collect();
}

fn load_dedupe_windows(connection: &Connection, store: &mut StoreState, now: Timestamp) -> SqliteResult<()> {
    visit_rows(connection, "SELECT id, queue, generation, keys FROM dedupe ORDER BY id", |row| {
        let Some(queue) = find_current_queue(row, store)? else { return Ok(()) };
        for entry in decode_blob(row, "dedupe", "keys", |_, blob| codec::decode_dedupe_entries(blob))? {
            if entry.expires_at > now {
                queue.add_dedupe_entry(entry);
            }
        }
        Ok(())
    })
}

fn load_rate_windows(connection: &Connection, store: &mut StoreState, now: Timestamp) -> SqliteResult<()> {
    visit_rows(connection, "SELECT expires_at, queue, delivery_count FROM rate_window ORDER BY expires_at", |row| {
        let expires_at = Timestamp::from_micros(row.get("expires_at")?);
        if expires_at > now
            && let Some(queue) = store.queues.get_mut(&read_queue_id(row)?)
        {
            let delivery_count = row.get::<_, i64>("delivery_count")? as usize;
            queue.rate_limiter.add_entry(RateWindowEntry { expires_at, delivery_count });
        }
        Ok(())
    })
}

/// Returns the queue of `row`, unless that queue has been deleted or purged since the row was written.
fn find_current_queue<'a>(row: &Row<'_>, store: &'a mut StoreState) -> SqliteResult<Option<&'a mut QueueState>> {
    let generation: u32 = row.get("generation")?;
    let queue = store.queues.get_mut(&read_queue_id(row)?);
    Ok(queue.map(Box::as_mut).filter(|queue| queue.generation == generation))
}

fn read_queue_id(row: &Row<'_>) -> SqliteResult<QueueId> {
    Ok(QueueId(row.get::<_, i64>("queue")?.cast_unsigned()))
}

/// Calls `decode` with the id of `row` and the blob in `column`.
fn decode_blob<T>(
    row: &Row<'_>,
    table: &'static str,
    column: &str,
    decode: impl FnOnce(i64, &[u8]) -> Result<T, DecodeError>,
) -> SqliteResult<T> {
    let row_id = row.get("id")?;
    let blob = row.get_ref(column)?.as_blob().map_err(|_| DecodeError);
    blob.and_then(|blob| decode(row_id, blob)).map_err(|DecodeError| SqliteError::DamagedRow { table, row_id })
}

fn visit_rows(
    connection: &Connection,
    sql: &str,
    mut visit_row: impl FnMut(&Row<'_>) -> SqliteResult<()>,
) -> SqliteResult<()> {
    let mut statement = connection.prepare(sql)?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        visit_row(row)?;
    }
    Ok(())
}
