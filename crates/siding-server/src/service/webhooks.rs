//! Webhooks, through which the server delivers a queue's messages to a URL.
//!
//! A webhook has two catalog documents, both named after its queue: its [`WebhookSpec`], and a binding that holds the
//! queue's id. The binding keeps a webhook from applying to a later queue with the same name. It is a separate
//! document because exports include the first, and an import gives each queue a new id.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use siding::internal::QueueHandleAccess;
use siding::{Error, QueueId, internal::wire::Seconds, webhook::Webhook};
use siding_core::retry::RetryBackoff;
use siding_core::{
    engine::{Engine, QueueHandle},
    store::{Document, DocumentKey, Edit, ExpectedVersion},
};
use tokio_util::sync::DropGuard;

use crate::{
    auth::principal::Principal,
    error::{Result, ServiceError},
    util::shutdown::ShutdownHandle,
};

pub const WEBHOOK_KIND: &str = "webhook";
const BINDING_KIND: &str = "webhook-queue";
const DEFAULT_CONCURRENCY: u16 = 16;
const MAX_CONCURRENCY: u16 = 1000;
const MAX_TIMEOUT_SECONDS: u64 = 3600;
/// The time that in-flight deliveries have to finish when a webhook changes or the server shuts down.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// The configuration of a webhook, which POSTs a queue's messages to a URL.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookSpec {
    /// The target URL. Only the admin can read more than its scheme, host and port.
    pub url: String,
    /// The signing secret: `whsec_` and 24 to 64 bytes in base64. If it is omitted, the current secret is kept, or a
    /// random one is generated. Only the admin can read it.
    pub secret: Option<String>,
    /// The maximum number of concurrent requests per node; 16 by default.
    #[schema(minimum = 1, maximum = 1000)]
    pub concurrency: Option<u16>,
    /// The response timeout in seconds; 15 by default.
    pub timeout_seconds: Option<Seconds>,
    /// Whether deliveries are stopped, as after a 410 response. If it is omitted, a PUT resumes the webhook, and the
    /// settings file does so only when `url` changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
}

/// A webhook's catalog document. Unlike [`WebhookSpec`], it accepts fields that a newer version has written.
#[derive(Serialize, Deserialize)]
struct StoredWebhook {
    url: String,
    secret: Option<String>,
    concurrency: Option<u16>,
    timeout_seconds: Option<Seconds>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    paused: Option<bool>,
}

impl From<WebhookSpec> for StoredWebhook {
    fn from(WebhookSpec { url, secret, concurrency, timeout_seconds, paused }: WebhookSpec) -> Self {
        Self { url, secret, concurrency, timeout_seconds, paused }
    }
}

impl WebhookSpec {
    fn from_document(document: &Document) -> Option<Self> {
        let stored = document.parse_value::<StoredWebhook>()?;
        Some(Self {
            url: stored.url.clone(),
            secret: stored.secret.clone(),
            concurrency: stored.concurrency,
            timeout_seconds: stored.timeout_seconds,
            paused: stored.paused,
        })
    }

    pub fn is_paused(&self) -> bool {
        self.paused == Some(true)
    }

    /// Returns the fields that `principal` may read. A URL can hold credentials in its userinfo, path and query.
    pub fn to_view(&self, principal: &Principal) -> Self {
        let mut view = Self { paused: Some(self.is_paused()), ..self.clone() };
        if !matches!(principal, Principal::Admin) {
            let origin = reqwest::Url::parse(&self.url).map(|url| url.origin().ascii_serialization());
            view.url = format!("{}/…", origin.unwrap_or_default());
            view.secret = None;
        }
        view
    }

    fn build_handler(&self) -> Result<Webhook> {
        if let Some(concurrency) = self.concurrency
            && !(1..=MAX_CONCURRENCY).contains(&concurrency)
        {
            return Err(ServiceError::invalid(format_args!(
                "webhook concurrency is {concurrency}; it must be from 1 to {MAX_CONCURRENCY}"
            )));
        }
        let timeout = self.timeout_seconds.map_or(Webhook::DEFAULT_TIMEOUT, |seconds| seconds.0);
        if timeout.is_zero() || timeout.as_secs() > MAX_TIMEOUT_SECONDS {
            return Err(ServiceError::invalid(format_args!(
                "webhook timeout_seconds is {}; it must be greater than 0 and at most {MAX_TIMEOUT_SECONDS}",
                timeout.as_secs_f64()
            )));
        }
        Ok(Webhook::new(&self.url, self.secret.as_deref().unwrap_or_default())?.timeout(timeout))
    }
}

