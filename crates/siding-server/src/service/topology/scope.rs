//! Declaring and deleting queues, exchanges and bindings.

use std::{collections::HashSet, ops::ControlFlow, sync::Arc};

use siding::{Error, Header, Headers};
use siding_core::retry::RetryBackoff;
use siding_core::{
    engine::{Engine, QueueHandle},
    routing::{Binding, Destination, Exchange, ExchangeKind},
    store::{DocumentKey, Edit, Lifetime},
};

use super::{
    TopologyService,
    arguments::ArgumentTable,
    declaration::{QueueDeclaration, build_locked_error, get_effective_options, get_queue_options},
    queue_usage::has_consumers,
};
use crate::{
    auth::principal::Principal,
    error::{ErrorKind, Result, ServiceError},
    service::apps::get_vhost_name,
};

/// The topology of one app, as one connection of a principal sees it.
pub struct TopologyScope {
    topology: Arc<TopologyService>,
    pub engine: Engine,
    pub principal: Principal,
    pub app: String,
    /// Identifies the owner of an exclusive queue.
    pub connection_id: u64,
    /// The names under which this connection has tried to declare an exclusive queue.
    exclusive_queue_names: HashSet<String>,
}

fn build_reserved_name_error(object_type: &str, name: &str) -> ServiceError {
    ServiceError::forbidden(format_args!("{object_type} name '{name}' contains reserved prefix 'amq.*'"))
}

fn refuse_default_exchange(exchange_name: &str) -> Result<()> {
    if exchange_name.is_empty() {
        return Err(ServiceError::forbidden("operation not permitted on the default exchange"));
    }
    Ok(())
}

/// Parses an exchange declaration. `flags` are `durable`, `auto_delete` and `internal`, in the protocol's order.
pub fn parse_exchange(exchange_type: &str, flags: [bool; 3], arguments: &Headers) -> Result<Exchange> {
    let [durable, auto_delete, internal] = flags;
    let parse_kind = |name: &str| serde_json::from_value::<ExchangeKind>(name.into()).ok();
    let delayed = exchange_type == "x-delayed-message";
    let kind = if delayed {
        arguments.get("x-delayed-type").and_then(Header::as_str).and_then(parse_kind).ok_or_else(|| {
            ServiceError::invalid("invalid arg 'x-delayed-type': it must be direct, fanout, topic or headers")
        })?
    } else {
        parse_kind(exchange_type)
            .ok_or_else(|| ServiceError::invalid(format_args!("unknown exchange type '{exchange_type}'")))?
    };
    let alternate =
        ArgumentTable(arguments).parse_argument("alternate-exchange", "a string", Header::as_str)?.map(str::to_owned);
    Ok(Exchange { kind, durable, auto_delete, internal, delayed, alternate })
}

/// Returns the name of the first property in which two unequal exchanges differ.
fn find_differing_property(current: &Exchange, requested: &Exchange) -> &'static str {
    if current.kind != requested.kind || current.delayed != requested.delayed {
        "type"
    } else if current.durable != requested.durable {
        "durable"
    } else if current.auto_delete != requested.auto_delete {
        "auto_delete"
    } else if current.internal != requested.internal {
        "internal"
    } else {
        "alternate-exchange"
    }
}

impl TopologyScope {
    pub(super) fn new(topology: Arc<TopologyService>, principal: Principal, app: &str) -> Self {
        Self {
            engine: topology.engine.clone(),
            topology,
            principal,
            app: app.to_owned(),
            // The id is stored as a JSON number, which is exact up to 2^53.
            connection_id: fastrand::u64(..1 << 53),
            exclusive_queue_names: HashSet::new(),
        }
    }

    pub fn build_not_found_error(&self, object_type: &str, name: &str) -> ServiceError {
        ServiceError::not_found(format_args!("no {object_type} '{name}' in vhost '{}'", get_vhost_name(&self.app)))
    }

    /// On a shared store, a transient object must still outlive the node that declared it.
    fn select_lifetime(&self, durable: bool) -> Lifetime {
        if durable || self.engine.get_store_capabilities().is_shared { Lifetime::Durable } else { Lifetime::Process }
    }

    /// Returns the queue `name` if it exists. Fails if it is exclusive to another connection.
    pub async fn find_queue(&self, name: &str) -> Result<Option<QueueHandle>> {
        let queue = match self.engine.find_queue(&self.app, name).await {
            Err(Error::NoSuchQueue(_)) => return Ok(None),
            result => result?,
        };
        let owner = get_effective_options(&queue).owner;
        if owner.is_some_and(|owner| owner != self.connection_id) {
            Err(build_locked_error(name))
        } else {
            Ok(Some(queue))
        }
    }

