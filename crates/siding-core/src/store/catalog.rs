//! Catalog documents, and conditional edits to them.

use std::{
    any::Any,
    sync::{Arc, OnceLock},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{QueueId, QueueSettings, Timestamp};

/// Identifies a document in the catalog.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DocumentKey {
    /// The document kind, such as `queue`, `login` or `exchange`.
    pub kind: String,
    /// The app that it belongs to, or the empty string.
    pub app: String,
    /// The name, which is unique within the kind and app.
    pub name: String,
}

impl DocumentKey {
    /// Creates a key.
    pub fn new(kind: &str, app: &str, name: &str) -> Self {
        Self { kind: kind.to_owned(), app: app.to_owned(), name: name.to_owned() }
    }
}

/// The lifetime of a document.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifetime {
    /// Until it is removed.
    #[default]
    Durable,
    /// At most as long as the process that created it.
    Process,
}

/// A small JSON value in the catalog.
#[derive(Debug)]
pub struct Document {
    /// The key.
    pub key: DocumentKey,
    /// The catalog's revision when it was last written.
    pub version: u64,
    /// The lifetime.
    pub lifetime: Lifetime,
    /// The JSON value.
    pub value: Value,
    parsed: OnceLock<Option<Arc<dyn Any + Send + Sync>>>,
}

impl Document {
    /// Creates a document that a store has read.
    pub fn new(key: DocumentKey, version: u64, lifetime: Lifetime, value: Value) -> Self {
        Self { key, version, lifetime, value, parsed: OnceLock::new() }
    }

    /// Parses the value and caches the result, so every caller must use the same `T` for one document kind. Returns
    /// `None` if the value is invalid.
    pub fn parse_value<T: DeserializeOwned + Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let parsed = self.parsed.get_or_init(|| match T::deserialize(&self.value) {
            Ok(typed) => Some(Arc::new(typed)),
            Err(error) => {
                tracing::error!(key = ?self.key, %error, "failed to parse a catalog document");
                None
            }
        });
        parsed.clone()?.downcast().ok()
    }
}

/// One change to the catalog.
#[derive(Clone, Debug)]
pub struct Edit {
    /// The document.
    pub key: DocumentKey,
    /// The precondition on the document's current version.
    pub expected_version: ExpectedVersion,
    /// The new value, or `None` to remove the document.
    pub value: Option<Value>,
    /// The lifetime, if this edit creates the document.
    pub lifetime: Lifetime,
}

impl Edit {
    /// Writes a document unconditionally.
    pub fn put(key: DocumentKey, value: &impl Serialize) -> Self {
        let value = serde_json::to_value(value).expect("a catalog document is plain data");
        Self { key, expected_version: ExpectedVersion::Any, value: Some(value), lifetime: Lifetime::Durable }
    }

    /// Writes a document that must not exist yet.
    pub fn create(key: DocumentKey, value: &impl Serialize) -> Self {
        Self::put(key, value).with_expected_version(ExpectedVersion::Absent)
    }

    /// Replaces `document`, which must not have changed since it was read. Fields that `T` does not know are kept,
    /// because a newer node may have written them.
    pub fn replace<T: Serialize + DeserializeOwned>(document: &Document, value: &T) -> Self {
        let mut edit =
            Self::put(document.key.clone(), value).with_expected_version(ExpectedVersion::Version(document.version));
        let known_fields = T::deserialize(&document.value).and_then(serde_json::to_value);
        if let (Ok(known_fields), Some(new_value)) = (known_fields, &mut edit.value) {
            copy_unknown_fields(&document.value, &known_fields, new_value);
        }
        edit
    }

    /// Replaces `document` if it exists, and otherwise creates it at `key`.
    pub fn upsert<T: Serialize + DeserializeOwned>(key: DocumentKey, document: Option<&Document>, value: &T) -> Self {
        match document {
            Some(document) => Self::replace(document, value),
            None => Self::create(key, value),
        }
    }

    /// Removes a document if it exists.
    pub fn remove(key: DocumentKey) -> Self {
        Self { key, expected_version: ExpectedVersion::Any, value: None, lifetime: Lifetime::Durable }
    }

    /// Sets the precondition on the document's current version.
    pub fn with_expected_version(self, expected_version: ExpectedVersion) -> Self {
        Self { expected_version, ..self }
    }

    /// Sets the lifetime of a new document.
    pub fn with_lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime, ..self }
    }
}

/// Copies to `new_value` the members of `stored_value`, at any depth, that are missing from `known_fields`, which is
/// `stored_value` after a round trip through this version's type.
fn copy_unknown_fields(stored_value: &Value, known_fields: &Value, new_value: &mut Value) {
    let (Value::Object(stored_members), Value::Object(new_members)) = (stored_value, new_value) else { return };
    for (name, stored_member) in stored_members {
        match (known_fields.get(name), new_members.get_mut(name)) {
            (Some(known_member), Some(new_member)) => copy_unknown_fields(stored_member, known_member, new_member),
            (None, None) => {
                new_members.insert(name.clone(), stored_member.clone());
            }
            // The edit has removed or added a known field.
            (Some(_), None) | (None, Some(_)) => {}
        }
    }
}

/// The precondition of an [`Edit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpectedVersion {
    /// No precondition.
    Any,
    /// The document does not exist.
    Absent,
    /// The document has this version.
    Version(u64),
}

/// A page of the catalog's change feed.
#[derive(Clone, Debug, Default)]
pub struct CatalogChanges {
    /// The catalog revision after these changes.
    pub revision: u64,
    /// Whether `written` is the whole catalog, because the reader was too far behind.
    pub is_full_snapshot: bool,
    /// Documents that are new or changed.
    pub written_documents: Vec<Arc<Document>>,
    /// The keys of removed documents.
    pub removed_keys: Vec<DocumentKey>,
}

/// The value of a queue's document.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueRecord {
    /// The id under which its messages are stored.
    pub id: QueueId,
    /// The creation time.
    pub created_at: Timestamp,
    /// The time of the last settings change.
    pub modified_at: Timestamp,
    /// Its settings.
    #[serde(with = "super::stored_settings")]
    pub settings: QueueSettings,
}

impl QueueRecord {
    /// The kind of a queue's document.
    pub const KIND: &str = "queue";
}
