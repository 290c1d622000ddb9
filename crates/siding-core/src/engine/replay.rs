//! Lists, replays and discards dead letters.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Filter, Page, QueueHandle, Search, push::validate_message_size};
use crate::{
    Content, Error, Limit, Message, MessageId, Meta, Result, StoredMessage,
    store::{Action, Push, PushMode},
};

/// The maximum number of dead letters that one commit replays or discards.
const REPLAY_BATCH_SIZE: usize = 2000;

/// Selects some of a queue's dead letters.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum Selection {
    /// The messages with these ids in the dead-letter queue.
    Ids(Vec<MessageId>),
    /// The messages that match a filter when the operation starts. The empty filter matches all.
    Matching(Filter),
}

#[derive(Clone, Copy)]
enum BulkAction {
    Replay,
    Discard,
}

/// One replay or discard, which can span many commits.
struct BulkOperation<'a> {
    source_queue: &'a QueueHandle,
    dead_letter_queue: QueueHandle,
    action: BulkAction,
    changed_count: u64,
}

impl BulkOperation<'_> {
    async fn apply_to_ids(&mut self, mut ids: Vec<MessageId>) -> Result<()> {
        ids.sort_unstable();
        let source_filter = Filter { source: Some(self.source_queue.get_name().to_owned()), ..Filter::default() };
        let mut remaining_ids = ids.as_slice();
        while !remaining_ids.is_empty() {
            let requested_ids = &remaining_ids[..remaining_ids.len().min(REPLAY_BATCH_SIZE)];
            let mut letters = self.dead_letter_queue.get_messages(requested_ids.iter().copied()).await?;
            // A read can end early at its byte limit, so only the ids up to its last message are finished.
            let last_id = letters.last().map_or(requested_ids[requested_ids.len() - 1], |letter| letter.id);
            remaining_ids = &remaining_ids[remaining_ids.partition_point(|id| *id <= last_id)..];
            letters.retain(source_filter.build_matcher());
            self.apply_to_batch(&letters).await?;
        }
        Ok(())
    }

    async fn apply_to_matching(&mut self, filter: Filter) -> Result<()> {
        // A replayed message can be dead-lettered again during the operation. It then has a higher id than this.
        let Some(last_id) = self.dead_letter_queue.get_last_message_id().await? else { return Ok(()) };
        let filter = Filter { source: Some(self.source_queue.get_name().to_owned()), ..filter };
        let mut search = Search { filter, limit: REPLAY_BATCH_SIZE, ..Search::default() };
        loop {
            let mut page = self.dead_letter_queue.browse_messages(search.clone()).await?;
            page.messages.retain(|letter| letter.id <= last_id);
            self.apply_to_batch(&page.messages).await?;
            match page.next {
                Some(next_id) if next_id < last_id => search.after = Some(next_id),
                _ => return Ok(()),
            }
        }
    }

    async fn apply_to_batch(&mut self, letters: &[StoredMessage]) -> Result<()> {
        match self.action {
            BulkAction::Discard => {
                let deletions: Vec<_> = letters.iter().map(|letter| (letter.id, Action::Delete)).collect();
                let results = self.dead_letter_queue.apply_to_waiting_messages(deletions).await?;
                count_changes(results, &mut self.changed_count)
            }
            BulkAction::Replay => {
                self.dead_letter_queue.move_messages(letters, self.source_queue, &mut self.changed_count).await
            }
        }
    }
}

/// Adds the successes to `changed_count`, and returns the first error that must stop the operation.
fn count_changes(results: Vec<Result<()>>, changed_count: &mut u64) -> Result<()> {
    *changed_count += results.iter().filter(|result| result.is_ok()).count() as u64;
    results.into_iter().try_for_each(|result| match result {
        // Another client has reserved or removed that dead letter since it was read.
        Err(Error::InFlight | Error::NoSuchMessage(_)) => Ok(()),
        other => other,
    })
}

/// A queue's remaining capacity. A move bypasses the store's limits, so a replay checks them here.
struct ReplayCapacity {
    message_count: u64,
    bytes: u64,
    quota_bytes: u64,
    /// Whether removing a dead letter frees bytes of the same quota.
    shares_quota: bool,
}

impl ReplayCapacity {
    async fn measure_queue(queue: &QueueHandle, dead_letter_queue: &QueueHandle) -> Result<Self> {
        let settings = &queue.get_record().settings;
        let mut capacity =
            Self { message_count: u64::MAX, bytes: u64::MAX, quota_bytes: u64::MAX, shares_quota: false };
        if settings.max_messages.is_some() || settings.max_bytes.is_some() {
            let counts = queue.count_messages().await?;
            let exempt_count = if settings.limits_count_in_flight { 0 } else { counts.in_flight };
            capacity.message_count =
                settings.max_messages.unwrap_or(u64::MAX).saturating_sub(counts.get_total() - exempt_count);
            capacity.bytes = settings.max_bytes.unwrap_or(u64::MAX).saturating_sub(counts.bytes);
        }
        if let Some(quota) = &settings.quota
            && let Some(max_bytes) = quota.max_bytes
        {
            let has_quota = |other: &QueueHandle| {
                other.get_record().settings.quota.as_ref().is_some_and(|other_quota| other_quota.name == quota.name)
            };
            let mut quota_queues = queue.engine.list_queues(Some(queue.get_app()));
            quota_queues.retain(has_quota);
            let used_bytes: u64 =
                queue.engine.count_messages(&quota_queues).await?.iter().map(|counts| counts.bytes).sum();
            capacity.quota_bytes = max_bytes.saturating_sub(used_bytes);
            capacity.shares_quota = has_quota(dead_letter_queue);
        }
        Ok(capacity)
    }

