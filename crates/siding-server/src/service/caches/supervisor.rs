//! Reconciles this node's cache processes with the catalog.

use std::{
    collections::HashMap,
    convert::Infallible,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::watch, time::sleep};

use super::{
    CacheService, CacheSettings, CacheSpec, CacheStatus, admin_connection::AdminConnection, process::CacheProcess,
};
use crate::{
    error::{Result, ServiceError},
    util::{
        files::{create_private_directory, write_private_file},
        secrets::generate_secret,
    },
};

const MIN_RESTART_BACKOFF: Duration = Duration::from_millis(100);
const MAX_RESTART_BACKOFF: Duration = Duration::from_secs(10);
/// In this time, a persistent cache can write about a tenth of the minimum storage limit.
const STORAGE_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

/// The parent directory of this store's caches. Stores that share a data directory each have their own.
pub struct CacheDirectory {
    pub path: PathBuf,
    /// Identifies this node on a shared store. It is kept in the directory, so that it persists across restarts.
    pub node_id: Option<String>,
    _lock_file: File,
}

impl CacheService {
    pub(super) fn require_settings(&self) -> Result<&CacheSettings> {
        self.settings.as_ref().ok_or_else(|| ServiceError::invalid("only `siding serve` runs caches"))
    }

    /// Returns the cache directory. The first successful call creates and locks it.
    pub(super) async fn open_directory(&self) -> Result<&CacheDirectory> {
        let lock_directory = async || {
            let root_directory = &self.require_settings()?.root_directory;
            let directory_name = self.engine.get_or_create_constant("cache-folder", generate_secret).await?;
            let path = root_directory.join(&*directory_name);
            create_private_directory(&path)?;
            let lock_file = File::create(path.join("lock"))?;
            lock_file.try_lock().map_err(|_| {
                ServiceError::invalid(format_args!(
                    "another node runs caches in {}; each node needs its own data directory",
                    root_directory.display()
                ))
            })?;
            let node_id_path = path.join("node");
            if self.engine.get_store_capabilities().is_shared && !node_id_path.exists() {
                write_private_file(&node_id_path, generate_secret().as_bytes())?;
            }
            // The file does not exist unless the store is shared.
            let node_id = fs::read_to_string(node_id_path).ok();
            Ok(CacheDirectory { path, node_id, _lock_file: lock_file })
        };
        self.directory.get_or_try_init(lock_directory).await
    }

    fn set_status(&self, cache_id: &str, status: CacheStatus) {
        self.statuses.send_modify(|statuses| {
            statuses.insert(cache_id.to_owned(), status);
        });
    }
}

/// Sends spec changes to the task of each cache, by cache id. Dropping a sender signals that the cache was deleted.
type SpecSenders = HashMap<String, watch::Sender<Arc<CacheSpec>>>;

/// Reconciles the cache tasks after each catalog change, until shutdown.
pub async fn supervise_caches(service: Arc<CacheService>) {
    let mut revisions = service.engine.subscribe_to_catalog();
    let mut spec_senders = SpecSenders::new();
    let mut has_removed_orphans = false;
    let mut has_logged_error = false;
    loop {
        let specs = service.list_cache_specs(None);
        // A server that has never had a cache does not create the directory.
        let has_had_caches = service.settings.as_ref().is_some_and(|settings| settings.root_directory.exists());
        if has_had_caches || !specs.is_empty() {
            match service.open_directory().await {
                Ok(directory) => {
                    if !has_removed_orphans {
                        has_removed_orphans = true;
                        remove_orphaned_directories(directory, &service.list_cache_specs(None));
                    }
                    reconcile_cache_tasks(&service, directory, specs, &mut spec_senders);
                }
                Err(error) if !has_logged_error => {
                    has_logged_error = true;
                    tracing::warn!("this node cannot run caches: {error}");
                }
                Err(_) => {}
            }
        }
        if service.shutdown.token.run_until_cancelled(revisions.changed()).await.is_none() {
            return;
        }
    }
}

/// Starts a task for each new cache of this node, forwards changed specs, and stops the tasks of deleted caches.
fn reconcile_cache_tasks(
    service: &Arc<CacheService>,
    directory: &CacheDirectory,
    specs: Vec<Arc<CacheSpec>>,
    spec_senders: &mut SpecSenders,
) {
    spec_senders.retain(|cache_id, _| specs.iter().any(|spec| spec.id == *cache_id));
    for spec in specs.into_iter().filter(|spec| spec.node_id == directory.node_id) {
        let sender = spec_senders.entry(spec.id.clone()).or_insert_with(|| {
            let (sender, receiver) = watch::channel(spec.clone());
            service.shutdown.tasks.spawn(run_cache(service.clone(), directory.path.join(&spec.id), receiver));
            sender
        });
        sender.send_if_modified(|current_spec| {
            let has_changed = *current_spec != spec;
            *current_spec = spec;
            has_changed
        });
    }
}

/// Removes the files of caches that were deleted while this node was down.
fn remove_orphaned_directories(directory: &CacheDirectory, specs: &[Arc<CacheSpec>]) {
    // Unreadable entries are skipped, and are tried again at the next start.
    for entry in fs::read_dir(&directory.path).into_iter().flatten().flatten() {
        if entry.path().is_dir() && specs.iter().all(|spec| entry.file_name() != *spec.id) {
            remove_cache_directory(&entry.path());
        }
    }
}

