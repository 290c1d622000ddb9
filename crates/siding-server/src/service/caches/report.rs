//! The status, usage and Prometheus metrics of caches.

use std::sync::Arc;

use futures_util::future::join_all;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use serde::{Deserialize, Serialize};

use super::{
    CacheService, CacheSpec, CacheStatus, Eviction,
    admin_connection::{AdminConnection, measure_disk_usage},
    find_default_cache,
};
use crate::error::Result;

/// The default of Valkey's `databases` setting.
const DATABASE_COUNT: u32 = 16;

/// The configuration and current status of a cache.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct CacheView {
    pub app: String,
    pub name: String,
    /// `starting`, `running`, `refusing_writes` at its storage limit, `restarting`, or `elsewhere` on another node.
    pub state: String,
    /// The error that caused the restart, if `state` is `restarting`.
    pub problem: Option<String>,
    /// The node that runs the cache.
    pub node: String,
    pub host: String,
    pub port: u16,
    /// The name of the cache that the app's `REDIS_URL` refers to.
    pub redis_url_names: String,
    pub eviction: Eviction,
    pub memory_bytes: u64,
    /// Set if the cache is persistent.
    pub storage_bytes: Option<u64>,
    /// Set if the cache runs on this node and responds.
    pub usage: Option<CacheUsage>,
}

/// The current size of a cache, and its counters since its process started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct CacheUsage {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub keys: u64,
    pub hits: u64,
    pub misses: u64,
    /// From 0 to 1; null before the first read.
    pub hit_rate: Option<f64>,
    pub evictions: u64,
}

impl CacheService {
    /// Returns `None` if the cache does not respond.
    async fn fetch_usage(&self, spec: &CacheSpec) -> Option<CacheUsage> {
        let directory = self.open_directory().await.ok()?.path.join(&spec.id);
        let bind_ip = self.require_settings().ok()?.bind_ip;
        let mut connection = AdminConnection::open_connection(spec, bind_ip, &directory).await.ok()?;
        let info = connection.fetch_info().await.ok()?;
        let get_number = |field: &str| info.get::<u64>(field).unwrap_or(0);
        // INFO has a field such as `db0:keys=5,expires=0` for each database that is not empty.
        let get_key_count = |database_index| {
            let statistics = info.get::<String>(&format!("db{database_index}"))?;
            statistics.strip_prefix("keys=")?.split(',').next()?.parse::<u64>().ok()
        };
        let hits = get_number("keyspace_hits");
        let misses = get_number("keyspace_misses");
        Some(CacheUsage {
            memory_bytes: get_number("used_memory"),
            disk_bytes: measure_disk_usage(&directory),
            keys: (0..DATABASE_COUNT).filter_map(get_key_count).sum(),
            hits,
            misses,
            hit_rate: (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64),
            evictions: get_number("evicted_keys"),
        })
    }

    /// `app_specs` are all caches of the app of `spec`.
    async fn build_cache_view(&self, spec: &CacheSpec, app_specs: &[Arc<CacheSpec>]) -> CacheView {
        let status = self.statuses.borrow().get(&spec.id).cloned();
        let local_node_id = self.directory.get().and_then(|directory| directory.node_id.as_ref());
        let is_remote = spec.node_id.is_some() && spec.node_id.as_ref() != local_node_id;
        let state = match &status {
            None if is_remote => "elsewhere",
            None | Some(CacheStatus::Starting) => "starting",
            Some(CacheStatus::Restarting { .. }) => "restarting",
            Some(CacheStatus::Running { is_refusing_writes: true, .. }) => "refusing_writes",
            Some(CacheStatus::Running { .. }) => "running",
        };
        let is_running = matches!(status, Some(CacheStatus::Running { .. }));
        let usage = if is_running { self.fetch_usage(spec).await } else { None };
        let problem = match status {
            Some(CacheStatus::Restarting { cause }) => Some(cause),
            _ => None,
        };
        CacheView {
            app: spec.app.clone(),
            name: spec.name.clone(),
            state: state.to_owned(),
            problem,
            node: if is_remote { spec.node_name.clone() } else { self.node_name.clone() },
            host: spec.host.clone(),
            port: spec.port,
            redis_url_names: find_default_cache(app_specs)
                .map_or(&spec.name, |default_spec| &default_spec.name)
                .clone(),
            eviction: spec.eviction,
            memory_bytes: spec.memory_bytes,
            storage_bytes: spec.storage_bytes,
            usage,
        }
    }

