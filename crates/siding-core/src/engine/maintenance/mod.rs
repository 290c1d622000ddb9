//! The engine's background tasks. They run until the engine is closed or dropped.

mod catalog_sync;
mod clock_monitor;
mod scheduler;
mod sweeper;

use std::sync::{Arc, Weak};

use super::{Engine, EngineState};
use crate::{Clock, Error, Result, retry::RetryBackoff};

/// A task upgrades this only while it works, so that a sleeping task does not keep the engine open.
#[derive(Clone)]
struct WeakEngine(Weak<EngineState>);

impl WeakEngine {
    fn upgrade(&self) -> Option<Engine> {
        self.0.upgrade().map(Engine)
    }
}

pub(super) fn spawn_tasks(engine: &Engine, clock: Clock) {
    let weak_engine = WeakEngine(Arc::downgrade(&engine.0));
    let catalog_cache = &engine.0.catalog_cache;
    spawn_task(engine, scheduler::run_scheduler(weak_engine.clone(), engine.subscribe_to_catalog(), clock.clone()));
    spawn_task(engine, sweeper::run_sweeper(weak_engine.clone(), catalog_cache.clone(), clock));
    if !engine.get_store_capabilities().is_shared {
        spawn_task(engine, clock_monitor::run_clock_monitor(weak_engine.clone(), clock_monitor::read_clock(engine)));
    }
    spawn_task(engine, catalog_sync::run_catalog_sync(weak_engine, catalog_cache.clone()));
}

fn spawn_task(engine: &Engine, task: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(engine.0.closed.clone().run_until_cancelled_owned(task));
}

/// Calls `operation` until it succeeds. Returns `None` if the engine has been dropped.
async fn retry_until_success<T, F: Future<Output = Result<T>>>(
    weak_engine: &WeakEngine,
    task_name: &str,
    operation: impl Fn(Engine) -> F,
) -> Option<T> {
    let mut backoff = RetryBackoff::default();
    loop {
        let error: Error = match operation(weak_engine.upgrade()?).await {
            Ok(output) => return Some(output),
            Err(error) => error,
        };
        // The store itself reports an outage, at a higher level.
        tracing::debug!(task = task_name, %error, "maintenance task failed; retrying");
        backoff.wait_before_retry().await;
    }
}

impl Engine {
    /// Fires due schedules and sweeps overdue messages. A test calls it after advancing a manual clock.
    pub async fn run_due_maintenance(&self) -> Result<()> {
        self.fire_schedules().await?;
        while self.sweep_overdue_messages(None).await?.should_repeat {}
        Ok(())
    }
}
