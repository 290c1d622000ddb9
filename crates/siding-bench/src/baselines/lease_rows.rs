//! An alternative Postgres queue layout, in plain SQL: no counts, priorities, retries or dead letters.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio_postgres::Client;

use super::{BATCH_SIZE, MessageCounts};
use crate::{
    load::{DEFAULT_BODY_BYTES, generate_text},
    runner::Runner,
    statistics::compute_rate,
    store::TemporarySchema,
};

/// Returns cycles per second, with one connection per core. Each claimed batch is settled in `chunk_count` chunks. If
/// `chunk_count` is above 1, each batch also has one chunk extended and one message cancelled.
pub async fn measure_rate(runner: &Runner, chunk_count: usize) -> Result<f64> {
    let schema = TemporarySchema::new(runner)?;
    let core_count = std::thread::available_parallelism()?.get();
    let clients = try_join_all((0..core_count).map(|_| schema.open_connection())).await?;
    for client in &clients {
        client.batch_execute(&format!("SET search_path = {}", schema.name)).await?;
    }
    clients[0].batch_execute(&format!("CREATE SCHEMA {}; {}", schema.name, include_str!("lease_rows.sql"))).await?;

    let started_at = Instant::now();
    let deadline = started_at + runner.get_load_duration();
    let counts = try_join_all(clients.iter().map(|client| run_cycles(client, chunk_count, deadline))).await?;
    let total: MessageCounts = counts.into_iter().sum();
    let rate = compute_rate(total.removed, started_at);
    let count_query = "SELECT (SELECT count(*) FROM message) + (SELECT coalesce(sum(unsettled_count), 0) FROM lease)";
    total.check_remaining_count(clients[0].query_one(count_query, &[]).await?.get(0))?;
    Ok(rate)
}

async fn run_cycles(client: &Client, chunk_count: usize, deadline: Instant) -> Result<MessageCounts> {
    let (push, claim, settle, cancel) = tokio::try_join!(
        client.prepare("SELECT push_messages($1)"),
        client.prepare("SELECT * FROM claim_messages($1)"),
        client.prepare("SELECT settle_messages($1, $2, $3)"),
        client.prepare("SELECT cancel_message($1)"),
    )?;
    let bodies = vec![generate_text(DEFAULT_BODY_BYTES).into_bytes(); BATCH_SIZE];
    let mut counts = MessageCounts::default();
    while Instant::now() < deadline {
        let last_message_id: i64 = client.query_one(&push, &[&bodies]).await?.get(0);
        counts.pushed += BATCH_SIZE as u64;
        if chunk_count > 1 {
            let row = client.query_one(&cancel, &[&last_message_id]).await?;
            if row.get::<_, &str>(0) == "cancelled" {
                counts.removed += 1;
            }
        }
        let Some(batch) = client.query_opt(&claim, &[&(BATCH_SIZE as i32)]).await? else { continue };
        let lease_id: i64 = batch.get("id");
        let claimed_count = batch.get::<_, Vec<&[u8]>>("bodies").len();
        // Postgres arrays are 1-based.
        let array_indexes: Vec<i32> = (1..).take(claimed_count).collect();
        for (chunk_index, chunk) in array_indexes.chunks(BATCH_SIZE / chunk_count).enumerate() {
            if chunk_index == 1 {
                let lease_deadline = Some(SystemTime::now() + Duration::from_secs(60));
                client.execute(&settle, &[&lease_id, &chunk, &lease_deadline]).await?;
            }
            let deleted_count: i32 = client.query_one(&settle, &[&lease_id, &chunk, &None::<SystemTime>]).await?.get(0);
            counts.removed += u64::from(deleted_count.unsigned_abs());
        }
    }
    Ok(counts)
}
