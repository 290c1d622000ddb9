//! Manages logins. A login is a user name and a password that are confined to one app.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use siding::Timestamp;
use siding_core::{
    engine::{Engine, QueueHandle},
    store::Edit,
};

use super::{apps::AppService, names::check_name};
use crate::{
    auth::{
        login::{LOGIN_KIND, Login, build_login_key, read_login},
        principal::ADMIN_USER,
    },
    error::{Result, ServiceError},
    util::secrets::generate_secret,
};

/// A user that is confined to one app.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct LoginView {
    pub user: String,
    pub app: String,
    /// Present only in the response to the request that sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
    /// The queue that the login was provisioned for.
    pub queue: Option<String>,
    pub created_at: Timestamp,
}

impl LoginView {
    /// Returns the view without the password.
    pub fn new(login: &Login) -> Self {
        Self {
            user: login.user.clone(),
            app: login.app.clone(),
            password: None,
            queue: login.queue.clone(),
            created_at: login.created_at,
        }
    }

    pub fn with_password(login: &Login) -> Self {
        Self { password: login.password.clone(), ..Self::new(login) }
    }
}

fn check_credentials(app: &str, user: &str, password: Option<&str>) -> Result<()> {
    check_name("an app", app)?;
    check_name("a user", user)?;
    if [ADMIN_USER, "guest"].contains(&user) {
        return Err(ServiceError::invalid(format_args!("the user name {user:?} is reserved")));
    }
    if password.is_some_and(|password| !(1..=256).contains(&password.len()) || password.contains(char::is_control)) {
        return Err(ServiceError::invalid("password must be 1 to 256 bytes long, with no control characters"));
    }
    Ok(())
}

/// Lists, creates, rotates and deletes logins.
pub struct LoginService {
    engine: Engine,
    apps: Arc<AppService>,
}

impl LoginService {
    pub fn new(engine: Engine, apps: Arc<AppService>) -> Self {
        Self { engine, apps }
    }

    pub fn find_queue_login(&self, app: &str, queue: &str) -> Option<Arc<Login>> {
        self.list_logins(app).into_iter().find(|login| login.queue.as_deref() == Some(queue))
    }

    pub fn get_queue_login(&self, app: &str, queue: &str) -> Result<Arc<Login>> {
        let describe_error =
            || format!("the queue {queue:?} has no login; only a queue created by `siding queues create` has one");
        self.find_queue_login(app, queue).ok_or_else(|| ServiceError::not_found(describe_error()))
    }

    pub fn list_login_queues(&self, login: &Login) -> Vec<QueueHandle> {
        let is_owned_by_login = |queue: &QueueHandle| {
            queue.get_record().settings.quota.as_ref().is_some_and(|quota| quota.name == login.user)
        };
        self.engine.list_queues(Some(&login.app)).into_iter().filter(is_owned_by_login).collect()
    }

    /// Returns the login of `user`, even a deleted one.
    pub fn find_login(&self, user: &str) -> Option<Arc<Login>> {
        read_login(&self.engine, user)
    }

    /// Lists the logins of `app` that are not deleted, oldest first.
    pub fn list_logins(&self, app: &str) -> Vec<Arc<Login>> {
        let stored_logins = self
            .engine
            .list_documents(LOGIN_KIND, None)
            .into_iter()
            .filter_map(|document| document.parse_value::<Login>());
        let mut logins: Vec<_> = stored_logins.filter(|login| login.app == app && login.password.is_some()).collect();
        logins.sort_by_key(|login| login.created_at);
        logins
    }

    fn get_active_login(&self, app: &str, user: &str) -> Result<Login> {
        let login = self.find_login(user).filter(|login| login.app == app && login.password.is_some());
        login
            .as_deref()
            .cloned()
            .ok_or_else(|| ServiceError::not_found(format_args!("the app {app:?} has no login {user:?}")))
    }

