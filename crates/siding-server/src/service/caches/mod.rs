//! Caches: Valkey processes that Siding configures, starts and supervises. Clients connect to them directly.
//!
//! The catalog holds the desired state, and the node that owns a cache reconciles its process with it. So commands
//! work on any node.

mod admin_connection;
mod lifecycle;
mod process;
mod report;
mod shared_status;
mod supervisor;

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use siding::Timestamp;
use siding_core::{engine::Engine, store::DocumentKey};
use tokio::sync::{OnceCell, watch};

use super::apps::AppService;
use crate::util::{shutdown::ShutdownHandle, url::format_url_host};

pub use self::{lifecycle::NewCache, report::CacheView};

pub const CACHE_KIND: &str = "cache";

/// The eviction policy of a cache that has reached its memory limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Eviction {
    /// Evicts the least recently used key
    #[default]
    AllkeysLru,
    /// Evicts the least frequently used key
    AllkeysLfu,
    /// Evicts the least recently used key that has an expiry
    VolatileLru,
    /// Evicts nothing; writes fail
    Noeviction,
}

impl std::fmt::Display for Eviction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The catalog document of a cache.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CacheSpec {
    /// The name of the cache's directory. A cache that is recreated with the same name has a new id.
    id: String,
    pub app: String,
    pub name: String,
    memory_bytes: u64,
    eviction: Eviction,
    /// `None` unless the cache is persistent.
    storage_bytes: Option<u64>,
    pub host: String,
    pub port: u16,
    pub password: String,
    /// The password of the ACL user for Siding's admin connection.
    #[serde(rename = "manager_password")]
    admin_password: String,
    /// On a shared store, the id of the node that runs the cache.
    #[serde(rename = "node")]
    node_id: Option<String>,
    /// That node's name when it created the cache, which other nodes display.
    node_name: String,
    default_since: Option<Timestamp>,
    created_at: Timestamp,
}

impl CacheSpec {
    pub fn to_url(&self) -> String {
        format!("redis://default:{}@{}:{}", self.password, format_url_host(&self.host), self.port)
    }
}

fn build_cache_key(app: &str, name: &str) -> DocumentKey {
    DocumentKey::new(CACHE_KIND, app, name)
}

/// Returns the cache of `REDIS_URL` among one app's `caches`: the latest to become the default, else the oldest.
pub fn find_default_cache(caches: &[Arc<CacheSpec>]) -> Option<&Arc<CacheSpec>> {
    caches.iter().max_by_key(|cache| (cache.default_since, std::cmp::Reverse(cache.created_at)))
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum CacheStatus {
    Starting,
    Running { password: String, is_refusing_writes: bool },
    Restarting { cause: String },
}

/// Stores cache specs, and runs the caches that belong to this node.
pub struct CacheService {
    engine: Engine,
    apps: Arc<AppService>,
    shutdown: ShutdownHandle,
    /// `None` for a router that is embedded in another program, which runs no caches.
    settings: Option<CacheSettings>,
    /// The host name and HTTP port of this node.
    node_name: String,
    directory: OnceCell<supervisor::CacheDirectory>,
    /// The statuses of this node's caches, by cache id.
    statuses: watch::Sender<HashMap<String, CacheStatus>>,
}

/// Where and how this node runs caches.
pub struct CacheSettings {
    root_directory: PathBuf,
    program: Option<PathBuf>,
    bind_ip: IpAddr,
}

impl CacheSettings {
    pub fn new(data_directory: &Path, program: Option<PathBuf>, bind_ip: Option<IpAddr>) -> anyhow::Result<Self> {
        let bind_ip = bind_ip.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let is_private = match bind_ip {
            // 100.64.0.0/10 is the shared address space of RFC 6598, which overlay networks use.
            IpAddr::V4(address) => address.is_private() || matches!(address.octets(), [100, 64..128, ..]),
            IpAddr::V6(address) => address.is_unique_local(),
        };
        anyhow::ensure!(
            is_private || bind_ip.is_loopback(),
            "cache_bind is {bind_ip}; it must be a loopback or private address, because caches do not support TLS"
        );
        Ok(Self { root_directory: data_directory.join("caches"), program, bind_ip })
    }
}

impl CacheService {
    pub fn new(
        engine: Engine,
        apps: Arc<AppService>,
        shutdown: ShutdownHandle,
        settings: Option<CacheSettings>,
        http_port: u16,
    ) -> Self {
        let node_name = format!("{}:{http_port}", rustix::system::uname().nodename().to_string_lossy());
        Self {
            engine,
            apps,
            shutdown,
            settings,
            node_name,
            directory: OnceCell::new(),
            statuses: watch::Sender::default(),
        }
    }

    pub fn start_supervisor(self: &Arc<Self>) {
        self.shutdown.tasks.spawn(supervisor::supervise_caches(self.clone()));
        if self.engine.get_store_capabilities().is_shared {
            self.shutdown.spawn_until_shutdown(self.clone().publish_statuses());
        }
    }

    /// Returns the specs of `app`, or of all apps, sorted by app and name.
    pub fn list_cache_specs(&self, app: Option<&str>) -> Vec<Arc<CacheSpec>> {
        self.engine.list_documents(CACHE_KIND, app).iter().filter_map(|document| document.parse_value()).collect()
    }
}