pub fn build_webhook_key(app: &str, queue: &str) -> DocumentKey {
    DocumentKey::new(WEBHOOK_KIND, app, queue)
}

/// A webhook's documents, and the queue that now has its name.
struct WebhookEntry {
    key: DocumentKey,
    binding: Option<Arc<Document>>,
    document: Option<Arc<Document>>,
    queue: Option<QueueHandle>,
}

#[derive(PartialEq)]
enum BindingState {
    Bound,
    /// Version 0.1.0 or an import wrote the webhook. It belongs to the queue that has its name.
    Unbound,
    /// The webhook or its queue was deleted.
    Stale,
}

impl WebhookEntry {
    fn from_catalog(engine: &Engine, app: &str, queue_name: &str) -> Self {
        // The binding is read first, so that a concurrent catalog update cannot pair it with an older webhook.
        let binding = engine.get_document(&DocumentKey::new(BINDING_KIND, app, queue_name));
        let key = build_webhook_key(app, queue_name);
        let document = engine.get_document(&key);
        Self { key, binding, document, queue: engine.get_queue(app, queue_name) }
    }

    fn get_state(&self) -> BindingState {
        let (Some(document), Some(queue)) = (&self.document, &self.queue) else { return BindingState::Stale };
        // Both are written in one commit, so an older binding belongs to an earlier webhook.
        match self.binding.as_ref().filter(|binding| binding.version >= document.version) {
            None => BindingState::Unbound,
            Some(binding) if binding.parse_value::<QueueId>().is_some_and(|id| *id == queue.get_id()) => {
                BindingState::Bound
            }
            Some(_) => BindingState::Stale,
        }
    }

    fn get_spec(&self) -> Option<WebhookSpec> {
        WebhookSpec::from_document(self.document.as_ref().filter(|_| self.get_state() != BindingState::Stale)?)
    }

    fn require_queue(&self) -> Result<&QueueHandle> {
        self.queue.as_ref().ok_or_else(|| Error::from_missing_queue(&self.key.app, &self.key.name).into())
    }

    fn get_binding_key(&self) -> DocumentKey {
        DocumentKey::new(BINDING_KIND, &self.key.app, &self.key.name)
    }

    /// Makes the two edits conflict if either document has changed since it was read.
    fn add_preconditions(&self, webhook_edit: Edit, binding_edit: Edit) -> Vec<Edit> {
        let get_expected_version = |document: Option<&Document>| {
            document.map_or(ExpectedVersion::Absent, |document| ExpectedVersion::Version(document.version))
        };
        vec![
            webhook_edit.with_expected_version(get_expected_version(self.document.as_deref())),
            binding_edit.with_expected_version(get_expected_version(self.binding.as_deref())),
        ]
    }

    fn plan_write(&self, spec: WebhookSpec) -> Result<Vec<Edit>> {
        self.plan_bound_write(Edit::upsert(self.key.clone(), self.document.as_deref(), &StoredWebhook::from(spec)))
    }

    /// Adds the edit that binds the webhook to its queue to `webhook_edit`.
    fn plan_bound_write(&self, webhook_edit: Edit) -> Result<Vec<Edit>> {
        let queue_id = self.require_queue()?.get_id();
        Ok(self.add_preconditions(webhook_edit, Edit::put(self.get_binding_key(), &queue_id)))
    }

    fn plan_removal(&self) -> Vec<Edit> {
        self.add_preconditions(Edit::remove(self.key.clone()), Edit::remove(self.get_binding_key()))
    }

    /// Binds an unbound webhook, and removes a stale one.
    fn plan_repair(&self) -> Result<Vec<Edit>> {
        match (self.get_state(), &self.document) {
            (BindingState::Unbound, Some(document)) => self.plan_bound_write(Edit::replace(document, &document.value)),
            (BindingState::Stale, document) if document.is_some() || self.binding.is_some() => Ok(self.plan_removal()),
            _ => Ok(Vec::new()),
        }
    }
}

