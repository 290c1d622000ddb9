//! Moves messages to their dead-letter queue or exchange.

use std::{sync::Arc, time::Duration};

use super::QueueHandle;
use crate::{
    Content, DeadLetterTarget, Death, DeathReason, DeliveryState, Error, Header, Message, MessageId, QueueSettings,
    Result, Route, StoredMessage, Timestamp, When,
    limits::{MAX_DEATHS, MAX_DURATION},
    store::{Action, Batch, Change, Precondition, Push, PushMode, QueueRecord},
};

/// The interval at which a message retries dead-lettering while its dead-letter queue or route is missing.
const MISSING_TARGET_RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// A queue that receives a dead letter.
struct DeadLetterDestination {
    queue: QueueHandle,
    /// The dead letter's `x-delay`, if every route to `queue` passes through a delayed exchange.
    delay: Option<Duration>,
}

/// A message that is about to be dead-lettered.
pub(super) struct PendingDeadLetter {
    /// The index of its result in the batch.
    pub index: usize,
    pub id: MessageId,
    pub precondition: Precondition,
    pub reason: DeathReason,
    pub state: DeliveryState,
}

impl QueueHandle {
    /// Returns the dead-letter queue, if the target is a single queue and it exists.
    pub fn get_dead_letter_queue(&self) -> Option<Self> {
        match &self.core.record.load().settings.dead_letters {
            DeadLetterTarget::Queue { name } => self.engine.get_queue(self.get_app(), name),
            _ => None,
        }
    }

    /// Returns the result for each index, except for messages that no longer exist. `record` has the settings
    /// under which the messages were selected, so that a concurrent update cannot apply in part.
    pub(super) async fn move_to_dead_letter_queue(
        self,
        record: Arc<QueueRecord>,
        mut pending: Vec<PendingDeadLetter>,
    ) -> Result<Vec<(usize, Result<()>)>> {
        if let DeadLetterTarget::Queue { name } = &record.settings.dead_letters
            && self.engine.get_queue(self.get_app(), name).is_none()
        {
            self.engine.refresh_catalog().await?;
        }
        pending.sort_by_key(|letter| letter.id);
        let mut results = Vec::new();
        let mut remaining = pending.as_slice();
        while !remaining.is_empty() {
            // A read can end early at its byte limit, so only the ids up to its last message are in this batch.
            let messages = self.get_messages(remaining.iter().map(|letter| letter.id)).await?;
            let Some(last_message) = messages.last() else { break };
            let (batch, rest) = remaining.split_at(remaining.partition_point(|letter| letter.id <= last_message.id));
            remaining = rest;

            let now = self.engine.now();
            let mut existing_letters = Vec::with_capacity(batch.len());
            let mut changes = Batch::with_capacity(batch.len());
            for letter in batch {
                let Ok(message_index) = messages.binary_search_by_key(&letter.id, |message| message.id) else {
                    continue;
                };
                let pushes = self.build_dead_letter_pushes(&record.settings, letter, &messages[message_index], now);
                changes.push(letter.to_change(pushes));
                existing_letters.push(letter);
            }
            let batch_results = self.engine.0.store.commit_changes(changes).await?;
            for (letter, mut result) in existing_letters.into_iter().zip(batch_results) {
                // The target was deleted after the catalog cache was read, so the message waits for it.
                if matches!(result, Err(Error::NoSuchQueue(_))) {
                    result =
                        self.engine.0.store.commit_changes(Batch::from_buf([letter.to_change(None)])).await?.remove(0);
                }
                results.push((letter.index, result.map(drop)));
            }
        }
        let message_count = results.iter().filter(|(_, result)| result.is_ok()).count();
        if message_count > 0 {
            tracing::debug!(app = self.get_app(), queue = self.get_name(), message_count, "dead-lettered messages");
        }
        Ok(results)
    }

    /// Dead-letters a `message` that this queue refused because it was full.
    pub fn dead_letter_refused_push(&self, message: Message) {
        let Message { content, priority, transient, .. } = message;
        let now = self.engine.now();
        let id = MessageId { queue: self.get_id(), sequence: 0 };
        let refused = StoredMessage {
            id,
            content: content.into(),
            priority,
            transient,
            enqueued_at: now,
            ..StoredMessage::default()
        };
        let pending = PendingDeadLetter {
            index: 0,
            id,
            precondition: Precondition::Any,
            reason: DeathReason::Overflow,
            state: DeliveryState::default(),
        };
        let pushes =
            self.build_dead_letter_pushes(&self.get_record().settings, &pending, &refused, now).unwrap_or_default();
        let reply = self.engine.0.store.commit_changes(pushes.into_iter().map(Change::Push).collect());
        // The publisher has been told that the message was refused, so a failure is only logged.
        let queue = self.clone();
        self.engine.spawn_tracked_task(async move {
            let result = reply.await.and_then(|results| results.into_iter().try_for_each(|result| result.map(drop)));
            if let Err(error) = result {
                tracing::warn!(app = queue.get_app(), queue = queue.get_name(), %error, "cannot dead-letter a refused message");
            }
        });
    }