    pub async fn get_queue(&self, name: &str) -> Result<QueueHandle> {
        self.find_queue(name).await?.ok_or_else(|| self.build_not_found_error("queue", name))
    }

    /// Returns the queue `name` and whether this call created it. Only a server-generated name may start with `amq.`.
    /// An exclusive queue is deleted by [`Self::delete_exclusive_queues`].
    pub async fn declare_queue(
        &mut self,
        name: &str,
        is_generated: bool,
        declaration: QueueDeclaration,
        policy: &Headers,
    ) -> Result<(QueueHandle, bool)> {
        let settings = self.principal.apply_login_quota(declaration.clone().into_settings(policy)?);
        if is_generated && get_queue_options(&settings).is_some_and(|options| options.is_quorum) {
            return Err(ServiceError::invalid("a quorum queue must be named by the client"));
        }

        if !is_generated && name.starts_with("amq.") && self.find_queue(name).await?.is_none() {
            return Err(build_reserved_name_error("queue", name));
        }
        let lifetime = if declaration.options.owner.is_some() {
            self.exclusive_queue_names.retain(|name| self.engine.get_queue(&self.app, name).is_some());
            // The name is recorded first, because a declaration that reports an error may still have been committed.
            self.exclusive_queue_names.insert(name.to_owned());
            Lifetime::Process
        } else {
            self.select_lifetime(declaration.options.durable)
        };
        let (queue, is_new) = self.engine.declare_queue(&self.app, name, lifetime, || settings.clone()).await?;
        if !is_new {
            let record = self.get_queue(name).await?.get_record();
            declaration.check_against(&record.settings, name)?;
            // Format 1 did not store `x-dead-letter-strategy`, so a redeclaration may enable at-least-once.
            let is_format_1 =
                get_queue_options(&record.settings).is_some_and(|options| !options.records_dead_letter_strategy);
            let enables_at_least_once =
                record.settings.discard_unroutable_dead_letters && !settings.discard_unroutable_dead_letters;
            if is_format_1 && enables_at_least_once {
                queue.update_settings(|settings| settings.discard_unroutable_dead_letters = false).await?;
            }
        }
        Ok((queue, is_new))
    }

    /// Deletes the queue `name` if it exists, and returns its number of ready messages.
    pub async fn delete_queue(&self, name: &str, if_unused: bool, if_empty: bool) -> Result<u64> {
        let Some(queue) = self.find_queue(name).await? else { return Ok(0) };
        self.topology.authorize_queue_deletion(&self.principal, queue.get_app(), queue.get_name())?;
        if if_empty && get_effective_options(&queue).is_quorum {
            return Err(ServiceError::new(
                ErrorKind::Unsupported,
                "queue.delete with if-empty is not supported by quorum queues",
            ));
        }
        let counts = queue.count_messages().await?;
        if if_empty && counts.ready + counts.delayed > 0 {
            return Err(ServiceError::invalid(format_args!("queue '{name}' not empty")));
        }
        if if_unused && has_consumers(&queue) {
            return Err(ServiceError::invalid(format_args!("queue '{name}' in use")));
        }
        queue.delete_queue().await?;
        Ok(counts.ready)
    }

    /// Deletes this connection's exclusive queues. Retries in the background after a store error, because the queues
    /// would otherwise last as long as this process.
    pub async fn delete_exclusive_queues(self) {
        if self.exclusive_queue_names.is_empty() || self.try_delete_exclusive_queues().await.is_break() {
            return;
        }
        self.topology.shutdown.clone().spawn_until_shutdown(async move {
            let mut backoff = RetryBackoff::default();
            loop {
                backoff.wait_before_retry().await;
                if self.try_delete_exclusive_queues().await.is_break() {
                    return;
                }
            }
        });
    }

