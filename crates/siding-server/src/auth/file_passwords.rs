//! Tracks the passwords that settings files have declared for a login, so that a revoked one is never applied again.

use std::collections::BTreeSet;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// SHA-256 digests of passwords. Both sets grow only when a settings file declares a new password.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FilePasswords {
    /// Applied since the last revocation. Nodes can have different versions of the file, so there can be several.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    declared: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    revoked: BTreeSet<String>,
}

impl FilePasswords {
    pub fn add_password(&mut self, password: &str) {
        self.declared.insert(hash_password(password));
    }

    pub fn revoke_all(&mut self) {
        self.revoked.append(&mut self.declared);
    }

    pub fn is_revoked(&self, password: &str) -> bool {
        self.revoked.contains(&hash_password(password))
    }
}

fn hash_password(password: &str) -> String {
    hex::encode(digest(&SHA256, password.as_bytes()))
}
