//! Provisioning: managing a queue together with its dead-letter queue, login and quota.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use siding::{
    Counts, Error, QueueSettings,
    internal::wire::{self, QueueView},
};
use siding_core::{
    engine::{Engine, QueueHandle},
    routing::{Binding, Exchange},
    store::{Edit, Lifetime},
};

use super::{
    apps::{APP_KIND, AppService, build_app_key},
    caches::CACHE_KIND,
    logins::LoginService,
    names::{QUEUE_SUFFIXES, check_name, check_variable_collision},
    topology::TopologyService,
    webhooks::build_webhook_key,
};
use crate::{
    auth::{login::Login, principal::Principal},
    error::{Result, ServiceError},
    util::secrets::generate_secret,
};

const DEFAULT_MAX_DELIVERIES: u32 = 5;
const MAX_DELIVERIES_LIMIT: u32 = 20;

/// Settings by name, which override a queue's current settings.
pub type SettingsPatch = serde_json::Map<String, serde_json::Value>;

/// A queue to create, with its dead-letter queue and a login.
#[derive(Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Provision)]
pub struct ProvisionRequest {
    #[schema(pattern = "^[A-Za-z0-9][A-Za-z0-9_.-]{0,79}$")]
    pub name: String,
    /// The number of redeliveries before a message is dead-lettered; 5 by default.
    #[schema(minimum = 1, maximum = 20)]
    pub max_deliveries: Option<u32>,
    /// The storage limit that the login's queues share.
    pub storage_bytes: Option<u64>,
    /// The limit on the message bodies that the login's queues keep in memory.
    pub memory_bytes: Option<u64>,
    /// Whether the app's `AMQP_URL` uses this queue's login.
    #[serde(default)]
    pub default: bool,
    /// Any other settings.
    #[serde(default)]
    #[schema(value_type = QueueSettings)]
    pub settings: SettingsPatch,
}

/// New quota limits for a provisioned queue's login. An omitted limit is unchanged, and 0 removes the limit.
#[derive(Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Caps)]
pub struct QuotaLimits {
    pub storage_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
}

/// The queues and the login that removing a queue deletes.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = Removal)]
pub struct RemovalReport {
    pub queues: Vec<QueueView>,
    pub login: Option<String>,
    /// False if the name was not confirmed, and nothing was changed.
    pub removed: bool,
}

pub fn build_queue_view(queue: &QueueHandle, counts: Counts) -> QueueView {
    let record = queue.get_record();
    QueueView {
        app: queue.get_app().to_owned(),
        name: queue.get_name().to_owned(),
        created_at: record.created_at,
        counts,
        activity: queue.get_activity(),
        settings: None,
        paused: record.settings.paused,
    }
}

/// Builds a view that includes the settings of `queue`.
pub async fn build_full_queue_view(queue: &QueueHandle) -> Result<QueueView> {
    let settings = Some(queue.fetch_settings().await?);
    Ok(QueueView { settings, ..build_queue_view(queue, queue.count_messages().await?) })
}

/// Applies `patch` to `settings`. Only the admin may change `quota`, or the `notes` that protocol adapters store.
fn apply_authorized_patch(
    principal: &Principal,
    settings: &QueueSettings,
    patch: &SettingsPatch,
) -> Result<QueueSettings> {
    let new_settings = wire::apply_settings_patch(settings, patch)?;
    if new_settings.quota != settings.quota || new_settings.notes != settings.notes {
        principal.authorize_admin()?;
    }
    Ok(new_settings)
}

pub async fn update_queue_settings(principal: &Principal, queue: &QueueHandle, patch: &SettingsPatch) -> Result<()> {
    queue
        .try_update_settings(|settings| {
            *settings = apply_authorized_patch(principal, settings, patch)?;
            Ok(())
        })
        .await
}

/// Returns `new_limit`, or `current_limit` if that is `None`. A limit of 0 means unlimited.
fn merge_limit(new_limit: Option<u64>, current_limit: Option<u64>) -> Option<u64> {
    new_limit.or(current_limit).filter(|limit_bytes| *limit_bytes > 0)
}

