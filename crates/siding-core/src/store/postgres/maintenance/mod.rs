//! A node's background tasks.

mod compactor;
mod heartbeat;
mod notifier;
mod poller;
mod vacuum;

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{catalog_lease, node::Node};
use crate::Result;

/// A task sleeps for this many times its own duration, so it uses a connection for 5% of the time at most.
const IDLE_FACTOR: u32 = 19;
const MAX_INTERVAL: Duration = Duration::from_secs(10);

/// Registers `node` in the database, and starts the tasks, which run until it shuts down.
pub async fn start_tasks(node: &Arc<Node>) -> Result<()> {
    heartbeat::register_node(node).await?;
    spawn_task(node, heartbeat::run_heartbeat_loop);
    spawn_task(node, catalog_lease::run_renewal_loop);
    spawn_task(node, notifier::run_notifier_loop);
    spawn_task(node, poller::run_poll_loop);
    spawn_task(node, compactor::run_compaction_loop);
    spawn_task(node, compactor::run_function_cleanup_loop);
    spawn_task(node, vacuum::run_vacuum_loop);
    Ok(())
}

fn spawn_task<F: Future<Output = ()> + Send + 'static>(node: &Arc<Node>, task: impl FnOnce(Arc<Node>) -> F) {
    node.tasks.spawn(node.shutdown.clone().run_until_cancelled_owned(task(node.clone())));
}

/// Sleeps for `min_interval`, or longer if the iteration that began at `started_at` found the database slow.
async fn sleep_adaptively(min_interval: Duration, started_at: Instant) {
    sleep((started_at.elapsed() * IDLE_FACTOR).clamp(min_interval, MAX_INTERVAL)).await;
}

/// Logs a task's failure. During an outage the heartbeat has logged the cause, so every task need not repeat it.
fn log_task_error(node: &Node, task: &str, error: &crate::Error) {
    if node.connection_error.lock().is_some() {
        tracing::debug!(task, %error, "Postgres maintenance task failed");
    } else {
        tracing::warn!(task, %error, "Postgres maintenance task failed");
    }
}
