//! Apps. An app exists if it has a catalog document or a queue. The default app always exists.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use siding_core::{
    engine::{DEFAULT_APP, Engine},
    store::{DocumentKey, Edit},
};

use super::names::check_name;
use crate::{
    auth::principal::Principal,
    error::{Result, ServiceError},
};

pub const APP_KIND: &str = "app";

/// A namespace of queues and caches.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct AppView {
    pub name: String,
    /// The app's SQS account id.
    pub account: String,
    /// The app's AMQP virtual host.
    pub vhost: String,
}

impl AppView {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), account: get_account_id(name), vhost: get_vhost_name(name).to_owned() }
    }
}

/// Derives a 12-digit SQS account id from `app` alone, so that queue URLs are the same on every store.
pub fn get_account_id(app: &str) -> String {
    if app == DEFAULT_APP {
        return "000000000000".to_owned();
    }
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, app.as_bytes());
    let hash = u64::from_be_bytes(*digest.as_ref().first_chunk().expect("a digest is 32 bytes"));
    (100_000_000_000 + hash % 900_000_000_000).to_string()
}

pub fn get_vhost_name(app: &str) -> &str {
    if app == DEFAULT_APP { "/" } else { app }
}

pub fn get_app_of_vhost(vhost: &str) -> &str {
    if vhost == "/" { DEFAULT_APP } else { vhost }
}

pub fn build_app_key(app: &str) -> DocumentKey {
    DocumentKey::new(APP_KIND, app, "")
}

/// Lists and creates apps.
pub struct AppService {
    engine: Engine,
}

impl AppService {
    pub fn new(engine: Engine) -> Self {
        Self { engine }
    }

    /// Returns the apps that `principal` is authorized for.
    pub fn list_apps(&self, principal: &Principal) -> BTreeSet<String> {
        if let Some(confined_app) = principal.get_confined_app() {
            return [confined_app.to_owned()].into();
        }
        let created_apps =
            self.engine.list_documents(APP_KIND, None).into_iter().map(|document| document.key.app.clone());
        created_apps.chain(self.engine.list_apps()).chain([DEFAULT_APP.to_owned()]).collect()
    }

    pub fn has_app(&self, app: &str) -> bool {
        app == DEFAULT_APP
            || self.engine.get_document(&build_app_key(app)).is_some()
            || self.engine.list_apps().iter().any(|name| name == app)
    }

    /// Fails if `app` does not exist.
    pub fn require_app(&self, app: &str) -> Result<()> {
        if self.has_app(app) {
            return Ok(());
        }
        Err(ServiceError::not_found(format_args!("app {app:?} does not exist; create a queue or a cache in it first")))
    }

    /// Returns the edit that creates the document of `app`, or `None` if it exists.
    pub fn plan_app_creation(&self, app: &str) -> Option<Edit> {
        let key = build_app_key(app);
        self.engine.get_document(&key).is_none().then(|| Edit::put(key, &serde_json::Map::new()))
    }

    pub async fn create_app(&self, app: &str) -> Result<()> {
        check_name("an app", app)?;
        self.engine.edit_catalog(|| Ok((Vec::from_iter(self.plan_app_creation(app)), ()))).await
    }
}