pub fn build_missing_webhook_error(app: &str, queue: &str) -> ServiceError {
    ServiceError::not_found(format_args!("queue {queue:?} in app {app:?} has no webhook"))
}

/// Stores webhooks, and runs a delivery worker for each.
pub struct WebhookService {
    siding: siding::Siding,
    engine: Engine,
    shutdown: ShutdownHandle,
}

impl WebhookService {
    pub fn new(siding: siding::Siding, engine: Engine, shutdown: ShutdownHandle) -> Self {
        Self { siding, engine, shutdown }
    }

    pub fn start_workers(self: &Arc<Self>) {
        self.shutdown.tasks.spawn(supervise_workers(self.clone()));
    }

    pub fn find_webhook(&self, app: &str, queue: &str) -> Option<WebhookSpec> {
        WebhookEntry::from_catalog(&self.engine, app, queue).get_spec()
    }

    pub async fn set_webhook(&self, app: &str, queue: &str, spec: &WebhookSpec) -> Result<WebhookSpec> {
        let plan = || {
            let entry = WebhookEntry::from_catalog(&self.engine, app, queue);
            entry.require_queue()?;
            let old_spec = entry.get_spec();
            let secret = spec
                .secret
                .clone()
                .or_else(|| old_spec.as_ref()?.secret.clone())
                .unwrap_or_else(Webhook::generate_secret);
            // The settings file sets its webhooks at every start, which must not resume them.
            let was_paused = old_spec.as_ref().is_some_and(|old| old.is_paused() && old.url == spec.url);
            let new_spec = WebhookSpec {
                url: spec.url.clone(),
                secret: Some(secret),
                concurrency: spec.concurrency.or(Some(DEFAULT_CONCURRENCY)),
                timeout_seconds: spec.timeout_seconds.or(Some(Seconds(Webhook::DEFAULT_TIMEOUT))),
                paused: spec.paused.unwrap_or(was_paused).then_some(true),
            };
            // Building a handler validates the spec.
            new_spec.build_handler()?;
            let edits = if old_spec.as_ref() == Some(&new_spec) {
                entry.plan_repair()?
            } else {
                entry.plan_write(new_spec.clone())?
            };
            Ok((edits, new_spec.to_view(&Principal::Admin)))
        };
        self.engine.edit_catalog(plan).await
    }

    pub async fn resume_webhook(&self, app: &str, queue: &str) -> Result<()> {
        let plan = || {
            let entry = WebhookEntry::from_catalog(&self.engine, app, queue);
            let spec = entry.get_spec().ok_or_else(|| build_missing_webhook_error(app, queue))?;
            if !spec.is_paused() {
                return Ok((Vec::new(), ()));
            }
            Ok((entry.plan_write(WebhookSpec { paused: None, ..spec })?, ()))
        };
        self.engine.edit_catalog(plan).await
    }

    /// Pauses the webhook that `document` describes, unless it has been changed since.
    async fn pause_webhook(&self, document: &Document) -> Result<()> {
        let plan = || {
            let entry = WebhookEntry::from_catalog(&self.engine, &document.key.app, &document.key.name);
            let is_unchanged = entry.document.as_ref().is_some_and(|current| current.version == document.version);
            let Some(spec) = entry.get_spec().filter(|_| is_unchanged) else { return Ok((Vec::new(), ())) };
            Ok((entry.plan_write(WebhookSpec { paused: Some(true), ..spec })?, ()))
        };
        self.engine.edit_catalog(plan).await
    }

    pub async fn remove_webhook(&self, app: &str, queue: &str) -> Result<()> {
        let plan = || {
            let entry = WebhookEntry::from_catalog(&self.engine, app, queue);
            entry.document.as_ref().ok_or_else(|| build_missing_webhook_error(app, queue))?;
            Ok((entry.plan_removal(), ()))
        };
        self.engine.edit_catalog(plan).await
    }

