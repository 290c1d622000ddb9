//! Removes what is no longer needed: count deltas, expired keys, deleted queues' messages and old function versions.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tokio_postgres::types::Type;

use super::{log_task_error, sleep_adaptively};
use crate::{
    Result,
    store::postgres::{database::get_column, node::Node, schema},
};

const COMPACTION_INTERVAL: Duration = Duration::from_millis(500);
const FUNCTION_CLEANUP_INTERVAL: Duration = Duration::from_secs(30);
/// An estimate for a compaction that reached its limit, for scheduling vacuum.
const ROWS_PER_FULL_COMPACTION: u64 = 1_000;

pub async fn run_compaction_loop(node: Arc<Node>) {
    loop {
        let started_at = Instant::now();
        let has_more = compact_tables(&node).await.unwrap_or_else(|error| {
            log_task_error(&node, "compaction", &error);
            false
        });
        if has_more {
            node.record_changed_rows(ROWS_PER_FULL_COMPACTION);
            // A backlog gets half of one connection's time.
            sleep(started_at.elapsed()).await;
        } else {
            sleep_adaptively(COMPACTION_INTERVAL, started_at).await;
        }
    }
}

async fn compact_tables(node: &Node) -> Result<bool> {
    let sql = "SELECT versioned.compact_tables($1) AS has_more";
    let row = node.database.query_one(sql, &[(&node.get_manual_time(), Type::INT8)]).await?;
    get_column(&row, "has_more")
}

pub async fn run_function_cleanup_loop(node: Arc<Node>) {
    loop {
        if let Err(error) = schema::drop_unused_functions(&node.database).await {
            log_task_error(&node, "dropping unused functions", &error);
        }
        sleep(FUNCTION_CLEANUP_INTERVAL).await;
    }
}
