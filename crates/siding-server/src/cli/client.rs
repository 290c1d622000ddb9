//! The HTTP client that commands use, configured from environment variables.

use anyhow::anyhow;
use reqwest::{Method, RequestBuilder};
use siding::{Error, internal::remote::Client};

use super::local_token;
use crate::{auth::principal::ADMIN_USER, config::get_environment_variable};

const DEFAULT_URL: &str = "http://127.0.0.1:8080";

pub struct ApiClient(Client);

impl ApiClient {
    /// Authenticates with the first of: the credentials in `SIDING_URL`, `SIDING_TOKEN`, and the data directory's token.
    pub fn from_environment() -> anyhow::Result<Self> {
        let client = Client::new(get_environment_variable("SIDING_URL").as_deref().unwrap_or(DEFAULT_URL))?;
        if client.has_credentials() {
            return Ok(Self(client));
        }
        if let Some(token) = get_environment_variable("SIDING_TOKEN") {
            return Ok(Self(client.with_credentials(ADMIN_USER, token.trim())));
        }
        Ok(Self(local_token::create_client(client.get_url())?.unwrap_or(client)))
    }

    /// Adds no token, because `/healthz` needs none. Falls back to `PORT`, because a container's health check has the
    /// server's environment.
    pub fn create_for_health_check() -> anyhow::Result<Self> {
        let port_url = get_environment_variable("PORT").map(|port| format!("http://127.0.0.1:{port}"));
        let url = get_environment_variable("SIDING_URL").or(port_url);
        Ok(Self(Client::new(url.as_deref().unwrap_or(DEFAULT_URL))?))
    }

    /// Builds a request for `path` under `/v1`.
    pub fn build_api_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.0.build_request(method, &[&["v1"], path].concat())
    }
}

impl std::ops::Deref for ApiClient {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}

/// Adds the likely fix to a connection error. Returns any other error unchanged.
pub fn explain_connection_error(error: anyhow::Error) -> anyhow::Error {
    let Some(Error::Unavailable(cause)) = error.downcast_ref() else { return error };
    if !cause.starts_with("error sending request") {
        return error;
    }
    if cause.contains("invalid peer certificate") {
        return anyhow!(
            "the server's certificate is not trusted ({cause}). Set SSL_CERT_FILE to its issuer's certificate; a \
             self-signed certificate needs `basicConstraints=CA:FALSE`"
        );
    }
    anyhow!("cannot connect to the server ({cause}). Start it with `siding serve`, or set SIDING_URL")
}