/// Sorts `queues` by name, and removes duplicates.
fn deduplicate_queues(queues: &mut Vec<QueueHandle>) {
    queues.sort_by(|left, right| left.get_name().cmp(right.get_name()));
    queues.dedup_by_key(|queue| queue.get_id());
}

/// The queues and the login that are deleted with a queue.
struct CascadeDeletions {
    queues: Vec<QueueHandle>,
    login: Option<Arc<Login>>,
}

/// Creates, changes and removes queues together with their logins and quotas, and deletes apps.
pub struct ProvisioningService {
    engine: Engine,
    apps: Arc<AppService>,
    logins: Arc<LoginService>,
    topology: Arc<TopologyService>,
}

impl ProvisioningService {
    pub fn new(
        engine: Engine,
        apps: Arc<AppService>,
        logins: Arc<LoginService>,
        topology: Arc<TopologyService>,
    ) -> Self {
        Self { engine, apps, logins, topology }
    }

    pub async fn delete_app(&self, app: &str) -> Result<()> {
        self.apps.require_app(app)?;
        let plan = || {
            if !self.engine.list_queues(Some(app)).is_empty()
                || !self.logins.list_logins(app).is_empty()
                || !self.engine.list_documents(CACHE_KIND, Some(app)).is_empty()
            {
                return Err(ServiceError::already_exists(format_args!(
                    "app {app:?} still has queues, logins or caches; delete them first"
                )));
            }
            let documents = [APP_KIND, Exchange::KIND, Binding::KIND]
                .into_iter()
                .flat_map(|kind| self.engine.list_documents(kind, Some(app)));
            Ok((documents.map(|document| Edit::remove(document.key.clone())).collect(), ()))
        };
        self.engine.edit_catalog(plan).await
    }

    pub async fn list_queue_views(&self, queues: &[QueueHandle]) -> Result<Vec<QueueView>> {
        let all_counts = self.engine.count_messages(queues).await?;
        Ok(queues.iter().zip(all_counts).map(|(queue, counts)| build_queue_view(queue, counts)).collect())
    }

    /// Creates a queue with the library's defaults and `patch`, or patches the one that exists.
    pub async fn declare_queue(
        &self,
        principal: &Principal,
        app: &str,
        name: &str,
        patch: &SettingsPatch,
    ) -> Result<QueueHandle> {
        let default_settings = principal.apply_login_quota(self.engine.get_default_settings(name));
        let settings = apply_authorized_patch(principal, &default_settings, patch)?;
        let (queue, was_created) = self.engine.declare_queue(app, name, Lifetime::Durable, || settings.clone()).await?;
        if !was_created && !patch.is_empty() {
            update_queue_settings(principal, &queue, patch).await?;
        }
        Ok(queue)
    }

    /// Creates a queue, its dead-letter queue and its login in one commit. `existing_login` is used instead of a login
    /// with generated credentials.
    pub async fn provision_queue(
        &self,
        app: &str,
        request: &ProvisionRequest,
        existing_login: Option<&Login>,
    ) -> Result<Login> {
        let name = request.name.as_str();
        check_name("an app", app)?;
        check_name("a queue", name)?;
        let max_deliveries = request.max_deliveries.unwrap_or(DEFAULT_MAX_DELIVERIES);
        if !(1..=MAX_DELIVERIES_LIMIT).contains(&max_deliveries) {
            return Err(ServiceError::invalid(format_args!(
                "max_deliveries is {max_deliveries}; it must be from 1 to {MAX_DELIVERIES_LIMIT}"
            )));
        }
        let plan = || {
            self.check_queue_name_available(app, name)?;
            let now = self.engine.now();
            // The login is read again, so that a concurrent password rotation is not overwritten.
            let mut login = match existing_login.and_then(|login| self.logins.find_login(&login.user)) {
                Some(stored_login) => Login::clone(&stored_login),
                None => {
                    let random_suffix = generate_secret()[..6].to_ascii_lowercase();
                    Login::new(app, &format!("{app}-{name}-{random_suffix}"), now)
                }
            };
            login.queue = Some(name.to_owned());
            login.default_since = request.default.then_some(now);
            login.storage_bytes = merge_limit(request.storage_bytes, None);
            login.memory_bytes = merge_limit(request.memory_bytes, None);

            let mut settings = QueueSettings::default();
            settings.max_redeliveries = Some(max_deliveries);
            settings.quota = Some(login.to_quota());
            let settings = wire::apply_settings_patch(&settings, &request.settings)?;
            let mut edits = self.engine.plan_queue_creation(app, name, settings, Lifetime::Durable)?;
            edits.push(self.logins.plan_login_update(&login));
            // Rewriting the app's document serializes concurrent calls, so that neither misses a variable collision.
            match self.engine.get_document(&build_app_key(app)) {
                Some(app_document) => edits.push(Edit::replace(&app_document, &app_document.value)),
                None => edits.extend(self.apps.plan_app_creation(app)),
            }
            Ok((edits, login))
        };
        self.engine.edit_catalog(plan).await
    }

