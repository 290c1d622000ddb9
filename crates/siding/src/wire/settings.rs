//! Patches to a queue's settings, as JSON objects of the fields that change.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Map, Value};
use siding_core::format_serde_error;

use crate::{Error, QueueSettings, Result};

/// Returns `settings` with the fields in `patch` replaced. `null` clears an optional setting.
pub fn apply_settings_patch(settings: &QueueSettings, patch: &Map<String, Value>) -> Result<QueueSettings> {
    let mut fields = to_json_object(settings);
    fields.extend(patch.clone());
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| Error::Invalid(format_serde_error(&error)))
}

/// Returns the fields of `new` that differ from `old`.
pub fn compute_settings_patch(old: &QueueSettings, new: &QueueSettings) -> Map<String, Value> {
    let old_fields = to_json_object(old);
    to_json_object(new).into_iter().filter(|(name, value)| old_fields.get(name) != Some(value)).collect()
}

/// Serializes the settings in a response. A setting that 0.1.0 lacks is omitted while it has its default value, because
/// that release's client refuses unknown settings.
pub(super) fn serialize_response_settings<S: Serializer>(
    settings: &Option<QueueSettings>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let Some(settings) = settings else { return serializer.serialize_none() };
    let mut fields = to_json_object(settings);
    if !settings.discard_unroutable_dead_letters {
        fields.remove("discard_unroutable_dead_letters");
    }
    fields.serialize(serializer)
}

/// Deserializes the settings in a response. It skips unknown fields, which a newer server may send.
pub(super) fn deserialize_known_settings<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<QueueSettings>, D::Error> {
    let Some(mut fields) = Option::<Map<String, Value>>::deserialize(deserializer)? else { return Ok(None) };
    let known_fields = to_json_object(&QueueSettings::default());
    fields.retain(|name, _| known_fields.contains_key(name));
    serde_json::from_value(Value::Object(fields)).map(Some).map_err(de::Error::custom)
}

fn to_json_object(settings: &QueueSettings) -> Map<String, Value> {
    match serde_json::to_value(settings) {
        Ok(Value::Object(fields)) => fields,
        _ => unreachable!("settings always serialize to a JSON object"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::wire::QueueView;

    #[test]
    fn queue_view_omits_the_default_of_a_format_2_setting() {
        let view = QueueView { settings: Some(Default::default()), ..QueueView::default() };
        let settings = &serde_json::to_value(view).unwrap()["settings"];
        assert_eq!(settings["max_redeliveries"], 5);
        assert_eq!(settings.get("discard_unroutable_dead_letters"), None);
    }

    #[test]
    fn queue_view_skips_settings_of_a_newer_server() {
        let mut response = serde_json::to_value(QueueView::default()).unwrap();
        response["settings"] = json!({"max_messages": 7, "future_setting": true});
        let view: QueueView = serde_json::from_value(response).unwrap();
        assert_eq!(view.settings.unwrap().max_messages, Some(7));
    }
}
