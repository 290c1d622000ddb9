//! Builds the services and the state of each adapter, for `siding serve` and for the embedded router. Also
//! implements startup and shutdown.

pub mod address_lock;
mod declare;
mod embedded;
mod http_listener;
mod monitoring;
mod options;
mod reload;
mod router;
mod services;
mod store;
pub mod telemetry;

use std::{
    io::ErrorKind,
    net::{SocketAddr, ToSocketAddrs},
    path::Path,
    time::Duration,
};

use anyhow::{Context, bail};
use reload::Reloader;
use router::HttpRouter;
use services::{ServiceOptions, Services};
use siding::{Siding, internal::EngineAccess};
use store::open_store;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use crate::{
    auth::{ANONYMOUS_ACCESS_HINT, AnonymousAccess, CREDENTIALS_HINT},
    config::{ServerAddresses, TOKEN_FILE, resolve_data_directory},
    net::{certificate::ServerCertificate, listen, peer},
    protocol::{amqp, simple::SimpleDefaults},
    service::caches::CacheSettings,
    util::{
        files::{create_private_directory, write_private_file},
        secrets::generate_secret,
    },
};

pub use embedded::Doors;
pub use options::ServerOptions;

/// How long the shutdown waits for open requests and connections.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn run_server(arguments: ServerOptions) -> anyhow::Result<()> {
    // Registered first, because the default action of SIGHUP terminates the process.
    let hangup = signal(SignalKind::hangup())?;
    let options = arguments.clone().merge_settings_file()?;
    let simple_defaults = SimpleDefaults::from_env()?;
    let shutdown_signal = listen_for_shutdown_signal()?;
    // Each connection needs a descriptor, and the usual soft limit is 1,024.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise RLIMIT_NOFILE, which limits the number of connections");
    }

    let tls_paths = options.get_tls_paths()?;
    let certificate =
        tls_paths.map(|(certificate, key)| ServerCertificate::load_files(certificate, key)).transpose()?;
    let tls = certificate.clone().map(ServerCertificate::create_acceptor).transpose()?;
    let data_directory = resolve_data_directory(options.data_dir.clone())?;
    create_private_directory(&data_directory)
        .with_context(|| format!("cannot create the data directory {}", data_directory.display()))?;
    let siding = open_store(&options, &data_directory).await?;
    let http_socket = bind_address("HTTP", options.http.as_deref().unwrap_or("127.0.0.1:8080"))?;
    let amqp_socket = bind_amqp_address(options.amqp.as_deref())?;
    let addresses = ServerAddresses {
        advertised_host: options.advertise_host.clone(),
        public_url: options.public_url.as_deref().map(parse_public_url).transpose()?,
        http: Some(http_socket.local_addr()?),
        amqp: amqp_socket.as_ref().map(TcpListener::local_addr).transpose()?,
        tls: tls.is_some(),
    };
    let anonymous_access = select_anonymous_access(&options, &addresses);
    if anonymous_access == AnonymousAccess::Local {
        peer::prepare_lookups();
    }
    let service_options = ServiceOptions {
        admin_token: resolve_admin_token(&options, &siding, &data_directory).await?,
        metrics_token: options.metrics_token.clone(),
        anonymous_access,
        addresses,
        cache_settings: Some(CacheSettings::new(&data_directory, options.cache_program.clone(), options.cache_bind)?),
        data_directory: data_directory.clone(),
    };
    let services = Services::new(siding, service_options)?;
    services.start_shared_tasks();
    services
        .provisioning
        .update_queues_with_note(SimpleDefaults::MARKER_NOTE, |settings| simple_defaults.apply_overrides(settings))
        .await?;
    if let Some(path) = &options.config {
        let result = declare::apply_settings_file(&services, &options).await;
        result.with_context(|| format!("cannot apply the settings file {}", path.display()))?;
    }

    // With SIDING_TOKEN there is no token file for the CLI to send.
    let address_lock =
        if options.token.is_none() { lock_http_address(&data_directory, http_socket.local_addr()?) } else { None };

    log_startup(&services, &options, &data_directory);
    services.caches.start_supervisor();
    let router = HttpRouter::new(&services, simple_defaults);
    services.shutdown.tasks.spawn(http_listener::serve_http(
        router,
        services.shutdown.clone(),
        http_socket,
        tls.clone(),
    ));
    if let Some(listener) = amqp_socket {
        services.shutdown.tasks.spawn(amqp::serve_connections(services.start_amqp_services(), listener, tls));
    }
    let reloader = Reloader { services: services.clone(), arguments, active_options: options, certificate };
    services.shutdown.spawn_until_shutdown(reloader.handle_signals(hangup));

    shutdown_signal.await;
    tracing::info!("shutting down");
    // Released before the listener closes, after which another program can bind the port.
    drop(address_lock);
    services.shutdown.token.cancel();
    services.shutdown.tasks.close();
    if tokio::time::timeout(SHUTDOWN_TIMEOUT, services.shutdown.tasks.wait()).await.is_err() {
        tracing::warn!("closing the connections that are still open after {SHUTDOWN_TIMEOUT:?}");
    }
    Ok(services.siding.close().await?)
}

