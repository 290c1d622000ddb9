//! The environment variables that contain an app's addresses and credentials.

use std::{collections::BTreeMap, sync::Arc};

use reqwest::Url;
use siding::DeadLetterTarget;
use siding_core::engine::Engine;

use super::{
    apps::{AppService, get_account_id, get_vhost_name},
    caches::{CacheService, find_default_cache},
    logins::LoginService,
    names::{CACHE_SUFFIXES, QUEUE_SUFFIXES, build_variable_name},
};
use crate::{
    auth::{login::Login, principal::Principal},
    config::ServerAddresses,
    error::{Result, ServiceError},
    util::url::{escape_url_component, format_url_host},
};

pub type EnvironmentVariables = BTreeMap<String, String>;

/// Builds the environment variables of an app's queues and caches.
pub struct EnvironmentService {
    engine: Engine,
    apps: Arc<AppService>,
    logins: Arc<LoginService>,
    caches: Arc<CacheService>,
    addresses: Arc<ServerAddresses>,
}

impl EnvironmentService {
    pub fn new(
        engine: Engine,
        apps: Arc<AppService>,
        logins: Arc<LoginService>,
        caches: Arc<CacheService>,
        addresses: Arc<ServerAddresses>,
    ) -> Self {
        Self { engine, apps, logins, caches, addresses }
    }

    /// Returns the variables of `app`. A login receives only its own queue's, so it cannot read other logins' passwords.
    pub async fn build_variables(
        &self,
        principal: &Principal,
        app: &str,
        prefix: &str,
        base_url: &str,
    ) -> Result<EnvironmentVariables> {
        principal.authorize_secrets(app)?;
        self.apps.require_app(app)?;
        check_variable_prefix(prefix)?;
        let http_url = self.resolve_http_url(base_url)?;
        let mut variables = EnvironmentVariables::new();

        let mut logins = self.logins.list_logins(app);
        let is_admin = matches!(principal, Principal::Admin);
        logins.retain(|login| login.queue.is_some() && (is_admin || principal.get_user() == Some(&login.user)));
        for login in &logins {
            let queue_name = login.queue.as_deref().unwrap_or_default();
            for (suffix, value) in QUEUE_SUFFIXES.into_iter().zip(self.build_queue_values(login, &http_url)) {
                if let Some(value) = value {
                    variables.insert(format!("{prefix}_QUEUE_{}", build_variable_name(queue_name, suffix)), value);
                }
            }
        }
        // `max_by_key` returns the last of equal items, so the list is reversed to select the oldest login.
        if let Some(default_login) = logins.iter().rev().max_by_key(|login| login.default_since)
            && let Some(amqp_url) = self.build_amqp_url(default_login, &http_url)
        {
            variables.insert("AMQP_URL".to_owned(), amqp_url.clone());
            variables.insert("RABBITMQ_URL".to_owned(), amqp_url);
        }

        let caches = self.caches.list_cache_specs(Some(app));
        for cache in &caches {
            let values = [cache.to_url(), cache.host.clone(), cache.port.to_string(), cache.password.clone()];
            for (suffix, value) in CACHE_SUFFIXES.into_iter().zip(values) {
                variables.insert(format!("{prefix}_CACHE_{}", build_variable_name(&cache.name, suffix)), value);
            }
        }
        if let Some(default_cache) = find_default_cache(&caches) {
            variables.insert("REDIS_URL".to_owned(), default_cache.to_url());
        }
        Ok(variables)
    }

    /// Parses `base_url`, and substitutes the advertised host and the listener's port unless `public_url` is set.
    fn resolve_http_url(&self, base_url: &str) -> Result<Url> {
        let mut url = Url::parse(base_url)
            .map_err(|error| ServiceError::invalid(format_args!("base URL {base_url:?} is invalid: {error}")))?;
        if self.addresses.public_url.is_none()
            && let Some(host) = &self.addresses.advertised_host
            && let Some(http_address) = self.addresses.http
        {
            url.set_host(Some(&format_url_host(host)))
                .map_err(|error| ServiceError::invalid(format_args!("advertised host {host:?} is invalid: {error}")))?;
            url.set_port(Some(http_address.port())).expect("an HTTP URL can have a port");
        }
        Ok(url)
    }

    fn resolve_queue_host(&self, http_url: &Url) -> String {
        let listener_address = self.addresses.amqp.or(self.addresses.http);
        self.addresses.resolve_client_host(listener_address.map(|address| address.ip()), http_url)
    }

    /// Returns `None` if AMQP is disabled.
    fn build_amqp_url(&self, login: &Login, http_url: &Url) -> Option<String> {
        let port = self.addresses.amqp?.port();
        let scheme = if self.addresses.tls { "amqps" } else { "amqp" };
        let host = format_url_host(&self.resolve_queue_host(http_url));
        let vhost = escape_url_component(get_vhost_name(&login.app));
        Some(format!("{scheme}://{}@{host}:{port}/{vhost}", format_userinfo(login)))
    }

    /// Returns a value for each of [`QUEUE_SUFFIXES`], in that order. `None` omits the variable.
    fn build_queue_values(&self, login: &Login, http_url: &Url) -> [Option<String>; QUEUE_SUFFIXES.len()] {
        let queue_name = login.queue.as_deref().unwrap_or_default();
        let record = self.engine.get_queue(&login.app, queue_name).map(|queue| queue.get_record());
        let dead_letter_queue_name = record.as_ref().and_then(|record| match &record.settings.dead_letters {
            DeadLetterTarget::Queue { name } => Some(name.clone()),
            _ => None,
        });
        let max_redeliveries = record.and_then(|record| record.settings.max_redeliveries);
        let base_url = http_url.as_str().trim_end_matches('/');
        let authenticated_base_url = base_url.replacen("://", &format!("://{}@", format_userinfo(login)), 1);
        [
            self.build_amqp_url(login, http_url),
            Some(queue_name.to_owned()),
            dead_letter_queue_name,
            max_redeliveries.map(|limit| limit.to_string()),
            Some(self.resolve_queue_host(http_url)),
            self.addresses.amqp.map(|address| address.port().to_string()),
            Some(login.user.clone()),
            login.password.clone(),
            Some(format!("{authenticated_base_url}/queues/{queue_name}")),
            Some(format!("{base_url}/{}/{queue_name}", get_account_id(&login.app))),
        ]
    }
}

fn check_variable_prefix(prefix: &str) -> Result<()> {
    if prefix.starts_with(|first: char| first.is_ascii_alphabetic())
        && prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        return Ok(());
    }
    Err(ServiceError::invalid(format_args!(
        "prefix {prefix:?} is invalid: it must contain only letters, digits and `_`, and start with a letter"
    )))
}

/// Formats the credentials of `login` as the `user:password` part of a URL.
fn format_userinfo(login: &Login) -> String {
    let password = login.password.as_deref().unwrap_or_default();
    format!("{}:{}", escape_url_component(&login.user), escape_url_component(password))
}
