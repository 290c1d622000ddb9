//! Makes a catalog edit visible on every node before it is acknowledged, without a query per request.
//!
//! Each node holds a short lease on its catalog cache, and records in it the revision that its engine has applied.
//! After an edit, the editing node waits until every other lease has that revision or has expired. A node whose lease
//! has expired refreshes its cache before using it. Notifications only shorten the wait, so poolers do not affect
//! correctness.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use tokio_postgres::types::Type;

use super::{
    database::{Parameter, get_column},
    node::Node,
};
use crate::Result;

/// Also the longest that an edit waits for a dead or frozen node. Nodes that share a database must agree on it.
const LEASE_DURATION: Duration = Duration::from_secs(1);
/// A node counts its lease from before it sent the renewal, and ends it early, in case its clock runs slow.
const LOCAL_LEASE_DURATION: Duration = Duration::from_millis(950);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);
const PROPAGATION_POLL_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(1))
    .with_factor(1.5)
    .with_max_delay(Duration::from_millis(20))
    .without_max_times();

pub struct CatalogLease {
    created_at: Instant,
    /// Microseconds after `created_at`.
    valid_until_micros: AtomicU64,
    state: Mutex<LeaseState>,
    renewal_requested: Notify,
    /// The highest revision that is known to hold on all other nodes.
    propagated_revision: watch::Sender<u64>,
    /// Held by the one waiting edit that polls on behalf of all.
    propagation_poll_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct LeaseState {
    applied_revision: u64,
    /// The last renewal, until the engine has applied its `required_revision`.
    pending_renewal: Option<Renewal>,
}

struct Renewal {
    required_revision: u64,
    sent_at: Instant,
}

impl CatalogLease {
    pub fn new() -> Self {
        Self {
            created_at: Instant::now(),
            valid_until_micros: AtomicU64::new(0),
            state: Mutex::default(),
            renewal_requested: Notify::new(),
            propagated_revision: watch::Sender::new(0),
            propagation_poll_lock: tokio::sync::Mutex::new(()),
        }
    }

    pub fn is_valid(&self) -> bool {
        self.created_at.elapsed() < Duration::from_micros(self.valid_until_micros.load(Acquire))
    }

    pub fn is_propagated(&self, revision: u64) -> bool {
        *self.propagated_revision.borrow() >= revision
    }

    /// Must be called before the lease's row is deleted, because edits then stop waiting for this node.
    pub fn invalidate_lease(&self) {
        let mut state = self.state.lock();
        state.pending_renewal = None;
        self.valid_until_micros.store(0, Release);
    }

    pub fn acknowledge_revision(&self, revision: u64) {
        let mut state = self.state.lock();
        if revision > state.applied_revision {
            state.applied_revision = revision;
            self.activate_pending_renewal(&mut state);
            // An edit on another node may be waiting for this revision.
            self.renewal_requested.notify_one();
        }
    }

    /// Returns whether the cache has `renewal.required_revision` already.
    fn record_renewal(&self, renewal: Renewal) -> bool {
        let mut state = self.state.lock();
        state.pending_renewal = Some(renewal);
        self.activate_pending_renewal(&mut state);
        state.pending_renewal.is_none()
    }

    fn activate_pending_renewal(&self, state: &mut LeaseState) {
        let applied_revision = state.applied_revision;
        if let Some(renewal) = state.pending_renewal.take_if(|renewal| renewal.required_revision <= applied_revision) {
            let valid_until = renewal.sent_at + LOCAL_LEASE_DURATION - self.created_at;
            self.valid_until_micros.store(valid_until.as_micros() as u64, Release);
        }
    }
}

pub async fn run_renewal_loop(node: Arc<Node>) {
    // A node with no cache yet must not make edits wait.
    node.catalog_lease.renewal_requested.notified().await;
    loop {
        if let Err(error) = renew_lease(&node).await {
            tracing::debug!(%error, "catalog lease renewal failed; retrying");
        }
        tokio::select! {
            () = node.catalog_lease.renewal_requested.notified() => {}
            () = sleep(RENEWAL_INTERVAL) => {}
        }
    }
}

async fn renew_lease(node: &Node) -> Result<()> {
    let applied_revision = node.catalog_lease.state.lock().applied_revision.cast_signed();
    let parameters: [Parameter<'_>; 3] =
        [(&node.id, Type::INT8), (&applied_revision, Type::INT8), (&LEASE_DURATION.as_secs_f64(), Type::FLOAT8)];
    let sent_at = Instant::now();
    let sql = "CALL versioned.renew_catalog_lease($1, $2, $3 * interval '1 second')";
    let row = node.database.query_one(sql, &parameters).await?;
    let required_revision = get_column::<i64>(&row, "required_revision")?.cast_unsigned();
    if !node.catalog_lease.record_renewal(Renewal { required_revision, sent_at }) {
        node.notifications.request_catalog_refresh();
    }
    Ok(())
}

/// Waits until no other node can use a catalog cache that lacks `revision`, which must be committed.
pub async fn wait_for_propagation(node: &Node, revision: u64) {
    let mut propagated_revision = node.catalog_lease.propagated_revision.subscribe();
    tokio::select! {
        biased;
        // The sender is in `node`, so this cannot fail.
        _ = propagated_revision.wait_for(|propagated| *propagated >= revision) => {}
        // Every lease from before the commit has expired by then, and every later one requires `revision`.
        () = sleep(LEASE_DURATION) => record_propagation(node, revision),
        () = poll_propagation(node, revision) => {}
    }
}

async fn poll_propagation(node: &Node, revision: u64) {
    let _guard = node.catalog_lease.propagation_poll_lock.lock().await;
    for delay in PROPAGATION_POLL_BACKOFF.build() {
        match query_propagated_revision(node).await {
            Ok(propagated_revision) => record_propagation(node, propagated_revision),
            Err(error) => tracing::debug!(%error, revision, "catalog propagation check failed; retrying"),
        }
        if node.catalog_lease.is_propagated(revision) {
            return;
        }
        sleep(delay).await;
    }
}

async fn query_propagated_revision(node: &Node) -> Result<u64> {
    let sql = "SELECT versioned.get_propagated_revision($1) AS revision";
    let row = node.database.query_one(sql, &[(&node.id, Type::INT8)]).await?;
    get_column(&row, "revision").map(i64::cast_unsigned)
}

fn record_propagation(node: &Node, revision: u64) {
    node.catalog_lease.propagated_revision.send_if_modified(|propagated| {
        let has_advanced = revision > *propagated;
        *propagated = revision.max(*propagated);
        has_advanced
    });
}
