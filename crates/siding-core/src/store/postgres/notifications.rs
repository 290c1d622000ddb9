//! Tracks which queues have waiters on this node, when it must next sweep, and what other nodes must be told.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{node::Node, pushes::PushRequest, settlements::SettlementRequest};
use crate::{
    Overflow, QueueId, QueueSettings, Timestamp, When,
    store::{Action, Push, Watcher},
};

/// Keeps a payload under Postgres's limit of 8,000 bytes.
const MAX_QUEUES_PER_NOTIFICATION: usize = 300;
/// How soon after a push a `DropOldest` queue is checked for overflow.
const OVERFLOW_SWEEP_DELAY: Duration = Duration::from_millis(50);
/// An estimate, for scheduling vacuum.
const SETTLEMENTS_PER_ROW: u64 = 16;

#[derive(Default)]
pub struct Notifications {
    watcher: OnceLock<Arc<dyn Watcher>>,
    state: Mutex<NotificationState>,
    outgoing_available: Notify,
}

#[derive(Default)]
struct NotificationState {
    queues_with_waiters: HashSet<QueueId>,
    outgoing_queues: HashSet<QueueId>,
    has_outgoing_catalog_change: bool,
    /// When each queue that has reached its rate limit may deliver again.
    rate_limited_until: HashMap<QueueId, Timestamp>,
    /// The latest time at which the engine will next sweep.
    next_sweep_at: Timestamp,
}

/// The changes for one notification to other nodes.
pub struct OutgoingChanges {
    pub queues: Vec<QueueId>,
    pub has_catalog_change: bool,
}

impl Notifications {
    pub fn set_watcher(&self, watcher: Arc<dyn Watcher>) {
        self.watcher.get_or_init(|| watcher);
    }

    pub fn add_waiter(&self, queue: QueueId) {
        self.state.lock().queues_with_waiters.insert(queue);
    }

    /// Returns whether `queue` had a waiter.
    pub fn remove_waiter(&self, queue: QueueId) -> bool {
        self.state.lock().queues_with_waiters.remove(&queue)
    }

    pub fn list_queues_with_waiters(&self) -> Vec<i64> {
        self.state.lock().queues_with_waiters.iter().map(|queue| queue.0.cast_signed()).collect()
    }

    /// Wakes this node's waiter on `queue`, if it has one.
    pub fn wake_waiter(&self, queue: QueueId) {
        if self.remove_waiter(queue)
            && let Some(watcher) = self.watcher.get()
        {
            watcher.notify_ready(queue);
        }
    }

    /// Wakes the waiters on `queue`, on this node and on others.
    pub fn broadcast_queue_change(&self, queue: QueueId) {
        self.wake_waiter(queue);
        self.state.lock().outgoing_queues.insert(queue);
        self.outgoing_available.notify_one();
    }

    pub fn request_catalog_refresh(&self) {
        if let Some(watcher) = self.watcher.get() {
            watcher.notify_catalog_changed();
        }
    }

    /// Requests a catalog refresh on this node and on others.
    pub fn broadcast_catalog_change(&self) {
        self.request_catalog_refresh();
        self.state.lock().has_outgoing_catalog_change = true;
        self.outgoing_available.notify_one();
    }

    /// Waits for changes to send. Queues that do not fit are dropped, and other nodes find them by polling.
    pub async fn take_outgoing_changes(&self) -> OutgoingChanges {
        self.outgoing_available.notified().await;
        let mut state = self.state.lock();
        let queues = state.outgoing_queues.drain().take(MAX_QUEUES_PER_NOTIFICATION).collect();
        OutgoingChanges { queues, has_catalog_change: std::mem::take(&mut state.has_outgoing_catalog_change) }
    }

    /// Wakes the sweeper, unless it will sweep by `due_at` anyway.
    pub fn request_sweep(&self, due_at: Timestamp) {
        let mut state = self.state.lock();
        if due_at < state.next_sweep_at {
            state.next_sweep_at = due_at;
            if let Some(watcher) = self.watcher.get() {
                watcher.notify_due();
            }
        }
    }

    pub fn schedule_rate_limit_end(&self, queue: QueueId, limited_until: Timestamp) {
        self.state.lock().rate_limited_until.insert(queue, limited_until);
        self.request_sweep(limited_until);
    }

