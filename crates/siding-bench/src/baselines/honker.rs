//! The crate `honker`, a queue on SQLite.

use anyhow::{Result, ensure};
use honker::{Database, EnqueueOpts, QueueOpts};

use super::{BATCH_SIZE, machine::measure_blocking_rate};
use crate::{
    load::{DEFAULT_BODY_BYTES, generate_text},
    runner::Runner,
};

/// Returns cycles per second, with one transaction per batch.
pub async fn measure_rate(runner: &Runner) -> Result<f64> {
    measure_blocking_rate(runner, |directory| {
        let database = Database::open(directory.join("honker.db"))?;
        // By default, honker acknowledges a commit before the fsync. Siding never does.
        database
            .with_conn(|connection| connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON"))?;
        let queue = database.queue("work", QueueOpts::default());
        let body = generate_text(DEFAULT_BODY_BYTES);
        Ok(move || {
            let transaction = database.transaction()?;
            for _ in 0..BATCH_SIZE {
                queue.enqueue_tx(&transaction, &body, EnqueueOpts::default())?;
            }
            transaction.commit()?;
            let job_ids: Vec<_> = queue.claim_batch("worker", BATCH_SIZE as i64)?.iter().map(|job| job.id).collect();
            let acked_count = queue.ack_batch(&job_ids, "worker")?;
            ensure!(acked_count == BATCH_SIZE as i64, "honker acked {acked_count} jobs, expected {BATCH_SIZE}");
            Ok(BATCH_SIZE)
        })
    })
    .await
}
