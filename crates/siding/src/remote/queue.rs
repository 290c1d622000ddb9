//! The operations on one queue of a server.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use reqwest::{Method, RequestBuilder};
use siding_core::engine::{Reserve, Search};
use tokio::time::Instant;

use super::Client;
use crate::{
    Counts, Error, Message, MessageId, Page, Pushed, QueueSettings, Result, Selection, StoredMessage, Verdict,
    limits::{MAX_BATCH_BYTES, MAX_BATCH_MESSAGES, MAX_DURATION},
    wire::{self, Affected, MessageList, MessageView, NewMessage, QueueView, Seconds, Settlement},
};

/// A long wait is split into polls of this duration, which is below the idle timeout of common proxies.
const MAX_POLL_DURATION: Duration = Duration::from_secs(20);
/// The time that a server has to respond, in addition to the duration of a poll.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
/// The size of the messages in one push request. It leaves a margin for the expansion of JSON escaping.
const MAX_PUSH_REQUEST_BYTES: u64 = MAX_BATCH_BYTES / 4;
/// An estimate of the JSON that a message needs in addition to its content.
const MESSAGE_OVERHEAD_BYTES: u64 = 256;

impl Client {
    /// Returns a handle to a queue, without checking that it exists.
    pub fn get_queue(&self, app: &str, name: &str) -> RemoteQueue {
        RemoteQueue { client: self.clone(), app: app.into(), name: name.into() }
    }

    pub(crate) async fn find_queue(&self, app: &str, name: &str) -> Result<RemoteQueue> {
        let queue = self.get_queue(app, name);
        queue.fetch_view().await.map(|_| queue)
    }

    /// Creates the queue or updates its settings. Only the settings that `change` alters are sent.
    pub(crate) async fn declare_queue(
        &self,
        app: &str,
        name: &str,
        change: impl Fn(&mut QueueSettings),
    ) -> Result<RemoteQueue> {
        let queue = self.get_queue(app, name);
        let old_settings = match queue.fetch_settings().await {
            Err(Error::NoSuchQueue(_)) => QueueSettings::default(),
            result => result?,
        };
        self.send_request(queue.build_request(Method::PUT, &[]).json(&build_patch(&old_settings, change))).await?;
        Ok(queue)
    }
}

fn build_patch(old: &QueueSettings, change: impl Fn(&mut QueueSettings)) -> serde_json::Map<String, serde_json::Value> {
    let mut new = old.clone();
    change(&mut new);
    wire::compute_settings_patch(old, &new)
}

/// Splits `messages` into batches that fit the server's limits. A larger message gets a batch of its own.
fn split_into_batches(messages: impl IntoIterator<Item = Message>) -> Vec<Vec<NewMessage>> {
    let mut batches = Vec::new();
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    for message in messages {
        let message_bytes = message.content.get_size() + MESSAGE_OVERHEAD_BYTES;
        let is_full = batch.len() == MAX_BATCH_MESSAGES || batch_bytes + message_bytes > MAX_PUSH_REQUEST_BYTES;
        if is_full && !batch.is_empty() {
            batches.push(std::mem::take(&mut batch));
            batch_bytes = 0;
        }
        batch.push(NewMessage::from(&message));
        batch_bytes += message_bytes;
    }
    if !batch.is_empty() {
        batches.push(batch);
    }
    batches
}

/// One queue on a server. Its methods mirror those of the engine's `QueueHandle`.
#[derive(Clone)]
pub struct RemoteQueue {
    client: Client,
    app: Arc<str>,
    name: Arc<str>,
}

impl RemoteQueue {
    /// Returns the queue's name.
    pub fn get_name(&self) -> &str {
        &self.name
    }

    /// Returns the name of the queue's app.
    pub fn get_app(&self) -> &str {
        &self.app
    }

    /// Returns the client that the queue belongs to.
    pub fn get_client(&self) -> &Client {
        &self.client
    }