    /// Starts a worker for `document` on the queue `queue_id`. It stops when the returned guard is dropped.
    async fn start_webhook(self: &Arc<Self>, document: Arc<Document>, queue_id: QueueId) -> Result<DropGuard> {
        let spec = WebhookSpec::from_document(&document).unwrap_or_default();
        let queue = self.siding.get_app(&document.key.app).find_queue(&document.key.name).await?;
        if queue.get_handle().map(QueueHandle::get_id) != Some(queue_id) {
            return Err(Error::from_missing_queue(&document.key.app, &document.key.name).into());
        }
        // Notified when the receiver responds with 410 Gone.
        let gone_signal = Arc::new(tokio::sync::Notify::new());
        let gone_sender = gone_signal.clone();
        let handler = spec.build_handler()?.on_gone(move || gone_sender.notify_one());
        let worker = queue.worker(handler).concurrency(spec.concurrency.unwrap_or(DEFAULT_CONCURRENCY).into()).start();
        let stop_token = self.shutdown.token.child_token();
        let stop_guard = stop_token.clone().drop_guard();
        let service = self.clone();
        self.shutdown.tasks.spawn(async move {
            if stop_token.run_until_cancelled(gone_signal.notified()).await.is_some() {
                let mut backoff = RetryBackoff::for_background_task();
                while let Err(error) = service.pause_webhook(&document).await {
                    tracing::warn!(app = document.key.app, queue = document.key.name, %error, "failed to pause a webhook; retrying");
                    if stop_token.run_until_cancelled(backoff.wait_before_retry()).await.is_none() {
                        break;
                    }
                }
            }
            worker.shutdown(SHUTDOWN_TIMEOUT).await;
        });
        Ok(stop_guard)
    }
}

/// Identifies a delivery worker, so that any change to the queue or the webhook replaces it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct WorkerKey {
    queue_id: QueueId,
    document_version: u64,
}

/// Keeps a worker running for each webhook that is not paused, and removes the webhooks of deleted queues.
async fn supervise_workers(service: Arc<WebhookService>) {
    let mut revisions = service.engine.subscribe_to_catalog();
    let mut workers: HashMap<WorkerKey, DropGuard> = HashMap::new();
    let mut backoff = RetryBackoff::for_background_task();
    while !service.shutdown.token.is_cancelled() {
        let documents =
            [WEBHOOK_KIND, BINDING_KIND].into_iter().flat_map(|kind| service.engine.list_documents(kind, None));
        let names: BTreeSet<_> =
            documents.map(|document| (document.key.app.clone(), document.key.name.clone())).collect();
        let mut active_webhooks = HashMap::new();
        let mut keys_to_repair = Vec::new();
        for (app, name) in names {
            let entry = WebhookEntry::from_catalog(&service.engine, &app, &name);
            if entry.get_state() != BindingState::Bound {
                keys_to_repair.push(entry.key);
            } else if entry.get_spec().is_some_and(|spec| !spec.is_paused())
                && let (Some(document), Some(queue)) = (entry.document, entry.queue)
            {
                active_webhooks
                    .insert(WorkerKey { queue_id: queue.get_id(), document_version: document.version }, document);
            }
        }
        workers.retain(|key, _| active_webhooks.contains_key(key));
        active_webhooks.retain(|key, _| !workers.contains_key(key));
        for (key, document) in active_webhooks {
            match service.start_webhook(document.clone(), key.queue_id).await {
                Ok(stop_guard) => {
                    workers.insert(key, stop_guard);
                }
                Err(error) => {
                    tracing::error!(app = document.key.app, queue = document.key.name, %error, "failed to start a webhook")
                }
            }
        }
        // The repairs are a catalog change, so the next iteration starts the webhooks that they bind.
        match repair_webhooks(&service.engine, &keys_to_repair).await {
            Ok(()) => {
                // The engine holds the sender, so `changed` cannot fail.
                service.shutdown.token.run_until_cancelled(revisions.changed()).await;
            }
            Err(error) => {
                tracing::warn!(%error, "failed to bind or remove webhooks; retrying");
                service.shutdown.token.run_until_cancelled(backoff.wait_before_retry()).await;
            }
        }
    }
}

/// Binds or removes the webhooks at `keys` in one commit.
async fn repair_webhooks(engine: &Engine, keys: &[DocumentKey]) -> Result<()> {
    if keys.is_empty() {
        return Ok(());
    }
    let plan = || {
        let mut edits = Vec::new();
        for key in keys {
            edits.extend(WebhookEntry::from_catalog(engine, &key.app, &key.name).plan_repair()?);
        }
        Ok((edits, ()))
    };
    engine.edit_catalog(plan).await
}
