//! Sends and receives notifications.
//!
//! A payload is the sender's node id, a colon, and words that are separated by spaces: queue ids, and `catalog`. A push
//! inside a user's transaction sends only a queue id. Releases that run side by side must agree on this format.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::sleep;
use tokio_postgres::types::Type;

use crate::{Error, QueueId, store::postgres::node::Node};

pub const CHANNEL: &str = "siding.wake";
const CATALOG_WORD: &str = "catalog";
const MIN_NOTIFICATION_INTERVAL: Duration = Duration::from_millis(2);

/// Notifies separately from the commits, which would otherwise all wait for the server-wide lock that `NOTIFY` takes.
pub async fn run_notifier_loop(node: Arc<Node>) {
    let sql = format!("SELECT pg_notify('{CHANNEL}', $1)");
    loop {
        let changes = node.notifications.take_outgoing_changes().await;
        if changes.has_catalog_change || !changes.queues.is_empty() && node.has_peers.load(Relaxed) {
            let mut words: Vec<_> = changes.queues.iter().map(|queue| queue.0.cast_signed().to_string()).collect();
            if changes.has_catalog_change {
                words.push(CATALOG_WORD.to_owned());
            }
            let payload = format!("{}:{}", node.id, words.join(" "));
            if let Err(error) = node.database.query(&sql, &[(&payload, Type::TEXT)]).await.map_err(Error::from) {
                tracing::debug!(%error, "NOTIFY failed; other nodes will find the changes by polling");
            }
        }
        sleep(MIN_NOTIFICATION_INTERVAL).await;
    }
}

pub fn handle_notification(node: &Node, payload: &str) {
    node.receives_notifications.store(true, Relaxed);
    let (sender_id, words) = payload.split_once(':').unwrap_or(("", payload));
    if sender_id.parse() == Ok(node.id) {
        return;
    }
    if !sender_id.is_empty() {
        node.has_peers.store(true, Relaxed);
    }
    for word in words.split(' ') {
        match word.parse::<i64>() {
            Ok(queue_id) => node.notifications.wake_waiter(QueueId(queue_id.cast_unsigned())),
            Err(_) => node.notifications.request_catalog_refresh(),
        }
    }
}
