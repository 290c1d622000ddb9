//! HTTP requests to a server, and the operations that are not specific to one queue.

use std::{fmt, sync::Arc};

use percent_encoding::percent_decode_str;
use reqwest::{ClientBuilder, Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use siding_core::{
    format_error_chain,
    schedule::{Plan, Schedule},
};

use crate::{
    Error, Result,
    tls::create_http_client_builder,
    wire::{Affected, Caller, Problem, QueueList, QueueView},
};

/// A client of one server. Clones share its connection pool.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    shared: Arc<ClientState>,
}

struct ClientState {
    base_url: Url,
    credentials: Option<Credentials>,
    /// The app of the login, which [`Client::connect`] reads from the server.
    login_app: Option<String>,
}

struct Credentials {
    user: String,
    password: String,
}

fn build_transport_error(error: reqwest::Error) -> Error {
    Error::Unavailable(format_error_chain(&error))
}

impl Client {
    /// Creates a client of the server at `url`, which can include a user and password. It sends no request.
    pub fn new(url: &str) -> Result<Self> {
        Self::with_http_options(url, |builder| builder)
    }

    /// As [`new`](Self::new), with the HTTP client's options changed by `configure`.
    pub fn with_http_options(url: &str, configure: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Result<Self> {
        // The error omits the URL, because it can contain a password.
        let build_url_error = |cause: &dyn fmt::Display| Error::Open(format!("the server's URL is not valid: {cause}"));
        let mut base_url = Url::parse(url).map_err(|error| build_url_error(&error))?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let credentials = base_url
            .password()
            .map(|password| Credentials { user: decode(base_url.username()), password: decode(password) });
        let removal_result = base_url.set_username("").and(base_url.set_password(None));
        if !matches!(base_url.scheme(), "http" | "https") || removal_result.is_err() {
            return Err(build_url_error(&"it must start with http:// or https://"));
        }
        let http = configure(create_http_client_builder(&base_url))
            .build()
            .map_err(|error| Error::Open(format_error_chain(&error)))?;
        Ok(Self { http, shared: Arc::new(ClientState { base_url, credentials, login_app: None }) })
    }

    /// Returns this client with other credentials.
    pub fn with_credentials(self, user: &str, password: &str) -> Self {
        let credentials = Some(Credentials { user: user.to_owned(), password: password.to_owned() });
        let shared = ClientState { base_url: self.shared.base_url.clone(), credentials, login_app: None };
        Self { http: self.http, shared: Arc::new(shared) }
    }

    /// Whether it has a user and a password.
    pub fn has_credentials(&self) -> bool {
        self.shared.credentials.is_some()
    }

    /// Returns the server's URL, without the credentials.
    pub fn get_url(&self) -> &Url {
        &self.shared.base_url
    }

    /// Creates a client, and verifies its credentials with the server.
    pub(crate) async fn connect(url: &str) -> Result<Self> {
        let mut client = Self::new(url)?;
        let caller: Caller = client.fetch_json(client.build_request(Method::GET, &["v1", "caller"])).await?;
        Arc::get_mut(&mut client.shared).expect("the new client has no clone").login_app = caller.app;
        Ok(client)
    }

    pub(crate) fn get_login_app(&self) -> Option<&str> {
        self.shared.login_app.as_deref()
    }

    /// Builds an authenticated request. Each segment of `path` is percent-encoded.
    pub fn build_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.shared.base_url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        let request = self.http.request(method, url);
        match &self.shared.credentials {
            Some(credentials) => request.basic_auth(&credentials.user, Some(&credentials.password)),
            None => request,
        }
    }

    /// Sends `request`. An unsuccessful response becomes the error in its body.
    pub async fn send_request(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(build_transport_error)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(self.parse_error(status, &response.bytes().await.map_err(build_transport_error)?))
    }

    /// Sends a batch request and decodes its results. A batch in which every item fails has an error status, and
    /// still a result for each item.
    pub(super) async fn send_batch<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let response = request.send().await.map_err(build_transport_error)?;
        let status = response.status();
        if status.is_success() {
            return response.json().await.map_err(build_transport_error);
        }
        let body = response.bytes().await.map_err(build_transport_error)?;
        serde_json::from_slice(&body).map_err(|_| self.parse_error(status, &body))
    }

    fn parse_error(&self, status: reqwest::StatusCode, body: &[u8]) -> Error {
        match serde_json::from_slice::<Problem>(body) {
            Ok(problem) => problem.into(),
            Err(_) if status.is_server_error() => Error::Unavailable(format!("the server responded with {status}")),
            Err(_) => {
                Error::invalid(format_args!("{} responded with {status}; is it a Siding server?", self.get_url()))
            }
        }
    }

    /// Sends `request` and decodes its JSON response.
    pub async fn fetch_json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.send_request(request).await?.json().await.map_err(build_transport_error)
    }

    #[cfg(feature = "metrics")]
    pub(crate) async fn fetch_metrics(&self) -> Result<String> {
        self.send_request(self.build_request(Method::GET, &["metrics"]))
            .await?
            .text()
            .await
            .map_err(build_transport_error)
    }

    /// Lists the queues of `app`, or of all apps that the caller can access.
    pub async fn list_queues(&self, app: Option<&str>) -> Result<Vec<QueueView>> {
        let mut queues = Vec::new();
        let mut after = None;
        loop {
            let query = [("app", app), ("after", after.as_deref()), ("limit", Some("10000"))];
            let page: QueueList =
                self.fetch_json(self.build_request(Method::GET, &["v1", "queues"]).query(&query)).await?;
            queues.extend(page.queues);
            after = page.next;
            if after.is_none() {
                return Ok(queues);
            }
        }
    }

    /// Creates or replaces a schedule.
    pub async fn set_schedule(&self, app: &str, name: &str, plan: Plan) -> Result<Schedule> {
        self.fetch_json(self.build_request(Method::PUT, &["v1", "apps", app, "schedules", name]).json(&plan)).await
    }

    /// Removes a schedule, and returns whether it existed.
    pub async fn remove_schedule(&self, app: &str, name: &str) -> Result<bool> {
        let request = self.build_request(Method::DELETE, &["v1", "apps", app, "schedules", name]);
        Ok(self.fetch_json::<Affected>(request).await?.count > 0)
    }

    /// Lists the schedules of `app`, sorted by name.
    pub async fn list_schedules(&self, app: &str) -> Result<Vec<Schedule>> {
        self.fetch_json(self.build_request(Method::GET, &["v1", "apps", app, "schedules"])).await
    }
}
