//! Delivers a queue's messages to a URL, signed in the Standard Webhooks format.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{FutureExt, future::BoxFuture};
use reqwest::{
    StatusCode, Url,
    header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER},
};
use siding_core::{format_error_chain, generate_random_u64};
use tower::BoxError;

use crate::{
    Backoff, Clock, Error, Header, Job, Outcome, Result, RetryAfter, Timestamp,
    tls::create_http_client_builder,
    worker::{Handler, NotProcessed},
};

const SECRET_PREFIX: &str = "whsec_";
/// The cap on a response's `Retry-After`.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);
/// A response body is read up to this size, so that its connection can be reused.
const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// A handler that posts each message's body to a URL: `queue.worker(Webhook::new(url, secret)?).start()`.
///
/// A 2xx response deletes the message. A 410 releases it without counting a failure, and stops the worker; see
/// [`on_gone`](Self::on_gone). Any other response, or a timeout, fails the message. It is retried after the worker's
/// or the queue's backoff. `Retry-After` can only lengthen the delay. Redirects are not followed.
#[derive(Clone)]
pub struct Webhook {
    http: reqwest::Client,
    url: Url,
    key: Arc<hmac::Key>,
    timeout: Duration,
    on_gone: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl Webhook {
    /// The default of [`timeout`](Self::timeout).
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

    /// Creates a handler that posts to `url`. `secret` is `whsec_` and 24 to 64 bytes in base64; see
    /// [`generate_secret`](Self::generate_secret).
    pub fn new(url: &str, secret: &str) -> Result<Self> {
        // The errors omit both values, because they can contain secrets.
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| Error::invalid("a webhook's URL starts with http:// or https://"))?;
        let key = BASE64_STANDARD.decode(secret.strip_prefix(SECRET_PREFIX).unwrap_or(secret)).ok();
        let key = key.filter(|key| (24..=64).contains(&key.len()));
        let key = key.ok_or_else(|| Error::invalid("a webhook's secret is `whsec_` and 24 to 64 bytes in base64"))?;
        let http = create_http_client_builder(&url).user_agent(concat!("Siding/", env!("CARGO_PKG_VERSION"))).build();
        let http = http.map_err(|error| Error::invalid(format_error_chain(&error)))?;
        Ok(Self {
            http,
            url,
            key: Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &key)),
            timeout: Self::DEFAULT_TIMEOUT,
            on_gone: None,
        })
    }

    /// Generates a random secret, to be shared with the receiver.
    pub fn generate_secret() -> String {
        let bytes = [(); 4].map(|()| generate_random_u64().to_le_bytes());
        format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(bytes.as_flattened()))
    }

    /// Sets the timeout of each request.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Calls `callback` for each 410 response, after which the worker stops. Start another worker to resume.
    pub fn on_gone(self, callback: impl Fn() + Send + Sync + 'static) -> Self {
        Self { on_gone: Some(Arc::new(callback)), ..self }
    }

    fn build_request(&self, job: &Job) -> reqwest::RequestBuilder {
        let id = job.id.to_string();
        let timestamp = Clock::default().now().as_secs();
        let mut signer = hmac::Context::with_key(&self.key);
        signer.update(format!("{id}.{timestamp}.").as_bytes());
        signer.update(job.body());
        let get_header_value = |name| HeaderValue::from_str(job.get_header(name).and_then(Header::as_str)?).ok();
        let content_type = get_header_value("content-type").unwrap_or_else(|| {
            let is_json = job.json::<serde::de::IgnoredAny>().is_ok();
            HeaderValue::from_static(if is_json { "application/json" } else { "application/octet-stream" })
        });
        let mut request = self
            .http
            .post(self.url.clone())
            .timeout(self.timeout)
            .body(job.body().clone())
            .header(CONTENT_TYPE, content_type)
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signer.sign())));
        for name in crate::trace::HEADERS {
            if let Some(value) = get_header_value(name) {
                request = request.header(name, value);
            }
        }
        request
    }

    async fn deliver_message(self, job: Job) -> Result<Outcome, BoxError> {
        let mut response = match self.build_request(&job).send().await {
            Ok(response) => response,
            // The URL may hold a secret, and the error is stored where the queue's users can read it.
            Err(error) => return Err(add_retry_delay(&job, error.without_url().into(), None).await),
        };
        // The status decides the outcome, so an error while reading the body does not matter.
        let mut byte_count = 0;
        while byte_count < MAX_RESPONSE_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            byte_count += chunk.len();
        }
        if response.status().is_success() {
            return Ok(Outcome::Done);
        }
        let error = format!("the receiver responded with {}", response.status());
        if response.status() == StatusCode::GONE {
            tracing::warn!(
                queue = job.get_queue_name(),
                "the webhook's receiver responded 410 Gone; deliveries stop, and the messages are kept"
            );
            job.stop_worker();
            if let Some(callback) = &self.on_gone {
                callback();
            }
            return Err(NotProcessed(error).into());
        }
        let requested_delay =
            response.headers().get(RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
        Err(add_retry_delay(&job, error.into(), requested_delay).await)
    }
}

/// Wraps `error` with the longer of the backoff and `requested_delay`, which is the response's `Retry-After`.
async fn add_retry_delay(job: &Job, error: BoxError, requested_delay: Option<Duration>) -> BoxError {
    let backoff = match job.get_retry_delay().await {
        Some(delay) => delay,
        None if requested_delay.is_none() => return error,
        // The source does not report its backoff.
        None => Backoff::default().compute_delay(job.get_attempt(), fastrand::f64()),
    };
    let requested_delay = requested_delay.unwrap_or_default().min(MAX_RETRY_AFTER);
    RetryAfter::new(backoff.max(requested_delay), error).into()
}

/// Parses a `Retry-After` value, which is a number of seconds or an HTTP date.
fn parse_retry_after(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let retry_at = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
    Some(Timestamp::from(retry_at).duration_since(Clock::default().now()))
}

impl<S> Handler<Webhook, S> for Webhook {
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn call(&self, job: Job, _: &S) -> Self::Future {
        self.clone().deliver_message(job).boxed()
    }
}
