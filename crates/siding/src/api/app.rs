use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};

use siding_core::store::Lifetime;

use super::{
    Queue, Siding,
    backend::{QueueBackend, StoreBackend},
};
use crate::{Backoff, DeadLetterTarget, QueueSettings, Rate, Result};

/// A namespace of queues.
#[derive(Clone, Debug)]
pub struct App {
    pub(super) siding: Siding,
    pub(super) name: String,
}

impl App {
    /// Returns the app's name.
    pub fn get_name(&self) -> &str {
        &self.name
    }

    /// Opens the queue `name`, and creates it if it does not exist. Add settings, then await the request.
    pub fn queue(&self, name: &str) -> QueueRequest {
        QueueRequest { app: self.clone(), name: name.to_owned(), changes: Vec::new() }
    }

    /// Opens an existing queue, or fails with [`Error::NoSuchQueue`](crate::Error::NoSuchQueue).
    pub async fn find_queue(&self, name: &str) -> Result<Queue> {
        Ok(self.create_queue_handle(match &self.siding.backend {
            StoreBackend::Local(engine) => QueueBackend::Local(engine.find_queue(&self.name, name).await?),
            #[cfg(feature = "remote")]
            StoreBackend::Remote(client) => QueueBackend::Remote(client.find_queue(&self.name, name).await?),
        }))
    }

    /// Lists the app's queues, sorted by name.
    pub async fn list_queues(&self) -> Result<Vec<Queue>> {
        let backends: Vec<_> = match &self.siding.backend {
            StoreBackend::Local(engine) => {
                engine.refresh_catalog().await?;
                engine.list_queues(Some(&self.name)).into_iter().map(QueueBackend::Local).collect()
            }
            #[cfg(feature = "remote")]
            StoreBackend::Remote(client) => {
                let views = client.list_queues(Some(&self.name)).await?;
                views.iter().map(|view| QueueBackend::Remote(client.get_queue(&view.app, &view.name))).collect()
            }
        };
        Ok(backends.into_iter().map(|backend| self.create_queue_handle(backend)).collect())
    }

    fn create_queue_handle(&self, backend: QueueBackend) -> Queue {
        Queue::new(backend, self.siding.workers.clone())
    }
}

type SettingsChange = Box<dyn Fn(&mut QueueSettings) + Send + Sync>;

/// A request to open a queue. The settings that it sets also update an existing queue; the others are unchanged.
#[must_use = "a queue is not opened until this is awaited"]
pub struct QueueRequest {
    app: App,
    name: String,
    changes: Vec<SettingsChange>,
}

impl QueueRequest {
    /// Changes any of the [settings](QueueSettings).
    pub fn with(mut self, change: impl Fn(&mut QueueSettings) + Send + Sync + 'static) -> Self {
        self.changes.push(Box::new(change));
        self
    }

    /// Sets the default lease duration: 30 seconds by default. A worker holds its messages as long as it needs.
    pub fn lease(self, lease: Duration) -> Self {
        self.with(move |settings| settings.lease = lease)
    }

    /// Sets the number of redeliveries before dead-lettering: 5 by default, and unlimited with `None`.
    pub fn max_redeliveries(self, max: impl Into<Option<u32>>) -> Self {
        let max = max.into();
        self.with(move |settings| settings.max_redeliveries = max)
    }

    /// Sets the delay before a failed message is retried.
    pub fn backoff(self, backoff: Backoff) -> Self {
        self.with(move |settings| settings.backoff = backoff)
    }

    /// Sets the dead-letter queue, which is `<name>.dead` by default.
    pub fn dead_letters_to(self, name: &str) -> Self {
        let target = DeadLetterTarget::Queue { name: name.to_owned() };
        self.with(move |settings| settings.dead_letters = target.clone())
    }

    /// Sets the maximum age of a message, which is unlimited by default.
    pub fn retention(self, retention: Duration) -> Self {
        self.with(move |settings| settings.retention = Some(retention))
    }

    /// Sets the duration for which a dedupe key is retained: 5 minutes by default.
    pub fn dedupe_window(self, window: Duration) -> Self {
        self.with(move |settings| settings.dedupe_window = window)
    }

    /// Runs each group's messages strictly in order, one at a time. Messages without a group form one group.
    pub fn ordered(self) -> Self {
        self.with(|settings| settings.ordered = true)
    }

    /// Refuses pushes while the queue holds `max` messages.
    pub fn max_messages(self, max: u64) -> Self {
        self.with(move |settings| settings.max_messages = Some(max))
    }

    /// Refuses a push that would make the queue exceed `max` bytes.
    pub fn max_bytes(self, max: u64) -> Self {
        self.with(move |settings| settings.max_bytes = Some(max))
    }

    /// Limits the number of messages in flight to `max`, across all consumers.
    pub fn max_in_flight(self, max: u32) -> Self {
        self.with(move |settings| settings.max_in_flight = Some(max))
    }

    /// Limits the number of messages of one group in flight to `max`.
    pub fn max_in_flight_per_group(self, max: u32) -> Self {
        self.with(move |settings| settings.max_in_flight_per_group = Some(max))
    }

    /// Limits the rate to `deliveries` in any `period`, across all consumers.
    pub fn rate(self, deliveries: u32, period: Duration) -> Self {
        self.with(move |settings| settings.rate = Some(Rate { deliveries, period }))
    }

    async fn open_queue(self) -> Result<Queue> {
        let Self { app, name, changes } = self;
        let change = |settings: &mut QueueSettings| changes.iter().for_each(|change| change(settings));
        Ok(app.create_queue_handle(match &app.siding.backend {
            StoreBackend::Local(engine) => {
                let settings = || {
                    let mut settings = engine.get_default_settings(&name);
                    change(&mut settings);
                    settings
                };
                let (queue, is_created) = engine.declare_queue(&app.name, &name, Lifetime::Durable, settings).await?;
                if !is_created && !changes.is_empty() {
                    queue.update_settings(change).await?;
                }
                QueueBackend::Local(queue)
            }
            #[cfg(feature = "remote")]
            StoreBackend::Remote(client) => QueueBackend::Remote(client.declare_queue(&app.name, &name, change).await?),
        }))
    }
}

impl IntoFuture for QueueRequest {
    type Output = Result<Queue>;
    type IntoFuture = BoxFuture<'static, Result<Queue>>;

    fn into_future(self) -> Self::IntoFuture {
        self.open_queue().boxed()
    }
}
