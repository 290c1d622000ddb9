//! An authenticated client, and what it is authorized to do.

use std::sync::Arc;

use siding::QueueSettings;
use siding_core::engine::DEFAULT_APP;

use super::{build_unauthenticated_error, login::Login};
use crate::error::{Result, ServiceError};

pub const ADMIN_USER: &str = "admin";

#[derive(Clone, Debug)]
pub enum Principal {
    Admin,
    Login(Arc<Login>),
    Anonymous,
}

impl Principal {
    pub fn get_user(&self) -> Option<&str> {
        match self {
            Self::Admin => Some(ADMIN_USER),
            Self::Login(login) => Some(&login.user),
            Self::Anonymous => None,
        }
    }

    /// Returns the only app that the principal is authorized for, or `None` for the admin.
    pub fn get_confined_app(&self) -> Option<&str> {
        match self {
            Self::Admin => None,
            Self::Login(login) => Some(&login.app),
            Self::Anonymous => Some(DEFAULT_APP),
        }
    }

    /// Returns the app for a request that does not specify one.
    pub fn get_default_app(&self) -> &str {
        self.get_confined_app().unwrap_or(DEFAULT_APP)
    }

    /// The result does not depend on whether `app` exists, so it does not disclose app names.
    pub fn authorize_app(&self, app: &str) -> Result<()> {
        match self {
            Self::Admin => Ok(()),
            Self::Login(login) if login.app == app => Ok(()),
            Self::Login(login) => Err(ServiceError::forbidden(format_args!(
                "login {:?} is authorized only for app {:?}",
                login.user, login.app
            ))),
            Self::Anonymous if app == DEFAULT_APP => Ok(()),
            Self::Anonymous => Err(build_unauthenticated_error("anonymous access is limited to the app `default`")),
        }
    }

    /// Authorizes access to the secrets, caches and webhooks of `app`, which anonymous clients never have.
    pub fn authorize_secrets(&self, app: &str) -> Result<()> {
        match self {
            Self::Anonymous => Err(build_unauthenticated_error("this operation requires a login or the admin token")),
            _ => self.authorize_app(app),
        }
    }

    pub fn authorize_admin(&self) -> Result<()> {
        match self {
            Self::Admin => Ok(()),
            Self::Login(_) => Err(ServiceError::forbidden("only the admin may perform this operation")),
            Self::Anonymous => Err(build_unauthenticated_error("only the admin may perform this operation")),
        }
    }

    /// Sets the quota of a queue that this principal creates. A login's queues share its quota, and are deleted with
    /// its provisioned queue.
    pub fn apply_login_quota(&self, mut settings: QueueSettings) -> QueueSettings {
        if let Self::Login(login) = self {
            settings.quota = Some(login.to_quota());
        }
        settings
    }
}