    /// Builds a push of `message` for each dead-letter target. Returns `None` if the message must wait for one.
    fn build_dead_letter_pushes(
        &self,
        settings: &QueueSettings,
        pending: &PendingDeadLetter,
        message: &StoredMessage,
        now: Timestamp,
    ) -> Option<Vec<Push>> {
        // A dead letter is never transient: its target can be a queue whose messages must survive a restart.
        let mut letter = Message::from(self.add_death_record(pending, message, now)).priority(message.priority);
        let destinations = match &settings.dead_letters {
            DeadLetterTarget::Exchange { name, key } => {
                match self.route_dead_letter(name, key.as_deref(), &mut letter.content) {
                    Some(destinations) => destinations,
                    None if settings.discard_unroutable_dead_letters => Vec::new(),
                    None => return None,
                }
            }
            DeadLetterTarget::Queue { name } => {
                vec![DeadLetterDestination { queue: self.engine.get_queue(self.get_app(), name)?, delay: None }]
            }
            _ => return None,
        };
        let build_push = |DeadLetterDestination { queue, delay }| {
            let mut letter = letter.clone();
            if settings.dead_letters_keep_history {
                letter.delivery_state = Some(Box::new(DeliveryState::new(pending.state.deliveries, 0)));
                // As in SQS, retention runs from the original push, except for an ordered (FIFO) queue.
                let retention = queue.get_record().settings.retention.filter(|_| !settings.ordered);
                letter.expire = retention.map(|retention| When::At(message.enqueued_at + retention));
            }
            letter.deliver = delay.map(When::After);
            // A dead letter cannot be refused, so a delay that would let it expire undelivered is omitted.
            if delay.is_some() && queue.validate_delivery_time(&letter).is_err() {
                letter.deliver = None;
            }
            Push { queue: queue.get_id(), message: letter, mode: PushMode::Forced }
        };
        Some(destinations.into_iter().map(build_push).collect())
    }

    /// Copies the content of `message` with a new first death record, which replaces any for the same queue and reason.
    fn add_death_record(&self, pending: &PendingDeadLetter, message: &StoredMessage, now: Timestamp) -> Content {
        let mut content = Content::clone(message);
        let meta = content.get_meta_mut();
        let earlier =
            meta.deaths.extract_if(.., |death| death.queue == self.get_name() && death.reason == pending.reason).next();
        if meta.deaths.len() >= MAX_DEATHS {
            // The oldest record is kept, because it names the queue where the message started.
            meta.deaths.remove(MAX_DEATHS - 2);
        }
        let error = pending.state.last_error.as_deref().or(message.delivery_state.last_error.as_deref());
        let death = Death {
            queue: self.get_name().to_owned(),
            id: message.id,
            reason: pending.reason,
            error: error.map(str::to_owned),
            deliveries: pending.state.deliveries,
            count: earlier.map_or(1, |earlier| earlier.count.saturating_add(1)),
            enqueued_at: message.enqueued_at,
            first_delivered_at: message.first_delivered_at,
            died_at: now,
            route: meta.route.clone(),
        };
        meta.deaths.insert(0, death);
        content
    }

    /// Returns the queues to which `exchange` routes a dead letter, and records the route in `content`. Returns `None`
    /// if there is no route, and an empty list if every route is a cycle.
    fn route_dead_letter(
        &self,
        exchange: &str,
        key: Option<&str>,
        content: &mut Content,
    ) -> Option<Vec<DeadLetterDestination>> {
        let meta = content.get_meta_mut();
        let keys = match (key, meta.route.take()) {
            (None, Some(route)) => route.keys,
            (key, _) => vec![key.unwrap_or(self.get_name()).to_owned()],
        };
        let mut queues = self.engine.route_message(self.get_app(), exchange, &keys, &meta.headers);
        if queues.is_empty() {
            return None;
        }
        // A cycle without a rejection would never end, so a queue that the message left since then is skipped.
        let deaths_since_rejection = meta.deaths.iter().take_while(|death| death.reason != DeathReason::Rejected);
        queues.retain(|queue| deaths_since_rejection.clone().all(|death| death.queue != queue.get_name()));

        let delay = meta.headers.get("x-delay").and_then(parse_delay_header);
        let undelayed_ids = match delay {
            Some(_) => self.engine.route_without_delay(self.get_app(), exchange, &keys, &meta.headers),
            None => Vec::new(),
        };
        meta.route = Some(Route { exchange: exchange.to_owned(), keys });
        let build_destination = |queue: Self| DeadLetterDestination {
            delay: delay.filter(|_| !undelayed_ids.contains(&queue.get_id())),
            queue,
        };
        Some(queues.into_iter().map(build_destination).collect())
    }
}

/// Parses an `x-delay` header, in milliseconds. An invalid value is no delay, because there is no client to refuse.
fn parse_delay_header(header: &Header) -> Option<Duration> {
    let millis: f64 = header.to_string().parse().ok()?;
    Duration::try_from_secs_f64(millis / 1000.0).ok().filter(|delay| !delay.is_zero() && *delay <= MAX_DURATION)
}

impl PendingDeadLetter {
    /// Replaces the message with `pushes`. With `None`, it stays leased until the sweeper retries.
    fn to_change(&self, pushes: Option<Vec<Push>>) -> Change {
        let action = match pushes {
            Some(pushes) => Action::Move(pushes),
            None => {
                let state = DeliveryState { pending_dead_letter_reason: Some(self.reason), ..self.state.clone() };
                Action::SetLease {
                    duration: MISSING_TARGET_RETRY_INTERVAL,
                    can_shorten: true,
                    delivery_state: Some(state),
                }
            }
        };
        Change::Settle { id: self.id, precondition: self.precondition, action }
    }
}
