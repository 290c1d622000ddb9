//! Finds the changes that notifications missed, with one statement for all of this node's waiters.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;
use tokio_postgres::types::Type;

use super::sleep_adaptively;
use crate::{
    QueueId, Result,
    store::postgres::{database::get_column, node::Node},
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Applies while notifications do not arrive, as behind PgBouncer.
const FALLBACK_POLL_INTERVAL: Duration = Duration::from_millis(25);

pub async fn run_poll_loop(node: Arc<Node>) {
    let mut last_revision = 0;
    loop {
        let started_at = Instant::now();
        let queue_ids = node.notifications.list_queues_with_waiters();
        // A peer's catalog edit waits until this node has seen it.
        let is_latency_sensitive = !queue_ids.is_empty() || node.has_peers.load(Relaxed);
        let needs_fallback = is_latency_sensitive && !node.receives_notifications.load(Relaxed);
        // Lease renewals read the catalog revision too.
        let is_redundant = queue_ids.is_empty() && !needs_fallback && node.catalog_lease.is_valid();
        if !is_redundant && let Err(error) = poll_changes(&node, queue_ids, &mut last_revision).await {
            tracing::debug!(%error, "polling Postgres failed; retrying");
        }
        let is_connected = node.connection_error.lock().is_none();
        let interval = if needs_fallback && is_connected { FALLBACK_POLL_INTERVAL } else { POLL_INTERVAL };
        sleep_adaptively(interval, started_at).await;
    }
}

async fn poll_changes(node: &Node, queue_ids: Vec<i64>, last_revision: &mut i64) -> Result<()> {
    let sql = "SELECT * FROM versioned.poll_changes($1)";
    let row = node.database.query_one(sql, &[(&queue_ids, Type::INT8_ARRAY)]).await?;
    for queue_id in get_column::<Vec<i64>>(&row, "ready_queue_ids")? {
        node.notifications.wake_waiter(QueueId(queue_id.cast_unsigned()));
    }
    let revision = get_column(&row, "catalog_revision")?;
    if revision != *last_revision {
        *last_revision = revision;
        node.notifications.request_catalog_refresh();
    }
    Ok(())
}
