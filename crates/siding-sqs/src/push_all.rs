//! Splits a bulk push into `SendMessageBatch` requests, sends them concurrently, and retries failed entries.

use std::{collections::HashMap, sync::OnceLock, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::{StreamExt, stream};
use siding::{Error, Result};

use crate::{
    MAX_BATCH_MESSAGES, MAX_CONCURRENT_REQUESTS, Pushed, Queue,
    error::{build_missing_field_error, convert_entry_error},
    send_entry::{MAX_PAYLOAD_BYTES, SendEntry},
};

/// The delays between attempts to send an entry. The SDK separately retries a request that fails as a whole.
const RETRY_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_factor(3.0)
    .with_max_times(3)
    .with_jitter();

/// An entry with its index in the caller's input.
struct IndexedEntry {
    index: usize,
    entry: SendEntry,
}

/// The final result of the entry at `index` in the caller's input.
struct IndexedResult {
    index: usize,
    result: Result<Pushed>,
}

type Batch = Vec<IndexedEntry>;

/// Sends the valid `entries`, and returns a result for every entry in input order.
pub async fn send_entries(queue: &Queue, entries: Vec<Result<SendEntry>>) -> Vec<Result<Pushed>> {
    let mut results = Vec::new();
    let mut valid_entries = Vec::new();
    for (index, entry) in entries.into_iter().enumerate() {
        match entry {
            Ok(entry) => valid_entries.push(IndexedEntry { index, entry }),
            Err(error) => results.push(IndexedResult { index, result: Err(error) }),
        }
    }
    // Partitions are sent concurrently, and the batches of one partition sequentially. Only FIFO queues need order.
    let partitions: Vec<Vec<Batch>> = if queue.is_fifo() {
        partition_by_group(valid_entries).into_iter().map(split_into_batches).collect()
    } else {
        split_into_batches(valid_entries).into_iter().map(|batch| vec![batch]).collect()
    };
    let sender = BatchSender { queue, fatal_error: OnceLock::new() };
    let sends = stream::iter(partitions).map(|batches| sender.send_batches_in_order(batches));
    results.extend(sends.buffer_unordered(MAX_CONCURRENT_REQUESTS).concat().await);
    results.sort_unstable_by_key(|indexed| indexed.index);
    results.into_iter().map(|indexed| indexed.result).collect()
}

/// Assigns each message group to one partition, round-robin, so that small groups still share batches.
fn partition_by_group(entries: Vec<IndexedEntry>) -> Vec<Vec<IndexedEntry>> {
    let mut partitions: Vec<Vec<IndexedEntry>> = (0..MAX_CONCURRENT_REQUESTS).map(|_| Vec::new()).collect();
    let mut partition_by_group_id = HashMap::new();
    for indexed in entries {
        let next_partition = partition_by_group_id.len() % MAX_CONCURRENT_REQUESTS;
        let partition = *partition_by_group_id.entry(indexed.entry.group_id.clone()).or_insert(next_partition);
        partitions[partition].push(indexed);
    }
    partitions
}

/// Splits `entries`, in order, into batches within [`MAX_BATCH_MESSAGES`] and [`MAX_PAYLOAD_BYTES`].
fn split_into_batches(entries: Vec<IndexedEntry>) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    let mut batch_bytes = 0;
    for indexed in entries {
        let entry_bytes = indexed.entry.compute_size();
        match batches.last_mut() {
            Some(batch) if batch.len() < MAX_BATCH_MESSAGES && batch_bytes + entry_bytes <= MAX_PAYLOAD_BYTES => {
                batch.push(indexed);
                batch_bytes += entry_bytes;
            }
            _ => {
                batches.push(vec![indexed]);
                batch_bytes = entry_bytes;
            }
        }
    }
    batches
}

struct BatchSender<'a> {
    queue: &'a Queue,
    /// An error that every remaining batch would also get, such as denied access. Once it is set, nothing is sent.
    fatal_error: OnceLock<Error>,
}

