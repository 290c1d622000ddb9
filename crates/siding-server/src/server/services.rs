//! Constructs the services. Only this directory sees all of them; each adapter receives the ones that it uses.

use std::{path::PathBuf, sync::Arc};

use siding::{Siding, internal::EngineAccess};
use siding_core::engine::Engine;

use crate::{
    auth::{AnonymousAccess, Authenticator, session::run_session_cleanup},
    config::ServerAddresses,
    protocol::amqp::AmqpState,
    service::{
        apps::AppService,
        caches::{CacheService, CacheSettings},
        connection_registry::ConnectionRegistry,
        consumer_registry::ConsumerRegistry,
        logins::LoginService,
        provisioning::ProvisioningService,
        redrive::RedriveService,
        topology::TopologyService,
        webhooks::WebhookService,
    },
    util::shutdown::ShutdownHandle,
};

pub struct ServiceOptions {
    pub admin_token: String,
    pub metrics_token: Option<String>,
    pub anonymous_access: AnonymousAccess,
    pub addresses: ServerAddresses,
    /// `None` disables caches.
    pub cache_settings: Option<CacheSettings>,
    pub data_directory: PathBuf,
}

impl ServiceOptions {
    /// Options with no listeners, caches, data directory or anonymous access.
    pub fn with_admin_token(admin_token: String) -> Self {
        Self {
            admin_token,
            metrics_token: None,
            anonymous_access: AnonymousAccess::Disabled,
            addresses: ServerAddresses::default(),
            cache_settings: None,
            data_directory: PathBuf::new(),
        }
    }
}

#[derive(Clone)]
pub struct Services {
    pub siding: Siding,
    pub engine: Engine,
    pub shutdown: ShutdownHandle,
    pub addresses: Arc<ServerAddresses>,
    pub data_directory: PathBuf,
    pub authenticator: Arc<Authenticator>,
    pub apps: Arc<AppService>,
    pub logins: Arc<LoginService>,
    pub topology: Arc<TopologyService>,
    pub connections: Arc<ConnectionRegistry>,
    pub consumers: Arc<ConsumerRegistry>,
    pub webhooks: Arc<WebhookService>,
    pub redrive: Arc<RedriveService>,
    pub caches: Arc<CacheService>,
    pub provisioning: Arc<ProvisioningService>,
}

impl Services {
    /// Constructs the services, and starts no task.
    pub fn new(siding: Siding, options: ServiceOptions) -> siding::Result<Self> {
        let build_remote_error = || {
            siding::Error::Invalid(
                "the embedded router requires a memory, SQLite or Postgres store, not a server URL".into(),
            )
        };
        let engine = siding.get_engine().ok_or_else(build_remote_error)?.clone();
        let shutdown = ShutdownHandle::default();
        let http_port = options.addresses.http.map_or(0, |address| address.port());
        let authenticator = Arc::new(Authenticator::new(
            engine.clone(),
            options.admin_token,
            options.metrics_token,
            options.anonymous_access,
        )?);
        let apps = Arc::new(AppService::new(engine.clone()));
        let logins = Arc::new(LoginService::new(engine.clone(), apps.clone()));
        let topology = Arc::new(TopologyService::new(engine.clone(), logins.clone(), shutdown.clone()));
        let connections = Arc::new(ConnectionRegistry::new(engine.clone(), shutdown.clone()));
        let consumers = Arc::new(ConsumerRegistry::new(engine.clone(), shutdown.clone()));
        let webhooks = Arc::new(WebhookService::new(siding.clone(), engine.clone(), shutdown.clone()));
        let redrive = Arc::new(RedriveService::new(engine.clone(), shutdown.clone()));
        let caches = Arc::new(CacheService::new(
            engine.clone(),
            apps.clone(),
            shutdown.clone(),
            options.cache_settings,
            http_port,
        ));
        let provisioning =
            Arc::new(ProvisioningService::new(engine.clone(), apps.clone(), logins.clone(), topology.clone()));
        Ok(Self {
            siding,
            engine,
            shutdown,
            addresses: Arc::new(options.addresses),
            data_directory: options.data_directory,
            authenticator,
            apps,
            logins,
            topology,
            connections,
            consumers,
            webhooks,
            redrive,
            caches,
            provisioning,
        })
    }

    /// Starts the tasks that both `siding serve` and an embedded router run.
    pub fn start_shared_tasks(&self) {
        self.webhooks.start_workers();
        self.redrive.start_runner();
        self.shutdown.spawn_until_shutdown(run_session_cleanup(self.authenticator.clone()));
    }

    /// Starts the tasks that AMQP clients depend on, and returns the adapter's state.
    pub fn start_amqp_services(&self) -> Arc<AmqpState> {
        self.topology.start_queue_reaper();
        self.connections.start_login_monitor();
        Arc::new(AmqpState {
            engine: self.engine.clone(),
            authenticator: self.authenticator.clone(),
            apps: self.apps.clone(),
            topology: self.topology.clone(),
            connections: self.connections.clone(),
            consumers: self.consumers.clone(),
            shutdown: self.shutdown.clone(),
            dispatchers: Default::default(),
        })
    }
}
