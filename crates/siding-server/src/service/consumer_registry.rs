//! The consumers of each queue, on all nodes. Each has a catalog document, which is deleted when its process exits.
//!
//! A node has one writer task per queue, which commits all pending registrations and removals in one catalog edit.
//! Consumers of one node therefore never conflict with each other, and the number of competing edits is at most the node
//! count.

use std::{collections::hash_map::Entry, sync::Arc};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use siding::{Error, QueueId};
use siding_core::retry::RetryBackoff;
use siding_core::{
    engine::{Engine, QueueHandle},
    store::{Document, DocumentKey, Edit, ExpectedVersion, Lifetime},
};
use tokio::sync::{oneshot, watch};

use super::topology::{
    declaration::get_effective_options,
    queue_usage::{
        build_consumer_key, find_active_consumer_key, list_consumer_documents, list_first_consumer_documents,
        plan_use_update,
    },
};
use crate::{
    error::{Result, ServiceError},
    util::shutdown::ShutdownHandle,
};

/// An AMQP consumer of a queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerView {
    pub tag: String,
    pub user: String,
    pub prefetch: u32,
    /// Zero for a consumer of another node.
    #[serde(skip)]
    pub unacked: u32,
    pub exclusive: bool,
    pub priority: i64,
}

type UnackedCounter = Box<dyn Fn() -> u32 + Send>;

struct Registration {
    consumer_id: u64,
    consumer: ConsumerView,
    result_sender: oneshot::Sender<Result<()>>,
}

/// The changes to one queue's consumers that one catalog edit commits.
#[derive(Default)]
struct ChangeBatch {
    registrations: Vec<Registration>,
    removed_ids: Vec<u64>,
    /// Dropped after the first attempt at the removals, which wakes their callers.
    removal_waiters: Vec<oneshot::Sender<()>>,
}

/// The consumers of a queue that may receive messages.
pub enum ActiveConsumers {
    All,
    /// The document key of the active consumer of a single-active-consumer queue, if the queue has a consumer.
    Single(Option<DocumentKey>),
}

impl ActiveConsumers {
    pub fn contains_consumer(&self, queue: &QueueHandle, consumer_id: u64) -> bool {
        match self {
            Self::All => true,
            Self::Single(Some(active_key)) => *active_key == build_consumer_key(queue, consumer_id),
            Self::Single(None) => false,
        }
    }
}

/// Decides which consumers of a queue are active. On a single-active-consumer queue that is the oldest consumer on any
/// node, and on other queues it is every consumer.
pub struct ActiveConsumerTracker {
    queue: QueueHandle,
    /// `None` unless the queue has a single active consumer.
    catalog_revisions: Option<watch::Receiver<u64>>,
}

impl ActiveConsumerTracker {
    pub fn new(queue: &QueueHandle) -> Self {
        let is_single_active = get_effective_options(queue).is_single_active;
        let catalog_revisions = is_single_active.then(|| queue.get_engine().subscribe_to_catalog());
        Self { queue: queue.clone(), catalog_revisions }
    }

    pub fn find_active_consumers(&mut self) -> ActiveConsumers {
        let Some(catalog_revisions) = &mut self.catalog_revisions else { return ActiveConsumers::All };
        catalog_revisions.mark_unchanged();
        ActiveConsumers::Single(find_active_consumer_key(&self.queue))
    }

    /// Completes when the latest result of [`find_active_consumers`](Self::find_active_consumers) may be outdated.
    pub async fn wait_for_change(&mut self) {
        if let Some(catalog_revisions) = &mut self.catalog_revisions
            && catalog_revisions.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}

/// Registers the consumers of this node, enforces exclusive consumption, and deletes auto-delete queues.
pub struct ConsumerRegistry {
    engine: Engine,
    shutdown: ShutdownHandle,
    /// Changes that await their catalog edit. A queue has an entry while its writer task runs.
    pending_changes: Mutex<HashMap<QueueId, ChangeBatch>>,
    /// For each consumer of this node, a function that returns its unacked count.
    unacked_counters: Mutex<HashMap<DocumentKey, UnackedCounter>>,
}

impl ConsumerRegistry {
    pub fn new(engine: Engine, shutdown: ShutdownHandle) -> Self {
        Self { engine, shutdown, pending_changes: Mutex::default(), unacked_counters: Mutex::default() }
    }

