//! Reading request bodies, with limits on their size, total memory and idle time.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use http_body_util::BodyExt;

use super::HttpContext;
use crate::error::{ErrorKind, Result, ServiceError};

/// The limit on the total size of all partially read bodies.
const MAX_BUFFERED_BYTES: usize = 512 << 20;
/// The maximum interval between two chunks of a body.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the next chunk of `body`, or `None` at its end.
pub async fn read_chunk(body: &mut Body) -> Result<Option<Bytes>> {
    // Most chunks have already arrived, and need no timer.
    let frame = match futures_util::future::poll_immediate(body.frame()).await {
        Some(frame) => frame,
        None => tokio::time::timeout(CHUNK_TIMEOUT, body.frame()).await.map_err(|_| {
            let message =
                format!("timed out reading the request body: no data for {} seconds", CHUNK_TIMEOUT.as_secs());
            ServiceError::new(ErrorKind::RequestTimeout, message)
        })?,
    };
    let frame = frame
        .transpose()
        .map_err(|error| ServiceError::invalid(format_args!("cannot read the request body: {error}")))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

/// Counts the bytes of one request in `total_bytes` until it is dropped.
struct BufferedBytesGuard<'a> {
    total_bytes: &'a AtomicUsize,
    request_bytes: usize,
}

impl BufferedBytesGuard<'_> {
    fn add_bytes(&mut self, byte_count: usize) -> Result<()> {
        self.request_bytes += byte_count;
        if self.total_bytes.fetch_add(byte_count, Relaxed) > MAX_BUFFERED_BYTES {
            return Err(ServiceError::unavailable(format_args!(
                "concurrent request bodies exceed the buffer limit of {MAX_BUFFERED_BYTES} bytes; retry the request"
            )));
        }
        Ok(())
    }
}

impl Drop for BufferedBytesGuard<'_> {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.request_bytes, Relaxed);
    }
}

/// Reads all of `body`, which must not exceed `max_bytes`. A body with a single chunk is not copied.
pub async fn read_bytes(context: &HttpContext, mut body: Body, max_bytes: usize) -> Result<Bytes> {
    let build_size_error =
        || ServiceError::new(ErrorKind::TooLarge, format_args!("a request body must be at most {max_bytes} bytes"));
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(build_size_error());
    }
    let mut chunk = read_chunk(&mut body).await?.unwrap_or_default();
    if body.is_end_stream() {
        return Ok(chunk);
    }
    let mut buffer = Vec::new();
    let mut guard = BufferedBytesGuard { total_bytes: &context.buffered_bytes, request_bytes: 0 };
    loop {
        guard.add_bytes(chunk.len())?;
        if guard.request_bytes > max_bytes {
            return Err(build_size_error());
        }
        buffer.extend_from_slice(&chunk);
        match read_chunk(&mut body).await? {
            Some(next_chunk) => chunk = next_chunk,
            None => return Ok(buffer.into()),
        }
    }
}
