//! The catalog documents that record who consumes a queue and when it was last used, on any node.
//!
//! The consumer registry writes the consumer documents. Deletion, routing and the queue reaper read them.

use std::{cell::Cell, sync::Arc};

use siding::QueueId;
use siding_core::{
    engine::QueueHandle,
    store::{Document, DocumentKey, Edit, ExpectedVersion, Lifetime},
};

use super::declaration::get_effective_options;

const CONSUMER_KIND: &str = "amqp-consumer";
/// Rewritten at each use of a queue. Its version serializes the consumer registry edits of different nodes, and tells
/// other nodes that the queue is not idle. Its value is the queue's id once the queue has had a consumer, and null
/// before.
pub const USE_KIND: &str = "amqp-use";

fn build_key_prefix(queue: &QueueHandle) -> String {
    format!("{:016x}/", queue.get_id().0)
}

pub fn build_consumer_key(queue: &QueueHandle, consumer_id: u64) -> DocumentKey {
    DocumentKey::new(CONSUMER_KIND, "", &format!("{}{consumer_id:016x}", build_key_prefix(queue)))
}

pub fn build_use_key(queue: &QueueHandle) -> DocumentKey {
    DocumentKey::new(USE_KIND, queue.get_app(), queue.get_name())
}

pub fn list_consumer_documents(queue: &QueueHandle) -> Vec<Arc<Document>> {
    list_first_consumer_documents(queue, usize::MAX)
}

pub fn has_consumers(queue: &QueueHandle) -> bool {
    !list_first_consumer_documents(queue, 1).is_empty()
}

/// Lists at most `limit` of the queue's consumer documents.
pub fn list_first_consumer_documents(queue: &QueueHandle, limit: usize) -> Vec<Arc<Document>> {
    let prefix = build_key_prefix(queue);
    let visited_count = Cell::new(0);
    queue.get_engine().list_documents_from(DocumentKey::new(CONSUMER_KIND, "", &prefix), |key| {
        visited_count.set(visited_count.get() + 1);
        visited_count.get() <= limit && key.kind == CONSUMER_KIND && key.name.starts_with(&prefix)
    })
}

/// Whether the use document records a past or present consumer of this queue.
pub fn has_had_consumer(queue: &QueueHandle) -> bool {
    let consumed_queue = queue
        .get_engine()
        .get_document(&build_use_key(queue))
        .and_then(|document| document.parse_value::<Option<QueueId>>());
    consumed_queue.is_some_and(|id| *id == Some(queue.get_id()))
}

/// Rewrites the use document, on condition that no other edit has changed it.
pub fn plan_use_update(queue: &QueueHandle, adds_consumer: bool) -> Edit {
    let old_document = queue.get_engine().get_document(&build_use_key(queue));
    let expected_version =
        old_document.map_or(ExpectedVersion::Absent, |document| ExpectedVersion::Version(document.version));
    let consumed_queue = (adds_consumer || has_had_consumer(queue)).then(|| queue.get_id());
    // On Postgres such a queue outlives every node, so the next node to start must learn that it had a consumer.
    let lifetime =
        if get_effective_options(queue).is_transient_auto_delete() { queue.get_lifetime() } else { Lifetime::Process };
    Edit::put(build_use_key(queue), &consumed_queue).with_expected_version(expected_version).with_lifetime(lifetime)
}

/// Returns the key of the oldest consumer, which is the active one of a single-active-consumer queue.
pub fn find_active_consumer_key(queue: &QueueHandle) -> Option<DocumentKey> {
    let oldest = list_consumer_documents(queue).into_iter().min_by_key(|document| document.version)?;
    Some(oldest.key.clone())
}
