//! The parameters of SQS actions, in either protocol.

use std::{collections::BTreeMap, ops::RangeInclusive};

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use siding::internal::wire::Base64;

use super::SERVICE;
use crate::protocol::aws::{
    error::{AwsError, Result},
    query::{QueryNode, QueryRequest, decode_query_request},
};

const MAX_BATCH_ENTRIES: usize = 10;

pub type StringMap = BTreeMap<String, String>;

/// The parameters of every action, and of every batch entry.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Input {
    pub queue_url: Option<String>,
    pub entries: Option<Vec<Input>>,
    pub id: Option<String>,
    pub message_body: Option<String>,
    pub delay_seconds: Option<i64>,
    pub message_attributes: Option<BTreeMap<String, AttributeInput>>,
    pub message_system_attributes: Option<BTreeMap<String, AttributeInput>>,
    pub message_group_id: Option<String>,
    pub message_deduplication_id: Option<String>,
    pub receipt_handle: Option<String>,
    pub visibility_timeout: Option<i64>,
    pub max_number_of_messages: Option<i64>,
    pub wait_time_seconds: Option<i64>,
    pub receive_request_attempt_id: Option<String>,
    pub attribute_names: Option<Vec<String>>,
    pub message_system_attribute_names: Option<Vec<String>>,
    pub message_attribute_names: Option<Vec<String>>,
    pub queue_name: Option<String>,
    pub queue_name_prefix: Option<String>,
    #[serde(rename = "QueueOwnerAWSAccountId")]
    pub queue_owner: Option<String>,
    pub attributes: Option<StringMap>,
    #[serde(alias = "tags")]
    pub tags: Option<StringMap>,
    pub tag_keys: Option<Vec<String>>,
    pub max_results: Option<i64>,
    pub next_token: Option<String>,
    pub label: Option<String>,
    #[serde(rename = "AWSAccountIds")]
    pub account_ids: Option<Vec<String>>,
    pub actions: Option<Vec<String>>,
    pub source_arn: Option<String>,
    pub destination_arn: Option<String>,
    pub max_number_of_messages_per_second: Option<i64>,
    pub task_handle: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct AttributeInput {
    pub data_type: Option<String>,
    pub string_value: Option<String>,
    pub binary_value: Option<Base64>,
    /// SQS reserves the two list fields for future use. Some SDKs send them empty.
    pub string_list_values: Option<Vec<IgnoredAny>>,
    pub binary_list_values: Option<Vec<IgnoredAny>>,
}

/// Returns the value of the parameter `name`, which must be present and not empty.
pub fn require_parameter<'a>(value: &'a Option<String>, name: &str) -> Result<&'a str> {
    value.as_deref().filter(|value| !value.is_empty()).ok_or_else(|| AwsError::from_missing_parameter(name))
}

/// Returns the value of the optional parameter `name`, which must be in `range`.
pub fn validate_range(value: Option<i64>, name: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
    let Some(value) = value else { return Ok(None) };
    match u64::try_from(value) {
        Ok(value) if range.contains(&value) => Ok(Some(value)),
        _ => Err(AwsError::from_invalid_parameter(
            name,
            format_args!("Must be between {} and {}, if provided", range.start(), range.end()),
        )),
    }
}

/// Returns whether `name` follows the rule for queue names, batch entry IDs and permission labels.
pub fn is_valid_identifier(name: &str) -> bool {
    (1..=80).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

impl Input {
    pub fn from_query(query_string: &[u8], form_body: &[u8]) -> Result<QueryRequest<Box<Self>>> {
        decode_query_request(&SERVICE, query_string, form_body, convert_query_parameter)
    }

    /// Removes and returns the entries of a batch, after validating their count and IDs.
    pub fn take_entries(&mut self) -> Result<Vec<Input>> {
        let entries = self.entries.take().unwrap_or_default();
        if entries.is_empty() {
            return Err(AwsError::empty_batch("There should be at least one entry in the request."));
        }
        if entries.len() > MAX_BATCH_ENTRIES {
            let entry_count = entries.len();
            return Err(AwsError::too_many_entries(format_args!(
                "Maximum number of entries per request are 10. You have sent {entry_count}."
            )));
        }
        for (index, entry) in entries.iter().enumerate() {
            if !entry.id.as_deref().is_some_and(is_valid_identifier) {
                return Err(AwsError::invalid_entry_id(
                    "A batch entry id is 1 to 80 alphanumeric characters, hyphens and underscores.",
                ));
            }
            if entries[..index].iter().any(|previous| previous.id == entry.id) {
                return Err(AwsError::duplicate_entry_id(format_args!(
                    "Id {} repeated.",
                    entry.id.as_deref().unwrap_or_default()
                )));
            }
        }
        Ok(entries)
    }
}

/// Returns the name and value that a Query parameter has in the JSON protocol.
fn convert_query_parameter(name: String, node: QueryNode) -> (String, Value) {
    let convert = convert_query_parameter;
    match name.as_str() {
        "AttributeName"
        | "MessageAttributeName"
        | "MessageSystemAttributeName"
        | "TagKey"
        | "AWSAccountId"
        | "StringListValue"
        | "BinaryListValue" => (name + "s", node.into_list(convert)),
        "ActionName" => ("Actions".into(), node.into_list(convert)),
        "Attribute" | "MessageAttribute" | "MessageSystemAttribute" => (name + "s", node.into_map("Name", convert)),
        "Tag" | "Tags" | "tags" => ("Tags".into(), node.into_map("Key", convert)),
        // The JSON name is not a Query parameter.
        "Entries" => (name, Value::Null),
        _ if name.ends_with("BatchRequestEntry") => ("Entries".into(), node.into_list(convert)),
        "DelaySeconds"
        | "VisibilityTimeout"
        | "MaxNumberOfMessages"
        | "WaitTimeSeconds"
        | "MaxResults"
        | "MaxNumberOfMessagesPerSecond" => (name, node.into_integer(convert)),
        _ => (name, node.into_value(convert)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_members_are_sorted_by_numeric_index() {
        let form = b"Action=X&SendMessageBatchRequestEntry.10.Id=b&SendMessageBatchRequestEntry.9.Id=a+%2B";
        let entries = Input::from_query(b"", form).unwrap().input.entries.unwrap();
        assert_eq!(entries.into_iter().map(|entry| entry.id.unwrap()).collect::<Vec<_>>(), ["a +", "b"]);
    }

    #[test]
    fn decoding_random_forms_does_not_panic() {
        let fragments = [
            "Attribute",
            "MessageAttribute",
            "Tag",
            "AttributeName",
            "DeleteMessageBatchRequestEntry",
            "Value",
            "Name",
            "DelaySeconds",
            "1",
            "4294967296",
            ".",
            ".",
            ".",
            "=",
            "=",
            "&",
            "&",
            "%",
            "%FF",
            "+",
            "é",
        ];
        let mut random = fastrand::Rng::with_seed(3);
        let mut decoded_count = 0;
        for _ in 0..20_000 {
            let form: String = (0..random.usize(..24)).map(|_| fragments[random.usize(..fragments.len())]).collect();
            decoded_count += usize::from(Input::from_query(b"", form.as_bytes()).is_ok());
        }
        assert!((5_000..19_000).contains(&decoded_count), "{decoded_count} forms were decoded");
    }
}
