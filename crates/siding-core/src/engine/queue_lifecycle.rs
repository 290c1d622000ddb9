//! Looks up, creates, updates and deletes queues, which are catalog documents.

use std::sync::Arc;

use super::{Engine, QueueHandle, catalog::validate_name, queue::QueueCore};
use crate::{
    DeadLetterTarget, Error, QueueId, QueueSettings, Result, generate_random_u64,
    routing::Destination,
    schedule::Schedule,
    store::{Document, DocumentKey, Edit, ExpectedVersion, Lifetime, QueueRecord},
};

impl Engine {
    pub(super) fn create_handle(&self, core: &Arc<QueueCore>) -> QueueHandle {
        QueueHandle { engine: self.clone(), core: core.clone(), allows_undeliverable_pushes: false }
    }

    /// Returns the queue `name` from the catalog cache.
    pub fn get_queue(&self, app: &str, name: &str) -> Option<QueueHandle> {
        self.0.catalog_cache.index.read().get_app(app).queues.get(name).map(|core| self.create_handle(core))
    }

    /// As [`get_queue`](Self::get_queue), but a missing queue is an error.
    pub fn require_queue(&self, app: &str, name: &str) -> Result<QueueHandle> {
        self.get_queue(app, name).ok_or_else(|| Error::from_missing_queue(app, name))
    }

    /// Returns the queue `id` from the catalog cache.
    pub fn get_queue_by_id(&self, id: QueueId) -> Option<QueueHandle> {
        self.0.catalog_cache.index.read().queues_by_id.get(&id).map(|core| self.create_handle(core))
    }

    /// Returns the queue `name`, refreshing the catalog cache on a miss, since another node may have just created it.
    pub async fn find_queue(&self, app: &str, name: &str) -> Result<QueueHandle> {
        if let Some(queue) = self.get_queue(app, name) {
            return Ok(queue);
        }
        self.refresh_catalog().await?;
        self.require_queue(app, name)
    }

    /// Lists the queues of `app`, or of all apps, sorted by app and name.
    pub fn list_queues(&self, app: Option<&str>) -> Vec<QueueHandle> {
        let documents = self.list_documents(QueueRecord::KIND, app);
        documents.iter().filter_map(|document| self.get_queue(&document.key.app, &document.key.name)).collect()
    }

    /// Lists the apps that have queues.
    pub fn list_apps(&self) -> Vec<String> {
        let index = self.0.catalog_cache.index.read();
        index.apps.iter().filter(|(_, app)| !app.queues.is_empty()).map(|(name, _)| name.clone()).collect()
    }

    /// Returns the name of the default dead-letter queue of the queue `name`.
    pub fn get_dead_letter_queue_name(&self, name: &str) -> String {
        format!("{name}{}", self.0.dead_letter_suffix)
    }

    /// Returns the library's default settings for the queue `name`. A dead-letter queue gets no dead-letter target.
    pub fn get_default_settings(&self, name: &str) -> QueueSettings {
        if name.ends_with(&self.0.dead_letter_suffix) {
            QueueSettings::without_dead_letters()
        } else {
            QueueSettings::default()
        }
    }

    /// Returns the queue `name` and whether this call created it. A new queue gets the result of `settings`.
    pub async fn declare_queue(
        &self,
        app: &str,
        name: &str,
        lifetime: Lifetime,
        settings: impl Fn() -> QueueSettings,
    ) -> Result<(QueueHandle, bool)> {
        if let Some(queue) = self.get_queue(app, name) {
            // The edit that created it may still be propagating.
            if let Some(document) = self.get_document(&queue.core.key) {
                self.0.store.wait_for_catalog_propagation(document.version).await?;
            }
            return Ok((queue, false));
        }
        let plan = || match self.get_queue(app, name) {
            Some(_) => Ok((Vec::new(), false)),
            None => self.plan_queue_creation(app, name, settings(), lifetime).map(|edits| (edits, true)),
        };
        let is_created = self.edit_catalog(plan).await?;
        Ok((self.require_queue(app, name)?, is_created))
    }

    /// Returns the edits that create a queue, and its dead-letter queue if that is missing.
    pub fn plan_queue_creation(
        &self,
        app: &str,
        name: &str,
        mut settings: QueueSettings,
        lifetime: Lifetime,
    ) -> Result<Vec<Edit>> {
        validate_name("app", app)?;
        validate_name("queue", name)?;
        let mut edits = self.plan_dead_letter_queue(app, name, &mut settings, lifetime)?;
        settings.validate_settings()?;
        let now = self.now();
        let record = QueueRecord { id: QueueId(generate_random_u64()), created_at: now, modified_at: now, settings };
        edits.push(Edit::create(DocumentKey::new(QueueRecord::KIND, app, name), &record).with_lifetime(lifetime));
        Ok(edits)
    }

