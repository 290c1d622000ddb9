//! Creating, changing and deleting caches.

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use siding_core::store::Edit;
use tokio::time::timeout;

use super::{
    CacheService, CacheSpec, CacheStatus, CacheView, Eviction, build_cache_key,
    process::{AOF_DIRECTORY, is_port_free},
};
use crate::{
    error::{Result, ServiceError},
    service::names::{CACHE_SUFFIXES, check_name, check_variable_collision},
    util::{
        secrets::generate_secret,
        units::{GB, MB, format_bytes},
    },
};

const DEFAULT_PORT: u16 = 6379;
/// Below the ephemeral port range, so that no outgoing connection can occupy a cache's port during a restart.
const RANDOM_PORT_RANGE: std::ops::Range<u16> = 16_380..26_380;
const MAX_RANDOM_PORT_ATTEMPTS: usize = 1000;
const STATUS_TIMEOUT: Duration = Duration::from_secs(15);

/// A cache to create.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCache {
    pub name: String,
    /// 64 MB to 4 GB; 256 MB by default. Data may use three quarters of it.
    pub memory_bytes: Option<u64>,
    #[serde(default)]
    pub eviction: Eviction,
    /// Whether the cache persists its data in an append-only file.
    #[serde(default)]
    pub persist: bool,
    /// 1 to 20 GB, only with `persist`; by default four times the memory, or 1 GB if that is more.
    pub storage_bytes: Option<u64>,
    /// Whether the app's `REDIS_URL` refers to this cache.
    #[serde(default)]
    pub default: bool,
}

#[derive(Clone, Copy)]
struct CacheLimits {
    memory_bytes: u64,
    /// `None` unless the cache is persistent.
    storage_bytes: Option<u64>,
}

impl NewCache {
    /// Validates the requested limits, and applies the defaults.
    fn resolve_limits(&self) -> Result<CacheLimits> {
        let memory_bytes = self.memory_bytes.unwrap_or(256 * MB);
        if !(64 * MB..=4 * GB).contains(&memory_bytes) {
            return Err(ServiceError::invalid(format_args!(
                "memory_bytes is {memory_bytes} ({}); it must be from 64 MB to 4 GB",
                format_bytes(memory_bytes)
            )));
        }
        if !self.persist {
            if self.storage_bytes.is_some() {
                return Err(ServiceError::invalid("storage_bytes applies only to a persistent cache; add --persist"));
            }
            return Ok(CacheLimits { memory_bytes, storage_bytes: None });
        }
        let storage_bytes = self.storage_bytes.unwrap_or((4 * memory_bytes).max(GB));
        if !(GB..=20 * GB).contains(&storage_bytes) {
            return Err(ServiceError::invalid(format_args!(
                "storage_bytes is {storage_bytes} ({}); it must be from 1 to 20 GB",
                format_bytes(storage_bytes)
            )));
        }
        Ok(CacheLimits { memory_bytes, storage_bytes: Some(storage_bytes) })
    }
}

impl CacheService {
    pub(super) fn require_cache_spec(&self, app: &str, name: &str) -> Result<Arc<CacheSpec>> {
        let spec = self.engine.get_document(&build_cache_key(app, name)).and_then(|document| document.parse_value());
        spec.ok_or_else(|| ServiceError::not_found(format_args!("cache {name:?} does not exist in app {app:?}")))
    }

    /// Waits up to [`STATUS_TIMEOUT`] until `is_expected_status` accepts the cache's status, on whichever node runs it.
    /// Returns its status on this node.
    async fn wait_for_status(
        &self,
        spec: &CacheSpec,
        is_expected_status: impl Fn(Option<&CacheStatus>) -> bool,
    ) -> Option<CacheStatus> {
        let is_local = self.open_directory().await.is_ok_and(|directory| directory.node_id == spec.node_id);
        let has_timed_out = if is_local {
            let mut receiver = self.statuses.subscribe();
            let status_change = receiver.wait_for(|statuses| is_expected_status(statuses.get(&spec.id)));
            timeout(STATUS_TIMEOUT, status_change).await.is_err()
        } else {
            timeout(STATUS_TIMEOUT, self.wait_for_published_status(&spec.id, is_expected_status)).await.is_err()
        };
        if has_timed_out {
            tracing::warn!(app = spec.app, cache = spec.name, "the cache did not apply a change in {STATUS_TIMEOUT:?}");
        }
        self.statuses.borrow().get(&spec.id).cloned()
    }

    /// Creates a cache on this node, and waits until it runs. If it does not start, it is deleted again.
    pub async fn create_cache(&self, app: &str, request: &NewCache) -> Result<CacheView> {
        let name = request.name.as_str();
        check_name("an app", app)?;
        check_name("a cache", name)?;
        let limits = request.resolve_limits()?;
        self.require_settings()?.find_program()?;
        let has_left_starting = |status: Option<&CacheStatus>| !matches!(status, None | Some(CacheStatus::Starting));
        let mut last_error = String::new();
        // Another process can bind the port between the check and the start, so a second attempt uses a random port.
        for preferred_port in [Some(DEFAULT_PORT), None] {
            let spec = self.insert_cache_spec(app, request, limits, preferred_port).await?;
            last_error = match self.wait_for_status(&spec, has_left_starting).await {
                Some(CacheStatus::Running { .. }) => return self.get_cache_view(app, name).await,
                Some(CacheStatus::Restarting { cause }) => cause,
                _ => format!("it did not respond within {STATUS_TIMEOUT:?}"),
            };
            self.delete_cache(app, name).await?;
        }
        Err(ServiceError::unavailable(format_args!(
            "cache {name:?} did not start, so nothing was created: {last_error}"
        )))
    }