impl BatchSender<'_> {
    /// Completes each batch, including its retries, before sending the next.
    async fn send_batches_in_order(&self, batches: Vec<Batch>) -> Vec<IndexedResult> {
        let mut final_results = Vec::new();
        for mut batch in batches {
            // Each attempt sends only the entries that are still failing, so `Retryable` does not apply.
            let mut retry_delays = RETRY_BACKOFF.build();
            loop {
                let retry_delay = retry_delays.next();
                let can_retry = retry_delay.is_some();
                let results = self.attempt_batch(&batch, can_retry).await;
                batch = self.partition_retryable_entries(batch, results, can_retry, &mut final_results);
                match retry_delay {
                    Some(delay) if !batch.is_empty() => tokio::time::sleep(delay).await,
                    _ => break,
                }
            }
        }
        final_results
    }

    /// Returns the entries to retry, in order, and appends the results of all others to `final_results`.
    ///
    /// In a FIFO queue, retrying an entry after a later entry of its group was stored would reorder the group. The
    /// batch is therefore scanned in reverse, and such an entry keeps its error.
    fn partition_retryable_entries(
        &self,
        batch: Batch,
        results: Vec<Result<Pushed>>,
        can_retry: bool,
        final_results: &mut Vec<IndexedResult>,
    ) -> Batch {
        let can_retry = can_retry && self.fatal_error.get().is_none();
        let mut retryable_entries = Batch::new();
        let mut groups_with_later_success = Vec::new();
        for (indexed, result) in batch.into_iter().zip(results).rev() {
            let is_retryable = can_retry && result.as_ref().is_err_and(Error::is_retryable);
            if is_retryable && !groups_with_later_success.contains(&indexed.entry.group_id) {
                retryable_entries.push(indexed);
                continue;
            }
            if result.is_ok() && self.queue.is_fifo() {
                groups_with_later_success.push(indexed.entry.group_id);
            }
            final_results.push(IndexedResult { index: indexed.index, result });
        }
        retryable_entries.reverse();
        retryable_entries
    }

    /// Sends `batch` once, and returns a result per entry. A request error that will not be retried becomes fatal.
    async fn attempt_batch(&self, batch: &Batch, can_retry: bool) -> Vec<Result<Pushed>> {
        if let Some(error) = self.fatal_error.get() {
            return vec![Err(error.clone()); batch.len()];
        }
        let error = match self.send_batch_request(batch).await {
            Ok(results) => return results,
            // For some invalid entries, SQS fails the whole request without identifying the entry.
            Err(Error::Invalid(_)) => return self.send_individually(batch).await,
            Err(error) if error.is_retryable() && can_retry => error,
            Err(error) => self.fatal_error.get_or_init(|| error).clone(),
        };
        vec![Err(error); batch.len()]
    }

    async fn send_individually(&self, batch: &Batch) -> Vec<Result<Pushed>> {
        let mut results = Vec::new();
        for indexed in batch {
            results.push(self.queue.send_entry(indexed.entry.clone()).await);
        }
        results
    }

    /// SQS lists successes and failures separately and in any order, so each entry's id is its index in `batch`.
    async fn send_batch_request(&self, batch: &Batch) -> Result<Vec<Result<Pushed>>> {
        let entries = batch.iter().enumerate().map(|(id, indexed)| indexed.entry.to_batch_entry(id)).collect();
        let response = self
            .queue
            .send_request(|sdk, url| sdk.send_message_batch().queue_url(url).set_entries(Some(entries)).send())
            .await?;
        let mut results_by_id = HashMap::new();
        for success in response.successful {
            let pushed = Pushed { id: success.message_id, sequence_number: success.sequence_number };
            results_by_id.insert(success.id, Ok(pushed));
        }
        for failure in &response.failed {
            results_by_id.insert(failure.id.clone(), Err(convert_entry_error(failure)));
        }
        let take_result = |entry_id: usize| match results_by_id.remove(&entry_id.to_string()) {
            Some(result) => result,
            None => Err(build_missing_field_error(&format!("result for batch entry {entry_id}"))),
        };
        Ok((0..batch.len()).map(take_result).collect())
    }
}
