//! Counts and reads messages without leasing them, and removes waiting messages.

use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};

use super::{Engine, QueueHandle, validated_commit::ValidatedCommit};
use crate::{
    Counts, Error, Header, MessageId, MessageState, Result, StoredMessage,
    limits::{MAX_BATCH_BYTES, MAX_BATCH_MESSAGES},
    store::{Action, Applied, Batch, Browse, Change, Precondition, Scope},
};

/// The number of messages that a filtered search reads per store call. It yields between calls.
const SCAN_BATCH_SIZE: usize = 2000;
/// A page ends after this many messages have been scanned, even if none matched.
const MAX_SCANNED_MESSAGES: u64 = 50_000;
/// A page also ends after this many bytes have been scanned.
const MAX_SCANNED_BYTES: u64 = 8 * MAX_BATCH_BYTES;

/// A request for a page of messages.
#[derive(Clone, Debug)]
pub struct Search {
    /// Only messages in this state.
    pub state: Option<MessageState>,
    /// The previous page's [`next`](Page::next).
    pub after: Option<MessageId>,
    /// The maximum number of messages in the page.
    pub limit: usize,
    /// Only messages that match this filter.
    pub filter: Filter,
}

impl Default for Search {
    fn default() -> Self {
        Self { state: None, after: None, limit: 100, filter: Filter::default() }
    }
}

/// Conditions on a message, all of which must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Filter {
    /// The body, the group, or a header's name or value contains this text.
    pub text: Option<String>,
    /// The last error, or the error or reason of dead-lettering, equals this text.
    pub error: Option<String>,
    /// The message is not a dead letter from any queue other than this one.
    #[serde(skip)]
    pub source: Option<String>,
}

impl Filter {
    /// Selects messages whose body, group, or a header's name or value contains `text`.
    #[must_use]
    pub fn text(mut self, text: impl Into<String>) -> Self {
        self.text = Some(text.into());
        self
    }

    /// Selects messages whose last error, or error or reason of dead-lettering, equals `error`.
    #[must_use]
    pub fn error(mut self, error: impl Into<String>) -> Self {
        self.error = Some(error.into());
        self
    }

    pub(super) fn build_matcher(&self) -> impl Fn(&StoredMessage) -> bool {
        let finder = self.text.as_deref().map(Finder::new);
        move |message| {
            self.source.as_ref().zip(message.death()).is_none_or(|(source, death)| *source == death.queue)
                && self.error.as_deref().is_none_or(|error| message.get_last_error().unwrap_or_default() == error)
                && finder.as_ref().is_none_or(|finder| contains_text(message, finder))
        }
    }
}

fn contains_text(message: &StoredMessage, finder: &Finder<'_>) -> bool {
    let is_match = |bytes: &[u8]| finder.find(bytes).is_some();
    let is_header_match = |value: &Header| match value {
        Header::Text(text) => is_match(text.as_bytes()),
        Header::Bytes(bytes) => is_match(bytes),
        other => is_match(other.to_string().as_bytes()),
    };
    is_match(message.body())
        || message.get_group().is_some_and(|group| is_match(group.as_bytes()))
        || message.get_headers().iter().any(|(name, value)| is_match(name.as_bytes()) || is_header_match(value))
}

/// A page of messages, in push order.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Page {
    /// The messages. A filtered page can be empty even if more pages follow.
    pub messages: Vec<StoredMessage>,
    /// The cursor for the next page, or `None` if this is the last.
    pub next: Option<MessageId>,
    /// The number of messages that were scanned.
    pub scanned: u64,
}

impl Engine {
    /// Counts the messages of each of `queues`. Overdue messages are swept first, so that an expired lease does not
    /// count as in flight.
    pub async fn count_messages(&self, queues: &[QueueHandle]) -> Result<Vec<Counts>> {
        let dead_letter_queue_ids: Vec<_> =
            queues.iter().map(|queue| queue.get_dead_letter_queue().map(|target| target.get_id())).collect();
        // One store call counts the queues, followed by those of their dead-letter queues that exist.
        let ids: Vec<_> =
            queues.iter().map(QueueHandle::get_id).chain(dead_letter_queue_ids.iter().flatten().copied()).collect();
        let mut rows = self.0.store.count_messages(ids.clone()).await?;
        if rows.iter().any(|row| row.has_overdue) {
            let queue_id = if let [queue] = queues { Some(queue.get_id()) } else { None };
            self.sweep_overdue_messages(queue_id).await?;
            rows = self.0.store.count_messages(ids).await?;
        }
        let (queue_rows, dead_letter_rows) = rows.split_at(queues.len());
        let mut dead_letter_totals = dead_letter_rows.iter().map(|row| row.counts.get_total());
        let dead_counts =
            dead_letter_queue_ids.iter().map(|id| id.and_then(|_| dead_letter_totals.next()).unwrap_or(0));
        Ok(queue_rows.iter().zip(dead_counts).map(|(row, dead)| Counts { dead, ..row.counts }).collect())
    }
}

