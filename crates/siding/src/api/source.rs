use std::time::Duration;

use futures_util::future::BoxFuture;
use siding_core::{
    LeaseKind,
    engine::{ConsumerGuard, QueueHandle, Reserve},
};

use super::backend::{QueueBackend, ReceiptHandle, dispatch};
#[cfg(feature = "metrics")]
use crate::middleware::Metrics;
use crate::{
    Backoff, Error, Result, StoredMessage,
    worker::{Source, Verdicts},
};

/// A server cannot detect the exit of this process, so remote leases are timed. They are short, so that the messages
/// of a crashed worker are redelivered soon.
const REMOTE_LEASE_DURATION: Duration = Duration::from_secs(15);

/// A [`Queue`](super::Queue) as the source of a worker's messages.
pub struct QueueSource {
    backend: QueueBackend,
    _consumer_guard: Option<ConsumerGuard>,
}

impl QueueSource {
    pub(super) fn new(backend: QueueBackend) -> Self {
        Self { _consumer_guard: backend.as_local().map(QueueHandle::register_consumer), backend }
    }
}

impl Source for QueueSource {
    type Lease = ReceiptHandle;

    fn get_queue_name(&self) -> &str {
        dispatch!(&self.backend, queue => queue.get_name())
    }

    fn reserve_messages(&self, max: usize) -> impl Future<Output = Result<Vec<(ReceiptHandle, StoredMessage)>>> + Send {
        self.backend.reserve_messages(Reserve {
            lease_duration: self.get_lease_duration(),
            ..Reserve::with_process_lease(max, LeaseKind::Worker)
        })
    }

    fn settle_messages(
        &self,
        verdicts: Verdicts<ReceiptHandle>,
    ) -> impl Future<Output = Verdicts<ReceiptHandle>> + Send + use<> {
        let settlement = self.backend.settle_messages(&verdicts);
        async move {
            match settlement.await {
                // An error for a single message means that it is gone or is no longer under this lease.
                Ok(results) => {
                    let lost_count = results.iter().filter(|result| matches!(result, Err(Error::LeaseLost))).count();
                    if lost_count > 0 {
                        tracing::warn!(lost_count, "a worker lost leases, so these messages were delivered again");
                    }
                    Vec::new()
                }
                Err(error) if error.is_retryable() => verdicts,
                Err(error) => {
                    tracing::debug!(%error, message_count = verdicts.len(), "abandoning a settlement");
                    Vec::new()
                }
            }
        }
    }

    fn get_lease_duration(&self) -> Option<Duration> {
        self.backend.as_local().is_none().then_some(REMOTE_LEASE_DURATION)
    }

    fn get_backoff(&self) -> BoxFuture<'static, Option<Backoff>> {
        let backend = self.backend.clone();
        Box::pin(async move {
            if let Some(queue) = backend.as_local() {
                return Some(queue.get_record().settings.backoff);
            }
            match backend.fetch_settings().await {
                Ok(settings) => Some(settings.backoff),
                Err(error) => {
                    tracing::warn!(%error, "failed to read the queue's backoff");
                    None
                }
            }
        })
    }

    #[cfg(feature = "metrics")]
    fn get_metrics(&self) -> Metrics {
        match self.backend.as_local() {
            Some(queue) => queue.get_handler_durations().into(),
            None => Metrics::new(),
        }
    }
}
