//! Vacuums the busiest tables. Autovacuum runs once a minute at best, and a busy queue replaces all of its rows many
//! times in a minute.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use super::{log_task_error, sleep_adaptively};
use crate::store::postgres::node::Node;

const VACUUM_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The changed rows that trigger a vacuum while the node is busy, and once it has become idle.
const BUSY_ROW_THRESHOLD: u64 = 20_000;
const IDLE_ROW_THRESHOLD: u64 = 1_000;

pub async fn run_vacuum_loop(node: Arc<Node>) {
    let mut count_at_last_check = 0;
    let mut count_at_last_vacuum = 0;
    let mut count_at_last_truncation = 0;
    loop {
        let started_at = Instant::now();
        let changed_row_count = node.changed_row_count.load(Relaxed);
        let is_idle = changed_row_count == count_at_last_check;
        count_at_last_check = changed_row_count;
        let is_due = if is_idle {
            changed_row_count - count_at_last_truncation >= IDLE_ROW_THRESHOLD
        } else {
            changed_row_count - count_at_last_vacuum >= BUSY_ROW_THRESHOLD
        };
        if is_due && !node.is_vacuum_blocked.load(Relaxed) {
            // Truncation needs an exclusive lock, so it is attempted only while the node is idle.
            let sql = format!(
                "VACUUM (SKIP_LOCKED, TRUNCATE {is_idle}) siding.part, siding.tally, siding.key, siding.rate_window"
            );
            if let Err(error) = node.database.query(&sql, &[]).await {
                log_task_error(&node, "VACUUM", &error.into());
            }
            count_at_last_vacuum = changed_row_count;
            if is_idle {
                count_at_last_truncation = changed_row_count;
            }
        }
        sleep_adaptively(VACUUM_CHECK_INTERVAL, started_at).await;
    }
}
