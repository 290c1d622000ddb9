//! Consistent snapshots for backups, streamed from the database file.
//!
//! After a complete checkpoint, a read transaction *pins* the file: no checkpoint can modify it, so its bytes are a
//! consistent database. Commits continue in the WAL, which grows meanwhile. Two rules bound that growth:
//!
//! - If the WAL becomes large, the unread part of the snapshot is *staged* in a temporary file and the pin is released.
//!   This happens only if the disk has room for it.
//! - If the space that a backup holds could cause a push to be refused, the backup is aborted first.

mod transfer;

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rusqlite::Connection;

use self::transfer::{SnapshotReader, Transfer};
use super::{
    checkpoint::{
        CheckpointMode, NO_INTERVAL, SHORT_INTERVAL_PAGES, run_checkpoint, run_checkpoint_with_reserve,
        set_checkpoint_interval,
    },
    disk_space::DiskSpace,
    error::{SqliteError, SqliteResult},
    file::{append_suffix, get_private_file_options, open_connection, read_pragma},
};
use crate::{Error, store::ReplySender};

/// The bytes of a database file. The limit is their count.
pub type Snapshot = io::Take<Box<dyn Read + Send>>;

/// How often an idle writer calls [`BackupManager::update_backups`] while a backup is active.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The size that the WAL reaches between checkpoints even without a backup.
const NORMAL_WAL_BYTES: u64 = 5 << 20;
/// A snapshot is staged when the WAL has grown by this much, and by a quarter of the unread bytes.
const MIN_WAL_GROWTH_FOR_STAGING: u64 = 32 << 20;
/// The free space above the minimum that is left for the commits between two checks.
const SAFETY_MARGIN_BYTES: u64 = 8 << 20;
/// A backup that cannot be staged and blocks another is aborted after this long without a read.
const BLOCKING_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// The active backups. It runs on the writer thread, between commits.
pub struct BackupManager {
    database_path: PathBuf,
    /// Stays open as long as the store, because closing it would release SQLite's POSIX locks on the file.
    database_file: Arc<Mutex<File>>,
    /// A new snapshot needs a checkpoint, so requests wait here while the file is pinned.
    pub requests: VecDeque<ReplySender<Snapshot>>,
    pin: Option<Pin>,
    /// The backups that have a staging file.
    staged_transfers: Vec<Arc<Transfer>>,
}

/// The backup that pins the database file.
struct Pin {
    transfer: Arc<Transfer>,
    /// Runs [`hold_pin`].
    thread: JoinHandle<()>,
    initial_wal_bytes: u64,
    is_staging: bool,
    last_unread_bytes: u64,
    last_read_at: Instant,
}

impl BackupManager {
    pub fn new(database_path: &Path) -> io::Result<Self> {
        Ok(Self {
            database_path: database_path.to_owned(),
            database_file: Arc::new(Mutex::new(File::open(database_path)?)),
            requests: VecDeque::new(),
            pin: None,
            staged_transfers: Vec::new(),
        })
    }

    pub fn is_active(&self) -> bool {
        self.pin.is_some() || !self.staged_transfers.is_empty() || !self.requests.is_empty()
    }

    /// While this is true, no checkpoint can complete.
    pub fn is_file_pinned(&self) -> bool {
        self.pin.is_some()
    }

    /// Applies the rules in the module documentation, and starts the next backup. The writer must call it before it
    /// starts to refuse pushes for lack of disk space.
    pub fn update_backups(
        &mut self,
        connection: &Connection,
        disk_space: &DiskSpace,
        is_refusing_pushes: bool,
    ) -> SqliteResult<()> {
        self.staged_transfers.retain(|transfer| !transfer.is_closed());
        if self.pin.as_ref().is_some_and(|pin| pin.thread.is_finished()) {
            self.join_pin_thread();
            set_checkpoint_interval(connection, SHORT_INTERVAL_PAGES)?;
        }
        // Without a figure for the free space, pushes are never refused.
        let free_bytes = disk_space.get_free_bytes().unwrap_or(u64::MAX);
        if self.is_holding_required_space(disk_space, free_bytes, is_refusing_pushes) {
            self.abort_backups(&format!(
                "the data directory has {} MB free, and holding the snapshot any longer could take it below \
                 min-free-disk ({} MB); free disk space, or retry with a faster download or less load",
                free_bytes >> 20,
                disk_space.min_free_bytes >> 20
            ));
            set_checkpoint_interval(connection, SHORT_INTERVAL_PAGES)?;
            run_checkpoint_with_reserve(connection, CheckpointMode::Truncate, disk_space)?;
        }
        self.stage_snapshot_if_needed(disk_space, free_bytes);
        if self.pin.is_none()
            && let Some(request) = self.requests.pop_front()
        {
            let result = self.start_backup(connection, disk_space);
            request.send(result.map_err(|error| Error::Unavailable(format!("cannot start the backup: {error}"))));
        }
        Ok(())
    }

    fn is_holding_required_space(&self, disk_space: &DiskSpace, free_bytes: u64, is_refusing_pushes: bool) -> bool {
        let required_bytes = disk_space.min_free_bytes.saturating_add(SAFETY_MARGIN_BYTES);
        if !self.staged_transfers.is_empty() && free_bytes < required_bytes {
            return true;
        }
        let Some(pin) = &self.pin else { return false };
        let wal_bytes = disk_space.get_wal_bytes();
        if wal_bytes > pin.initial_wal_bytes.max(NORMAL_WAL_BYTES) {
            // The checkpoint after the backup can add the whole WAL to the database file before the WAL is freed.
            return free_bytes < required_bytes.saturating_add(wal_bytes);
        }
        // The WAL has its normal size, so the backup matters only if truncating the WAL would avoid a refusal.
        let shortfall_bytes = disk_space.min_free_bytes.saturating_sub(free_bytes);
        !is_refusing_pushes && (1..=wal_bytes).contains(&shortfall_bytes)
    }

