//! Applies the queues, logins and schedules that the settings file declares, at every start and on SIGHUP. Nothing
//! that the file omits is deleted.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use siding::{Siding, Timing, internal::wire::NewMessage, schedule::Plan};
use siding_core::{
    engine::DEFAULT_APP,
    store::{Edit, QueueRecord},
};

use super::{
    ServerOptions,
    options::{Size, parse_size_option},
    services::{ServiceOptions, Services},
};
use crate::{
    auth::{
        login::{LOGIN_KIND, Login},
        principal::Principal,
    },
    protocol::aws::sqs,
    service::{
        apps::APP_KIND,
        provisioning::{ProvisionRequest, QuotaLimits, SettingsPatch},
        webhooks::{WEBHOOK_KIND, WebhookSpec},
    },
    util::{secrets::generate_secret, units},
};

fn get_default_app() -> String {
    DEFAULT_APP.to_owned()
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredQueue {
    #[serde(default = "get_default_app")]
    app: String,
    name: String,
    max_deliveries: Option<u32>,
    storage: Option<Size>,
    memory: Option<Size>,
    default: Option<bool>,
    user: Option<String>,
    password: Option<String>,
    #[serde(default)]
    settings: SettingsPatch,
    /// With this table, even an empty one, the queue is created as by SQS's CreateQueue, with no login.
    sqs: Option<BTreeMap<String, Value>>,
    webhook: Option<WebhookSpec>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredLogin {
    #[serde(default = "get_default_app")]
    app: String,
    user: String,
    password: String,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredSchedule {
    #[serde(default = "get_default_app")]
    app: String,
    name: String,
    queue: String,
    cron: Option<String>,
    zone: Option<String>,
    every: Option<String>,
    message: NewMessage,
}

/// Applies the declarations in `options`. If one of them is invalid, none is applied.
pub async fn apply_settings_file(services: &Services, options: &ServerOptions) -> anyhow::Result<()> {
    if options.queues.is_empty() && options.logins.is_empty() && options.schedules.is_empty() {
        return Ok(());
    }
    check_duplicates(options)?;
    validate_on_catalog_copy(services, options).await?;
    check_ambiguous_passwords(services, options)?;
    apply_declarations(services, options).await.context("some declarations may have been applied")?;
    log_revoked_credentials(services, options);
    Ok(())
}

/// Lists every user in the file, with its password if the file sets one.
fn list_credentials(options: &ServerOptions) -> impl Iterator<Item = (&String, Option<&String>)> {
    let login_credentials = options.logins.iter().map(|login| (&login.user, Some(&login.password)));
    let queue_credentials =
        options.queues.iter().filter_map(|queue| Some((queue.user.as_ref()?, queue.password.as_ref())));
    login_credentials.chain(queue_credentials)
}

/// Refuses a declaration that a later one would override.
fn check_duplicates(options: &ServerOptions) -> anyhow::Result<()> {
    let mut queue_names = HashSet::new();
    let mut apps_with_default = HashSet::new();
    for DeclaredQueue { app, name, default, .. } in &options.queues {
        ensure!(queue_names.insert((app, name)), "the queue {name:?} of app {app:?} is declared twice");
        if *default == Some(true) {
            ensure!(apps_with_default.insert(app), "the app {app:?} has two queues with `default = true`");
        }
    }
    let mut schedule_names = HashSet::new();
    for DeclaredSchedule { app, name, .. } in &options.schedules {
        ensure!(schedule_names.insert((app, name)), "the schedule {name:?} of app {app:?} is declared twice");
    }
    let mut passwords = HashMap::new();
    for (user, password) in list_credentials(options).filter(|(_, password)| password.is_some()) {
        let first_password = *passwords.entry(user).or_insert(password);
        ensure!(first_password == password, "the user {user:?} is declared with two different passwords");
    }
    Ok(())
}

/// Refuses to choose between the file's password and a stored one, if the store does not record which is newer.
fn check_ambiguous_passwords(services: &Services, options: &ServerOptions) -> anyhow::Result<()> {
    for (user, password) in list_credentials(options) {
        if password.is_some_and(|password| services.logins.has_ambiguous_password(user, password)) {
            bail!(
                "the password of user {user:?} differs from the stored one, and Siding 0.1.0 did not record which is \
                 newer. Put the login's current password in the file and start once; after that, a new password in \
                 the file takes effect. If you do not know the current password, start without this declaration, and \
                 use the one that `siding logins rotate-password APP {user}` prints"
            );
        }
    }
    Ok(())
}

/// A dry run on an in-memory copy of the catalog, so that an invalid declaration is found before any is applied.
async fn validate_on_catalog_copy(services: &Services, options: &ServerOptions) -> anyhow::Result<()> {
    services.engine.ensure_catalog_current().await?;
    let siding =
        Siding::builder().dead_letter_suffix(services.engine.get_dead_letter_queue_name("")).open("memory").await?;

    // It has no background tasks, so it calls no webhook.
    let catalog_copy = Services::new(siding, ServiceOptions::with_admin_token(generate_secret()))?;
    let kinds = [APP_KIND, LOGIN_KIND, QueueRecord::KIND, WEBHOOK_KIND];
    let documents = kinds.into_iter().flat_map(|kind| services.engine.list_documents(kind, None));
    let edits: Vec<_> = documents.map(|document| Edit::put(document.key.clone(), &document.value)).collect();

    let dry_run = async {
        catalog_copy.engine.edit_catalog(|| Ok::<_, siding::Error>((edits.clone(), ()))).await?;
        apply_declarations(&catalog_copy, options).await?;
        // Some conflicts appear only once the queues exist, and would otherwise fail the next start.
        apply_declarations(&catalog_copy, options).await?;
        check_ordered_changes(services, &catalog_copy, options).await
    };
    let result = dry_run.await;
    catalog_copy.siding.close().await?;
    result
}

/// The copy has no messages, so the dry run cannot check the one rule that depends on them.
async fn check_ordered_changes(
    services: &Services,
    catalog_copy: &Services,
    options: &ServerOptions,
) -> anyhow::Result<()> {
    for DeclaredQueue { app, name, .. } in &options.queues {
        let Some((current, updated)) =
            services.engine.get_queue(app, name).zip(catalog_copy.engine.get_queue(app, name))
        else {
            continue;
        };
        if current.get_record().settings.ordered != updated.get_record().settings.ordered
            && current.count_messages().await?.get_total() > 0
        {
            bail!("the queue {name:?} cannot be declared: `ordered` can only be changed while the queue is empty");
        }
    }
    Ok(())
}

fn log_revoked_credentials(services: &Services, options: &ServerOptions) {
    let Some(path) = options.config.as_ref().map(|path| path.display()) else { return };
    for (user, file_password) in list_credentials(options) {
        let Some(login) = services.logins.find_login(user) else { continue };
        if login.password.is_none() {
            tracing::warn!(
                "the login {user:?} in {path} was deleted; to create it again, set a new password in that file"
            );
        } else if file_password.is_some() && file_password != login.password.as_ref() {
            tracing::warn!("the password of {user:?} in {path} was revoked; set a new password in that file");
        }
    }
}

async fn apply_declarations(services: &Services, options: &ServerOptions) -> anyhow::Result<()> {
    for DeclaredLogin { app, user, password } in &options.logins {
        services
            .logins
            .declare_login(app, user, Some(password))
            .await
            .with_context(|| format!("the login {user:?} cannot be declared"))?;
    }
    // A redrive policy's target must exist before the policy is set.
    let (redrive_sources, other_queues): (Vec<_>, Vec<_>) = options
        .queues
        .iter()
        .partition(|queue| queue.sqs.as_ref().is_some_and(|sqs| sqs.contains_key("RedrivePolicy")));
    for queue in other_queues.into_iter().chain(redrive_sources) {
        queue
            .apply_declaration(services)
            .await
            .with_context(|| format!("the queue {:?} cannot be declared", queue.name))?;
    }
    for schedule in &options.schedules {
        schedule
            .apply_declaration(services)
            .await
            .with_context(|| format!("the schedule {:?} cannot be declared", schedule.name))?;
    }
    Ok(())
}

impl DeclaredQueue {
    async fn apply_declaration(&self, services: &Services) -> anyhow::Result<()> {
        let Self { app, name, .. } = self;
        let mut settings = self.settings.clone();
        if let Some(max_deliveries) = self.max_deliveries {
            let overridden = settings.insert("max_redeliveries".to_owned(), max_deliveries.into());
            ensure!(overridden.is_none(), "give either `max_deliveries` or `settings.max_redeliveries`");
        }
        if let Some(attributes) = &self.sqs {
            if attributes.contains_key("RedrivePolicy") && settings.contains_key("max_redeliveries") {
                bail!("give either `sqs.RedrivePolicy`, or `max_deliveries` or `settings.max_redeliveries`");
            }
            self.declare_sqs_queue(services, attributes.clone()).await?;
        } else {
            self.provision_with_login(services).await?;
        }
        services.provisioning.declare_queue(&Principal::Admin, app, name, &settings).await?;
        if let Some(webhook) = &self.webhook {
            services.webhooks.set_webhook(app, name, webhook).await?;
        }
        Ok(())
    }

    async fn declare_sqs_queue(
        &self,
        services: &Services,
        mut attributes: BTreeMap<String, Value>,
    ) -> anyhow::Result<()> {
        if self.user.is_some() || self.password.is_some() || self.storage.is_some() || self.memory.is_some() {
            bail!(
                "`user`, `password`, `storage` and `memory` do not apply to a queue with `sqs` attributes; declare a \
                 login under [[logins]]"
            );
        }
        ensure!(self.default != Some(true), "`default` needs a login, which a queue with `sqs` attributes lacks");
        let format_value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        // An ARN contains the app's account number, which the file's author may not know, so a queue name is accepted.
        let target = attributes.get_mut("RedrivePolicy").and_then(|policy| policy.get_mut("deadLetterTargetArn"));
        if let Some(target) = target.filter(|target| !format_value(target).starts_with("arn:")) {
            *target = sqs::build_queue_arn("", &self.app, &format_value(target)).into();
        }
        let text_attributes = attributes.iter().map(|(name, value)| (name.clone(), format_value(value))).collect();
        services.apps.create_app(&self.app).await?;
        sqs::declare_queue(&services.engine, &self.app, &self.name, &text_attributes).await?;
        Ok(())
    }

    /// Creates the queue with a login, or applies `user`, `password`, the quota and `default` to an existing queue.
    async fn provision_with_login(&self, services: &Services) -> anyhow::Result<()> {
        let Self { app, name, .. } = self;
        let limits = QuotaLimits {
            storage_bytes: parse_size_option(self.storage.as_ref(), "storage", units::GB)?,
            memory_bytes: parse_size_option(self.memory.as_ref(), "memory", units::MB)?,
        };
        let current_login = services.logins.find_queue_login(app, name);
        if let Some((current, user)) = current_login.as_ref().zip(self.user.as_ref()) {
            ensure!(current.user == *user, "`user` is {user:?}, but the queue's login is {:?}", current.user);
        }
        let stored_login = current_login.clone().or_else(|| self.find_deleted_login(services));
        let login = match self.user.as_ref().or(stored_login.as_ref().map(|login| &login.user)) {
            Some(user) => Some(services.logins.declare_login(app, user, self.password.as_deref()).await?),
            None if self.password.is_some() => bail!("`password` requires `user`"),
            None => None,
        };

        let queue_names = [name.clone(), services.engine.get_dead_letter_queue_name(name)];
        if current_login.is_none() && queue_names.iter().all(|name| services.engine.get_queue(app, name).is_none()) {
            let request = ProvisionRequest {
                name: name.clone(),
                max_deliveries: self.max_deliveries,
                storage_bytes: limits.storage_bytes,
                memory_bytes: limits.memory_bytes,
                default: self.default == Some(true),
                settings: self.settings.clone(),
            };
            return match services.provisioning.provision_queue(app, &request, login.as_ref()).await {
                Ok(_) => Ok(()),
                // Another node with the same file has created the queue.
                Err(_) if services.engine.get_queue(app, name).is_some() => Ok(()),
                Err(error) => Err(error.into()),
            };
        }

        services.provisioning.declare_queue(&Principal::Admin, app, name, &self.settings).await?;
        let needs_login = self.storage.is_some() || self.memory.is_some() || self.default == Some(true);
        let Some(login) = login else {
            ensure!(
                !needs_login,
                "the queue exists without a login, which `storage`, `memory` and `default` require; add `user`"
            );
            return Ok(());
        };
        match login.queue.filter(|other| other != name && services.engine.get_queue(app, other).is_some()) {
            Some(other) if needs_login => {
                bail!(
                    "the user {:?} belongs to the queue {other:?}; set `storage`, `memory` and `default` there",
                    login.user
                )
            }
            Some(_) => Ok(()),
            None => Ok(services.provisioning.assign_login(app, name, &login.user, &limits, self.default).await?),
        }
    }

    /// Returns the deleted login that the queue was provisioned with.
    fn find_deleted_login(&self, services: &Services) -> Option<Arc<Login>> {
        let record = services.engine.get_queue(&self.app, &self.name)?.get_record();
        let login = services.logins.find_login(&record.settings.quota.as_ref()?.name)?;
        (login.password.is_none() && login.queue.as_ref() == Some(&self.name)).then_some(login)
    }
}

impl DeclaredSchedule {
    async fn apply_declaration(&self, services: &Services) -> anyhow::Result<()> {
        let timing = match (&self.cron, &self.every) {
            (Some(expression), None) => Timing::cron(expression, self.zone.as_deref().unwrap_or("UTC")),
            (None, Some(_)) if self.zone.is_some() => bail!("`zone` applies only to `cron`, not to `every`"),
            (None, Some(interval)) => {
                Timing::every(units::parse_duration(interval).map_err(|cause| anyhow!("every: {cause}"))?)
            }
            _ => bail!("give either `cron` or `every`"),
        };
        let plan = Plan { queue: self.queue.clone(), timing, message: self.message.clone() };
        services.engine.set_schedule(&self.app, &self.name, plan).await?;
        Ok(())
    }
}