    /// Fails if the queue `name` or its dead-letter queue exists, or if its variables would collide with another's.
    fn check_queue_name_available(&self, app: &str, name: &str) -> Result<()> {
        for queue_name in [name, &self.engine.get_dead_letter_queue_name(name)] {
            if self.engine.get_queue(app, queue_name).is_some() {
                return Err(ServiceError::already_exists(format_args!(
                    "queue {queue_name:?} already exists in app {app:?}"
                )));
            }
        }
        let logins = self.logins.list_logins(app);
        check_variable_collision(name, logins.iter().filter_map(|login| login.queue.as_deref()), &QUEUE_SUFFIXES)
    }

    pub async fn set_quota_limits(&self, app: &str, queue: &str, limits: &QuotaLimits) -> Result<()> {
        let plan = || {
            let stored_login = self.logins.get_queue_login(app, queue)?;
            let login = Login {
                storage_bytes: merge_limit(limits.storage_bytes, stored_login.storage_bytes),
                memory_bytes: merge_limit(limits.memory_bytes, stored_login.memory_bytes),
                ..Login::clone(&stored_login)
            };
            let queues = self.logins.list_login_queues(&login);
            Ok((self.plan_quota_update(&stored_login, &login, &queues)?, ()))
        };
        self.engine.edit_catalog(plan).await
    }

    /// Returns the edits that store `login` if it differs from `stored_login`, and apply its quota to `queues`.
    fn plan_quota_update(&self, stored_login: &Login, login: &Login, queues: &[QueueHandle]) -> Result<Vec<Edit>> {
        let mut edits = Vec::new();
        if login != stored_login {
            edits.push(self.logins.plan_login_update(login));
        }
        for queue in queues {
            edits.extend(queue.plan_settings_update(|settings| settings.quota = Some(login.to_quota()))?);
        }
        Ok(edits)
    }

    /// Applies `change` to the settings of every queue that has the note `note_key`, in one catalog edit.
    pub async fn update_queues_with_note(
        &self,
        note_key: &str,
        change: impl Fn(&mut QueueSettings),
    ) -> siding::Result<()> {
        let plan = || {
            let mut edits = Vec::new();
            for queue in self.engine.list_queues(None) {
                if queue.get_record().settings.notes.contains_key(note_key) {
                    edits.extend(queue.plan_settings_update(&change)?);
                }
            }
            Ok((edits, ()))
        };
        self.engine.edit_catalog(plan).await
    }

