use std::{fmt::Display, ops::Deref, time::Duration};

use super::{Queue, backend::ReceiptHandle};
use crate::{Error, Result, StoredMessage, Verdict};

/// A message under a timed lease. It dereferences to its [`StoredMessage`].
///
/// If it is dropped without being settled, the message is redelivered at lease expiry, which counts as a failure.
/// Settling fails with [`Error::LeaseLost`] once the message has been delivered again.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub(super) queue: Queue,
    pub(super) receipt_handle: ReceiptHandle,
    pub(super) message: StoredMessage,
}

impl Delivery {
    /// Returns the attempt number: the failure count plus 1.
    pub fn get_attempt(&self) -> u32 {
        self.delivery_state.failures.saturating_add(1)
    }

    /// Signed text with which any process can [settle](Queue::settle) this delivery, also after a restart.
    pub fn receipt(&self) -> String {
        self.queue.get_backend().sign_receipt(&self.receipt_handle)
    }

    async fn apply_verdict(&self, verdict: Verdict) -> Result<()> {
        match self.queue.settle_by_handle(self.receipt_handle.clone(), verdict).await {
            Err(Error::NoSuchMessage(_)) => Err(Error::from_missing_message(self.id, self.queue.get_name())),
            result => result,
        }
    }

    /// Deletes the message, after it has been processed.
    pub async fn delete(&self) -> Result<()> {
        self.apply_verdict(Verdict::Delete).await
    }

    /// Releases the message after `delay`, without counting a failure.
    pub async fn defer(&self, delay: Duration) -> Result<()> {
        self.apply_verdict(Verdict::Defer(delay)).await
    }

    /// Extends the lease to at least `duration` from now.
    pub async fn extend(&self, duration: Duration) -> Result<()> {
        self.apply_verdict(Verdict::Extend(duration)).await
    }

    /// Counts a failure with `error`. The message is retried with backoff, or dead-lettered after `max_redeliveries`.
    pub async fn fail(&self, error: impl Display) -> Result<()> {
        self.apply_verdict(Verdict::Fail { error: error.to_string().into(), delay: None }).await
    }

    /// Dead-letters the message with `error`.
    pub async fn reject(&self, error: impl Display) -> Result<()> {
        self.apply_verdict(Verdict::Reject(error.to_string().into())).await
    }
}

impl Deref for Delivery {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.message
    }
}
