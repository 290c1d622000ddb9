//! The HTTP client configuration that the remote client and webhooks share.

use std::{net::IpAddr, sync::Arc, time::Duration};

use rustls::{ClientConfig, RootCertStore};
use siding_core::tls::load_system_roots;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Configures a client for `server_url`. It follows no redirects, so credentials and messages reach no other host.
pub fn create_http_client_builder(server_url: &reqwest::Url) -> reqwest::ClientBuilder {
    // Loading the system's certificates takes longer than most CLI commands.
    let roots = if server_url.scheme() == "https" { load_system_roots() } else { RootCertStore::empty() };
    // The provider is explicit, because a program can link several and install no default.
    let tls_config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("the provider supports the default versions")
        .with_root_certificates(roots)
        .with_no_client_auth();
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls_config)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT);
    let host = server_url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    if is_loopback { builder.no_proxy() } else { builder }
}
