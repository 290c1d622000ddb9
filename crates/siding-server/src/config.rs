//! Configuration that several layers read. The options of `siding serve` are in `server::options`.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::Context;

/// The admin token's file name in a data directory.
pub const TOKEN_FILE: &str = "token";
/// The store's file name in a data directory and in a backup.
pub const STORE_FILE: &str = "siding.db";
/// The maximum request body size: the default maximum message size, plus the overhead of base64 or escaping.
pub const MAX_REQUEST_BYTES: usize = 48 << 20;

/// The addresses at which clients connect to this server.
#[derive(Clone, Debug, Default)]
pub struct ServerAddresses {
    pub advertised_host: Option<String>,
    /// The base of the HTTP URLs in responses, if a proxy makes it differ from the listener's address.
    pub public_url: Option<String>,
    pub http: Option<SocketAddr>,
    pub amqp: Option<SocketAddr>,
    pub tls: bool,
}

impl ServerAddresses {
    /// Returns `advertised_host`, else `listener_ip`. For a wildcard listener, returns the host of `base_url`.
    pub fn resolve_client_host(&self, listener_ip: Option<IpAddr>, base_url: &reqwest::Url) -> String {
        if let Some(host) = &self.advertised_host {
            return host.clone();
        }
        match listener_ip {
            Some(ip) if !ip.is_unspecified() => ip.to_string(),
            _ => base_url.host_str().unwrap_or("localhost").trim_matches(['[', ']']).to_owned(),
        }
    }
}

/// Returns `None` if the variable is unset or empty.
pub fn get_environment_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns `configured_directory`, else a Railway volume, else the platform's default, as an absolute path.
pub fn resolve_data_directory(configured_directory: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    let directory = configured_directory
        .or_else(|| get_environment_variable("RAILWAY_VOLUME_MOUNT_PATH").map(PathBuf::from))
        .or_else(|| Some(dirs::data_local_dir()?.join("siding")))
        .context("this platform has no default data directory; set SIDING_DATA_DIR")?;
    Ok(std::path::absolute(directory)?)
}
