//! The handle to one queue: URL lookup and caching, and the operations on the queue.

use std::{collections::HashMap, fmt, sync::Arc};

use aws_sdk_sqs::{
    error::{ProvideErrorMetadata, SdkError},
    types::QueueAttributeName,
};
use serde::Serialize;
use siding::{Error, Message, Result, worker::WorkerBuilder};
use tokio::sync::Mutex;

use crate::{
    Pushed, QueueSource, ReserveMany, ReserveOne,
    client::ClientOptions,
    error::{build_missing_field_error, convert_sdk_error},
    push_all,
    send_entry::{QueueType, SendEntry},
};

/// A handle to one SQS queue. It is cheap to clone, and safe to use from concurrent tasks.
#[derive(Clone)]
pub struct Queue(Arc<QueueInner>);

struct QueueInner {
    sdk: aws_sdk_sqs::Client,
    options: ClientOptions,
    name: String,
    /// Set if the queue may belong to an account other than the caller's.
    owner_account_id: Option<String>,
    /// The lock is held during a lookup, so that concurrent tasks share one request.
    cached_url: Mutex<Option<String>>,
    cached_type: Mutex<Option<QueueType>>,
}

impl Queue {
    pub(crate) fn new(
        sdk: aws_sdk_sqs::Client,
        options: ClientOptions,
        name: &str,
        owner_account_id: Option<&str>,
    ) -> Self {
        Self(Arc::new(QueueInner {
            sdk,
            options,
            name: name.to_owned(),
            owner_account_id: owner_account_id.map(str::to_owned),
            cached_url: Mutex::default(),
            cached_type: Mutex::default(),
        }))
    }

    /// Returns a handle to the queue `arn:aws:sqs:REGION:ACCOUNT:NAME`. The handle never creates that queue.
    pub(crate) fn open_queue_by_arn(&self, arn: &str) -> Self {
        let mut fields_from_end = arn.rsplit(':');
        let name = fields_from_end.next().unwrap_or_default();
        let owner_account_id = fields_from_end.next();
        let options = ClientOptions { create_queues: false, ..self.get_options() };
        Self::new(self.0.sdk.clone(), options, name, owner_account_id)
    }

    pub(crate) fn get_options(&self) -> ClientOptions {
        self.0.options
    }

    pub(crate) fn is_fifo(&self) -> bool {
        self.get_name().ends_with(".fifo")
    }

    /// Returns the queue name.
    pub fn get_name(&self) -> &str {
        &self.0.name
    }

    /// Returns the queue URL. It is cached until a request reports that the queue does not exist.
    pub async fn fetch_url(&self) -> Result<String> {
        let mut cached_url = self.0.cached_url.lock().await;
        if cached_url.is_none() {
            *cached_url = self.find_or_create_queue().await?;
        }
        cached_url.clone().ok_or_else(|| build_missing_field_error("QueueUrl"))
    }

    /// Returns the `QueueUrl` of the response. `GetQueueUrl` is tried first, so that a caller whose queues exist does
    /// not need the `sqs:CreateQueue` permission.
    async fn find_or_create_queue(&self) -> Result<Option<String>> {
        let QueueInner { sdk, name, owner_account_id, options, .. } = &*self.0;
        let lookup = sdk.get_queue_url().queue_name(name).set_queue_owner_aws_account_id(owner_account_id.clone());
        match lookup.send().await.map_err(convert_sdk_error) {
            Ok(response) => Ok(response.queue_url),
            Err(Error::NoSuchQueue(_)) if options.create_queues => {
                let mut request = sdk.create_queue().queue_name(name);
                if self.is_fifo() {
                    request = request.attributes(QueueAttributeName::FifoQueue, "true");
                }
                let response = request.send().await.map_err(convert_sdk_error)?;
                Ok(response.queue_url)
            }
            Err(error) => Err(error),
        }
    }

