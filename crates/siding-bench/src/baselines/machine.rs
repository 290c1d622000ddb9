//! The limits of the machine, measured without any queue.

use std::{fs::File, io::Write, path::Path, time::Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use tempfile::TempDir;

use super::BATCH_SIZE;
use crate::{
    load::{DEFAULT_BODY_BYTES, LoadSize, generate_text},
    runner::Runner,
    statistics::compute_rate,
};

/// Reading the clock costs about as much as a channel send, so it is read once per this many messages.
const CLOCK_CHECK_INTERVAL: u64 = 256;

/// Returns messages per second for blocking code. `create_step` gets a temporary directory, and returns a function that
/// is called repeatedly and returns the number of messages that it processed.
pub(super) async fn measure_blocking_rate<Step: FnMut() -> Result<usize>>(
    runner: &Runner,
    create_step: impl FnOnce(&Path) -> Result<Step> + Send + 'static,
) -> Result<f64> {
    let duration = runner.get_load_duration();
    let task = tokio::task::spawn_blocking(move || {
        let directory = TempDir::new()?;
        let mut run_step = create_step(directory.path())?;
        let mut message_count = 0;
        let started_at = Instant::now();
        while started_at.elapsed() < duration {
            message_count += run_step()? as u64;
        }
        Ok(compute_rate(message_count, started_at))
    });
    task.await?
}

/// Returns single-row commits per second, with an fsync each.
pub async fn measure_sqlite_commit_rate(runner: &Runner) -> Result<f64> {
    measure_blocking_rate(runner, |directory| {
        let connection = rusqlite::Connection::open(directory.join("baseline.db"))?;
        connection.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; \
             PRAGMA fullfsync = ON; CREATE TABLE message (id INTEGER PRIMARY KEY, body BLOB)",
        )?;
        let body = generate_text(DEFAULT_BODY_BYTES);
        Ok(move || Ok(connection.prepare_cached("INSERT INTO message (body) VALUES (?)")?.execute([&body])?))
    })
    .await
}

/// Returns bodies appended to a file per second, with one fsync per `size.client_count` bodies.
pub async fn measure_synced_write_rate(runner: &Runner, size: LoadSize) -> Result<f64> {
    measure_blocking_rate(runner, move |directory| {
        let mut file = File::create(directory.join("log"))?;
        let bodies = generate_text(size.body_bytes).repeat(size.client_count);
        Ok(move || {
            file.write_all(bodies.as_bytes())?;
            file.sync_data()?;
            Ok(size.client_count)
        })
    })
    .await
}

/// Returns bodies per second from one task to another through a Tokio channel.
pub async fn measure_channel_rate(runner: &Runner, body_bytes: usize) -> Result<f64> {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(BATCH_SIZE);
    let body = generate_text(body_bytes);
    let duration = runner.get_load_duration();
    let started_at = Instant::now();
    let send_task = tokio::spawn(async move {
        let mut sent_count = 0;
        while sent_count % CLOCK_CHECK_INTERVAL != 0 || started_at.elapsed() < duration {
            sender.send(Bytes::copy_from_slice(body.as_bytes())).await?;
            sent_count += 1;
        }
        anyhow::Ok(sent_count)
    });
    let receive_task = tokio::spawn(async move {
        let mut batch = Vec::new();
        let mut received_count = 0;
        while receiver.recv_many(&mut batch, BATCH_SIZE).await > 0 {
            received_count += batch.drain(..).filter(|body| body.len() == body_bytes).count() as u64;
        }
        received_count
    });
    let sent_count = send_task.await??;
    let received_count = receive_task.await?;
    ensure!(sent_count == received_count, "received {received_count} messages, expected {sent_count}");
    Ok(compute_rate(received_count, started_at))
}
