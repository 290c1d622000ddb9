//! The client and its builder.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use aws_config::{BehaviorVersion, Region, timeout::TimeoutConfig};
use aws_sdk_sqs::config::Credentials;
use parking_lot::Mutex;
use siding::{Error, Message, Result};

use crate::{Pushed, Queue, ReserveOne};

/// The SDK has no default timeout for a request. This one must exceed the 20 seconds of a long poll.
const OPERATION_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_DEFERRAL: Duration = Duration::from_secs(60);
const DEFAULT_WORKER_LEASE: Duration = Duration::from_secs(30);
const MIN_WORKER_LEASE: Duration = Duration::from_secs(1);

/// A client for Amazon SQS or a Siding server. Clones share the connection pool and the cache of queue URLs.
#[derive(Clone)]
pub struct Client {
    sdk: aws_sdk_sqs::Client,
    options: ClientOptions,
    queues_by_name: Arc<Mutex<HashMap<String, Queue>>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ClientOptions {
    pub deferral: Duration,
    pub worker_lease: Duration,
    pub create_queues: bool,
}

impl Client {
    /// Creates a client from `AWS_REGION`, `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY`, `AWS_ENDPOINT_URL` and the
    /// rest of the SDK's default provider chain.
    pub async fn from_env() -> Result<Self> {
        Self::builder().build().await
    }

    /// Returns a builder. The region, credentials and endpoint default to those of the environment.
    pub fn builder() -> ClientBuilder {
        let options =
            ClientOptions { deferral: DEFAULT_DEFERRAL, worker_lease: DEFAULT_WORKER_LEASE, create_queues: true };
        ClientBuilder { region: None, credentials: None, endpoint_url: None, options }
    }

    /// Returns a handle to the queue `name`, which is looked up on first use and created if it does not exist. A name
    /// that ends in `.fifo` denotes a FIFO queue.
    pub fn queue(&self, name: &str) -> Queue {
        let create_handle = || Queue::new(self.sdk.clone(), self.options, name, None);
        self.queues_by_name.lock().entry(name.to_owned()).or_insert_with(create_handle).clone()
    }

    /// [Pushes](Queue::push) `message` to the queue `queue_name`.
    pub async fn push(&self, queue_name: &str, message: impl Into<Message>) -> Result<Pushed> {
        self.queue(queue_name).push(message).await
    }

    /// [Reserves](Queue::reserve) a message from the queue `queue_name`.
    pub fn reserve(&self, queue_name: &str) -> ReserveOne {
        self.queue(queue_name).reserve()
    }

    /// Returns the underlying SDK client, for operations that this crate does not wrap.
    pub fn get_sdk_client(&self) -> &aws_sdk_sqs::Client {
        &self.sdk
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Client").field(&self.sdk.config().region()).finish()
    }
}

/// A builder for a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    region: Option<Region>,
    credentials: Option<Credentials>,
    endpoint_url: Option<String>,
    options: ClientOptions,
}

impl ClientBuilder {
    /// Sets the AWS region. A Siding server accepts any region.
    pub fn region(mut self, region: impl Into<String>) -> Self {
        self.region = Some(Region::new(region.into()));
        self
    }

    /// Sets static credentials. For a Siding server, they are the user name and password of a login.
    pub fn keys(mut self, access_key_id: impl Into<String>, secret_access_key: impl Into<String>) -> Self {
        self.credentials = Some(Credentials::new(access_key_id, secret_access_key, None, None, "siding-sqs"));
        self
    }

    /// Overrides Amazon's endpoint with `url`, such as `http://127.0.0.1:8080`.
    pub fn endpoint(mut self, url: impl Into<String>) -> Self {
        self.endpoint_url = Some(url.into());
        self
    }

    /// Sets the visibility timeout that [`Delivery::defer`](crate::Delivery::defer) applies. The default is 60 seconds.
    pub fn deferral(mut self, deferral: Duration) -> Self {
        self.options.deferral = deferral;
        self
    }

    /// Sets the visibility timeout of a worker's messages. A running worker keeps extending it, so it bounds the
    /// redelivery delay after a crash. The default is 30 seconds, and the minimum is 1 second.
    pub fn worker_lease(mut self, lease: Duration) -> Self {
        self.options.worker_lease = lease.max(MIN_WORKER_LEASE);
        self
    }

    /// Sets whether a missing queue is created on first use. The default is true. If false, operations on a missing
    /// queue fail with [`Error::NoSuchQueue`].
    pub fn create_queues(mut self, create_queues: bool) -> Self {
        self.options.create_queues = create_queues;
        self
    }

    /// Builds the client, without sending any SQS request.
    pub async fn build(self) -> Result<Client> {
        let timeouts = TimeoutConfig::builder().operation_attempt_timeout(OPERATION_ATTEMPT_TIMEOUT).build();
        let mut loader = aws_config::defaults(BehaviorVersion::latest()).timeout_config(timeouts);
        if let Some(region) = self.region.clone() {
            loader = loader.region(region);
        }
        if let Some(credentials) = self.credentials.clone() {
            loader = loader.credentials_provider(credentials);
        }
        if let Some(endpoint_url) = &self.endpoint_url {
            loader = loader.endpoint_url(endpoint_url);
        }
        let config = loader.load().await;
        if config.region().is_none() {
            return Err(Error::Open(
                "no AWS region is configured: set AWS_REGION or call ClientBuilder::region".into(),
            ));
        }
        Ok(self.build_over(aws_sdk_sqs::Client::new(&config)))
    }

    /// Builds the client on an existing SDK client. The region, credentials and endpoint of `sdk` apply.
    pub fn build_over(self, sdk: aws_sdk_sqs::Client) -> Client {
        Client { sdk, options: self.options, queues_by_name: Arc::default() }
    }
}
