//! A received message, and the operations on its receipt handle.

use std::{
    collections::HashMap,
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant},
};

use aws_sdk_sqs::types::{self, MessageAttributeValue, MessageSystemAttributeName as SystemAttribute};
use siding::{Content, DeliveryState, Key, MessageState, Meta, Result, StoredMessage, Timestamp};

use crate::{Queue, error::build_missing_field_error, header, round_up_to_seconds, send_entry::SendEntry};

/// The SQS limit on the total time that a message is invisible, measured from its receive.
pub const MAX_VISIBILITY_TIMEOUT: Duration = Duration::from_secs(12 * 3600);
/// Subtracted from the remaining visibility time, so that a request is still within the limit when SQS processes it.
const REQUEST_LATENCY_MARGIN: Duration = Duration::from_secs(10);

/// A received message, invisible to other consumers until its visibility timeout expires. It dereferences to a
/// [`StoredMessage`], which provides the headers, group and timestamps, and decodes the body from JSON.
///
/// If it is dropped without being settled, the message is redelivered after the visibility timeout.
#[derive(Clone, Debug)]
pub struct Delivery(Arc<DeliveryInner>);

#[derive(Debug)]
struct DeliveryInner {
    queue: Queue,
    message_id: String,
    receipt_handle: String,
    /// When the receive request was sent, which is no later than the start of the visibility timeout.
    requested_at: Instant,
    message: StoredMessage,
    /// Kept for dead-lettering, because the conversion to headers loses custom data type names.
    original_attributes: Option<HashMap<String, MessageAttributeValue>>,
}

impl Delivery {
    pub(crate) fn new(queue: Queue, received: types::Message, requested_at: Instant) -> Result<Self> {
        let message_id = received.message_id.ok_or_else(|| build_missing_field_error("MessageId"))?;
        let receipt_handle = received.receipt_handle.ok_or_else(|| build_missing_field_error("ReceiptHandle"))?;
        let system_attributes = received.attributes.unwrap_or_default();
        let get_text = |name: SystemAttribute| system_attributes.get(&name).map(String::as_str);
        let get_timestamp = |name| Some(Timestamp::EPOCH + Duration::from_millis(get_text(name)?.parse().ok()?));

        let attributes = received.message_attributes.iter().flatten();
        let mut meta = Meta::default();
        meta.headers = attributes.map(|(name, value)| (name.clone(), header::from_attribute(value))).collect();
        meta.group = get_text(SystemAttribute::MessageGroupId).map(Arc::from);
        meta.key = get_text(SystemAttribute::MessageDeduplicationId).map(|key| Key::Dedupe(key.into()));

        let receive_count: u32 =
            get_text(SystemAttribute::ApproximateReceiveCount).and_then(|count| count.parse().ok()).unwrap_or(1);
        // SQS does not record why a message was redelivered, so every earlier receive counts as a failure.
        let failure_count = receive_count.saturating_sub(1);
        let mut message = StoredMessage::default();
        // Other servers' ids need not parse as a `MessageId`. `Delivery::get_id` returns the original text.
        message.id = message_id.parse().unwrap_or_default();
        message.content = Arc::new(Content::new(received.body.unwrap_or_default().into(), meta));
        message.state = MessageState::InFlight;
        message.enqueued_at = get_timestamp(SystemAttribute::SentTimestamp).unwrap_or_default();
        message.first_delivered_at = get_timestamp(SystemAttribute::ApproximateFirstReceiveTimestamp);
        message.delivery_state = DeliveryState::new(receive_count, failure_count);
        let original_attributes = received.message_attributes;
        let inner = DeliveryInner { queue, message_id, receipt_handle, requested_at, message, original_attributes };
        Ok(Self(Arc::new(inner)))
    }

    /// Returns the message body.
    pub fn body(&self) -> &str {
        self.text().expect("SQS message bodies are UTF-8")
    }

    /// Returns the message id, as [`Pushed::id`](crate::Pushed::id) reported it.
    pub fn get_id(&self) -> &str {
        &self.0.message_id
    }

    /// Returns the receipt handle of this delivery.
    pub fn receipt(&self) -> &str {
        &self.0.receipt_handle
    }

    /// Returns the receive count, including this delivery.
    pub fn get_attempt(&self) -> u32 {
        self.delivery_state.deliveries
    }

    /// Deletes the message from the queue.
    pub async fn delete(&self) -> Result<()> {
        let queue = &self.0.queue;
        queue
            .send_request(|sdk, url| sdk.delete_message().queue_url(url).receipt_handle(self.receipt()).send())
            .await?;
        Ok(())
    }

    /// Makes the message visible again after the client's [deferral](crate::ClientBuilder::deferral).
    pub async fn defer(&self) -> Result<()> {
        self.defer_for(self.0.queue.get_options().deferral).await
    }

    /// Makes the message visible again after `delay`, or 12 hours after its receive if that is sooner. The receipt
    /// handle remains valid until then, so this also extends the time available for processing.
    pub async fn defer_for(&self, delay: Duration) -> Result<()> {
        let request = self.0.queue.send_request(|sdk, url| {
            sdk.change_message_visibility()
                .queue_url(url)
                .receipt_handle(self.receipt())
                .visibility_timeout(self.clamp_visibility_timeout(delay))
                .send()
        });
        request.await?;
        Ok(())
    }

    /// Returns `timeout` in seconds, limited to what remains of [`MAX_VISIBILITY_TIMEOUT`] for this delivery.
    pub(crate) fn clamp_visibility_timeout(&self, timeout: Duration) -> i32 {
        let elapsed = self.0.requested_at.elapsed() + REQUEST_LATENCY_MARGIN;
        round_up_to_seconds(timeout.min(MAX_VISIBILITY_TIMEOUT.saturating_sub(elapsed)))
    }

    /// Builds the entry that an SQS redrive would send: in a FIFO queue, its deduplication id is the message id.
    pub(crate) fn to_dead_letter_entry(&self) -> SendEntry {
        SendEntry {
            body: self.body().to_owned(),
            attributes: self.0.original_attributes.clone(),
            delay_seconds: None,
            group_id: self.get_group().map(str::to_owned),
            deduplication_id: self.0.queue.is_fifo().then(|| self.get_id().to_owned()),
        }
    }
}

impl Deref for Delivery {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.0.message
    }
}