    /// Lists the consumers of `queue` on all nodes.
    pub fn list_consumers(&self, queue: &QueueHandle) -> Vec<ConsumerView> {
        let documents = list_consumer_documents(queue);
        let unacked_counters = self.unacked_counters.lock();
        let build_view = |document: Arc<Document>| {
            let unacked = unacked_counters.get(&document.key).map_or(0, |get_count| get_count());
            Some(ConsumerView { unacked, ..ConsumerView::clone(&*document.parse_value()?) })
        };
        documents.into_iter().filter_map(build_view).collect()
    }

    /// Makes `get_count` the source of the consumer's unacked count, until it is deregistered.
    pub fn set_unacked_counter(
        &self,
        queue: &QueueHandle,
        consumer_id: u64,
        get_count: impl Fn() -> u32 + Send + 'static,
    ) {
        self.unacked_counters.lock().insert(build_consumer_key(queue, consumer_id), Box::new(get_count));
    }

    /// Adds a consumer to the registry. After an error, no document of it remains.
    pub async fn register_consumer(
        self: &Arc<Self>,
        queue: &QueueHandle,
        consumer_id: u64,
        consumer: ConsumerView,
    ) -> Result<()> {
        let (result_sender, result_receiver) = oneshot::channel();
        enqueue_change(self, queue, |batch| {
            batch.registrations.push(Registration { consumer_id, consumer, result_sender })
        });
        result_receiver.await.unwrap_or_else(|_| Err(Error::Closed.into()))
    }