    /// Accounts for a dead letter of `old_size` bytes that is replayed as a message of `new_size` bytes.
    fn admit_message(&mut self, old_size: u64, new_size: u64) -> Result<()> {
        let quota_growth = if self.shares_quota { new_size.saturating_sub(old_size) } else { new_size };
        self.message_count = self.message_count.checked_sub(1).ok_or(Error::Full(Limit::Messages))?;
        self.bytes = self.bytes.checked_sub(new_size).ok_or(Error::Full(Limit::Bytes))?;
        self.quota_bytes = self.quota_bytes.checked_sub(quota_growth).ok_or(Error::Full(Limit::Quota))?;
        Ok(())
    }
}

impl QueueHandle {
    /// Moves `messages` from this queue to `destination` in one commit, and adds their number to `moved_count`, also
    /// after an error. It stops at the first message that exceeds a limit of `destination`, and skips those that are
    /// leased or deleted.
    pub async fn move_messages(
        &self,
        messages: &[StoredMessage],
        destination: &Self,
        moved_count: &mut u64,
    ) -> Result<()> {
        let record = destination.get_record();
        let mut capacity = ReplayCapacity::measure_queue(destination, self).await?;
        let mut moves = Vec::with_capacity(messages.len());
        let admission = messages.iter().try_for_each(|message| {
            let size = message.get_size();
            let push = destination.build_replay_push(message);
            validate_message_size(&record.settings, size)?;
            destination.validate_delivery_time(&push.message)?;
            capacity.admit_message(size, size)?;
            moves.push((message.id, Action::Move(vec![push])));
            Ok(())
        });
        count_changes(self.apply_to_waiting_messages(moves).await?, moved_count)?;
        admission
    }

    /// Reads a page of this queue's dead letters.
    pub async fn browse_dead_letters(&self, mut search: Search) -> Result<Page> {
        search.filter.source = Some(self.get_name().to_owned());
        match self.get_dead_letter_queue() {
            Some(dead_letter_queue) => dead_letter_queue.browse_messages(search).await,
            None => Ok(Page::default()),
        }
    }

    /// Moves dead letters back to this queue with their counters reset, and returns their number. If it stops after
    /// moving some, the error is [`Error::Partial`].
    pub async fn replay_dead_letters(&self, selection: Selection) -> Result<u64> {
        self.run_bulk_operation(selection, BulkAction::Replay).await
    }

    /// Deletes dead letters, and returns their number. If it stops after deleting some, the error is
    /// [`Error::Partial`].
    pub async fn discard_dead_letters(&self, selection: Selection) -> Result<u64> {
        self.run_bulk_operation(selection, BulkAction::Discard).await
    }

    async fn run_bulk_operation(&self, selection: Selection, action: BulkAction) -> Result<u64> {
        let Some(dead_letter_queue) = self.get_dead_letter_queue() else { return Ok(0) };
        let mut operation = BulkOperation { source_queue: self, dead_letter_queue, action, changed_count: 0 };
        let result = match selection {
            Selection::Ids(ids) => operation.apply_to_ids(ids).await,
            Selection::Matching(filter) => operation.apply_to_matching(filter).await,
        };
        result.map_err(|error| error.with_partial_count(operation.changed_count))?;
        Ok(operation.changed_count)
    }

    /// Moves the dead letter `id` back to this queue, with `body` in place of its own.
    pub async fn replay_with_body(&self, id: MessageId, body: Bytes) -> Result<()> {
        let dead_letter_queue =
            self.get_dead_letter_queue().ok_or_else(|| Error::from_missing_dead_letter(id, self.get_name()))?;
        let letter = dead_letter_queue.get_message(id).await?;
        let letter = letter.filter(|letter| letter.death().is_none_or(|death| death.queue == self.get_name()));
        let letter = letter.ok_or_else(|| Error::from_missing_dead_letter(id, self.get_name()))?;

        let mut push = self.build_replay_push(&letter);
        push.message.content.body = body;
        self.validate_push(&push.message)?;
        let mut capacity = ReplayCapacity::measure_queue(self, &dead_letter_queue).await?;
        capacity.admit_message(letter.get_size(), push.message.content.get_size())?;
        dead_letter_queue.apply_to_waiting_messages([(id, Action::Move(vec![push]))]).await?.remove(0)
    }

    /// Builds the push that returns `letter` to this queue, with its original route and no death records.
    fn build_replay_push(&self, letter: &StoredMessage) -> Push {
        let mut content = Content::clone(letter);
        if let Some(death) = letter.death() {
            let meta = content.get_meta_mut();
            meta.route = death.route.clone();
            meta.deaths.clear();
        }
        content.meta.take_if(|meta| **meta == Meta::default());
        Push { queue: self.get_id(), message: Message::from(content).priority(letter.priority), mode: PushMode::Forced }
    }
}
