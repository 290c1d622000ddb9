//! A data directory as one tar archive: the SQLite store and the persistent caches.
//!
//! The archive is streamed from the live files, so a backup needs no disk space of its own.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};
use bytes::Bytes;
use siding::Timestamp;
use siding_core::engine::Engine;
use tokio::sync::mpsc::{self, error::SendTimeoutError};

use super::caches::CacheService;
use crate::{
    config::STORE_FILE,
    error::{Result, ServiceError},
    util::files::create_private_directory,
};

const TAR_BLOCK_BYTES: usize = 512;
const CHUNK_BYTES: u64 = 256 << 10;
/// A backup that is not read for this long is aborted, which frees the snapshot and any replaced cache files.
const DOWNLOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const AOF_MANIFEST_FILE: &str = "appendonly.aof.manifest";
const MAX_AOF_OPEN_ATTEMPTS: usize = 20;

/// A backup in progress. If it fails, `chunks` ends before `size_bytes`, and the archive has no end marker.
pub struct BackupStream {
    pub size_bytes: u64,
    pub chunks: mpsc::Receiver<io::Result<Bytes>>,
}

/// Streams backups.
pub struct BackupService {
    engine: Engine,
    caches: Arc<CacheService>,
    data_directory: PathBuf,
}

impl BackupService {
    pub fn new(engine: Engine, caches: Arc<CacheService>, data_directory: PathBuf) -> Self {
        Self { engine, caches, data_directory }
    }

    pub async fn start_backup(&self) -> Result<BackupStream> {
        let snapshot = self.engine.open_snapshot().await?;
        let mut archive = StreamingArchive::default();
        // The store is first, so that its snapshot is released as early as possible.
        archive.append_file(Path::new(STORE_FILE), snapshot.limit(), snapshot.into_inner())?;

        let aof_directories = self.caches.list_aof_directories().await?;
        let data_directory = self.data_directory.clone();
        let append_caches = move || -> io::Result<StreamingArchive> {
            for directory in aof_directories {
                let archive_directory = directory.strip_prefix(&data_directory).map_err(io::Error::other)?;
                for file in open_aof_files(&directory)? {
                    archive.append_file(&archive_directory.join(file.name), file.size_bytes, file.reader)?;
                }
            }
            Ok(archive)
        };
        let mut archive = tokio::task::spawn_blocking(append_caches).await.map_err(ServiceError::unavailable)??;
        archive.append_zeros(2 * TAR_BLOCK_BYTES as u64);

        let size_bytes = archive.parts.iter().map(io::Take::limit).sum();
        let (sender, chunks) = mpsc::channel(2);
        tokio::spawn(async move {
            if let Err(error) = send_archive(archive, &sender).await {
                tracing::error!(%error, "the backup failed");
            }
        });
        Ok(BackupStream { size_bytes, chunks })
    }
}

async fn send_archive(mut archive: StreamingArchive, sender: &mpsc::Sender<io::Result<Bytes>>) -> io::Result<()> {
    while !archive.parts.is_empty() {
        let chunk;
        let read_chunk = move || archive.read_chunk().map(|chunk| (archive, chunk));
        (archive, chunk) = tokio::task::spawn_blocking(read_chunk).await??;
        match sender.send_timeout(Ok(chunk), DOWNLOAD_IDLE_TIMEOUT).await {
            Ok(()) => {}
            Err(SendTimeoutError::Closed(_)) => return Err(io::Error::other("the client disconnected")),
            Err(SendTimeoutError::Timeout(_)) => {
                let timeout_seconds = DOWNLOAD_IDLE_TIMEOUT.as_secs();
                return Err(io::Error::other(format!("the client read nothing for {timeout_seconds} s")));
            }
        }
    }
    Ok(())
}

/// A tar archive as a sequence of readers of known size. `tar::Builder` is not used because it writes the end marker
/// when it is dropped, which would make a failed backup look complete.
#[derive(Default)]
struct StreamingArchive {
    parts: VecDeque<io::Take<Box<dyn Read + Send>>>,
}

