use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{Engine, counters::Counters};
use crate::{
    Error, QueueId, Receipt, Result,
    model::ReceiptKey,
    store::{DocumentKey, Lifetime, QueueRecord},
};

/// The in-process state of one queue, shared by its handles.
pub(super) struct QueueCore {
    pub id: QueueId,
    pub key: DocumentKey,
    pub lifetime: Lifetime,
    pub record: ArcSwap<QueueRecord>,
    /// Wakes one waiting reserve, which wakes the next if messages remain.
    pub ready: Notify,
    pub deleted: CancellationToken,
    pub counters: Counters,
    /// The longest timed lease or extension that this process has granted, for the clock monitor.
    longest_lease_seconds: AtomicU64,
    /// Created by the first worker, so that a queue without workers exports no histogram.
    #[cfg(feature = "metrics")]
    pub handler_durations: std::sync::OnceLock<prometheus_client::metrics::histogram::Histogram>,
}

impl QueueCore {
    pub fn new(key: &DocumentKey, record: Arc<QueueRecord>, lifetime: Lifetime) -> Self {
        Self {
            id: record.id,
            key: key.clone(),
            lifetime,
            record: ArcSwap::new(record),
            ready: Notify::new(),
            deleted: CancellationToken::new(),
            counters: Counters::default(),
            longest_lease_seconds: AtomicU64::new(0),
            #[cfg(feature = "metrics")]
            handler_durations: std::sync::OnceLock::new(),
        }
    }

    /// Call it before the commit that grants or extends a timed lease by `duration`.
    pub fn record_lease_duration(&self, duration: Duration) {
        let seconds = duration.as_secs() + 1;
        // The load avoids a write to a shared cache line on every reserve.
        if self.longest_lease_seconds.load(Relaxed) < seconds {
            self.longest_lease_seconds.fetch_max(seconds, Relaxed);
        }
    }

    pub fn get_longest_lease(&self) -> Duration {
        Duration::from_secs(self.longest_lease_seconds.load(Relaxed))
    }

    pub fn build_missing_error(&self) -> Error {
        Error::from_missing_queue(&self.key.app, &self.key.name)
    }

    /// Adds the queue's name to an error from the store, which knows only ids.
    #[cold]
    pub fn add_queue_name(&self, error: Error) -> Error {
        match error {
            Error::NoSuchQueue(None) => self.build_missing_error(),
            other => other,
        }
    }

    /// Adds `id` to an error from a change to that message.
    #[cold]
    pub fn add_message_id(&self, error: Error, id: crate::MessageId) -> Error {
        match error {
            Error::NoSuchMessage(None) => Error::from_missing_message(id, &self.key.name),
            other => other,
        }
    }

    pub fn update_record(&self, record: Arc<QueueRecord>) {
        self.record.store(record);
        // The change may have resumed the queue or raised a limit.
        self.ready.notify_one();
    }
}

/// One queue of an [`Engine`]. It is bound to the queue's id, so it does not follow the name to a recreated queue.
#[derive(Clone)]
pub struct QueueHandle {
    pub(super) engine: Engine,
    pub(super) core: Arc<QueueCore>,
    /// See [`allow_undeliverable_pushes`](Self::allow_undeliverable_pushes).
    pub(super) allows_undeliverable_pushes: bool,
}

impl QueueHandle {
    /// Returns the engine that the queue belongs to.
    pub fn get_engine(&self) -> &Engine {
        &self.engine
    }

    /// Returns the queue's id.
    pub fn get_id(&self) -> QueueId {
        self.core.id
    }

    /// Returns the name of the queue's app.
    pub fn get_app(&self) -> &str {
        &self.core.key.app
    }

    /// Returns the queue's name.
    pub fn get_name(&self) -> &str {
        &self.core.key.name
    }

    /// Returns the lifetime of the queue's catalog document.
    pub fn get_lifetime(&self) -> Lifetime {
        self.core.lifetime
    }

    /// Returns the queue's settings and timestamps from the catalog cache.
    pub fn get_record(&self) -> Arc<QueueRecord> {
        self.core.record.load_full()
    }

    /// Whether the queue has been deleted.
    pub fn is_deleted(&self) -> bool {
        self.core.deleted.is_cancelled()
    }

    /// Waits until the queue is deleted.
    pub async fn wait_until_deleted(&self) {
        self.core.deleted.cancelled().await;
    }

    /// Counts a consumer in [`Activity::consumers`](super::Activity::consumers) while the guard lives.
    pub fn register_consumer(&self) -> ConsumerGuard {
        self.core.counters.consumers.fetch_add(1, Relaxed);
        ConsumerGuard(self.core.clone())
    }

    fn get_receipt_key(&self) -> &ReceiptKey {
        self.engine.0.receipt_key.get().expect("Engine::start loads the receipt key")
    }

    /// Encodes `receipt` as signed text, which any node accepts, also after a restart.
    pub fn sign_receipt(&self, receipt: &Receipt) -> String {
        self.get_receipt_key().sign_receipt(receipt)
    }

    /// Decodes a signed receipt. Fails with [`Error::InvalidReceipt`] if `text` was not issued for this queue.
    pub fn verify_receipt(&self, text: &str) -> Result<Receipt> {
        let receipt = self.get_receipt_key().verify_receipt(text)?;
        if receipt.id.queue != self.get_id() {
            return Err(Error::InvalidReceipt);
        }
        Ok(receipt)
    }
}

impl fmt::Debug for QueueHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueueHandle").field("app", &self.get_app()).field("name", &self.get_name()).finish()
    }
}

/// Counts one consumer of a queue while it lives.
pub struct ConsumerGuard(Arc<QueueCore>);

impl Drop for ConsumerGuard {
    fn drop(&mut self) {
        self.0.counters.consumers.fetch_sub(1, Relaxed);
    }
}