    fn stage_snapshot_if_needed(&mut self, disk_space: &DiskSpace, free_bytes: u64) {
        let Some(pin) = &mut self.pin else { return };
        if pin.is_staging || pin.transfer.is_closed() {
            return;
        }
        let unread_bytes = pin.transfer.get_unread_bytes();
        if unread_bytes != pin.last_unread_bytes {
            pin.last_unread_bytes = unread_bytes;
            pin.last_read_at = Instant::now();
        }
        let wal_bytes = disk_space.get_wal_bytes();
        let wal_growth_bytes = wal_bytes.saturating_sub(pin.initial_wal_bytes);
        let is_blocking_request = !self.requests.is_empty();
        if !is_blocking_request && wal_growth_bytes < MIN_WAL_GROWTH_FOR_STAGING.max(unread_bytes / 4) {
            return;
        }
        // The WAL counts twice: for its growth during the copy, and for the checkpoint that follows.
        let required_bytes = unread_bytes + 2 * wal_bytes + SAFETY_MARGIN_BYTES;
        if free_bytes.saturating_sub(disk_space.min_free_bytes) >= required_bytes {
            match create_staging_file(&self.database_path) {
                Ok(staging_file) => pin.transfer.start_staging(staging_file),
                Err(error) => pin.transfer.abort_transfer(&format!("cannot create a staging file: {error}")),
            }
            pin.is_staging = true;
            self.staged_transfers.push(pin.transfer.clone());
        } else if is_blocking_request && pin.last_read_at.elapsed() > BLOCKING_IDLE_TIMEOUT {
            let timeout_seconds = BLOCKING_IDLE_TIMEOUT.as_secs();
            pin.transfer.abort_transfer(&format!("it was not read for {timeout_seconds} s and blocked another backup"));
        }
    }

    fn start_backup(&mut self, connection: &Connection, disk_space: &DiskSpace) -> SqliteResult<Snapshot> {
        if !run_checkpoint_with_reserve(connection, CheckpointMode::Passive, disk_space)? {
            return Err(SqliteError::Other("another program has an open transaction on the SQLite file".into()));
        }
        // This is the writer thread, so nothing commits between the checkpoint and the first read, which pins the file.
        let pin_connection = open_connection(&self.database_path)?;
        pin_connection.execute_batch("BEGIN")?;
        let page_count = read_pragma(&pin_connection, "page_count")?;
        let size_bytes = u64::from(page_count) * u64::from(read_pragma(&pin_connection, "page_size")?);

        let transfer = Arc::new(Transfer::new(self.database_file.clone(), size_bytes));
        // Dropping the reader closes the transfer, which releases the pin if a later step fails.
        let reader: Box<dyn Read + Send> = Box::new(SnapshotReader(transfer.clone()));
        let thread_transfer = transfer.clone();
        let thread = thread::Builder::new()
            .name("siding-backup".into())
            .spawn(move || hold_pin(pin_connection, &thread_transfer))?;
        self.pin = Some(Pin {
            transfer,
            thread,
            initial_wal_bytes: disk_space.get_wal_bytes(),
            is_staging: false,
            last_unread_bytes: size_bytes,
            last_read_at: Instant::now(),
        });
        // An automatic checkpoint would sort the whole WAL after every commit, only to find that it is blocked.
        set_checkpoint_interval(connection, NO_INTERVAL)?;
        Ok(reader.take(size_bytes))
    }

    /// Aborts every running backup. When this returns, the file is not pinned and the staging files are deleted.
    pub fn abort_backups(&mut self, reason: &str) {
        for transfer in self.staged_transfers.drain(..) {
            transfer.abort_transfer(reason);
        }
        if let Some(pin) = &self.pin {
            pin.transfer.abort_transfer(reason);
        }
        self.join_pin_thread();
    }

    fn join_pin_thread(&mut self) {
        if let Some(pin) = self.pin.take()
            && pin.thread.join().is_err()
        {
            tracing::error!("the backup thread panicked");
        }
    }
}

/// Keeps the read transaction of `connection` open while `transfer` needs the database file. Then checkpoints the
/// accumulated WAL on this thread, so that the writer does not pause for it.
fn hold_pin(connection: Connection, transfer: &Transfer) {
    transfer.stage_or_wait_until_closed();
    let release_pin = || -> SqliteResult<()> {
        connection.execute_batch("ROLLBACK")?;
        // The second pass copies what was committed during the first.
        run_checkpoint(&connection, CheckpointMode::Passive)?;
        run_checkpoint(&connection, CheckpointMode::Passive)?;
        Ok(())
    };
    if let Err(error) = release_pin() {
        tracing::warn!(%error, "the checkpoint after a backup failed; the writer will retry it");
    }
}

/// Creates a file and unlinks it at once, so that a crash leaves nothing behind.
fn create_staging_file(database_path: &Path) -> io::Result<File> {
    let path = append_suffix(database_path, ".staging");
    let file = get_private_file_options().create(true).truncate(true).open(&path)?;
    fs::remove_file(&path)?;
    Ok(file)
}
