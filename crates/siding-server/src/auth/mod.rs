//! Authentication and authorization: principals, logins, tokens and session cookies.

mod file_passwords;
pub mod login;
pub mod principal;
pub mod request;
pub mod session;

use siding_core::engine::Engine;

use self::{
    login::read_login,
    principal::{ADMIN_USER, Principal},
};
use crate::{
    error::{ErrorKind, Result, ServiceError},
    net::peer,
    util::secrets::is_same_secret,
};

pub const CREDENTIALS_HINT: &str = "send the admin token (SIDING_TOKEN, or the file `token` in the server's data \
    directory) as `Authorization: Bearer TOKEN`, or a login's user and password";
pub const ANONYMOUS_ACCESS_HINT: &str = "or start the server with --allow-anonymous to open the app `default`";

/// The clients that may access the default app without credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnonymousAccess {
    Disabled,
    /// Processes of the server's own user and of root, but not a web page or a client behind a proxy.
    Local,
    Anyone,
}

/// The result of looking up a user name.
pub enum Account {
    Unknown,
    Deleted,
    Active(Principal),
}

/// Verifies credentials against the tokens and the catalog cache. Callers first ensure that the cache is current.
pub struct Authenticator {
    engine: Engine,
    admin_token: String,
    metrics_token: Option<String>,
    pub anonymous_access: AnonymousAccess,
}

impl Authenticator {
    pub fn new(
        engine: Engine,
        admin_token: String,
        metrics_token: Option<String>,
        anonymous_access: AnonymousAccess,
    ) -> siding::Result<Self> {
        if admin_token.is_empty() {
            return Err(siding::Error::Invalid("the admin token cannot be empty".into()));
        }
        if metrics_token.as_ref().is_some_and(String::is_empty) {
            return Err(siding::Error::Invalid("the metrics token cannot be empty".into()));
        }
        Ok(Self { engine, admin_token, metrics_token, anonymous_access })
    }

    pub fn is_metrics_token(&self, token: &str) -> bool {
        self.metrics_token.as_deref().is_some_and(|expected| is_same_secret(expected, token))
    }

    /// Authorizes anonymous access for the current task's connection, on any protocol. The error is the cause.
    pub fn authorize_anonymous_connection(&self) -> Result<(), String> {
        match self.anonymous_access {
            AnonymousAccess::Anyone => Ok(()),
            AnonymousAccess::Local => peer::authorize_current_peer(),
            AnonymousAccess::Disabled => Err("anonymous access is disabled on this server".to_owned()),
        }
    }

    pub fn find_account(&self, user: &str) -> Account {
        if user == ADMIN_USER {
            return Account::Active(Principal::Admin);
        }
        match read_login(&self.engine, user) {
            None => Account::Unknown,
            Some(login) if login.password.is_none() => Account::Deleted,
            Some(login) => Account::Active(Principal::Login(login)),
        }
    }

    /// Returns the token or password of `principal`.
    fn get_secret<'a>(&'a self, principal: &'a Principal) -> Option<&'a str> {
        match principal {
            Principal::Admin => Some(&self.admin_token),
            Principal::Login(login) => login.password.as_deref(),
            Principal::Anonymous => None,
        }
    }

    /// Returns the principal named `user` if `verify_secret` accepts its token or password.
    pub fn verify_credentials(&self, user: &str, verify_secret: impl Fn(&str) -> bool) -> Option<Principal> {
        match self.find_account(user) {
            Account::Active(principal) if self.get_secret(&principal).is_some_and(verify_secret) => Some(principal),
            _ => None,
        }
    }
}

fn build_unauthenticated_error(cause: &str) -> ServiceError {
    ServiceError::new(ErrorKind::Unauthenticated, format_args!("{cause}: {CREDENTIALS_HINT}"))
}

/// The error for a client that `--allow-anonymous` would authorize.
fn build_anonymous_refused_error(cause: &str) -> ServiceError {
    ServiceError::new(ErrorKind::Unauthenticated, format_args!("{cause}: {CREDENTIALS_HINT}; {ANONYMOUS_ACCESS_HINT}"))
}