    /// Returns `Continue` after an error that a retry can fix.
    async fn try_delete_exclusive_queues(&self) -> ControlFlow<()> {
        let plan = || {
            let queues = self.exclusive_queue_names.iter().filter_map(|name| self.engine.get_queue(&self.app, name));
            let owned_queues = queues.filter(|queue| get_effective_options(queue).owner == Some(self.connection_id));
            Ok::<_, Error>((owned_queues.flat_map(|queue| queue.plan_deletion()).collect(), ()))
        };
        let Err(error) = self.engine.edit_catalog(plan).await else { return ControlFlow::Break(()) };
        tracing::warn!(app = self.app, %error, "cannot delete the exclusive queues of a closed AMQP connection");
        if error.is_retryable() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    pub fn get_exchange(&self, name: &str) -> Result<Exchange> {
        refuse_default_exchange(name)?;
        self.engine.get_exchange(&self.app, name).ok_or_else(|| self.build_not_found_error("exchange", name))
    }

    /// Creates the exchange `name` if it is missing, and returns whether it did.
    pub async fn declare_exchange(&self, name: &str, requested: &Exchange) -> Result<bool> {
        refuse_default_exchange(name)?;
        let plan = || match self.engine.get_exchange(&self.app, name) {
            Some(current) if current == *requested => Ok((Vec::new(), false)),
            Some(current) => Err(ServiceError::invalid(format_args!(
                "inequivalent arg '{}' for exchange '{name}' in vhost '{}'",
                find_differing_property(&current, requested),
                get_vhost_name(&self.app)
            ))),
            None if name.starts_with("amq.") => Err(build_reserved_name_error("exchange", name)),
            None => {
                let key = DocumentKey::new(Exchange::KIND, &self.app, name);
                let edit = Edit::create(key, requested).with_lifetime(self.select_lifetime(requested.durable));
                Ok((vec![edit], true))
            }
        };
        self.engine.edit_catalog(plan).await
    }

    pub async fn delete_exchange(&self, name: &str, if_unused: bool) -> Result<()> {
        refuse_default_exchange(name)?;
        let engine = &self.engine;
        let plan = || match engine.get_exchange(&self.app, name) {
            _ if name.starts_with("amq.") => {
                Err(ServiceError::forbidden(format_args!("deletion of system exchange '{name}' not allowed")))
            }
            None => Ok((Vec::new(), ())),
            Some(_) if if_unused && !engine.list_bindings_from(&self.app, name).is_empty() => {
                Err(ServiceError::invalid(format_args!("exchange '{name}' in use")))
            }
            Some(_) => Ok((engine.plan_exchange_deletion(&self.app, name), ())),
        };
        engine.edit_catalog(plan).await
    }

    /// Creates a binding if it is missing, and returns whether it did.
    pub async fn add_binding(
        &self,
        source: &str,
        destination: &str,
        to_queue: bool,
        key: &str,
        arguments: Headers,
    ) -> Result<bool> {
        let source_exchange = self.get_exchange(source)?;
        let (destination, destination_lifetime) = if to_queue {
            let queue = self.get_queue(destination).await?;
            (Destination::Queue(queue.get_id()), queue.get_lifetime())
        } else {
            let exchange = self.get_exchange(destination)?;
            (Destination::Exchange(destination.to_owned()), self.select_lifetime(exchange.durable))
        };
        let is_match_mode = |mode: &Header| matches!(mode.as_str(), Some("all" | "any" | "all-with-x" | "any-with-x"));
        if source_exchange.kind == ExchangeKind::Headers && !arguments.get("x-match").is_none_or(is_match_mode) {
            return Err(ServiceError::invalid(
                "Invalid x-match field value; expected all, any, all-with-x, or any-with-x",
            ));
        }
        let binding = Binding { source: source.to_owned(), destination, key: key.to_owned(), arguments };
        // A binding must not outlive its source or its destination.
        let lifetime = if destination_lifetime == Lifetime::Process {
            Lifetime::Process
        } else {
            self.select_lifetime(source_exchange.durable)
        };
        let document_key = binding.to_document_key(&self.app);
        let plan = || {
            if self.engine.get_document(&document_key).is_some() {
                return Ok((Vec::new(), false));
            }
            Ok((vec![Edit::put(document_key.clone(), &binding).with_lifetime(lifetime)], true))
        };
        self.engine.edit_catalog(plan).await
    }

    /// Removes a binding if it exists.
    pub async fn remove_binding(
        &self,
        source: &str,
        destination: &str,
        to_queue: bool,
        key: &str,
        arguments: Headers,
    ) -> Result<()> {
        refuse_default_exchange(source)?;
        let destination = if to_queue {
            let Some(queue) = self.find_queue(destination).await? else { return Ok(()) };
            Destination::Queue(queue.get_id())
        } else {
            refuse_default_exchange(destination)?;
            Destination::Exchange(destination.to_owned())
        };
        let binding = Binding { source: source.to_owned(), destination, key: key.to_owned(), arguments };
        let document_key = binding.to_document_key(&self.app);
        let plan = || {
            let stored_binding = self.engine.get_document(&document_key).and_then(|document| document.parse_value());
            Ok((self.engine.plan_unbinding(&self.app, stored_binding.as_slice()), ()))
        };
        self.engine.edit_catalog(plan).await
    }
}