    /// Builds a request for `path` under this queue's URL. It has no timeout, which suits bulk operations.
    pub fn build_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.client.build_request(method, &[&["v1", "apps", &self.app, "queues", &self.name], path].concat())
    }

    fn build_timed_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.build_request(method, path).timeout(RESPONSE_TIMEOUT + MAX_POLL_DURATION)
    }

    /// Reads the queue's counts and settings.
    pub async fn fetch_view(&self) -> Result<QueueView> {
        self.client.fetch_json(self.build_timed_request(Method::GET, &[])).await
    }

    pub(crate) async fn fetch_settings(&self) -> Result<QueueSettings> {
        Ok(self.fetch_view().await?.settings.unwrap_or_default())
    }

    pub(crate) async fn count_messages(&self) -> Result<Counts> {
        Ok(self.fetch_view().await?.counts)
    }

    pub(crate) async fn update_settings(&self, change: impl Fn(&mut QueueSettings)) -> Result<()> {
        let patch = build_patch(&self.fetch_settings().await?, change);
        self.client.send_request(self.build_timed_request(Method::PATCH, &[]).json(&patch)).await.map(drop)
    }

    pub(crate) async fn delete_queue(&self) -> Result<()> {
        self.client.send_request(self.build_timed_request(Method::DELETE, &[])).await.map(drop)
    }

    pub(crate) fn push_message(&self, message: Message) -> BoxFuture<'_, Result<Pushed>> {
        Box::pin(async { self.push_messages([message]).await?.remove(0) })
    }

    /// Pushes `messages` in order, in as many requests as the server's limits require.
    pub async fn push_messages(&self, messages: impl IntoIterator<Item = Message>) -> Result<Vec<Result<Pushed>>> {
        let mut results = Vec::new();
        for messages in split_into_batches(messages) {
            let message_count = messages.len();
            let request = self.build_timed_request(Method::POST, &["messages"]).json(&wire::PushRequest { messages });
            match self.client.send_batch::<wire::PushResponse>(request).await {
                Ok(response) => results.extend(response.into_results()),
                // Earlier batches are stored, so the caller needs a result for each message.
                Err(error) if !results.is_empty() => results.extend(std::iter::repeat_n(Err(error), message_count)),
                Err(error) => return Err(error),
            }
        }
        Ok(results)
    }

    /// Leases messages, and returns each with its signed receipt.
    pub async fn reserve_messages(&self, request: Reserve) -> Result<Vec<(String, StoredMessage)>> {
        let deadline = Instant::now() + request.wait_timeout.min(MAX_DURATION / 4);
        loop {
            let wait = deadline.saturating_duration_since(Instant::now());
            let body = wire::ReserveRequest {
                max: Some(request.max_messages.min(MAX_BATCH_MESSAGES) as u32),
                wait_seconds: Some(Seconds(wait.min(MAX_POLL_DURATION))),
                lease_seconds: request.lease_duration.map(Seconds),
            };
            let list: MessageList =
                self.client.fetch_json(self.build_timed_request(Method::POST, &["reserve"]).json(&body)).await?;
            if !list.messages.is_empty() || wait <= MAX_POLL_DURATION {
                let decode_delivery =
                    |mut view: MessageView| Ok((view.receipt.take().unwrap_or_default(), view.try_into()?));
                return list.messages.into_iter().map(decode_delivery).collect();
            }
        }
    }

    /// Settles deliveries by their receipts, with a result for each.
    pub fn settle_messages<'a, I: Iterator<Item = (String, &'a Verdict)>>(
        &self,
        verdicts: I,
    ) -> BoxFuture<'static, Result<Vec<Result<()>>>> {
        let verdicts: Vec<_> = verdicts.collect();
        let build_settle_request = |batch: &[(String, &Verdict)]| {
            // Consecutive receipts with the same verdict share one settlement.
            let settlements = batch.chunk_by(|(_, first), (_, second)| first == second).map(|chunk| Settlement {
                receipts: chunk.iter().map(|(receipt, _)| receipt.clone()).collect(),
                ..Settlement::from_verdict(chunk[0].1)
            });
            self.build_timed_request(Method::POST, &["settle"])
                .json(&wire::SettleRequest { settlements: settlements.collect() })
        };
        let requests: Vec<_> = verdicts.chunks(MAX_BATCH_MESSAGES).map(build_settle_request).collect();
        let client = self.client.clone();
        Box::pin(async move {
            let mut results = Vec::new();
            for request in requests {
                let problems = client.send_batch::<wire::SettleResponse>(request).await?.problems;
                results
                    .extend(problems.into_iter().map(|problem| problem.map_or(Ok(()), |problem| Err(problem.into()))));
            }
            Ok(results)
        })
    }

    /// Deletes the message `id` if it is not leased.
    pub async fn cancel_message(&self, id: MessageId) -> Result<()> {
        self.client
            .send_request(self.build_timed_request(Method::DELETE, &["messages", &id.to_string()]))
            .await
            .map(drop)
    }

    pub(crate) async fn get_message(&self, id: MessageId) -> Result<Option<StoredMessage>> {
        match self
            .client
            .fetch_json::<MessageView>(self.build_timed_request(Method::GET, &["messages", &id.to_string()]))
            .await
        {
            Err(Error::NoSuchMessage(_)) => Ok(None),
            result => result?.try_into().map(Some),
        }
    }

    async fn fetch_page(&self, collection: &str, search: Search) -> Result<Page> {
        let query = [
            ("state", search.state.map(|state| state.to_string())),
            ("after", search.after.map(|id| id.to_string())),
            ("limit", Some(search.limit.clamp(1, MAX_BATCH_MESSAGES).to_string())),
            ("text", search.filter.text),
            ("error", search.filter.error),
        ];
        let list: MessageList =
            self.client.fetch_json(self.build_timed_request(Method::GET, &[collection]).query(&query)).await?;
        let mut page = Page::default();
        page.messages = list.messages.into_iter().map(TryInto::try_into).collect::<Result<_>>()?;
        page.next = list.next;
        page.scanned = list.scanned;
        Ok(page)
    }

    /// Reads a page of messages without leasing them.
    pub async fn browse_messages(&self, search: Search) -> Result<Page> {
        self.fetch_page("messages", search).await
    }

    /// Reads a page of the queue's dead letters.
    pub async fn browse_dead_letters(&self, search: Search) -> Result<Page> {
        self.fetch_page("dead", search).await
    }

    async fn fetch_affected_count(&self, request: RequestBuilder) -> Result<u64> {
        Ok(self.client.fetch_json::<Affected>(request).await?.count)
    }

    /// Deletes the waiting messages, and leased ones if `in_flight`. Returns their number.
    pub async fn purge_messages(&self, in_flight: bool) -> Result<u64> {
        self.fetch_affected_count(self.build_request(Method::POST, &["purge"]).query(&[("in_flight", in_flight)])).await
    }

    /// Moves dead letters back to the queue, and returns their number.
    pub async fn replay_dead_letters(&self, selection: Selection) -> Result<u64> {
        self.fetch_affected_count(self.build_request(Method::POST, &["dead", "replay"]).json(&selection)).await
    }

    /// Deletes dead letters, and returns their number.
    pub async fn discard_dead_letters(&self, selection: Selection) -> Result<u64> {
        self.fetch_affected_count(self.build_request(Method::POST, &["dead", "discard"]).json(&selection)).await
    }
}
