//! `ReceiveRequestAttemptId`: a retried receive on a FIFO queue returns the same deliveries.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use siding::{QueueId, Result, StoredMessage, Timestamp, Verdict};
use siding_core::{Receipt, engine::QueueHandle};

const ATTEMPT_LIFETIME: Duration = Duration::from_secs(300);
const MAX_ATTEMPTS: usize = 100_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct AttemptKey {
    pub queue_id: QueueId,
    pub attempt_id: String,
}

#[derive(Clone)]
pub struct CachedDelivery {
    receipt: Receipt,
    /// If the message's `due_at` differs from this, its lease has been modified since the delivery.
    lease_expires_at: Option<Timestamp>,
}

/// The deliveries that this node returned for each recent attempt ID.
#[derive(Default)]
pub struct ReceiveAttemptCache(Mutex<CacheState>);

#[derive(Default)]
struct CacheState {
    deliveries_by_key: HashMap<AttemptKey, Vec<CachedDelivery>>,
    /// Each key with its insertion time, oldest first.
    eviction_queue: VecDeque<(Instant, AttemptKey)>,
}

impl ReceiveAttemptCache {
    /// Evicts expired and excess attempts, then returns the deliveries of `key`.
    pub fn get_deliveries(&self, key: &AttemptKey) -> Option<Vec<CachedDelivery>> {
        let CacheState { deliveries_by_key, eviction_queue } = &mut *self.0.lock();
        while let Some((_, evicted_key)) = eviction_queue.pop_front_if(|(inserted_at, _)| {
            inserted_at.elapsed() > ATTEMPT_LIFETIME || deliveries_by_key.len() >= MAX_ATTEMPTS
        }) {
            deliveries_by_key.remove(&evicted_key);
        }
        deliveries_by_key.get(key).cloned()
    }

    pub fn set_deliveries<'a>(&self, key: AttemptKey, deliveries: impl Iterator<Item = (Receipt, &'a StoredMessage)>) {
        let deliveries =
            deliveries.map(|(receipt, message)| CachedDelivery { receipt, lease_expires_at: message.due_at }).collect();
        let mut state = self.0.lock();
        if state.deliveries_by_key.insert(key.clone(), deliveries).is_none() {
            state.eviction_queue.push_back((Instant::now(), key));
        }
        debug_assert_eq!(state.deliveries_by_key.len(), state.eviction_queue.len());
    }
}

/// Restarts the visibility timeouts of `deliveries` and returns their messages. Returns `None` if there are none, or if
/// any was deleted or had its visibility changed.
pub async fn repeat_deliveries(
    queue: &QueueHandle,
    deliveries: &[CachedDelivery],
    visibility_timeout: Duration,
) -> Result<Option<Vec<(Receipt, StoredMessage)>>> {
    if deliveries.is_empty() {
        return Ok(None);
    }
    let Some(messages) = fetch_messages(queue, deliveries).await? else { return Ok(None) };
    if messages.iter().zip(deliveries).any(|((_, message), delivery)| message.due_at != delivery.lease_expires_at) {
        return Ok(None);
    }
    let settlements: Vec<_> =
        deliveries.iter().map(|delivery| (delivery.receipt, Verdict::Hide(visibility_timeout))).collect();
    if queue.settle_messages(settlements).await?.iter().any(Result::is_err) {
        return Ok(None);
    }
    // The cache needs the new lease expiry times.
    fetch_messages(queue, deliveries).await
}

/// Returns the messages of `deliveries` in the same order, or `None` if any no longer exists.
async fn fetch_messages(
    queue: &QueueHandle,
    deliveries: &[CachedDelivery],
) -> Result<Option<Vec<(Receipt, StoredMessage)>>> {
    let messages = queue.get_messages(deliveries.iter().map(|delivery| delivery.receipt.id)).await?;
    let find_message = |delivery: &CachedDelivery| {
        let message = messages.iter().find(|message| message.id == delivery.receipt.id)?;
        Some((delivery.receipt, message.clone()))
    };
    Ok(deliveries.iter().map(find_message).collect())
}
