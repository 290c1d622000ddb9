//! WAL checkpoints. None of them waits for a reader, because every queue would wait with the writer.

use std::time::Duration;

use rusqlite::Connection;

use super::{disk_space::DiskSpace, error::SqliteResult, file::read_pragma};

/// The number of 8 KB WAL pages between automatic checkpoints.
pub const SHORT_INTERVAL_PAGES: u32 = 512;
const LONG_INTERVAL_PAGES: u32 = 4096;
/// Disables automatic checkpoints.
pub const NO_INTERVAL: u32 = 0;
const SMALL_FILE_PAGES: u32 = 2048;
/// How long statements other than checkpoints wait for a lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum CheckpointMode {
    /// Copies the WAL into the database file.
    Passive,
    /// Also truncates the WAL.
    Truncate,
}

/// Runs a checkpoint. Returns false if a reader prevented it from completing.
pub fn run_checkpoint(connection: &Connection, mode: CheckpointMode) -> SqliteResult<bool> {
    let sql = match mode {
        CheckpointMode::Passive => "PRAGMA wal_checkpoint(PASSIVE)",
        CheckpointMode::Truncate => "PRAGMA wal_checkpoint(TRUNCATE)",
    };
    connection.busy_timeout(Duration::ZERO)?;
    let result = connection.query_row(sql, [], |row| {
        let is_busy: bool = row.get("busy")?;
        let wal_frame_count: i64 = row.get("log")?;
        let copied_frame_count: i64 = row.get("checkpointed")?;
        Ok(!is_busy && copied_frame_count == wal_frame_count)
    });
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(result?)
}

/// Runs a checkpoint, and retries it with reserved space if the database file cannot grow.
pub fn run_checkpoint_with_reserve(
    connection: &Connection,
    mode: CheckpointMode,
    disk_space: &DiskSpace,
) -> SqliteResult<bool> {
    match run_checkpoint(connection, mode) {
        Err(error) if error.is_disk_full() => {
            disk_space.release_reserve_if_full();
            run_checkpoint(connection, mode)
        }
        result => result,
    }
}

pub fn set_checkpoint_interval(connection: &Connection, page_count: u32) -> SqliteResult<()> {
    Ok(connection.pragma_update(None, "wal_autocheckpoint", page_count)?)
}

/// Chooses the checkpoint interval from the size of the file.
///
/// A checkpoint pauses every queue while it copies each changed page, so the interval is normally short. A small file
/// that is not growing has few pages to change, and a long interval avoids copying them repeatedly.
#[derive(Default)]
pub struct CheckpointTuner {
    previous_page_count: u32,
}

impl CheckpointTuner {
    pub fn choose_interval(&mut self, connection: &Connection) -> SqliteResult<u32> {
        let page_count = read_pragma(connection, "page_count")?;
        let is_small_and_stable = page_count <= self.previous_page_count.min(SMALL_FILE_PAGES);
        self.previous_page_count = page_count;
        Ok(if is_small_and_stable { LONG_INTERVAL_PAGES } else { SHORT_INTERVAL_PAGES })
    }
}