    /// Removes a consumer from the registry. The change is queued when this returns, and the future completes after the
    /// first attempt. Retries after a store error run in the background, so that an outage does not block the
    /// connection.
    pub fn deregister_consumer(
        self: &Arc<Self>,
        queue: &QueueHandle,
        consumer_id: u64,
    ) -> impl Future<Output = ()> + use<> {
        let (waiter, completion) = oneshot::channel();
        self.unacked_counters.lock().remove(&build_consumer_key(queue, consumer_id));
        enqueue_change(self, queue, |batch| {
            batch.removed_ids.push(consumer_id);
            batch.removal_waiters.push(waiter);
        });
        // The sender is only ever dropped, so the result carries no information.
        async move { completion.await.unwrap_or_default() }
    }
}

/// Applies `add_change` to the queue's next batch, and starts the queue's writer task if it is not running.
fn enqueue_change(registry: &Arc<ConsumerRegistry>, queue: &QueueHandle, add_change: impl FnOnce(&mut ChangeBatch)) {
    match registry.pending_changes.lock().entry(queue.get_id()) {
        Entry::Occupied(pending) => add_change(pending.into_mut()),
        Entry::Vacant(vacant) => {
            add_change(vacant.insert(ChangeBatch::default()));
            registry.shutdown.tasks.spawn(run_writer_task(registry.clone(), queue.clone()));
        }
    }
}

/// Takes the queue's pending changes. If there are none, it deregisters the writer task.
fn take_batch(registry: &ConsumerRegistry, queue: &QueueHandle) -> Option<ChangeBatch> {
    let mut pending = registry.pending_changes.lock();
    let batch = std::mem::take(pending.get_mut(&queue.get_id())?);
    if batch.registrations.is_empty() && batch.removed_ids.is_empty() {
        pending.remove(&queue.get_id());
        return None;
    }
    Some(batch)
}

/// Commits the queue's pending changes until there are none. A failed registration is reported to its caller, whereas
/// a failed removal is retried, because its document would keep the queue in use.
async fn run_writer_task(registry: Arc<ConsumerRegistry>, queue: QueueHandle) {
    let mut backoff = RetryBackoff::default();
    while let Some(mut batch) = take_batch(&registry, &queue) {
        let edit_result = registry.engine.edit_catalog(|| Ok::<_, Error>(plan_batch(&registry, &queue, &batch))).await;
        let error = match edit_result {
            Err(Error::Conflict(_)) => {
                // Nothing was written, so the batch can be planned again.
                enqueue_change(&registry, &queue, |next_batch| {
                    next_batch.registrations.splice(..0, batch.registrations);
                    next_batch.removed_ids.extend(batch.removed_ids);
                    next_batch.removal_waiters.extend(batch.removal_waiters);
                });
                continue;
            }
            Ok(results) => {
                for (registration, result) in batch.registrations.into_iter().zip(results) {
                    registration.send_result(result);
                }
                continue;
            }
            Err(error) => error,
        };
        tracing::warn!(app = queue.get_app(), queue = queue.get_name(), %error, "cannot update the consumer registry");
        for registration in batch.registrations {
            // An edit that reports an error may still have been committed.
            batch.removed_ids.push(registration.consumer_id);
            registration.send_result(Err(error.clone().into()));
        }
        // At shutdown, the documents are deleted when the process exits.
        if error.is_retryable() && !registry.shutdown.token.is_cancelled() {
            enqueue_change(&registry, &queue, |next_batch| next_batch.removed_ids.extend(batch.removed_ids));
            drop(batch.removal_waiters);
            backoff.wait_before_retry().await;
        }
    }
}

impl Registration {
    fn send_result(self, result: Result<()>) {
        // A connection always awaits the result, so the receiver is gone only when the runtime shuts down.
        drop(self.result_sender.send(result));
    }
}

/// Returns the edits for `batch`, and the result of each of its registrations.
fn plan_batch(registry: &ConsumerRegistry, queue: &QueueHandle, batch: &ChangeBatch) -> (Vec<Edit>, Vec<Result<()>>) {
    // The catalog cache can advance during planning. Reading the version first turns that into a conflict.
    let expected_version = plan_use_update(queue, false).expected_version;
    let removed_keys: HashSet<_> = batch.removed_ids.iter().map(|id| build_consumer_key(queue, *id)).collect();
    let removes_consumer = removed_keys.iter().any(|key| registry.engine.get_document(key).is_some());
    // An exclusive consumer is the only one, so any one remaining consumer shows whether the queue has one.
    let remaining_consumer = list_first_consumer_documents(queue, removed_keys.len() + 1)
        .into_iter()
        .find(|document| !removed_keys.contains(&document.key));
    let mut is_in_use = remaining_consumer.is_some();
    let mut is_exclusive = remaining_consumer
        .and_then(|document| document.parse_value::<ConsumerView>())
        .is_some_and(|consumer| consumer.exclusive);

    let mut edits: Vec<_> = removed_keys.into_iter().map(Edit::remove).collect();
    if queue.is_deleted() {
        let error = ServiceError::from(Error::from_missing_queue(queue.get_app(), queue.get_name()));
        return (edits, vec![Err(error); batch.registrations.len()]);
    }
    let mut results = Vec::with_capacity(batch.registrations.len());
    for Registration { consumer_id, consumer, .. } in &batch.registrations {
        if is_exclusive || (is_in_use && consumer.exclusive) {
            results.push(Err(ServiceError::forbidden(format_args!("queue '{}' in exclusive use", queue.get_name()))));
            continue;
        }
        is_in_use = true;
        is_exclusive = consumer.exclusive;
        edits.push(Edit::put(build_consumer_key(queue, *consumer_id), consumer).with_lifetime(Lifetime::Process));
        results.push(Ok(()));
    }
    if edits.is_empty() {
        return (edits, results);
    }

    let adds_consumer = results.iter().any(Result::is_ok);
    let is_auto_delete = get_effective_options(queue).auto_delete;
    // Other removals depend on nothing that another node can change, so they need not conflict.
    let expected_version = if adds_consumer || is_auto_delete { expected_version } else { ExpectedVersion::Any };
    edits.push(plan_use_update(queue, adds_consumer).with_expected_version(expected_version));
    // An auto-delete queue is deleted with its last consumer, unless a shutdown has cancelled that consumer.
    if is_auto_delete && removes_consumer && !is_in_use && !registry.shutdown.token.is_cancelled() {
        edits.extend(queue.plan_deletion());
    }
    (edits, results)
}
