//! Reserve requests: builders that send `ReceiveMessage` when they are awaited.

use std::time::{Duration, Instant};

use aws_sdk_sqs::types::MessageSystemAttributeName;
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use siding::Result;

use crate::{Delivery, MAX_BATCH_MESSAGES, Queue, delivery::MAX_VISIBILITY_TIMEOUT, round_up_to_seconds};

/// The SQS limit on `WaitTimeSeconds`.
pub const MAX_LONG_POLL_DURATION: Duration = Duration::from_secs(20);

/// A request for messages. If its future is dropped, any messages that it received are redelivered after their
/// visibility timeout.
#[derive(Debug)]
#[must_use = "nothing is reserved until this is awaited"]
pub struct ReserveMany {
    queue: Queue,
    max_messages: usize,
    wait: Option<Duration>,
    lease: Option<Duration>,
}

impl ReserveMany {
    pub(crate) fn new(queue: Queue, max_messages: usize) -> Self {
        Self { queue, max_messages: max_messages.min(MAX_BATCH_MESSAGES), wait: None, lease: None }
    }

    /// Waits up to `wait` for the first message, overriding the queue's `ReceiveMessageWaitTimeSeconds`. A wait of
    /// more than 20 seconds uses several long polls.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait: Some(wait), ..self }
    }

    /// Sets the visibility timeout to `lease`, overriding the queue's. The maximum is 12 hours.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease.min(MAX_VISIBILITY_TIMEOUT)), ..self }
    }

    async fn receive_once(&self, wait: Option<Duration>) -> Result<Vec<Delivery>> {
        let requested_at = Instant::now();
        let request = self.queue.send_request(|sdk, url| {
            sdk.receive_message()
                .queue_url(url)
                .max_number_of_messages(self.max_messages as i32)
                .set_wait_time_seconds(wait.map(|wait| round_up_to_seconds(wait.min(MAX_LONG_POLL_DURATION))))
                .set_visibility_timeout(self.lease.map(round_up_to_seconds))
                .message_system_attribute_names(MessageSystemAttributeName::All)
                .message_attribute_names("All")
                .send()
        });
        let messages = request.await?.messages.unwrap_or_default();
        messages.into_iter().map(|message| Delivery::new(self.queue.clone(), message, requested_at)).collect()
    }

    /// Repeats long polls until one returns messages or `wait` has elapsed.
    async fn receive_messages(self) -> Result<Vec<Delivery>> {
        if self.max_messages == 0 {
            return Ok(Vec::new());
        }
        let started_at = Instant::now();
        loop {
            let remaining_wait = self.wait.map(|wait| wait.saturating_sub(started_at.elapsed()));
            let is_last_poll = remaining_wait.is_none_or(|wait| wait <= MAX_LONG_POLL_DURATION);
            let deliveries = self.receive_once(remaining_wait).await?;
            if is_last_poll || !deliveries.is_empty() {
                return Ok(deliveries);
            }
        }
    }
}

impl IntoFuture for ReserveMany {
    type Output = Result<Vec<Delivery>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.receive_messages().boxed()
    }
}

/// A request for one message. If its future is dropped, a message that it received is redelivered after its
/// visibility timeout.
#[derive(Debug)]
#[must_use = "nothing is reserved until this is awaited"]
pub struct ReserveOne(pub(crate) ReserveMany);

impl ReserveOne {
    /// Waits up to `wait` for a message, overriding the queue's `ReceiveMessageWaitTimeSeconds`.
    pub fn wait(self, wait: Duration) -> Self {
        Self(self.0.wait(wait))
    }

    /// Sets the visibility timeout to `lease`, overriding the queue's. The maximum is 12 hours.
    pub fn lease(self, lease: Duration) -> Self {
        Self(self.0.lease(lease))
    }
}

impl IntoFuture for ReserveOne {
    type Output = Result<Option<Delivery>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.0.receive_messages().map_ok(|mut deliveries| deliveries.pop()).boxed()
    }
}
