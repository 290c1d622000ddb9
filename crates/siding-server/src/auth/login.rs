//! The catalog document of a login.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use siding::{Quota, Timestamp};
use siding_core::{engine::Engine, store::DocumentKey};

use super::file_passwords::FilePasswords;
use crate::util::secrets::{generate_secret, is_generated_secret};

pub const LOGIN_KIND: &str = "login";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub user: String,
    pub app: String,
    /// Stored in plaintext, because SigV4 derives its signing key from it. `None` marks a deleted login, whose document
    /// remains so that its user is not accepted as an anonymous SQS access key.
    pub password: Option<String>,
    /// The queue that the login was provisioned with.
    pub queue: Option<String>,
    /// When `queue` last became the app's default queue.
    pub default_since: Option<Timestamp>,
    pub storage_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub created_at: Timestamp,
    /// `None` for a login that 0.1.0 stored, until a settings file declares it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_passwords: Option<FilePasswords>,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Login").field(&self.user).finish()
    }
}

impl Login {
    pub fn new(app: &str, user: &str, now: Timestamp) -> Self {
        Self {
            user: user.to_owned(),
            app: app.to_owned(),
            password: Some(generate_secret()),
            queue: None,
            default_since: None,
            storage_bytes: None,
            memory_bytes: None,
            created_at: now,
            file_passwords: Some(FilePasswords::default()),
        }
    }

    /// Returns this login with `password`, or deleted if that is `None`. Revokes the settings file's passwords.
    pub fn with_password(&self, password: Option<String>) -> Self {
        let mut login = Self { password, ..self.clone() };
        if login.password == self.password {
            return login;
        }
        if login.file_passwords.is_none() && !login.is_rotated_or_deleted() {
            // Nothing else would show that the previous password, which may be in the file, was replaced.
            let file_passwords = login.file_passwords.insert(FilePasswords::default());
            if let Some(previous_password) = &self.password {
                file_passwords.add_password(previous_password);
            }
        }
        if let Some(file_passwords) = &mut login.file_passwords {
            file_passwords.revoke_all();
        }
        login
    }

    fn is_rotated_or_deleted(&self) -> bool {
        self.password.as_deref().is_none_or(is_generated_secret)
    }

    /// 0.1.0 kept no record, but applied `file_password` at every start. So if the login is deleted or has another,
    /// generated password, `file_password` was revoked afterwards.
    pub fn get_file_passwords(&self, file_password: Option<&str>) -> FilePasswords {
        if let Some(file_passwords) = &self.file_passwords {
            return file_passwords.clone();
        }
        let mut inferred = FilePasswords::default();
        if let Some(password) = file_password
            && self.password.as_deref() != Some(password)
            && self.is_rotated_or_deleted()
        {
            inferred.add_password(password);
            inferred.revoke_all();
        }
        inferred
    }

    /// Returns the quota of the queues that this login creates. Even without limits, its name identifies their owner.
    pub fn to_quota(&self) -> Quota {
        Quota { name: self.user.clone(), max_bytes: self.storage_bytes, max_memory_bytes: self.memory_bytes }
    }
}

/// The key has no app, because a client authenticates before it selects one. So user names are globally unique.
pub fn build_login_key(user: &str) -> DocumentKey {
    DocumentKey::new(LOGIN_KIND, "", user)
}

/// Returns the login of `user`, even a deleted one.
pub fn read_login(engine: &Engine, user: &str) -> Option<Arc<Login>> {
    engine.get_document(&build_login_key(user))?.parse_value()
}