    pub async fn get_cache_view(&self, app: &str, name: &str) -> Result<CacheView> {
        let spec = self.require_cache_spec(app, name)?;
        Ok(self.build_cache_view(&spec, &self.list_cache_specs(Some(app))).await)
    }

    pub async fn list_cache_views(&self, app: Option<&str>) -> Vec<CacheView> {
        let specs = self.list_cache_specs(app);
        let mut views = Vec::new();
        for app_specs in specs.chunk_by(|left, right| left.app == right.app) {
            views.extend(app_specs.iter().map(|spec| self.build_cache_view(spec, app_specs)));
        }
        join_all(views).await
    }

    pub async fn register_cache_metrics(&self, app: Option<&str>, registry: &mut Registry) {
        let mut views = self.list_cache_views(app).await;
        views.retain(|view| view.state != "elsewhere");
        registry.register_collector(Box::new(CacheCollector(views)));
    }
}

#[derive(Debug)]
struct CacheCollector(Vec<CacheView>);

struct CacheMetric {
    name: &'static str,
    help: &'static str,
    metric_type: MetricType,
    /// The argument is `None` for a cache that does not respond. Returning `None` omits the sample.
    get_value: fn(Option<CacheUsage>) -> Option<u64>,
}

const CACHE_METRICS: [CacheMetric; 7] = [
    CacheMetric {
        name: "siding_cache_up",
        help: "Whether the cache responds",
        metric_type: MetricType::Gauge,
        get_value: |usage| Some(usage.is_some().into()),
    },
    CacheMetric {
        name: "siding_cache_memory_bytes",
        help: "Memory used by the cache",
        metric_type: MetricType::Gauge,
        get_value: |usage| Some(usage?.memory_bytes),
    },
    CacheMetric {
        name: "siding_cache_disk_bytes",
        help: "Size of the cache's files",
        metric_type: MetricType::Gauge,
        get_value: |usage| Some(usage?.disk_bytes),
    },
    CacheMetric {
        name: "siding_cache_keys",
        help: "Keys in the cache",
        metric_type: MetricType::Gauge,
        get_value: |usage| Some(usage?.keys),
    },
    CacheMetric {
        name: "siding_cache_hits",
        help: "Key lookups that found the key",
        metric_type: MetricType::Counter,
        get_value: |usage| Some(usage?.hits),
    },
    CacheMetric {
        name: "siding_cache_misses",
        help: "Key lookups that did not find the key",
        metric_type: MetricType::Counter,
        get_value: |usage| Some(usage?.misses),
    },
    CacheMetric {
        name: "siding_cache_evictions",
        help: "Keys evicted at the memory limit",
        metric_type: MetricType::Counter,
        get_value: |usage| Some(usage?.evictions),
    },
];

impl Collector for CacheCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        for metric in CACHE_METRICS {
            let mut family = encoder.encode_descriptor(metric.name, metric.help, None, metric.metric_type)?;
            for view in &self.0 {
                let Some(value) = (metric.get_value)(view.usage) else { continue };
                let labels = [("app", view.app.as_str()), ("cache", view.name.as_str())];
                match metric.metric_type {
                    MetricType::Counter => ConstCounter::new(value).encode(family.encode_family(&labels)?)?,
                    _ => ConstGauge::new(value).encode(family.encode_family(&labels)?)?,
                }
            }
        }
        Ok(())
    }
}
