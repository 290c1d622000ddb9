use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, Either};
use serde::Serialize;
use siding_core::{
    engine::Reserve,
    schedule::{Plan, Schedule, Timing},
};

use super::{
    BrowseRequest, DeadLetters, ReserveMany, ReserveOne,
    backend::{QueueBackend, ReceiptHandle, dispatch},
    source::QueueSource,
};
use crate::{
    Counts, Message, MessageId, Pushed, QueueSettings, Result, StoredMessage, Verdict, trace,
    worker::{Supervisor, WorkerBuilder},
};

/// A queue. Clones are cheap, and any number of tasks can use it concurrently: overlapping calls share a commit.
#[derive(Clone)]
pub struct Queue(Arc<QueueState>);

struct QueueState {
    backend: QueueBackend,
    workers: Supervisor,
}

impl Queue {
    pub(super) fn new(backend: QueueBackend, workers: Supervisor) -> Self {
        Self(Arc::new(QueueState { backend, workers }))
    }

    #[inline]
    pub(crate) fn get_backend(&self) -> &QueueBackend {
        &self.0.backend
    }

    /// Returns the queue's name.
    pub fn get_name(&self) -> &str {
        dispatch!(self.get_backend(), queue => queue.get_name())
    }

    /// Pushes `message`. When this returns `Ok`, the message is durable.
    ///
    /// If the future is dropped, the message may still be stored.
    pub fn push<M: Into<Message>>(&self, message: M) -> impl Future<Output = Result<Pushed>> + Send + use<'_, M> {
        let message = trace::inject_context(message.into());
        match self.get_backend() {
            QueueBackend::Local(queue) => Either::<_, BoxFuture<'_, _>>::Left(queue.push_message(message)),
            #[cfg(feature = "remote")]
            QueueBackend::Remote(queue) => Either::Right(queue.push_message(message)),
        }
    }

    /// Pushes a message whose body is `value` as JSON.
    pub async fn push_json(&self, value: &(impl Serialize + Sync + ?Sized)) -> Result<Pushed> {
        self.push(Message::json(value)?).await
    }

    /// Pushes `messages` in order, and returns a result for each. A refused message does not affect the others.
    pub async fn push_all(
        &self,
        messages: impl IntoIterator<Item = impl Into<Message>>,
    ) -> Result<Vec<Result<Pushed>>> {
        let messages: Vec<Message> = messages.into_iter().map(Into::into).map(trace::inject_context).collect();
        dispatch!(self.get_backend(), queue => queue.push_messages(messages).await)
    }

    /// Reserves the next message, if any, under a timed lease. Add a wait or a lease, then await the request.
    pub fn reserve(&self) -> ReserveOne<'_> {
        ReserveOne(self.reserve_many(1))
    }

    /// Reserves up to `max` messages under timed leases. Add a wait or a lease, then await the request.
    pub fn reserve_many(&self, max: usize) -> ReserveMany<'_> {
        ReserveMany { queue: self, request: Reserve::with_timed_lease(max) }
    }

    /// Settles a delivery by its [receipt](super::Delivery::receipt), which may come from another process.
    pub async fn settle(&self, receipt: &str, verdict: Verdict) -> Result<()> {
        self.settle_by_handle(ReceiptHandle::Signed(receipt.into()), verdict).await
    }

    pub(super) async fn settle_by_handle(&self, receipt_handle: ReceiptHandle, verdict: Verdict) -> Result<()> {
        self.get_backend().settle_messages(&[(receipt_handle, verdict)]).await?.remove(0)
    }

    /// Settles several deliveries in one commit, with a result for each.
    pub async fn settle_all(
        &self,
        verdicts: impl IntoIterator<Item = (super::Delivery, Verdict)>,
    ) -> Result<Vec<Result<()>>> {
        let verdicts: Vec<_> =
            verdicts.into_iter().map(|(delivery, verdict)| (delivery.receipt_handle, verdict)).collect();
        self.get_backend().settle_messages(&verdicts).await
    }

    /// Configures a worker that runs `handler` on this queue's messages; see [`worker`](crate::worker).
    pub fn worker<H>(&self, handler: H) -> WorkerBuilder<QueueSource, H> {
        WorkerBuilder::new(QueueSource::new(self.get_backend().clone()), handler).with_supervisor(&self.0.workers)
    }

    /// Deletes the waiting message `id`. Fails with `InFlight` if it is leased, or `NoSuchMessage` if it is gone.
    pub async fn cancel(&self, id: MessageId) -> Result<()> {
        dispatch!(self.get_backend(), queue => queue.cancel_message(id).await)
    }

    /// Reads one message without leasing it.
    pub async fn get(&self, id: MessageId) -> Result<Option<StoredMessage>> {
        dispatch!(self.get_backend(), queue => queue.get_message(id).await)
    }

    /// Reads a page of messages without leasing them. Add a state or a filter, then await the request.
    pub fn browse(&self) -> BrowseRequest<'_> {
        BrowseRequest::new(self, false)
    }

    /// This queue's dead letters.
    pub fn dead_letters(&self) -> DeadLetters<'_> {
        DeadLetters(self)
    }

    /// Returns the message counts by state, and the age of the oldest ready message.
    pub async fn counts(&self) -> Result<Counts> {
        dispatch!(self.get_backend(), queue => queue.count_messages().await)
    }

    /// Deletes the ready and delayed messages and clears the dedupe keys. Returns the number of deleted messages.
    pub async fn purge(&self) -> Result<u64> {
        dispatch!(self.get_backend(), queue => queue.purge_messages(false).await)
    }

    /// As [`purge`](Self::purge), but also deletes messages in flight.
    pub async fn purge_all(&self) -> Result<u64> {
        dispatch!(self.get_backend(), queue => queue.purge_messages(true).await)
    }

    /// Pauses deliveries to every consumer, also across a restart. Pushes and running handlers continue.
    pub async fn pause(&self) -> Result<()> {
        self.update_settings(|settings| settings.paused = true).await
    }

    /// Resumes deliveries.
    pub async fn resume(&self) -> Result<()> {
        self.update_settings(|settings| settings.paused = false).await
    }

    /// Waits until consumers have emptied the queue: nothing is ready, delayed or in flight.
    pub async fn drain(&self) -> Result<()> {
        const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);
        // The interval grows slowly, so that the wait overshoots by a small fraction of its length.
        let mut poll_interval = Duration::from_millis(1);
        while self.counts().await?.get_total() > 0 {
            tokio::time::sleep(poll_interval).await;
            poll_interval = (poll_interval + poll_interval / 8).min(MAX_POLL_INTERVAL);
        }
        Ok(())
    }

    /// Reads the queue's current settings.
    pub async fn fetch_settings(&self) -> Result<QueueSettings> {
        self.get_backend().fetch_settings().await
    }

    /// Applies `change` to the queue's settings. It runs again after a concurrent update.
    pub async fn update_settings(&self, change: impl Fn(&mut QueueSettings) + Send + Sync) -> Result<()> {
        match self.get_backend() {
            QueueBackend::Local(queue) => queue.update_settings(change).await,
            #[cfg(feature = "remote")]
            QueueBackend::Remote(queue) => queue.update_settings(change).await,
        }
    }

    /// Pushes `message` once per tick, regardless of the number of processes. It replaces the app's schedule `name`,
    /// and keeps the next tick if `timing` is unchanged, so it is safe to call at every start.
    pub async fn schedule(&self, name: &str, timing: Timing, message: impl Into<Message>) -> Result<Schedule> {
        let plan = Plan { queue: self.get_name().to_owned(), timing, message: (&message.into()).into() };
        match self.get_backend() {
            QueueBackend::Local(queue) => queue.get_engine().set_schedule(queue.get_app(), name, plan).await,
            #[cfg(feature = "remote")]
            QueueBackend::Remote(queue) => queue.get_client().set_schedule(queue.get_app(), name, plan).await,
        }
    }

    /// Removes the schedule `name`, and returns whether it existed.
    pub async fn remove_schedule(&self, name: &str) -> Result<bool> {
        match self.get_backend() {
            QueueBackend::Local(queue) => queue.get_engine().remove_schedule(queue.get_app(), name).await,
            #[cfg(feature = "remote")]
            QueueBackend::Remote(queue) => queue.get_client().remove_schedule(queue.get_app(), name).await,
        }
    }

    /// Lists the schedules that push to this queue.
    pub async fn list_schedules(&self) -> Result<Vec<Schedule>> {
        let app_schedules = match self.get_backend() {
            QueueBackend::Local(queue) => queue.get_engine().list_schedules(queue.get_app()).await?,
            #[cfg(feature = "remote")]
            QueueBackend::Remote(queue) => queue.get_client().list_schedules(queue.get_app()).await?,
        };
        Ok(app_schedules.into_iter().filter(|schedule| schedule.plan.queue == self.get_name()).collect())
    }

    /// Deletes the queue and its messages, but not its dead-letter queue.
    pub async fn delete(&self) -> Result<()> {
        dispatch!(self.get_backend(), queue => queue.delete_queue().await)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.get_name()).finish()
    }
}
