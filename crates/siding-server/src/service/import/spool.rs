//! The temporary file that holds an upload between its verification and its import.

use std::io;

use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufWriter},
};

use crate::error::{Result, ServiceError};

const BUFFER_BYTES: usize = 256 << 10;
/// Free space for the store's write-ahead log, and for spooled bytes that are still buffered.
const MARGIN_BYTES: u64 = 16 << 20;

pub struct Spool {
    writer: BufWriter<File>,
    size_bytes: u64,
    min_free_disk_bytes: u64,
}

impl Spool {
    pub fn create_temporary_file(min_free_disk_bytes: u64) -> io::Result<Self> {
        // The file has no name, so it is removed even if the server is killed.
        let file = File::from_std(tempfile::tempfile()?);
        Ok(Self { writer: BufWriter::with_capacity(BUFFER_BYTES, file), size_bytes: 0, min_free_disk_bytes })
    }

    /// Returns whether `chunk_bytes` more can be spooled and then imported, without the disk falling below
    /// `min_free_disk_bytes`. The store may be on the same disk, and the spool is deleted only after its messages are
    /// stored, so twice its size must remain free for them.
    pub fn has_capacity(&self, chunk_bytes: usize) -> bool {
        // If the free space is unknown, no size is safe.
        let Ok(file_system) = rustix::fs::fstatvfs(self.writer.get_ref()) else { return false };
        let free_bytes = file_system.f_bavail.saturating_mul(file_system.f_frsize);
        let chunk_bytes = chunk_bytes as u64;
        let required_bytes = chunk_bytes + 2 * (self.size_bytes + chunk_bytes) + MARGIN_BYTES;
        free_bytes.saturating_sub(self.min_free_disk_bytes) >= required_bytes
    }

    pub async fn write_chunk(&mut self, chunk: &[u8]) -> Result<()> {
        self.size_bytes += chunk.len() as u64;
        self.writer.write_all(chunk).await.map_err(build_spool_error)
    }

    pub async fn into_reader(mut self) -> Result<SpoolReader> {
        self.writer.flush().await.map_err(build_spool_error)?;
        let mut file = self.writer.into_inner();
        file.rewind().await.map_err(build_spool_error)?;
        Ok(SpoolReader { file, buffer: vec![0; BUFFER_BYTES] })
    }
}

pub struct SpoolReader {
    file: File,
    buffer: Vec<u8>,
}

impl SpoolReader {
    /// Returns `None` at the end of the file.
    pub async fn read_chunk(&mut self) -> Result<Option<&[u8]>> {
        let chunk_bytes = self.file.read(&mut self.buffer).await.map_err(build_spool_error)?;
        Ok((chunk_bytes > 0).then_some(&self.buffer[..chunk_bytes]))
    }
}

fn build_spool_error(error: io::Error) -> ServiceError {
    ServiceError::unavailable(format_args!(
        "cannot store the upload in the server's TMPDIR, {}: {error}",
        std::env::temp_dir().display()
    ))
}