/// Only logs an error, so that the server starts on a full disk.
fn lock_http_address(data_directory: &Path, address: SocketAddr) -> Option<std::fs::File> {
    match address_lock::lock_address(data_directory, address) {
        Ok(file) => Some(file),
        Err(error) => {
            tracing::warn!(%error, "cannot create a lock file in {}; commands need SIDING_TOKEN", data_directory.display());
            None
        }
    }
}

/// Registers the handlers before the future is polled, so that a signal during startup causes a graceful shutdown.
fn listen_for_shutdown_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn bind_address(protocol: &str, address: &str) -> anyhow::Result<TcpListener> {
    let socket_address = address.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    let socket_address = socket_address.with_context(|| {
        format!("the {protocol} address {address:?} is not a host and a port, such as 127.0.0.1:8080")
    })?;
    listen::bind_listener(socket_address).with_context(|| format!("cannot listen for {protocol} at {address}"))
}

/// Returns `None` if `address` is `off`, or if it is unset and the default port is in use, for example by RabbitMQ.
fn bind_amqp_address(address: Option<&str>) -> anyhow::Result<Option<TcpListener>> {
    let is_address_in_use = |error: &std::io::Error| error.kind() == ErrorKind::AddrInUse;
    match address {
        Some("off") => Ok(None),
        Some(address) => bind_address("AMQP", address).map(Some),
        None => match bind_address("AMQP", "127.0.0.1:5672") {
            Err(error) if error.downcast_ref().is_some_and(is_address_in_use) => {
                tracing::warn!("AMQP is off, because port 5672 is in use; set another address with --amqp");
                Ok(None)
            }
            result => result.map(Some),
        },
    }
}

fn parse_public_url(text: &str) -> anyhow::Result<String> {
    let url = reqwest::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("public_url must start with http:// or https://")?;
    // Paths are appended to it, and the result is returned to every client.
    if url.query().is_some() || url.fragment().is_some() || url.password().is_some() || !url.username().is_empty() {
        bail!("public_url must not contain credentials, a query or a fragment");
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

/// Returns the configured token, or else the one in the store, which is also written to the token file for the CLI.
async fn resolve_admin_token(
    options: &ServerOptions,
    siding: &Siding,
    data_directory: &Path,
) -> anyhow::Result<String> {
    if let Some(token) = &options.token {
        return Ok(token.clone());
    }
    let token = siding
        .get_engine()
        .context("the store has no engine")?
        .get_or_create_constant("admin-token", generate_secret)
        .await?;
    let path = data_directory.join(TOKEN_FILE);
    let line = format!("{token}\n");
    // An up-to-date file is not rewritten, so that the server starts on a full disk.
    if std::fs::read_to_string(&path).ok().as_ref() != Some(&line) {
        write_private_file(&path, line.as_bytes()).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(String::clone(&token))
}

/// By default, local users have anonymous access only if no option suggests that the server is reachable remotely.
fn select_anonymous_access(options: &ServerOptions, addresses: &ServerAddresses) -> AnonymousAccess {
    let is_loopback_only =
        addresses.http.into_iter().chain(addresses.amqp).all(|address| address.ip().to_canonical().is_loopback());
    match options.allow_anonymous {
        Some(true) => AnonymousAccess::Anyone,
        None if is_loopback_only && addresses.advertised_host.is_none() && addresses.public_url.is_none() => {
            AnonymousAccess::Local
        }
        _ => AnonymousAccess::Disabled,
    }
}

fn log_startup(services: &Services, options: &ServerOptions, data_directory: &Path) {
    let scheme_suffix = if services.addresses.tls { "s" } else { "" };
    let format_url = |scheme, address: SocketAddr| format!("{scheme}{scheme_suffix}://{address}");
    tracing::info!(
        store = services.engine.get_health().kind,
        data_dir = %data_directory.display(),
        http = services.addresses.http.map(|address| format_url("http", address)),
        amqp = services.addresses.amqp.map(|address| format_url("amqp", address)),
        "Siding {} is ready",
        env!("CARGO_PKG_VERSION")
    );
    let token_location = match options.token {
        Some(_) => "SIDING_TOKEN".to_owned(),
        None => format!("in {}", data_directory.join(TOKEN_FILE).display()),
    };
    match services.authenticator.anonymous_access {
        AnonymousAccess::Local => {
            tracing::info!(
                "the app `default` is open to this user and root; for other apps, the admin token is {token_location}"
            )
        }
        AnonymousAccess::Anyone => {
            tracing::warn!("the app `default` is open to anyone; for other apps, the admin token is {token_location}")
        }
        AnonymousAccess::Disabled => tracing::info!(
            "anonymous access is off, and the admin token is {token_location}. To connect, {}",
            [CREDENTIALS_HINT, ANONYMOUS_ACCESS_HINT].join("; ")
        ),
    }
}
