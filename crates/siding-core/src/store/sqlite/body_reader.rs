//! Locates and reads the bodies that were evicted from memory.

use rusqlite::{Connection, OptionalExtension};

use super::{
    codec::BodyRow,
    error::{SqliteError, SqliteResult},
};
use crate::{
    StoredMessage,
    store::memory::{
        page_mask::{PAGE_LEN, split_sequence},
        queue::SelectedMessages,
        state::StoreState,
    },
};

pub fn compute_body_row_id(page_row_id: i64, row_start: u8) -> i64 {
    page_row_id * PAGE_LEN as i64 + i64::from(row_start)
}

pub fn read_body_row(connection: &Connection, row_id: i64) -> SqliteResult<BodyRow> {
    let mut statement = connection.prepare_cached("SELECT messages FROM body WHERE id = ?")?;
    let blob: Option<Vec<u8>> = statement.query_row([row_id], |row| row.get(0)).optional()?;
    let body_row = blob.and_then(|blob| BodyRow::decode_blob(blob.into()).ok());
    body_row.ok_or(SqliteError::DamagedRow { table: "body", row_id })
}

/// The messages of a response, and the locations of the bodies that they still lack.
#[derive(Default)]
pub struct BodyFetch {
    pub messages: Vec<StoredMessage>,
    missing_bodies: Vec<MissingBody>,
}

/// Ordered by row, so that each row is read once.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MissingBody {
    row_id: i64,
    message_index: usize,
}

/// The row that was read last. The next messages to be claimed are usually in it too.
#[derive(Default)]
pub struct BodyRowCache {
    row_id: i64,
    row: BodyRow,
}

impl BodyFetch {
    /// Resolves the rows now, under the store's lock. The writer reads them before it deletes the rows of any message
    /// that is removed later.
    pub fn new(selected: SelectedMessages, store: &StoreState) -> Self {
        let locate_body = |message_index: usize| {
            let message_id = selected.messages[message_index].id;
            let (page_number, offset) = split_sequence(message_id.sequence);
            let location = store.queues[&message_id.queue].table.pages[&page_number].location;
            // Only a damaged page has no row for an evicted body, and the read reports that.
            let row_start = location.find_body_row_start(offset).unwrap_or(0);
            MissingBody { row_id: compute_body_row_id(location.row_id, row_start), message_index }
        };
        let missing_bodies = selected.evicted_indexes.iter().copied().map(locate_body).collect();
        Self { messages: selected.messages, missing_bodies }
    }

    pub fn is_complete(&self) -> bool {
        self.missing_bodies.is_empty()
    }

    pub fn read_bodies(&mut self, connection: &Connection, cache: &mut BodyRowCache) -> SqliteResult<()> {
        self.missing_bodies.sort_unstable();
        for MissingBody { row_id, message_index } in self.missing_bodies.drain(..) {
            if cache.row_id != row_id {
                *cache = BodyRowCache { row_id, row: read_body_row(connection, row_id)? };
            }
            let message = &mut self.messages[message_index];
            let (_, offset) = split_sequence(message.id.sequence);
            message.content =
                cache.row.decode_content(offset).map_err(|_| SqliteError::DamagedRow { table: "body", row_id })?;
        }
        Ok(())
    }
}