    async fn insert_cache_spec(
        &self,
        app: &str,
        request: &NewCache,
        limits: CacheLimits,
        preferred_port: Option<u16>,
    ) -> Result<CacheSpec> {
        let name = request.name.as_str();
        let bind_ip = self.require_settings()?.bind_ip;
        let node_id = &self.open_directory().await?.node_id;
        let plan = || {
            if self.require_cache_spec(app, name).is_ok() {
                return Err(ServiceError::already_exists(format_args!("cache {name:?} already exists in app {app:?}")));
            }
            let existing_specs = self.list_cache_specs(None);
            let existing_names = existing_specs.iter().filter(|spec| spec.app == app).map(|spec| spec.name.as_str());
            check_variable_collision(name, existing_names, &CACHE_SUFFIXES)?;

            // A cache that is restarting does not hold its port, so the specs are checked too.
            let is_assigned = |port| existing_specs.iter().any(|spec| spec.port == port && spec.node_id == *node_id);
            let random_ports = std::iter::repeat_with(|| fastrand::u16(RANDOM_PORT_RANGE));
            let port = preferred_port
                .into_iter()
                .chain(random_ports.take(MAX_RANDOM_PORT_ATTEMPTS))
                .find(|port| !is_assigned(*port) && is_port_free(bind_ip, *port))
                .ok_or_else(|| {
                    ServiceError::unavailable(format_args!("no port is free on {bind_ip} for cache {name:?}"))
                })?;

            let now = self.engine.now();
            let spec = CacheSpec {
                id: generate_secret(),
                app: app.to_owned(),
                name: name.to_owned(),
                memory_bytes: limits.memory_bytes,
                eviction: request.eviction,
                storage_bytes: limits.storage_bytes,
                host: bind_ip.to_string(),
                port,
                password: generate_secret(),
                admin_password: generate_secret(),
                node_id: node_id.clone(),
                node_name: self.node_name.clone(),
                default_since: request.default.then_some(now),
                created_at: now,
            };
            let mut edits = Vec::from_iter(self.apps.plan_app_creation(app));
            edits.push(Edit::create(build_cache_key(app, name), &spec));
            Ok((edits, spec))
        };
        self.engine.edit_catalog(plan).await
    }

    pub async fn rotate_cache_password(&self, app: &str, name: &str) -> Result<()> {
        let plan = || -> Result<_> {
            let mut spec = Arc::unwrap_or_clone(self.require_cache_spec(app, name)?);
            spec.password = generate_secret();
            let document = self.engine.get_document(&build_cache_key(app, name));
            let edit = document.map(|document| Edit::replace(&document, &spec));
            Ok((Vec::from_iter(edit), spec))
        };
        let spec = self.engine.edit_catalog(plan).await?;
        let is_applied = |status: Option<&CacheStatus>| match status {
            Some(CacheStatus::Running { password, .. }) => *password == spec.password,
            // A cache that is not running starts with the new password.
            _ => true,
        };
        self.wait_for_status(&spec, is_applied).await;
        Ok(())
    }

    /// Stores the current `cache_bind` as the cache's `host`, so that its variables name the address that it listens on.
    pub(super) async fn update_cache_host(&self, spec: &CacheSpec) -> Result<()> {
        let host = self.require_settings()?.bind_ip.to_string();
        if spec.host == host {
            return Ok(());
        }
        let plan = || {
            let edit = self.engine.get_document(&build_cache_key(&spec.app, &spec.name)).and_then(|document| {
                let current = document.parse_value::<CacheSpec>().filter(|current| current.id == spec.id)?;
                Some(Edit::replace(&document, &CacheSpec { host: host.clone(), ..CacheSpec::clone(&current) }))
            });
            Ok((Vec::from_iter(edit), ()))
        };
        self.engine.edit_catalog(plan).await
    }

    /// Deletes a cache, and waits until its process has stopped.
    pub async fn delete_cache(&self, app: &str, name: &str) -> Result<()> {
        let plan = || -> Result<_> {
            let spec = self.require_cache_spec(app, name)?;
            Ok((vec![Edit::remove(build_cache_key(app, name))], spec))
        };
        let spec = self.engine.edit_catalog(plan).await?;
        self.wait_for_status(&spec, |status| status.is_none()).await;
        Ok(())
    }

    /// Returns the directory of each persistent cache's append-only files.
    pub async fn list_aof_directories(&self) -> Result<Vec<PathBuf>> {
        let mut directories = Vec::new();
        for spec in self.list_cache_specs(None).iter().filter(|spec| spec.storage_bytes.is_some()) {
            directories.push(self.open_directory().await?.path.join(&spec.id).join(AOF_DIRECTORY));
        }
        Ok(directories)
    }
}