    /// The sweep that is starting may miss what is committed from now on, so anything that is due before
    /// `periodic_sweep_at` must request another.
    pub fn begin_sweep(&self, periodic_sweep_at: Timestamp) {
        self.state.lock().next_sweep_at = periodic_sweep_at;
    }

    /// Wakes the waiters on queues whose rate limits have ended, and returns the time of the next sweep.
    pub fn end_sweep(&self, now: Timestamp, latest_sweep_at: Timestamp) -> Timestamp {
        let mut state = self.state.lock();
        let resumed: Vec<_> = state.rate_limited_until.extract_if(|_, limited_until| *limited_until <= now).collect();
        let next_sweep_at = state.rate_limited_until.values().copied().fold(latest_sweep_at, Timestamp::min);
        state.next_sweep_at = next_sweep_at;
        drop(state);
        for (queue, _) in resumed {
            self.wake_waiter(queue);
        }
        next_sweep_at
    }
}

/// Wakes the waiters and the sweeper that a commit at `now` may have given work.
pub fn announce_commit(node: &Node, pushes: &[PushRequest<'_>], settlements: &[SettlementRequest<'_>], now: Timestamp) {
    let mut changed_queues = HashSet::default();
    let mut earliest_due_at = Timestamp::NEVER;
    let queue_cache = node.queue_cache.read();
    for PushRequest { push, .. } in pushes {
        let Some(settings) = queue_cache.get_settings(push.queue) else { continue };
        let ready_at = push.message.deliver.unwrap_or(When::After(settings.delay)).to_timestamp(now);
        if ready_at <= now {
            changed_queues.insert(push.queue);
        } else {
            earliest_due_at = earliest_due_at.min(ready_at);
        }
        earliest_due_at = earliest_due_at.min(get_earliest_removal_time(push, settings, now));
    }
    for SettlementRequest { id, action, .. } in settlements {
        let mut may_unblock_delivery = queue_cache.get_settings(id.queue).is_some_and(has_in_flight_limit);
        match action {
            Action::Release { delay: Duration::ZERO, .. } => may_unblock_delivery = true,
            Action::Release { delay: duration, .. } | Action::SetLease { duration, .. } => {
                earliest_due_at = earliest_due_at.min(now + *duration);
            }
            Action::Delete | Action::Move(_) => {}
        }
        if may_unblock_delivery {
            changed_queues.insert(id.queue);
        }
    }
    drop(queue_cache);
    node.record_changed_rows(1 + settlements.len() as u64 / SETTLEMENTS_PER_ROW);
    for queue in changed_queues {
        node.notifications.broadcast_queue_change(queue);
    }
    node.notifications.request_sweep(earliest_due_at);
}

/// When expiry, retention or overflow may first remove a message because of `push`.
fn get_earliest_removal_time(push: &Push, settings: &QueueSettings, now: Timestamp) -> Timestamp {
    let expires_at = push.message.expire.map(|expire| expire.to_timestamp(now));
    let retained_until = settings.retention.map(|retention| now + retention);
    let overflow_check_at = (settings.overflow == Overflow::DropOldest).then_some(now + OVERFLOW_SWEEP_DELAY);
    [expires_at, retained_until, overflow_check_at].into_iter().flatten().fold(Timestamp::NEVER, Timestamp::min)
}

fn has_in_flight_limit(settings: &QueueSettings) -> bool {
    settings.ordered || settings.max_in_flight.or(settings.max_in_flight_per_group).is_some()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    #[derive(Default)]
    struct SweepRequestCounter(AtomicUsize);

    impl Watcher for SweepRequestCounter {
        fn notify_ready(&self, _: QueueId) {}

        fn notify_due(&self) {
            self.0.fetch_add(1, Relaxed);
        }

        fn notify_catalog_changed(&self) {}
    }

    #[test]
    fn request_sweep_wakes_sweeper_only_if_due_before_periodic_sweep() {
        let notifications = Notifications::default();
        let counter = Arc::new(SweepRequestCounter::default());
        notifications.set_watcher(counter.clone());
        notifications.begin_sweep(Timestamp::from_micros(100));
        for (due_at, expected_count) in
            [(Timestamp::NEVER, 0), (Timestamp::from_micros(200), 0), (Timestamp::from_micros(50), 1)]
        {
            notifications.request_sweep(due_at);
            assert_eq!(counter.0.load(Relaxed), expected_count);
        }
    }
}
