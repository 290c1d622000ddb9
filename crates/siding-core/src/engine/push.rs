//! Validates and commits pushes.

use std::{
    pin::Pin,
    sync::atomic::Ordering::Relaxed,
    task::{Poll, ready},
};

use super::{Engine, QueueHandle, queue::QueueCore, validated_commit::ValidatedCommit};
use crate::{
    Error, Message, Pushed, QueueSettings, Result, When,
    limits::{MAX_DURATION, MAX_HEADER_BYTES},
    store::{Applied, Batch, Change, Push, PushMode, Reply},
};

pub(super) fn validate_message_size(settings: &QueueSettings, size: u64) -> Result<()> {
    if size > settings.max_message_bytes {
        return Err(Error::TooLarge { size, limit: settings.max_message_bytes });
    }
    Ok(())
}

fn validate_message(settings: &QueueSettings, message: &Message) -> Result<()> {
    validate_message_size(settings, message.content.get_size())?;
    for (parameter, when) in [("delay", message.deliver), ("expiry", message.expire)] {
        if let Some(When::After(duration)) = when
            && duration > MAX_DURATION
        {
            return Err(Error::invalid(format_args!(
                "a message's {parameter} must be at most 100 years, got {duration:?}"
            )));
        }
    }
    let Some(meta) = &message.content.meta else { return Ok(()) };
    // A message with an envelope has passed its own protocol's limit.
    if meta.envelope.is_none() {
        let header_bytes = meta.get_header_bytes();
        if header_bytes > MAX_HEADER_BYTES {
            return Err(Error::invalid(format_args!(
                "headers are {header_bytes} bytes; the limit is {MAX_HEADER_BYTES}, so move large values to the body"
            )));
        }
    }
    meta.validate_meta()
}

impl QueueCore {
    fn to_push_result(&self, result: Result<Applied>) -> Result<Pushed> {
        if matches!(result, Err(Error::Full(_))) {
            self.counters.refused.fetch_add(1, Relaxed);
        }
        match result.map_err(|error| self.add_queue_name(error))? {
            Applied::Pushed(pushed) => Ok(pushed),
            other => unreachable!("the store returned {other:?} for a push"),
        }
    }

    /// Converts the store's `results`, appends them to `push_results` and updates the queue's counters.
    pub fn collect_push_results(
        &self,
        results: impl Iterator<Item = Result<Applied>>,
        push_results: &mut Vec<Result<Pushed>>,
    ) {
        let start_index = push_results.len();
        push_results.extend(results.map(|result| self.to_push_result(result)));
        let stored_count = push_results[start_index..].iter().flatten().filter(|pushed| !pushed.duplicate).count();
        self.counters.pushed.fetch_add(stored_count as u64, Relaxed);
    }
}

impl QueueHandle {
    /// Returns a handle whose pushes succeed even if the message expires before its delay ends, as in Amazon SQS.
    pub fn allow_undeliverable_pushes(self) -> Self {
        Self { allows_undeliverable_pushes: true, ..self }
    }

    pub(super) fn validate_push(&self, message: &Message) -> Result<()> {
        let record = self.core.record.load();
        validate_message(&record.settings, message)?;
        let has_delay = message.deliver.is_some() || !record.settings.delay.is_zero();
        if has_delay && !self.allows_undeliverable_pushes {
            self.validate_delivery_time(message)?;
        }
        Ok(())
    }

    /// Refuses a delayed `message` that would expire before its first delivery. Its expiry and the queue's retention
    /// both run from the push, not from the end of the delay.
    pub fn validate_delivery_time(&self, message: &Message) -> Result<()> {
        let record = self.core.record.load();
        if message.expire.is_none() && record.settings.retention.is_none() {
            return Ok(());
        }
        let now = self.engine.now();
        let to_duration = |when: When| when.to_timestamp(now).duration_since(now);
        let delay = message.deliver.map_or(record.settings.delay, to_duration);
        if delay.is_zero() {
            return Ok(());
        }
        let lifetimes =
            [("its expiry", message.expire.map(to_duration)), ("the queue's retention", record.settings.retention)];
        for (parameter, lifetime) in lifetimes {
            if let Some(lifetime) = lifetime
                && delay >= lifetime
            {
                return Err(Error::invalid(format_args!(
                    "the message would never be delivered from queue {:?}: its delay of {} s must be less than \
                     {parameter} of {} s",
                    self.get_name(),
                    delay.as_secs_f64(),
                    lifetime.as_secs_f64(),
                )));
            }
        }
        Ok(())
    }