    /// Calls `send` with the SDK client and the queue URL, and converts its error.
    pub(crate) async fn send_request<T, E, ResponseFuture>(
        &self,
        send: impl FnOnce(&aws_sdk_sqs::Client, String) -> ResponseFuture,
    ) -> Result<T>
    where
        ResponseFuture: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        // The SDK's futures are many kilobytes each. Boxing keeps that size out of every caller's future.
        let url = Box::pin(self.fetch_url()).await?;
        let result = Box::pin(send(&self.0.sdk, url)).await.map_err(convert_sdk_error);
        if matches!(result, Err(Error::NoSuchQueue(_))) {
            self.invalidate_queue_url().await;
        }
        result
    }

    /// Also invalidates the cached type, because a recreated queue can have different attributes.
    async fn invalidate_queue_url(&self) {
        *self.0.cached_url.lock().await = None;
        *self.0.cached_type.lock().await = None;
    }

    pub(crate) async fn fetch_raw_attributes(
        &self,
        name: QueueAttributeName,
    ) -> Result<HashMap<QueueAttributeName, String>> {
        let response = self
            .send_request(|sdk, url| sdk.get_queue_attributes().queue_url(url).attribute_names(name).send())
            .await?;
        Ok(response.attributes.unwrap_or_default())
    }

    async fn get_queue_type(&self) -> Result<QueueType> {
        const ATTRIBUTE_NAME: QueueAttributeName = QueueAttributeName::ContentBasedDeduplication;
        if !self.is_fifo() {
            return Ok(QueueType::Standard);
        }
        if let Some(queue_type) = *self.0.cached_type.lock().await {
            return Ok(queue_type);
        }
        // The lock is not held during the request, because a failed request locks it to invalidate the cache.
        let attributes = self.fetch_raw_attributes(ATTRIBUTE_NAME).await?;
        let has_content_deduplication = attributes.get(&ATTRIBUTE_NAME).is_some_and(|value| value == "true");
        let queue_type = QueueType::Fifo { has_content_deduplication };
        *self.0.cached_type.lock().await = Some(queue_type);
        Ok(queue_type)
    }

    /// Pushes a message. The [crate documentation](crate) lists how each message field maps to SQS.
    pub async fn push(&self, message: impl Into<Message>) -> Result<Pushed> {
        let message = siding::internal::trace::inject_context(message.into());
        let queue_type = self.get_queue_type().await?;
        let entry = SendEntry::new(&message, queue_type)?;
        self.send_entry(entry).await
    }

    pub(crate) async fn send_entry(&self, entry: SendEntry) -> Result<Pushed> {
        let response =
            self.send_request(|sdk, url| entry.into_request(sdk.send_message()).queue_url(url).send()).await?;
        let id = response.message_id.ok_or_else(|| build_missing_field_error("MessageId"))?;
        Ok(Pushed { id, sequence_number: response.sequence_number })
    }

    /// Pushes a message whose body is `value` serialized as JSON.
    pub async fn push_json(&self, value: &(impl Serialize + Sync + ?Sized)) -> Result<Pushed> {
        self.push(Message::json(value)?).await
    }

    /// Pushes any number of messages in concurrent batch requests, and returns a result for each in input order.
    ///
    /// An entry that fails with a retryable error is retried, and an invalid entry does not affect the others. In a
    /// FIFO queue, the stored messages of a group are always in order, so a failed entry is not retried after a later
    /// entry of its group was stored. If SQS remains unreachable, the unsent messages fail with the same error.
    pub async fn push_all(
        &self,
        messages: impl IntoIterator<Item = impl Into<Message>>,
    ) -> Result<Vec<Result<Pushed>>> {
        // A failed lookup fails the whole call, rather than each entry.
        self.fetch_url().await?;
        let queue_type = self.get_queue_type().await?;
        let entries = messages
            .into_iter()
            .map(|message| SendEntry::new(&siding::internal::trace::inject_context(message.into()), queue_type))
            .collect();
        Ok(push_all::send_entries(self, entries).await)
    }

    /// Reserves the next message, if there is one. Optionally set `wait` or `lease`, then await the request.
    pub fn reserve(&self) -> ReserveOne {
        ReserveOne(self.reserve_many(1))
    }

    /// Reserves up to `max_messages` messages; SQS returns at most 10. Optionally set `wait` or `lease`, then await
    /// the request.
    pub fn reserve_many(&self, max_messages: usize) -> ReserveMany {
        ReserveMany::new(self.clone(), max_messages)
    }

    /// Builds a worker with the handlers and middleware of [`siding::worker`]. It uses long polling, deletes in
    /// batches, and extends a message's visibility timeout while its handler runs, up to the SQS limit of 12 hours.
    ///
    /// | Handler outcome | Effect on the message |
    /// | --- | --- |
    /// | Success | Deleted |
    /// | Failure | Redelivered after a backoff, until the queue's redrive policy moves it |
    /// | Defer | Redelivered after the delay. SQS counts that, so its [`Attempt`](crate::Attempt) increases. |
    /// | Reject | Moved to the redrive policy's dead-letter queue. Without a policy, handled as a failure. |
    ///
    /// In a FIFO queue, the messages of each group are handled one at a time, in order.
    pub fn worker<H>(&self, handler: H) -> WorkerBuilder<QueueSource, H> {
        WorkerBuilder::new(QueueSource::new(self.clone()), handler)
    }

    /// Deletes all messages, including those in flight.
    pub async fn purge(&self) -> Result<()> {
        self.send_request(|sdk, url| sdk.purge_queue().queue_url(url).send()).await?;
        Ok(())
    }

    /// Deletes the queue and its messages.
    pub async fn delete(&self) -> Result<()> {
        self.send_request(|sdk, url| sdk.delete_queue().queue_url(url).send()).await?;
        self.invalidate_queue_url().await;
        Ok(())
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Queue").field(&self.get_name()).finish()
    }
}
