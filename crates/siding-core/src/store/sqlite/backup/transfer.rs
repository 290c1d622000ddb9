//! The bytes of one snapshot, shared by its reader, its backup thread and the writer.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::{Condvar, Mutex, MutexGuard};

const STAGING_CHUNK_BYTES: usize = 256 << 10;

pub struct Transfer {
    size_bytes: u64,
    /// Held during each read and write, so that closing the transfer frees its files at once.
    sources: Mutex<Sources>,
    sources_changed: Condvar,
    /// These two change only under the lock. They are atomic so that the writer can poll them without waiting for I/O.
    read_offset: AtomicU64,
    is_closed: AtomicBool,
}

/// Where the unread bytes are. Both files are `None` once the transfer is closed.
#[derive(Default)]
struct Sources {
    /// Set while the database file is pinned.
    database_file: Option<Arc<Mutex<File>>>,
    staging: Option<StagingFile>,
    abort_reason: Option<String>,
}

/// A copy of the snapshot's bytes from `start_offset` to `end_offset`.
struct StagingFile {
    file: File,
    start_offset: u64,
    end_offset: u64,
}

impl Transfer {
    pub fn new(database_file: Arc<Mutex<File>>, size_bytes: u64) -> Self {
        Self {
            size_bytes,
            sources: Mutex::new(Sources { database_file: Some(database_file), ..Sources::default() }),
            sources_changed: Condvar::new(),
            read_offset: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
        }
    }

    pub fn get_unread_bytes(&self) -> u64 {
        self.size_bytes - self.read_offset.load(Relaxed)
    }

    /// Returns whether the transfer was completed, aborted or dropped by its reader.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Tells the backup thread to copy the unread bytes to `file`.
    pub fn start_staging(&self, file: File) {
        let mut sources = self.sources.lock();
        if !self.is_closed() {
            let start_offset = self.read_offset.load(Relaxed);
            sources.staging = Some(StagingFile { file, start_offset, end_offset: start_offset });
            self.sources_changed.notify_one();
        }
    }

    /// Makes every later read fail with `reason`. Does nothing if the transfer is already closed.
    pub fn abort_transfer(&self, reason: &str) {
        let mut sources = self.sources.lock();
        if !self.is_closed() {
            tracing::error!(reason, "the backup was aborted");
            sources.abort_reason = Some(reason.to_owned());
            self.close_sources(&mut sources);
        }
    }

    fn close_sources(&self, sources: &mut Sources) {
        sources.database_file = None;
        sources.staging = None;
        self.is_closed.store(true, Relaxed);
        self.sources_changed.notify_one();
    }

    /// Returns when the database file is no longer needed: the transfer is closed, or its unread bytes are staged.
    pub fn stage_or_wait_until_closed(&self) {
        let mut sources = self.sources.lock();
        self.sources_changed
            .wait_while(&mut sources, |sources| sources.database_file.is_some() && sources.staging.is_none());
        let mut buffer = vec![0; STAGING_CHUNK_BYTES];
        while sources.database_file.is_some() {
            if let Err(error) = self.stage_next_chunk(&mut sources, &mut buffer) {
                drop(sources);
                return self.abort_transfer(&format!("cannot write the staging file: {error}"));
            }
            // Lets a waiting read or abort run between chunks.
            MutexGuard::bump(&mut sources);
        }
    }

    fn stage_next_chunk(&self, sources: &mut Sources, buffer: &mut [u8]) -> io::Result<()> {
        let (Some(database_file), Some(staging)) = (&sources.database_file, &mut sources.staging) else {
            unreachable!("an open transfer that is staging has both files");
        };
        let chunk = self.limit_to_snapshot(buffer, staging.end_offset);
        read_exact_at(&database_file.lock(), chunk, staging.end_offset)?;
        staging.file.write_all(chunk)?;
        staging.end_offset += chunk.len() as u64;
        if staging.end_offset == self.size_bytes {
            sources.database_file = None;
        }
        Ok(())
    }

    fn read_next_chunk(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut sources = self.sources.lock();
        let offset = self.read_offset.load(Relaxed);
        let chunk = self.limit_to_snapshot(buffer, offset);
        if chunk.is_empty() {
            return Ok(0);
        }
        match (&sources.database_file, &sources.staging) {
            (Some(database_file), _) => read_exact_at(&database_file.lock(), chunk, offset)?,
            (None, Some(staging)) => read_exact_at(&staging.file, chunk, offset - staging.start_offset)?,
            (None, None) => {
                let reason = sources.abort_reason.as_deref().unwrap_or_default();
                return Err(io::Error::other(format!("the backup was aborted: {reason}")));
            }
        }
        self.read_offset.store(offset + chunk.len() as u64, Relaxed);
        if self.get_unread_bytes() == 0 {
            self.close_sources(&mut sources);
        }
        Ok(chunk.len())
    }

    /// Shortens `buffer` so that a read at `offset` does not pass the end of the snapshot.
    fn limit_to_snapshot<'a>(&self, buffer: &'a mut [u8], offset: u64) -> &'a mut [u8] {
        let length = (self.size_bytes - offset).min(buffer.len() as u64);
        &mut buffer[..length as usize]
    }
}

fn read_exact_at(mut file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(buffer)
}

/// Reads a snapshot. Dropping it closes the transfer.
pub struct SnapshotReader(pub Arc<Transfer>);

impl Read for SnapshotReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_next_chunk(buffer)
    }
}

impl Drop for SnapshotReader {
    fn drop(&mut self) {
        self.0.close_sources(&mut self.0.sources.lock());
    }
}