    /// Validates `message` as a push does, for a caller that commits it by other means.
    pub fn prepare_push(&self, message: Message) -> Result<Push> {
        self.validate_push(&message)?;
        Ok(Push { queue: self.get_id(), message, mode: PushMode::Checked })
    }

    fn build_push_change(&self, message: Message) -> Result<Change> {
        self.prepare_push(message).map(Change::Push)
    }

    /// Pushes one message. The commit starts before this returns, not when the future is polled.
    pub fn push_message(&self, message: Message) -> impl Future<Output = Result<Pushed>> + Send + use<'_> {
        let mut reply = match self.validate_push(&message) {
            Ok(()) => {
                let push = Push { queue: self.get_id(), message, mode: PushMode::Checked };
                self.engine.0.store.commit_changes(Batch::from_buf([Change::Push(push)]))
            }
            Err(error) => Reply::ready(Err(error)),
        };
        std::future::poll_fn(move |context| {
            // The memory store is always ready, so a loop of pushes would starve the workers on its thread. One push
            // in four consumes cooperative budget, so that the task yields after a batch that is worth waking them for.
            if fastrand::u8(..4) == 0 {
                ready!(tokio::task::coop::poll_proceed(context)).made_progress();
            }
            let mut results = ready!(Pin::new(&mut reply).poll(context))?;
            let result = self.core.to_push_result(results.pop().expect("the store returns a result for every change"));
            let is_stored = result.as_ref().is_ok_and(|pushed| !pushed.duplicate);
            self.core.counters.pushed.fetch_add(is_stored.into(), Relaxed);
            Poll::Ready(result)
        })
    }

    /// Pushes `messages` in one commit, which starts before this returns. A refused message does not affect the others.
    pub fn push_messages<M: IntoIterator<Item = Message>>(
        &self,
        messages: M,
    ) -> impl Future<Output = Result<Vec<Result<Pushed>>>> + Send + use<M> {
        let commit = self.commit_pushes(messages);
        let core = self.core.clone();
        async move {
            let mut push_results = Vec::new();
            core.collect_push_results(commit.into_results().await?, &mut push_results);
            tokio::task::coop::consume_budget().await;
            Ok(push_results)
        }
    }

    fn commit_pushes(&self, messages: impl IntoIterator<Item = Message>) -> ValidatedCommit {
        ValidatedCommit::start_commit(&self.engine, messages.into_iter().map(|message| self.build_push_change(message)))
    }
}

impl Engine {
    /// Pushes `batches` to their queues in one commit, which starts before this returns. The results are in the order
    /// of the messages.
    pub fn push_to_queues(
        &self,
        batches: Vec<(QueueHandle, Vec<Message>)>,
    ) -> impl Future<Output = Result<Vec<Result<Pushed>>>> + Send + use<> {
        let batch_sizes: Vec<_> =
            batches.iter().map(|(queue, messages)| (queue.core.clone(), messages.len())).collect();
        let changes = batches
            .into_iter()
            .flat_map(|(queue, messages)| messages.into_iter().map(move |message| queue.build_push_change(message)));
        let commit = ValidatedCommit::start_commit(self, changes);
        async move {
            let mut results = commit.into_results().await?;
            let mut push_results = Vec::with_capacity(results.len());
            for (core, batch_size) in batch_sizes {
                core.collect_push_results(results.by_ref().take(batch_size), &mut push_results);
            }
            Ok(push_results)
        }
    }
}
