//! Sends the admin token in a data directory only to a server that runs from that directory.

use std::{
    net::{SocketAddr, UdpSocket},
    path::{Path, PathBuf},
};

use axum::BoxError;
use hyper_util::client::legacy::connect::{Connection, HttpInfo};
use reqwest::Url;
use siding::internal::remote::Client;
use tower::util::MapResultLayer;

use crate::{
    auth::principal::ADMIN_USER,
    config::{TOKEN_FILE, get_environment_variable, resolve_data_directory},
    server::address_lock,
};

/// Returns a client that authenticates with the data directory's token, or `None` if there is no readable token or
/// `url` is not the address of that directory's server.
pub fn create_client(url: &Url) -> siding::Result<Option<Client>> {
    let Ok(data_directory) = resolve_data_directory(get_environment_variable("SIDING_DATA_DIR").map(PathBuf::from))
    else {
        return Ok(None);
    };
    let Ok(token) = std::fs::read_to_string(data_directory.join(TOKEN_FILE)) else { return Ok(None) };
    // The first request reports a host name that does not resolve.
    let mut addresses = url.socket_addrs(|| None).unwrap_or_default();
    addresses.retain(|address| {
        is_local_address(*address) && !address_lock::find_lock_files(&data_directory, *address).is_empty()
    });
    if addresses.is_empty() {
        return Ok(None);
    }
    // Every connection is verified: `siding run` outlives the server, whose port another program can then bind.
    let verifier = MapResultLayer::new(move |connection| verify_connection(connection, &data_directory));
    let client = Client::with_http_options(url.as_str(), |builder| {
        // `localhost` can also resolve to an address that the server does not listen at.
        let builder = builder.resolve_to_addrs(url.host_str().unwrap_or_default(), &addresses);
        builder.no_proxy().connector_layer(verifier)
    })?;
    Ok(Some(client.with_credentials(ADMIN_USER, token.trim())))
}

/// Only an address of this host can be bound.
fn is_local_address(address: SocketAddr) -> bool {
    UdpSocket::bind((address.ip(), 0)).is_ok()
}

fn verify_connection<C: Connection>(connection: Result<C, BoxError>, data_directory: &Path) -> Result<C, BoxError> {
    let connection = connection?;
    let mut extensions = axum::http::Extensions::new();
    connection.connected().get_extras(&mut extensions);
    let addresses = extensions.get::<HttpInfo>().ok_or("the connection has no TCP address")?;
    let server_address = addresses.remote_addr();
    let server_ip = server_address.ip().to_canonical();
    if server_ip.is_loopback() || server_ip == addresses.local_addr().ip().to_canonical() {
        for path in address_lock::find_lock_files(data_directory, server_address) {
            if address_lock::is_locked(&path)? {
                return Ok(connection);
            }
        }
    }
    let cause = format!(
        "the program at {server_address} does not own the data directory {}, so its admin token was not sent; for \
         another server, set SIDING_TOKEN or SIDING_DATA_DIR",
        data_directory.display()
    );
    Err(cause.into())
}