    /// Returns the edit that stores `login`. It fails with a version conflict if the login is modified concurrently.
    pub fn plan_login_update(&self, login: &Login) -> Edit {
        match self.engine.get_document(&build_login_key(&login.user)) {
            Some(document) => Edit::replace(&document, login),
            None => Edit::create(build_login_key(&login.user), login),
        }
    }

    /// Creates a login, or sets its password. If `password` is `None`, a new login has a random password.
    pub async fn set_login(&self, app: &str, user: &str, password: Option<&str>) -> Result<Login> {
        check_credentials(app, user, password)?;
        self.upsert_login(app, user, |stored| {
            let login = match stored {
                Some(active) if active.password.is_some() => active.clone(),
                Some(deleted) => {
                    Login { file_passwords: deleted.file_passwords.clone(), ..Login::new(app, user, self.engine.now()) }
                }
                None => Login::new(app, user, self.engine.now()),
            };
            match password {
                Some(password) => login.with_password(Some(password.to_owned())),
                None => login,
            }
        })
        .await
    }

    /// As [`set_login`](Self::set_login), for the settings file. A `password` that was rotated or replaced is not
    /// applied again, and a deleted login stays deleted unless `password` is new.
    pub async fn declare_login(&self, app: &str, user: &str, password: Option<&str>) -> Result<Login> {
        check_credentials(app, user, password)?;
        self.upsert_login(app, user, |stored| {
            let new_login = Login::new(app, user, self.engine.now());
            let mut login = Login { app: app.to_owned(), ..stored.unwrap_or(&new_login).clone() };
            let mut file_passwords = login.get_file_passwords(password);
            if let Some(password) = password.filter(|password| !file_passwords.is_revoked(password)) {
                if login.password.is_none() {
                    login = new_login;
                }
                login.password = Some(password.to_owned());
                file_passwords.add_password(password);
            }
            Login { file_passwords: Some(file_passwords), ..login }
        })
        .await
    }

    /// Whether the login of `user` has a password other than `file_password`, and no record of which is newer.
    ///
    /// 0.1.0 stored no such record. The file may have been edited since its last start, or the password may have been
    /// replaced through the API, so either choice could leave a retired password valid.
    pub fn has_ambiguous_password(&self, user: &str, file_password: &str) -> bool {
        let Some(login) = self.find_login(user) else { return false };
        login.file_passwords.is_none() && login.password.as_deref().is_some_and(|stored| stored != file_password)
    }

    /// Stores what `update` returns for the stored login, which may be a deleted one.
    async fn upsert_login(&self, app: &str, user: &str, update: impl Fn(Option<&Login>) -> Login) -> Result<Login> {
        let plan_edits = || {
            let stored = self.find_login(user);
            if stored.as_ref().is_some_and(|stored| stored.password.is_some() && stored.app != app) {
                return Err(ServiceError::already_exists(format_args!("the user {user:?} belongs to another app")));
            }
            let login = update(stored.as_deref());
            let mut edits = Vec::new();
            if login.password.is_some() {
                edits.extend(self.apps.plan_app_creation(app));
            }
            if stored.as_deref() != Some(&login) {
                edits.push(self.plan_login_update(&login));
            }
            Ok((edits, login))
        };
        self.engine.edit_catalog(plan_edits).await
    }

    /// Open connections are kept. When this returns, the previous password no longer authenticates.
    pub async fn rotate_password(&self, app: &str, user: &str) -> Result<Login> {
        self.replace_password(app, user, Some(generate_secret())).await
    }

    /// Closes the login's connections. Its queues are kept.
    pub async fn delete_login(&self, app: &str, user: &str) -> Result<()> {
        self.replace_password(app, user, None).await.map(drop)
    }

    async fn replace_password(&self, app: &str, user: &str, password: Option<String>) -> Result<Login> {
        let plan_edits = || {
            let login = self.get_active_login(app, user)?.with_password(password.clone());
            Ok::<_, ServiceError>((vec![self.plan_login_update(&login)], login))
        };
        self.engine.edit_catalog(plan_edits).await
    }
}