impl StreamingArchive {
    fn append_file(&mut self, path: &Path, size_bytes: u64, reader: Box<dyn Read + Send>) -> io::Result<()> {
        let mut header = tar::Header::new_ustar();
        header.set_path(path)?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(size_bytes);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(Timestamp::from(SystemTime::now()).as_secs().cast_unsigned());
        header.set_cksum();
        self.append_part(TAR_BLOCK_BYTES as u64, Box::new(io::Cursor::new(*header.as_bytes())));
        self.append_part(size_bytes, reader);
        self.append_zeros(size_bytes.next_multiple_of(TAR_BLOCK_BYTES as u64) - size_bytes);
        Ok(())
    }

    fn append_zeros(&mut self, size_bytes: u64) {
        self.append_part(size_bytes, Box::new(io::repeat(0)));
    }

    fn append_part(&mut self, size_bytes: u64, reader: Box<dyn Read + Send>) {
        if size_bytes > 0 {
            self.parts.push_back(reader.take(size_bytes));
        }
    }

    /// Fails if a reader ends before its declared size.
    fn read_chunk(&mut self) -> io::Result<Bytes> {
        let Some(part) = self.parts.front_mut() else { return Ok(Bytes::new()) };
        let mut chunk = vec![0; part.limit().min(CHUNK_BYTES) as usize];
        part.read_exact(&mut chunk)?;
        if part.limit() == 0 {
            self.parts.pop_front();
        }
        Ok(chunk.into())
    }
}

struct AofFile {
    name: PathBuf,
    size_bytes: u64,
    reader: Box<dyn Read + Send>,
}

/// Opens a consistent set of a cache's append-only files.
///
/// The files only grow, so their current sizes define a snapshot. A rewrite replaces them and changes the manifest,
/// but a file that is already open stays readable.
fn open_aof_files(directory: &Path) -> io::Result<Vec<AofFile>> {
    let manifest_path = directory.join(AOF_MANIFEST_FILE);
    for _ in 0..MAX_AOF_OPEN_ATTEMPTS {
        let manifest = fs::read(&manifest_path)?;
        let files = open_directory_files(directory);
        let was_rewritten = fs::read(&manifest_path)? != manifest;
        let was_file_removed = files.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        if !was_rewritten && !was_file_removed {
            return files;
        }
    }
    Err(io::Error::other(format!(
        "the cache files in {} changed during each of {MAX_AOF_OPEN_ATTEMPTS} attempts to open them",
        directory.display()
    )))
}

fn open_directory_files(directory: &Path) -> io::Result<Vec<AofFile>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let file = File::open(entry.path())?;
        let size_bytes = file.metadata()?.len();
        files.push(AofFile { name: entry.file_name().into(), size_bytes, reader: Box::new(file) });
    }
    Ok(files)
}

/// Unpacks a backup into `data_directory`, which must be empty. If the backup is incomplete or damaged, it stays empty.
pub async fn restore_backup(backup: impl Read, data_directory: &Path) -> anyhow::Result<()> {
    create_private_directory(data_directory)?;
    if fs::read_dir(data_directory)?.any(|entry| entry.is_ok_and(|entry| entry.file_name() != "lost+found")) {
        bail!("{} is not empty; specify an empty directory with --data-dir", data_directory.display());
    }
    let staging_directory = tempfile::Builder::new().prefix(".restore").tempdir_in(data_directory)?;
    unpack_archive(backup, staging_directory.path()).context("this is not a complete Siding backup")?;
    let store_path = staging_directory.path().join(STORE_FILE);
    if !store_path.is_file() {
        bail!("this is not a Siding backup: it has no {STORE_FILE}");
    }
    siding::Siding::open(&format!("sqlite:{}", store_path.display())).await?.close().await?;
    for entry in fs::read_dir(staging_directory.path())? {
        let entry = entry?;
        fs::rename(entry.path(), data_directory.join(entry.file_name()))?;
    }
    Ok(())
}

fn unpack_archive(backup: impl Read, directory: &Path) -> anyhow::Result<()> {
    let mut archive = tar::Archive::new(backup);
    archive.unpack(directory)?;
    // `unpack` also accepts input that ends between two entries. The end marker is two zero blocks, and it has read
    // at most the first.
    archive.into_inner().read_exact(&mut [0; TAR_BLOCK_BYTES]).context("it ends before its end marker")
}
