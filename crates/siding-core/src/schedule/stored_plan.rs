//! The stored form of a schedule's definition.
//!
//! [`Plan`] rejects unknown fields, so that a misspelled field in a request is an error. A stored document can have
//! been written by a newer node, so these types ignore them. Their JSON keys are part of the stored format.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Plan, Timing};
use crate::{Base64, Headers, NewMessage, Seconds, Timestamp, json_fields::is_default};

pub fn serialize<S: Serializer>(plan: &Plan, serializer: S) -> Result<S::Ok, S::Error> {
    StoredPlan::serialize(plan, serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Plan, D::Error> {
    StoredPlan::deserialize(deserializer)
}

/// With `remote`, the build fails if a field of [`Plan`] or [`NewMessage`] is missing here.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Plan")]
struct StoredPlan {
    queue: String,
    #[serde(with = "StoredTiming")]
    timing: Timing,
    #[serde(with = "StoredNewMessage")]
    message: NewMessage,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Timing", rename_all = "snake_case")]
enum StoredTiming {
    Cron { expression: String, zone: String },
    EverySeconds(Seconds),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "NewMessage")]
struct StoredNewMessage {
    #[serde(default, skip_serializing_if = "is_default")]
    body: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    body_base64: Option<Base64>,
    #[serde(default, skip_serializing_if = "is_default")]
    headers: Headers,
    #[serde(default, skip_serializing_if = "is_default")]
    priority: u8,
    #[serde(default, skip_serializing_if = "is_default")]
    delay_seconds: Option<Seconds>,
    #[serde(default, skip_serializing_if = "is_default")]
    deliver_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    expire_after_seconds: Option<Seconds>,
    #[serde(default, skip_serializing_if = "is_default")]
    expire_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    group: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    dedupe_key: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    unique_key: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    transient: bool,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::schedule::{Plan, Schedule};

    #[test]
    fn stored_schedule_ignores_unknown_fields_that_a_request_rejects() {
        let known = json!({
            "name": "nightly",
            "plan": {
                "queue": "reports",
                "timing": {"cron": {"expression": "0 3 * * *", "zone": "UTC"}},
                "message": {"body": "run", "priority": 2, "delay_seconds": 5},
            },
            "next_at": "2030-01-01T03:00:00Z",
            "last_at": null,
        });
        for path in ["/plan", "/plan/timing/cron", "/plan/message"] {
            let mut stored = known.clone();
            stored.pointer_mut(path).unwrap()["future_field"] = json!(1);
            assert!(serde_json::from_value::<Plan>(stored["plan"].clone()).is_err(), "{path}");
            let schedule: Schedule = serde_json::from_value(stored).unwrap();
            assert_eq!(serde_json::to_value(schedule).unwrap(), known, "{path}");
        }
    }
}
