//! Free and reserved disk space.
//!
//! The reserve lets the store open and drain on a disk that another program has filled. It is normally the
//! preallocated `.ballast` file. On a nearly full disk, part of it moves into the WAL, which commits then overwrite in
//! place. Space is released only for the operation that needs it and is then taken back, because the other program
//! would take whatever stayed free.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::file::{append_suffix, get_private_file_options};

const MAX_RESERVE_FILE_BYTES: u64 = 32 << 20;
/// The part of the reserve that moves into the WAL: twice the checkpoint interval.
pub const RESERVED_WAL_BYTES: u64 = 8 << 20;
/// The size of the whole reserve on a disk that has no room for the maximum.
const SMALL_RESERVE_BYTES: u64 = 12 << 20;
/// The free space above `min_free_bytes` that the maximum reserve requires. It is twice the reserve file's size, so
/// that allocating the reserve does not itself cause pushes to be refused.
const MAX_RESERVE_THRESHOLD_BYTES: u64 = 2 * MAX_RESERVE_FILE_BYTES;
/// The free space that the small reserve requires, so that it takes at most a quarter of what is free.
const SMALL_RESERVE_THRESHOLD_BYTES: u64 = 4 * SMALL_RESERVE_BYTES;
const RELEASE_STEP_BYTES: u64 = 4 << 20;
const NEARLY_FULL_BYTES: u64 = 16 << 20;

pub struct DiskSpace {
    database_path: PathBuf,
    reserve_path: PathBuf,
    wal_path: PathBuf,
    /// Pushes are refused below this.
    pub min_free_bytes: u64,
    /// The size that the reserve file and the reserved part of the WAL should have together.
    target_reserve_bytes: u64,
}

impl DiskSpace {
    pub fn new(database_path: &Path, min_free_bytes: u64) -> Self {
        let reserve_path = append_suffix(database_path, ".ballast");
        let wal_path = append_suffix(database_path, "-wal");
        // After a crash, part of the reserve is still in the WAL and its index.
        let target_reserve_bytes = get_file_size(&reserve_path)
            + get_file_size(&wal_path).min(RESERVED_WAL_BYTES)
            + get_file_size(&append_suffix(database_path, "-shm"));
        Self { database_path: database_path.to_owned(), reserve_path, wal_path, min_free_bytes, target_reserve_bytes }
    }

    /// Returns `None` if the file system does not report its free space.
    pub fn get_free_bytes(&self) -> Option<u64> {
        fs4::available_space(&self.database_path).ok()
    }

    pub fn get_wal_bytes(&self) -> u64 {
        get_file_size(&self.wal_path)
    }

    /// Returns whether pushes must be refused at `free_bytes`.
    pub fn is_low(&self, free_bytes: Option<u64>) -> bool {
        free_bytes.is_some_and(|free_bytes| free_bytes < self.min_free_bytes)
    }

    pub fn is_nearly_full(free_bytes: Option<u64>) -> bool {
        free_bytes.is_some_and(|free_bytes| free_bytes < NEARLY_FULL_BYTES)
    }

    /// Frees one step of the reserve if the disk is full. [`Self::update_reserved_disk_space`] takes it back.
    pub fn release_reserve_if_full(&self) {
        if self.get_free_bytes().is_some_and(|free_bytes| free_bytes < RELEASE_STEP_BYTES)
            && let Err(error) = self.shrink_reserve_file(RELEASE_STEP_BYTES)
        {
            tracing::warn!(path = %self.reserve_path.display(), %error, "cannot release reserved disk space");
        }
    }

    /// Grows the reserve towards its target, and moves part of it into the WAL if the disk is nearly full.
    pub fn update_reserved_disk_space(&mut self) {
        let Some(free_bytes) = self.get_free_bytes() else { return };
        if free_bytes > self.min_free_bytes.saturating_add(MAX_RESERVE_THRESHOLD_BYTES) {
            self.target_reserve_bytes = MAX_RESERVE_FILE_BYTES + RESERVED_WAL_BYTES;
        } else if free_bytes > SMALL_RESERVE_THRESHOLD_BYTES {
            self.target_reserve_bytes = self.target_reserve_bytes.max(SMALL_RESERVE_BYTES);
        }
        // Some file systems cannot preallocate. Only `min_free_bytes` protects those.
        if Self::is_nearly_full(Some(free_bytes))
            && let Err(error) = self.preallocate_wal()
        {
            tracing::debug!(path = %self.wal_path.display(), %error, "cannot preallocate the WAL");
        }
        if let Err(error) = self.grow_reserve_file() {
            tracing::debug!(path = %self.reserve_path.display(), %error, "cannot reserve disk space");
        }
    }

    /// Extends the WAL with zeros, which SQLite ignores because they are not valid frames.
    fn preallocate_wal(&self) -> io::Result<()> {
        let target_bytes = self.target_reserve_bytes.min(RESERVED_WAL_BYTES);
        let missing_bytes = target_bytes.saturating_sub(self.get_wal_bytes());
        // SQLite deletes the WAL when the store closes.
        if missing_bytes == 0 || !self.wal_path.exists() {
            return Ok(());
        }
        self.shrink_reserve_file(missing_bytes)?;
        fs4::FileExt::allocate(&get_private_file_options().open(&self.wal_path)?, target_bytes)
    }

    fn grow_reserve_file(&self) -> io::Result<()> {
        let reserved_wal_bytes = self.get_wal_bytes().min(RESERVED_WAL_BYTES);
        let target_bytes = self.target_reserve_bytes.saturating_sub(reserved_wal_bytes).min(MAX_RESERVE_FILE_BYTES);
        let current_bytes = get_file_size(&self.reserve_path);
        if current_bytes >= target_bytes {
            return Ok(());
        }
        let new_bytes = target_bytes.min(current_bytes + self.get_free_bytes().unwrap_or(0));
        let file = get_private_file_options().create(true).truncate(false).open(&self.reserve_path)?;
        fs4::FileExt::allocate(&file, new_bytes)
    }

    fn shrink_reserve_file(&self, released_bytes: u64) -> io::Result<()> {
        let current_bytes = get_file_size(&self.reserve_path);
        if current_bytes == 0 {
            return Ok(());
        }
        get_private_file_options().open(&self.reserve_path)?.set_len(current_bytes.saturating_sub(released_bytes))
    }
}

/// Returns 0 for a missing file.
fn get_file_size(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
