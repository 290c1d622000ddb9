//! Queues, exchanges and bindings with the semantics of AMQP 0-9-1: declaration, deletion, routing, exclusivity,
//! expiry and auto-deletion. The error messages are RabbitMQ's, because clients match on them.

pub mod arguments;
pub mod declaration;
mod queue_reaper;
pub mod queue_usage;
pub mod routing;
pub mod scope;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use siding::QueueId;
use siding_core::{
    engine::{Engine, QueueHandle},
    store::ExpectedVersion,
};

use self::{declaration::get_effective_options, queue_usage::plan_use_update, scope::TopologyScope};
use super::logins::LoginService;
use crate::{
    auth::principal::Principal,
    error::{Result, ServiceError},
    util::shutdown::ShutdownHandle,
};

/// Declares, binds, routes to, expires and deletes queues.
pub struct TopologyService {
    engine: Engine,
    logins: Arc<LoginService>,
    shutdown: ShutdownHandle,
    /// For each expiring queue, the earliest time at which a use is recorded again.
    next_renewal_times: Mutex<HashMap<QueueId, Instant>>,
}

impl TopologyService {
    pub fn new(engine: Engine, logins: Arc<LoginService>, shutdown: ShutdownHandle) -> Self {
        Self { engine, logins, shutdown, next_renewal_times: Mutex::default() }
    }

    pub fn start_queue_reaper(self: &Arc<Self>) {
        self.shutdown.spawn_until_shutdown(queue_reaper::run_queue_reaper(self.clone()));
    }

    /// Opens a scope with a new connection id. The caller has authorized `principal` for `app`.
    pub fn open_scope(self: &Arc<Self>, principal: Principal, app: &str) -> TopologyScope {
        TopologyScope::new(self.clone(), principal, app)
    }

    /// Records a use of a queue that has `x-expires`. To limit catalog writes, at most ten are recorded per period.
    pub async fn renew_queue(&self, queue: &QueueHandle) -> siding::Result<()> {
        let Some(expiry) = get_effective_options(queue).expires_millis.map(Duration::from_millis) else {
            return Ok(());
        };
        let now = Instant::now();
        if self.next_renewal_times.lock().get(&queue.get_id()).is_some_and(|next_time| now < *next_time) {
            return Ok(());
        }
        self.next_renewal_times.lock().insert(queue.get_id(), now + expiry / 10);
        let result = self
            .engine
            .edit_catalog(|| Ok((vec![plan_use_update(queue, false).with_expected_version(ExpectedVersion::Any)], ())))
            .await;
        if result.is_err() {
            // The use was not recorded, so the next one must not be skipped.
            self.next_renewal_times.lock().remove(&queue.get_id());
        }
        result
    }

    /// Deletes `queue` and its messages, if `principal` is authorized to.
    pub async fn delete_queue(&self, principal: &Principal, queue: &QueueHandle) -> Result<()> {
        self.authorize_queue_deletion(principal, queue.get_app(), queue.get_name())?;
        Ok(queue.delete_queue().await?)
    }

    /// Only the admin may delete a provisioned queue or its dead-letter queue. Every deletion that a client requests,
    /// on any protocol, must pass this check.
    pub fn authorize_queue_deletion(&self, principal: &Principal, app: &str, name: &str) -> Result<()> {
        let Err(denied) = principal.authorize_admin() else { return Ok(()) };
        for provisioned in self.logins.list_logins(app).iter().filter_map(|login| login.queue.as_deref()) {
            // A login can change the queue's `dead_letters` setting, so the original name is protected too.
            let dead_letter_queue =
                self.engine.get_queue(app, provisioned).and_then(|queue| queue.get_dead_letter_queue());
            let is_dead_letter_queue = name == self.engine.get_dead_letter_queue_name(provisioned)
                || dead_letter_queue.is_some_and(|queue| queue.get_name() == name);
            if name == provisioned || is_dead_letter_queue {
                let message = format_args!(
                    "cannot delete queue {name:?}: only the admin may delete the provisioned queue {provisioned:?} or \
                     its dead-letter queue"
                );
                return Err(ServiceError::new(denied.kind, message));
            }
        }
        Ok(())
    }
}
