use std::{sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tower::{
    BoxError, Layer, Service,
    layer::util::{Identity, Stack},
};

use super::{
    Handler, HandlerService, Job, Outcome, Source,
    driver::Driver,
    runner::{BackoffFn, WorkerShared},
    shutdown::{Supervisor, Worker},
};
use crate::{
    job::JobContext,
    middleware::{CatchPanic, CatchPanicService},
};

const DEFAULT_CONCURRENCY: usize = 16;

/// Configures a [`Worker`].
#[must_use = "a worker does nothing until it is started"]
pub struct WorkerBuilder<Q, H, S = (), L = Identity> {
    source: Q,
    handler: H,
    state: S,
    layers: L,
    options: WorkerOptions,
}

struct WorkerOptions {
    concurrency: usize,
    backoff: Option<BackoffFn>,
    supervisor: Supervisor,
}

impl<Q: Source, H> WorkerBuilder<Q, H> {
    /// Creates a builder for a worker that runs `handler` on the messages of `source`.
    pub fn new(source: Q, handler: H) -> Self {
        let options =
            WorkerOptions { concurrency: DEFAULT_CONCURRENCY, backoff: None, supervisor: Supervisor::default() };
        Self { source, handler, state: (), layers: Identity::new(), options }
    }

    pub(crate) fn with_supervisor(mut self, supervisor: &Supervisor) -> Self {
        self.options.supervisor = supervisor.clone();
        self
    }
}

impl<Q: Source, H, S, L> WorkerBuilder<Q, H, S, L> {
    /// Sets the number of messages that are handled at once: 16 by default, and at least 1. Nothing is prefetched.
    pub fn concurrency(mut self, concurrency: usize) -> Self {
        self.options.concurrency = concurrency.clamp(1, Semaphore::MAX_PERMITS);
        self
    }

    /// Sets the delay after each failed attempt, counted from 1, overriding the queue's backoff.
    pub fn backoff(mut self, delay: impl Fn(u32) -> Duration + Send + Sync + 'static) -> Self {
        self.options.backoff = Some(Box::new(delay));
        self
    }

    /// Sets the value that is cloned into the handler's [`State`](super::State) argument.
    pub fn state<T>(self, state: T) -> WorkerBuilder<Q, H, T, L> {
        let Self { source, handler, layers, options, .. } = self;
        WorkerBuilder { source, handler, state, layers, options }
    }

    /// Wraps the handler in a tower layer. The first layer added sees each job first.
    pub fn layer<T>(self, layer: T) -> WorkerBuilder<Q, H, S, Stack<T, L>> {
        let Self { source, handler, state, layers, options } = self;
        WorkerBuilder { source, handler, state, layers: Stack::new(layer, layers), options }
    }

    /// Starts the worker on the current Tokio runtime.
    pub fn start<Arguments>(self) -> Worker
    where
        H: Handler<Arguments, S>,
        L: Layer<CatchPanicService<HandlerService<H, Arguments, S>>>,
        L::Service: Service<Job, Response = Outcome, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    {
        let WorkerOptions { concurrency, backoff, supervisor: parent } = self.options;
        // Inside the layers so that they see a handler's panic as an error, and outside for panics of their own.
        let handler = CatchPanic.layer(HandlerService::new(self.handler, self.state));
        let service = CatchPanic.layer(self.layers.layer(handler));
        let supervisor = parent.create_child();
        let thread_permits = Arc::new(Semaphore::new(concurrency));
        let queue = self.source.get_queue_name().to_owned();
        let shared = Arc::new(WorkerShared::new(self.source, backoff, supervisor.abort.clone()));
        let retry_delays = Arc::downgrade(&shared);
        let context = Arc::new(JobContext {
            queue,
            stop: supervisor.stop.clone(),
            thread_permits,
            retry_delays: Some(retry_delays),
        });
        let driver = Driver::new(shared, service, context, concurrency);
        parent.drivers.spawn(supervisor.drivers.track_future(driver.run_until_stopped()));
        supervisor.drivers.close();
        Worker(supervisor)
    }
}
