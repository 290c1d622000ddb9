//! The stored form of a queue's settings.
//!
//! [`QueueSettings`] refuses unknown fields, so that a misspelled setting is an error. A stored document can have been
//! written by a newer node, so these types ignore them. Their JSON keys are part of the stored format.
//!
//! Settings in format 1 are upgraded whenever they are read, from a store or from an export.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::{Value, json};

use crate::{Backoff, DeadLetterTarget, Overflow, QueueSettings, Quota, Rate, format_serde_error, time::seconds};

/// The setting that format 2 added. Its absence identifies format 1.
const FORMAT_2_SETTING: &str = "discard_unroutable_dead_letters";

pub fn serialize<S: Serializer>(settings: &QueueSettings, serializer: S) -> Result<S::Ok, S::Error> {
    StoredSettings::serialize(settings, serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<QueueSettings, D::Error> {
    let mut settings = Value::deserialize(deserializer)?;
    upgrade_format_1_settings(&mut settings);
    StoredSettings::deserialize(settings).map_err(D::Error::custom)
}

/// Deserializes the settings of a queue in an export of any format. Unknown fields are refused.
pub fn deserialize_exported_settings<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Box<QueueSettings>, D::Error> {
    let mut settings = Value::deserialize(deserializer)?;
    upgrade_format_1_settings(&mut settings);
    serde_path_to_error::deserialize(settings).map_err(|error| D::Error::custom(format_serde_error(&error)))
}

/// Converts `settings` to format 2 if they are in format 1. A queue that was declared over AMQP gets the settings that
/// the same declaration produces now. Format 1 did not record `x-dead-letter-strategy`, so at-most-once is assumed.
fn upgrade_format_1_settings(settings: &mut Value) {
    if !settings.is_object() || settings.get(FORMAT_2_SETTING).is_some() {
        return;
    }
    let Some(declaration) = settings.pointer("/notes/amqp") else {
        settings[FORMAT_2_SETTING] = false.into();
        return;
    };
    let is_quorum = declaration["is_quorum"] == true;
    let arguments = declaration["arguments"].clone();
    // A limit from an imported policy is not among the arguments.
    let has_default_delivery_limit = arguments["x-delivery-limit"].is_null() && settings["max_redeliveries"] == 20;
    if is_quorum && has_default_delivery_limit {
        settings["count_every_delivery"] = false.into();
    }
    // Format 1 dropped the oldest messages of such a queue.
    if is_quorum && arguments["x-overflow"] == "reject-publish-dlx" && settings["overflow"] == "drop_oldest" {
        settings["overflow"] = "refuse".into();
        settings["max_messages"] = json!(settings["max_messages"].as_u64().map(|max_messages| max_messages + 1));
        settings["notes"]["amqp"]["dead_letters_refused"] = true.into();
    }
    // Any other backoff was set by a user after the declaration.
    if settings.pointer("/backoff/delay_seconds").and_then(Value::as_f64) == Some(0.0) {
        settings["backoff"] = json!(Backoff::default());
    }
    settings[FORMAT_2_SETTING] = true.into();
}

/// With `remote`, the build fails if a field of [`QueueSettings`] is missing here. A field that is added later needs
/// `#[serde(default)]`, because existing documents lack it.
#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueSettings")]
struct StoredSettings {
    #[serde(rename = "lease_seconds", with = "seconds")]
    lease: Duration,
    max_redeliveries: Option<u32>,
    count_every_delivery: bool,
    #[serde(with = "StoredBackoff")]
    backoff: Backoff,
    #[serde(with = "StoredDeadLetterTarget")]
    dead_letters: DeadLetterTarget,
    dead_letter_dropped: bool,
    dead_letters_keep_history: bool,
    discard_unroutable_dead_letters: bool,
    #[serde(rename = "retention_seconds", with = "seconds::optional")]
    retention: Option<Duration>,
    expire_in_flight: bool,
    #[serde(rename = "delay_seconds", with = "seconds")]
    delay: Duration,
    #[serde(rename = "dedupe_window_seconds", with = "seconds")]
    dedupe_window: Duration,
    dedupe_per_group: bool,
    ordered: bool,
    strict_receipts: bool,
    max_message_bytes: u64,
    max_messages: Option<u64>,
    max_bytes: Option<u64>,
    limits_count_in_flight: bool,
    #[serde(with = "StoredOverflow")]
    overflow: Overflow,
    #[serde(with = "optional_quota")]
    quota: Option<Quota>,
    max_in_flight: Option<u32>,
    max_in_flight_per_group: Option<u32>,
    #[serde(with = "optional_rate")]
    rate: Option<Rate>,
    paused: bool,
    notes: BTreeMap<String, Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Backoff", tag = "kind", rename_all = "snake_case")]
enum StoredBackoff {
    Exponential {
        #[serde(rename = "first_seconds", with = "seconds")]
        first: Duration,
        factor: f64,
        #[serde(rename = "max_seconds", with = "seconds")]
        max: Duration,
    },
    Constant {
        #[serde(rename = "delay_seconds", with = "seconds")]
        delay: Duration,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "DeadLetterTarget", tag = "to", rename_all = "snake_case")]
enum StoredDeadLetterTarget {
    Sibling,
    Queue { name: String },
    Exchange { name: String, key: Option<String> },
    None,
    Discard,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Overflow", rename_all = "snake_case")]
enum StoredOverflow {
    Refuse,
    DropOldest,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Quota")]
struct StoredQuota {
    name: String,
    max_bytes: Option<u64>,
    max_memory_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Rate")]
struct StoredRate {
    deliveries: u32,
    #[serde(rename = "period_seconds", with = "seconds")]
    period: Duration,
}

/// Declares a module for `#[serde(with)]` on an `Option`, which a remote definition does not cover.
macro_rules! optional_remote {
    ($module:ident, $value:ty, $definition:literal) => {
        mod $module {
            use super::*;

            #[derive(Serialize, Deserialize)]
            struct Wrapper(#[serde(with = $definition)] $value);

            pub fn serialize<S: Serializer>(value: &Option<$value>, serializer: S) -> Result<S::Ok, S::Error> {
                value.as_ref().cloned().map(Wrapper).serialize(serializer)
            }

            pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<$value>, D::Error> {
                Ok(Option::<Wrapper>::deserialize(deserializer)?.map(|wrapper| wrapper.0))
            }
        }
    };
}

optional_remote!(optional_quota, Quota, "StoredQuota");
optional_remote!(optional_rate, Rate, "StoredRate");

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the settings of a quorum queue with `arguments`, as version 0.1.0 wrote them.
    fn build_format_1_settings(arguments: Value) -> Value {
        json!({
            "lease_seconds": 30, "max_redeliveries": 20, "count_every_delivery": true,
            "backoff": {"kind": "constant", "delay_seconds": 0}, "dead_letters": {"to": "discard"},
            "dead_letter_dropped": true, "dead_letters_keep_history": false, "retention_seconds": null,
            "expire_in_flight": false, "delay_seconds": 0, "dedupe_window_seconds": 300, "dedupe_per_group": false,
            "ordered": false, "strict_receipts": false, "max_message_bytes": 16_777_216, "max_messages": null,
            "max_bytes": null, "limits_count_in_flight": false, "overflow": "refuse", "quota": null,
            "max_in_flight": null, "max_in_flight_per_group": null, "rate": null, "paused": false,
            "notes": {"amqp": {"arguments": arguments, "durable": true, "is_quorum": true}},
        })
    }

    /// Asserts that a store and an import read `settings` identically, and returns the result.
    fn read_settings(settings: &Value) -> QueueSettings {
        let stored_settings = deserialize(settings).unwrap();
        assert_eq!(*deserialize_exported_settings(settings).unwrap(), stored_settings);
        stored_settings
    }

    #[test]
    fn format_1_quorum_queue_gets_the_current_amqp_defaults() {
        let settings = read_settings(&build_format_1_settings(json!({"x-queue-type": "quorum"})));
        assert!(!settings.count_every_delivery);
        assert!(settings.discard_unroutable_dead_letters);
        assert_eq!(settings.backoff, Backoff::default());
        assert_eq!(settings.max_redeliveries, Some(20));
    }

    #[test]
    fn upgrade_keeps_an_explicit_delivery_limit_and_backoff() {
        let mut old_settings = build_format_1_settings(json!({"x-queue-type": "quorum", "x-delivery-limit": 20}));
        old_settings["backoff"]["delay_seconds"] = 7.into();
        let settings = read_settings(&old_settings);
        assert!(settings.count_every_delivery);
        assert_eq!(settings.backoff, Backoff::constant(Duration::from_secs(7)));
    }

    #[test]
    fn upgrade_keeps_a_delivery_limit_from_a_policy() {
        let mut old_settings = build_format_1_settings(json!({"x-queue-type": "quorum"}));
        old_settings["max_redeliveries"] = 3.into();
        assert!(read_settings(&old_settings).count_every_delivery);
    }

    #[test]
    fn upgrade_applies_reject_publish_dlx_to_a_quorum_queue() {
        let mut old_settings = build_format_1_settings(json!({"x-overflow": "reject-publish-dlx", "x-max-length": 1}));
        old_settings["overflow"] = "drop_oldest".into();
        old_settings["max_messages"] = 1.into();
        let settings = read_settings(&old_settings);
        assert_eq!(settings.overflow, Overflow::Refuse);
        assert_eq!(settings.max_messages, Some(2));
        assert_eq!(settings.notes["amqp"]["dead_letters_refused"], true);
    }

    #[test]
    fn upgrade_keeps_the_settings_of_a_queue_without_an_amqp_declaration() {
        let mut old_settings = build_format_1_settings(json!({}));
        old_settings["notes"] = json!({});
        let settings = read_settings(&old_settings);
        assert!(settings.count_every_delivery);
        assert!(!settings.discard_unroutable_dead_letters);
        assert_eq!(settings.backoff, Backoff::constant(Duration::ZERO));
    }

    #[test]
    fn format_2_settings_are_not_upgraded_again() {
        let mut settings = read_settings(&build_format_1_settings(json!({"x-queue-type": "quorum"})));
        settings.count_every_delivery = true;
        settings.discard_unroutable_dead_letters = false;
        settings.backoff = Backoff::constant(Duration::ZERO);
        assert_eq!(read_settings(&serialize(&settings, serde_json::value::Serializer).unwrap()), settings);
    }
}
