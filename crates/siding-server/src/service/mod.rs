//! The server's behaviour, independent of any protocol. Each service is one struct that owns its state and its tasks.
//!
//! A module imports only from those before it in this order: `names`, `apps`, `logins`, `topology`,
//! `connection_registry`, `consumer_registry`, `webhooks`, `redrive`, `caches`, `metrics_history`, `provisioning`,
//! `environment`, `export`, `import`, `backup`.

pub mod apps;
pub mod backup;
pub mod caches;
pub mod connection_registry;
pub mod consumer_registry;
pub mod environment;
pub mod export;
pub mod import;
pub mod logins;
pub mod metrics_history;
pub mod names;
pub mod provisioning;
pub mod redrive;
pub mod topology;
pub mod webhooks;