/// After a failure, the next start of the server tries again.
fn remove_cache_directory(directory: &Path) {
    if let Err(error) = fs::remove_dir_all(directory)
        && error.kind() != std::io::ErrorKind::NotFound
    {
        tracing::warn!("cannot remove {}, the directory of a deleted cache: {error}", directory.display());
    }
}

/// Runs one cache until it is deleted or the server shuts down.
async fn run_cache(service: Arc<CacheService>, directory: PathBuf, spec_receiver: watch::Receiver<Arc<CacheSpec>>) {
    let Ok(settings) = service.require_settings() else { return };
    let spec = spec_receiver.borrow().clone();
    let mut deletion_receiver = spec_receiver.clone();
    let task = CacheTask { service: &service, settings, directory: &directory, spec_receiver };
    // Owned here, so that the process can be stopped gracefully after the restart loop is cancelled.
    let mut process = None;
    let should_remove_files = tokio::select! {
        biased;
        // On an in-memory store, the cache's spec does not survive a shutdown.
        () = service.shutdown.token.cancelled() => !service.engine.get_store_capabilities().is_persistent,
        // This completes only when the sender is dropped.
        _ = deletion_receiver.wait_for(|_| false) => true,
        never = task.run_restart_loop(&mut process) => match never {},
    };
    if let Some(process) = process
        && let Err(error) = process.stop_process().await
    {
        tracing::warn!(app = spec.app, cache = spec.name, "cannot stop the cache's process: {error}");
    }
    if should_remove_files {
        remove_cache_directory(&directory);
    }
    service.statuses.send_modify(|statuses| {
        statuses.remove(&spec.id);
    });
}

/// The context of the task that supervises one cache.
struct CacheTask<'a> {
    service: &'a CacheService,
    settings: &'a CacheSettings,
    directory: &'a Path,
    spec_receiver: watch::Receiver<Arc<CacheSpec>>,
}

impl CacheTask<'_> {
    fn get_spec(&self) -> Arc<CacheSpec> {
        self.spec_receiver.borrow().clone()
    }

    /// Starts the cache's process in `process`, and restarts it with exponential backoff whenever it exits.
    async fn run_restart_loop(&self, process: &mut Option<CacheProcess>) -> Infallible {
        self.service.set_status(&self.get_spec().id, CacheStatus::Starting);
        let mut backoff = MIN_RESTART_BACKOFF;
        loop {
            let started_at = Instant::now();
            let spec = self.get_spec();
            let error = match self.start_process(&spec).await {
                Err(error) => error,
                Ok(new_process) => tokio::select! {
                    error = process.insert(new_process).wait_for_exit() => error,
                    never = self.run_admin_loop() => match never {},
                },
            };
            tracing::warn!(app = spec.app, cache = spec.name, "the cache is not running; restarting it: {error:#}");
            self.service.set_status(&spec.id, CacheStatus::Restarting { cause: format!("{error:#}") });
            let was_stable = started_at.elapsed() > MAX_RESTART_BACKOFF;
            backoff = if was_stable { MIN_RESTART_BACKOFF } else { (backoff * 2).min(MAX_RESTART_BACKOFF) };
            sleep(backoff).await;
        }
    }

    async fn start_process(&self, spec: &CacheSpec) -> anyhow::Result<CacheProcess> {
        self.service.update_cache_host(spec).await?;
        CacheProcess::start_process(spec, self.settings, self.directory).await
    }

    /// Runs [`Self::run_admin_connection`], and reconnects after each error.
    async fn run_admin_loop(&self) -> Infallible {
        loop {
            let Err(error) = self.run_admin_connection().await;
            let spec = self.get_spec();
            tracing::warn!(app = spec.app, cache = spec.name, "a management command failed; reconnecting: {error:#}");
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    /// Applies password changes and enforces the storage limit, until a command fails.
    async fn run_admin_connection(&self) -> anyhow::Result<Infallible> {
        let initial_spec = self.get_spec();
        let mut connection =
            AdminConnection::connect_when_ready(&initial_spec, self.settings.bind_ip, self.directory).await;
        let mut spec_receiver = self.spec_receiver.clone();
        let mut applied_status = None;
        loop {
            let spec = spec_receiver.borrow_and_update().clone();
            let is_refusing_writes = match spec.storage_bytes {
                Some(limit_bytes) => connection.enforce_storage_limit(self.directory, limit_bytes).await?,
                None => false,
            };
            let status = CacheStatus::Running { password: spec.password.clone(), is_refusing_writes };
            if applied_status.as_ref() != Some(&status) {
                connection.set_client_acl(&spec.password, is_refusing_writes).await?;
                self.service.set_status(&spec.id, status.clone());
                applied_status = Some(status);
            }
            tokio::select! {
                Ok(()) = spec_receiver.changed() => {}
                () = sleep(STORAGE_CHECK_INTERVAL), if spec.storage_bytes.is_some() => {}
                // The cache was deleted, so `run_cache` cancels this future.
                else => std::future::pending().await,
            }
        }
    }
}