    /// Resolves [`DeadLetterTarget::Sibling`] in `settings`, and returns the edits that create a missing target queue.
    fn plan_dead_letter_queue(
        &self,
        app: &str,
        name: &str,
        settings: &mut QueueSettings,
        lifetime: Lifetime,
    ) -> Result<Vec<Edit>> {
        if settings.dead_letters == DeadLetterTarget::Sibling {
            settings.dead_letters = DeadLetterTarget::Queue { name: self.get_dead_letter_queue_name(name) };
        }
        match &settings.dead_letters {
            DeadLetterTarget::Queue { name: target_name } if target_name == name => {
                Err(Error::invalid(format_args!("queue {name:?} cannot be its own dead-letter queue")))
            }
            DeadLetterTarget::Queue { name: target_name } if self.get_queue(app, target_name).is_none() => {
                let settings = QueueSettings { quota: settings.quota.clone(), ..QueueSettings::without_dead_letters() };
                self.plan_queue_creation(app, target_name, settings, lifetime)
            }
            _ => Ok(Vec::new()),
        }
    }
}

fn wrap_infallible(change: impl Fn(&mut QueueSettings)) -> impl Fn(&mut QueueSettings) -> Result<()> {
    move |settings| {
        change(settings);
        Ok(())
    }
}

impl QueueHandle {
    pub(super) fn get_document(&self) -> Result<(Arc<Document>, Arc<QueueRecord>)> {
        let document = self.engine.get_document(&self.core.key).ok_or_else(|| self.core.build_missing_error())?;
        let record = document.parse_value::<QueueRecord>().filter(|record| record.id == self.get_id());
        Ok((document, record.ok_or_else(|| self.core.build_missing_error())?))
    }

    /// Reads the queue's current settings from the store.
    pub async fn fetch_settings(&self) -> Result<QueueSettings> {
        self.engine.refresh_catalog().await?;
        let (_, record) = self.get_document()?;
        Ok(record.settings.clone())
    }

    /// Returns the edits that apply `change` to the queue's settings. There are none if the settings stay equal.
    pub fn try_plan_settings_update<E: From<Error>>(
        &self,
        change: impl FnOnce(&mut QueueSettings) -> Result<(), E>,
    ) -> Result<Vec<Edit>, E> {
        let (document, old) = self.get_document()?;
        let mut settings = old.settings.clone();
        change(&mut settings)?;
        let mut edits = Vec::new();
        if settings.dead_letters != old.settings.dead_letters {
            edits = self.engine.plan_dead_letter_queue(
                self.get_app(),
                self.get_name(),
                &mut settings,
                self.get_lifetime(),
            )?;
        }
        settings.validate_settings()?;
        if settings != old.settings {
            let record = QueueRecord { modified_at: self.engine.now(), settings, ..*old };
            edits.push(Edit::replace(&document, &record));
        }
        Ok(edits)
    }

    /// Applies `change` to the queue's settings. It runs again after a concurrent update.
    pub async fn try_update_settings<E: From<Error>>(
        &self,
        mut change: impl FnMut(&mut QueueSettings) -> Result<(), E>,
    ) -> Result<(), E> {
        let is_empty = self.count_messages().await?.get_total() == 0;
        let mut validated_change = |settings: &mut QueueSettings| {
            let was_ordered = settings.ordered;
            change(settings)?;
            if settings.ordered != was_ordered && !is_empty {
                let text = format!(
                    "`ordered` can only be changed while the queue is empty, and {:?} has messages",
                    self.get_name()
                );
                return Err(E::from(Error::Invalid(text)));
            }
            Ok(())
        };
        self.engine.edit_catalog(|| Ok((self.try_plan_settings_update(&mut validated_change)?, ()))).await
    }

    /// As [`try_update_settings`](Self::try_update_settings), with a change that cannot fail.
    pub async fn update_settings(&self, change: impl Fn(&mut QueueSettings)) -> Result<()> {
        self.try_update_settings(wrap_infallible(change)).await
    }

    /// As [`try_plan_settings_update`](Self::try_plan_settings_update), with a change that cannot fail.
    pub fn plan_settings_update(&self, change: impl Fn(&mut QueueSettings)) -> Result<Vec<Edit>> {
        self.try_plan_settings_update(wrap_infallible(change))
    }

    /// Returns the edits that delete the queue with its messages, bindings and schedules, but not its dead-letter queue.
    pub fn plan_deletion(&self) -> Vec<Edit> {
        // The queue is already deleted.
        let Ok((document, _)) = self.get_document() else { return Vec::new() };
        let bindings = self.engine.list_bindings_to(self.get_app(), &Destination::Queue(self.get_id()));
        let mut edits = self.engine.plan_unbinding(self.get_app(), &bindings);
        for schedule_document in self.engine.list_documents(Schedule::KIND, Some(self.get_app())) {
            if schedule_document
                .parse_value::<Schedule>()
                .is_some_and(|schedule| schedule.plan.queue == self.get_name())
            {
                edits.push(Edit::remove(schedule_document.key.clone()));
            }
        }
        edits
            .push(Edit::remove(document.key.clone()).with_expected_version(ExpectedVersion::Version(document.version)));
        edits
    }

    /// Deletes the queue with its messages, bindings and schedules, but not its dead-letter queue.
    pub async fn delete_queue(&self) -> Result<()> {
        self.engine.edit_catalog(|| Ok((self.plan_deletion(), ()))).await
    }
}