    /// Makes `user` the login of the existing queue `name`, as if they had been provisioned together. A limit or
    /// `is_default` that is `None` keeps its value.
    pub async fn assign_login(
        &self,
        app: &str,
        name: &str,
        user: &str,
        limits: &QuotaLimits,
        is_default: Option<bool>,
    ) -> Result<()> {
        let plan = || -> Result<_> {
            let queue = self.engine.require_queue(app, name)?;
            let Some(stored_login) = self.logins.find_login(user) else {
                return Err(ServiceError::not_found(format_args!("login {user:?} does not exist")));
            };
            let mut other_logins = self.logins.list_logins(app);
            other_logins.retain(|other| other.user != user);
            if stored_login.queue.as_deref() != Some(name) {
                let other_queues = other_logins.iter().filter_map(|other| other.queue.as_deref());
                check_variable_collision(name, other_queues, &QUEUE_SUFFIXES)?;
            }
            let latest_other_default = other_logins.iter().filter_map(|other| other.default_since).max();
            let login = Login {
                queue: Some(name.to_owned()),
                storage_bytes: merge_limit(limits.storage_bytes, stored_login.storage_bytes),
                memory_bytes: merge_limit(limits.memory_bytes, stored_login.memory_bytes),
                default_since: match is_default {
                    Some(true) if stored_login.default_since <= latest_other_default => Some(self.engine.now()),
                    Some(false) => None,
                    _ => stored_login.default_since,
                },
                ..Login::clone(&stored_login)
            };
            let mut queues = self.logins.list_login_queues(&login);
            queues.extend(self.find_dedicated_dead_letter_queue(&queue));
            queues.push(queue);
            deduplicate_queues(&mut queues);
            Ok((self.plan_quota_update(&stored_login, &login, &queues)?, ()))
        };
        self.engine.edit_catalog(plan).await
    }

    /// Returns the dead-letter queue of `queue` if it has the default name. Any other can be shared between queues.
    fn find_dedicated_dead_letter_queue(&self, queue: &QueueHandle) -> Option<QueueHandle> {
        let default_name = self.engine.get_dead_letter_queue_name(queue.get_name());
        queue.get_dead_letter_queue().filter(|dead_letter_queue| dead_letter_queue.get_name() == default_name)
    }

    /// Lists the queue `name`, its dedicated dead-letter queue, its login, and every queue that the login created.
    fn list_cascade_deletions(&self, app: &str, name: &str) -> Result<CascadeDeletions> {
        let mut queues = Vec::new();
        if let Some(queue) = self.engine.get_queue(app, name) {
            queues.extend(self.find_dedicated_dead_letter_queue(&queue));
            queues.push(queue);
        }
        let login = self.logins.find_queue_login(app, name);
        if let Some(login) = &login {
            queues.extend(self.logins.list_login_queues(login));
        }
        if queues.is_empty() && login.is_none() {
            return Err(Error::from_missing_queue(app, name).into());
        }
        deduplicate_queues(&mut queues);
        Ok(CascadeDeletions { queues, login })
    }

    /// Reports what removing the queue `name` deletes, and deletes it if `confirmed_name` equals `name`.
    pub async fn remove_queue(
        &self,
        principal: &Principal,
        app: &str,
        name: &str,
        confirmed_name: Option<&str>,
    ) -> Result<RemovalReport> {
        let CascadeDeletions { queues, login } = self.list_cascade_deletions(app, name)?;
        for queue_name in std::iter::once(name).chain(queues.iter().map(QueueHandle::get_name)) {
            self.topology.authorize_queue_deletion(principal, app, queue_name)?;
        }
        let report = RemovalReport {
            queues: self.list_queue_views(&queues).await?,
            login: login.map(|login| login.user.clone()),
            removed: confirmed_name == Some(name),
        };
        if report.removed {
            self.engine.edit_catalog(|| self.plan_cascade_deletion(app, name).map(|edits| (edits, ()))).await?;
        }
        Ok(report)
    }

    fn plan_cascade_deletion(&self, app: &str, name: &str) -> Result<Vec<Edit>> {
        let CascadeDeletions { queues, login } = self.list_cascade_deletions(app, name)?;
        let mut edits: Vec<_> = queues.iter().flat_map(QueueHandle::plan_deletion).collect();
        for queue in &queues {
            let webhook_key = build_webhook_key(app, queue.get_name());
            if self.engine.get_document(&webhook_key).is_some() {
                edits.push(Edit::remove(webhook_key));
            }
        }
        if let Some(login) = login {
            edits.push(self.logins.plan_login_update(&login.with_password(None)));
        }
        Ok(edits)
    }
}
