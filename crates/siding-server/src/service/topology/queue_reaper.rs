//! Deletes queues that have expired, and auto-delete queues whose last consumer ended with its node.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use siding::QueueId;
use siding_core::{
    engine::{Engine, QueueHandle},
    store::{Edit, ExpectedVersion},
};

use super::{
    TopologyService,
    declaration::get_effective_options,
    queue_usage::{USE_KIND, build_use_key, has_consumers, has_had_consumer, plan_use_update},
};

/// The bounds of the delay after a sweep, during which catalog changes start no further sweep.
const MIN_SWEEP_DELAY: Duration = Duration::from_millis(50);
const MAX_SWEEP_DELAY: Duration = Duration::from_secs(1);
/// The delay of the next sweep after a store error.
const STORE_RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// The interval between sweeps while the catalog is unchanged and no queue expires.
const IDLE_SWEEP_INTERVAL: Duration = Duration::from_secs(3600);

/// The usage of an expiring or auto-delete queue, as one sweep observed it.
struct UsageSnapshot {
    has_consumers: bool,
    use_version: Option<u64>,
    idle_since: Instant,
}

fn get_use_version(queue: &QueueHandle) -> Option<u64> {
    queue.get_engine().get_document(&build_use_key(queue)).map(|document| document.version)
}

pub(super) async fn run_queue_reaper(topology: Arc<TopologyService>) {
    let mut revisions = topology.engine.subscribe_to_catalog();
    let mut snapshots = HashMap::default();
    loop {
        let started_at = Instant::now();
        let next_sweep_at = sweep_queues(&topology, &mut snapshots).await;
        // The delay is proportional to the sweep's duration, which limits the CPU time spent on a large catalog.
        tokio::time::sleep((started_at.elapsed() * 10).clamp(MIN_SWEEP_DELAY, MAX_SWEEP_DELAY)).await;
        // A timeout and a catalog change both start the next sweep.
        drop(tokio::time::timeout_at(next_sweep_at.into(), revisions.changed()).await);
    }
}

/// Deletes expired queues, and auto-delete queues that have lost their last consumer. Returns the time of the next sweep.
async fn sweep_queues(topology: &TopologyService, snapshots: &mut HashMap<QueueId, UsageSnapshot>) -> Instant {
    let engine = &topology.engine;
    let now = Instant::now();
    let mut previous_snapshots = std::mem::take(snapshots);
    let mut next_sweep_at = now + IDLE_SWEEP_INTERVAL;
    for queue in engine.list_queues(None) {
        let options = get_effective_options(&queue);
        let expiry = options.expires_millis.map(Duration::from_millis);
        if expiry.is_none() && !options.auto_delete {
            continue;
        }
        let mut snapshot = UsageSnapshot {
            has_consumers: has_consumers(&queue),
            use_version: get_use_version(&queue),
            idle_since: now,
        };
        let previous = previous_snapshots.remove(&queue.get_id());
        // A durable auto-delete queue survives a restart. A transient one is deleted even if no sweep saw its consumers.
        let had_consumers = previous.as_ref().is_some_and(|previous| previous.has_consumers)
            || (options.is_transient_auto_delete() && has_had_consumer(&queue));
        let should_auto_delete = options.auto_delete && had_consumers && !snapshot.has_consumers;
        if let Some(previous) = previous
            && !previous.has_consumers
            && previous.use_version == snapshot.use_version
        {
            snapshot.idle_since = previous.idle_since;
        }
        // A use can be unrecorded for up to a tenth of the period.
        let expires_at =
            expiry.filter(|_| !snapshot.has_consumers).map(|expiry| snapshot.idle_since + expiry + expiry / 10);
        if should_auto_delete || expires_at.is_some_and(|expires_at| expires_at <= now) {
            if let Err(error) = delete_idle_queue(&queue, snapshot.use_version).await {
                tracing::warn!(app = queue.get_app(), queue = queue.get_name(), %error, "cannot delete an unused AMQP queue");
            }
            // After an error or a concurrent use, the next sweep must see the same transition from consumed to unused.
            if !queue.is_deleted() {
                snapshot.has_consumers = should_auto_delete;
                next_sweep_at = next_sweep_at.min(now + STORE_RETRY_INTERVAL);
            }
        }
        if let Some(expires_at) = expires_at {
            next_sweep_at = next_sweep_at.min(expires_at);
        }
        snapshots.insert(queue.get_id(), snapshot);
    }
    topology.next_renewal_times.lock().retain(|_, next_time| now < *next_time);
    if let Err(error) = remove_orphaned_use_documents(engine).await {
        tracing::warn!(%error, "cannot remove the use documents of deleted AMQP queues");
        next_sweep_at = next_sweep_at.min(now + STORE_RETRY_INTERVAL);
    }
    next_sweep_at
}

/// Deletes `queue`, unless it has a consumer or its use document no longer has the version `use_version`.
async fn delete_idle_queue(queue: &QueueHandle, use_version: Option<u64>) -> siding::Result<()> {
    let plan = || {
        // The version is read before the idle check, so a consumer that joins in between causes a conflict.
        let mut edits = vec![plan_use_update(queue, false)];
        edits.extend(queue.plan_deletion());
        let is_idle = !has_consumers(queue) && get_use_version(queue) == use_version && !queue.is_deleted();
        Ok((if is_idle { edits } else { Vec::new() }, ()))
    };
    queue.get_engine().edit_catalog(plan).await
}

async fn remove_orphaned_use_documents(engine: &Engine) -> siding::Result<()> {
    let plan_removals = || {
        let mut orphans = engine.list_documents(USE_KIND, None);
        orphans.retain(|document| engine.get_queue(&document.key.app, &document.key.name).is_none());
        Vec::from_iter(orphans.iter().map(|orphan| {
            Edit::remove(orphan.key.clone()).with_expected_version(ExpectedVersion::Version(orphan.version))
        }))
    };
    // `edit_catalog` queries the store first, which an idle server should not do.
    if plan_removals().is_empty() {
        return Ok(());
    }
    engine.edit_catalog(|| Ok((plan_removals(), ()))).await
}