impl QueueHandle {
    /// Counts the queue's messages by state.
    pub async fn count_messages(&self) -> Result<Counts> {
        if self.is_deleted() {
            return Err(self.core.build_missing_error());
        }
        Ok(self.engine.count_messages(std::slice::from_ref(self)).await?[0])
    }

    async fn read_messages(&self, scope: Scope, max_messages: usize) -> Result<Vec<StoredMessage>> {
        self.engine
            .0
            .store
            .browse_messages(Browse { queue: self.get_id(), scope, max_messages, max_bytes: MAX_BATCH_BYTES })
            .await
            .map_err(|error| self.core.add_queue_name(error))
    }

    /// Reads those of `ids` that exist, in ascending order, up to the limits of one batch.
    pub async fn get_messages(&self, ids: impl IntoIterator<Item = MessageId>) -> Result<Vec<StoredMessage>> {
        let mut sequences: Vec<_> =
            ids.into_iter().filter(|id| id.queue == self.get_id()).map(|id| id.sequence).collect();
        sequences.sort_unstable();
        sequences.dedup();
        self.read_messages(Scope::Exactly(sequences), MAX_BATCH_MESSAGES).await
    }

    /// Reads the message `id`, if it exists.
    pub async fn get_message(&self, id: MessageId) -> Result<Option<StoredMessage>> {
        Ok(self.get_messages([id]).await?.pop())
    }

    /// Returns an id that is at least that of every message now in the queue, and below that of every later push. It
    /// need not belong to a message. A bulk operation stops there, so that it excludes messages that arrive while it
    /// runs. `None` implies that the queue is empty.
    pub async fn get_last_message_id(&self) -> Result<Option<MessageId>> {
        let queue = self.get_id();
        let result = self.engine.0.store.get_last_sequence(queue).await;
        let sequence = result.map_err(|error| self.core.add_queue_name(error))?;
        Ok((sequence > 0).then_some(MessageId { queue, sequence }))
    }

    /// Reads a page of messages without leasing them.
    pub async fn browse_messages(&self, search: Search) -> Result<Page> {
        let limit = search.limit.clamp(1, MAX_BATCH_MESSAGES);
        let is_selective = search.filter.text.is_some() || search.filter.error.is_some();
        // One message beyond the limit shows whether there is a next page.
        let read_size = if is_selective { SCAN_BATCH_SIZE } else { limit + 1 };
        let is_match = search.filter.build_matcher();
        let mut page = Page { next: search.after, ..Page::default() };
        let mut page_bytes = 0;
        let mut scanned_bytes = 0;
        while page.scanned < MAX_SCANNED_MESSAGES && scanned_bytes < MAX_SCANNED_BYTES {
            let sequence = page.next.map_or(0, |id| id.sequence);
            let messages = self.read_messages(Scope::After { sequence, state: search.state }, read_size).await?;
            if messages.is_empty() {
                return Ok(Page { next: None, ..page });
            }
            for message in messages {
                if page.messages.len() == limit || page_bytes >= MAX_BATCH_BYTES {
                    return Ok(page);
                }
                page.next = Some(message.id);
                page.scanned += 1;
                scanned_bytes += message.get_size();
                if is_match(&message) {
                    page_bytes += message.get_size();
                    page.messages.push(message);
                }
            }
            tokio::task::yield_now().await;
        }
        Ok(page)
    }

    /// Applies each action if its message is not leased, and returns a result for each.
    pub(super) async fn apply_to_waiting_messages(
        &self,
        actions: impl IntoIterator<Item = (MessageId, Action)>,
    ) -> Result<Vec<Result<()>>> {
        let changes = actions.into_iter().map(|(id, action)| {
            if id.queue != self.get_id() {
                return Err(Error::NoSuchMessage(None));
            }
            Ok(Change::Settle { id, precondition: Precondition::Waiting, action })
        });
        let commit = ValidatedCommit::start_commit(&self.engine, changes);
        Ok(commit.into_results().await?.map(|result| result.map(drop)).collect())
    }

    /// Deletes the message `id` if it is not leased.
    pub async fn cancel_message(&self, id: MessageId) -> Result<()> {
        self.apply_to_waiting_messages([(id, Action::Delete)])
            .await?
            .remove(0)
            .map_err(|error| self.core.add_message_id(error, id))
    }

    /// Deletes the waiting messages, and leased ones if `in_flight`, and clears the dedupe keys. Returns the count.
    pub async fn purge_messages(&self, in_flight: bool) -> Result<u64> {
        let purge = Change::Purge { queue: self.get_id(), in_flight };
        match self
            .engine
            .0
            .store
            .commit_changes(Batch::from_buf([purge]))
            .await?
            .remove(0)
            .map_err(|error| self.core.add_queue_name(error))?
        {
            Applied::Purged(count) => Ok(count),
            other => unreachable!("the store returned {other:?} for a purge"),
        }
    }
}
