//! Queue attributes. Those that the engine enforces map to queue settings; the others are stored in the queue's notes.

use std::{ops::RangeInclusive, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};
use siding::{DeadLetterTarget, QueueSettings};
use siding_core::engine::Engine;

use super::{address, input::StringMap, policy};
use crate::{
    protocol::aws::error::{AwsError, Result},
    service::apps::get_account_id,
};

pub const MAX_MESSAGE_BYTES: u64 = 1 << 20;
pub const MAX_VISIBILITY_SECONDS: u64 = 43_200;
const DEFAULT_RETENTION: Duration = Duration::from_secs(345_600);
const MAX_RETENTION: Duration = Duration::from_secs(1_209_600);
const MAX_POLICY_BYTES: usize = 8192;

const ATTRIBUTES_NOTE: &str = "sqs";
pub const TAGS_NOTE: &str = "sqs_tags";
pub const CONTENT_BASED_DEDUPLICATION: &str = "ContentBasedDeduplication";
pub const POLICY: &str = "Policy";
const FIFO_QUEUE: &str = "FifoQueue";
const DEDUPLICATION_SCOPE: &str = "DeduplicationScope";
const THROUGHPUT_LIMIT: &str = "FifoThroughputLimit";
const MAXIMUM_MESSAGE_SIZE: &str = "MaximumMessageSize";
const RECEIVE_WAIT_TIME: &str = "ReceiveMessageWaitTimeSeconds";
const REDRIVE_POLICY: &str = "RedrivePolicy";
const REDRIVE_ALLOW_POLICY: &str = "RedriveAllowPolicy";
const KMS_KEY_ID: &str = "KmsMasterKeyId";
const KMS_KEY_REUSE_PERIOD: &str = "KmsDataKeyReusePeriodSeconds";
const MANAGED_SSE: &str = "SqsManagedSseEnabled";

/// The attributes that a queue has only when they apply.
pub const OPTIONAL_ATTRIBUTES: [&str; 9] = [
    POLICY,
    REDRIVE_POLICY,
    REDRIVE_ALLOW_POLICY,
    KMS_KEY_ID,
    KMS_KEY_REUSE_PERIOD,
    FIFO_QUEUE,
    CONTENT_BASED_DEDUPLICATION,
    DEDUPLICATION_SCOPE,
    THROUGHPUT_LIMIT,
];

/// Read access to the attributes that are stored in a queue's notes.
#[derive(Clone, Copy)]
pub struct StoredAttributes<'a>(pub &'a QueueSettings);

impl<'a> StoredAttributes<'a> {
    pub fn get_attribute(self, name: &str) -> Option<&'a str> {
        self.0.notes.get(ATTRIBUTES_NOTE)?.get(name)?.as_str()
    }

    pub fn is_enabled(self, name: &str) -> bool {
        self.get_attribute(name) == Some("true")
    }

    /// Returns whether the queue was created as an SQS FIFO queue. Other ordered queues require no deduplication ID.
    pub fn is_sqs_fifo_queue(self) -> bool {
        self.0.ordered && self.is_enabled(FIFO_QUEUE)
    }

    pub fn get_max_message_bytes(self) -> u64 {
        self.get_attribute(MAXIMUM_MESSAGE_SIZE)
            .and_then(|size| size.parse().ok())
            .unwrap_or(MAX_MESSAGE_BYTES)
            .min(self.0.max_message_bytes)
    }

    pub fn get_wait_seconds(self) -> u64 {
        self.get_attribute(RECEIVE_WAIT_TIME).and_then(|seconds| seconds.parse().ok()).unwrap_or(0)
    }
}

/// Sets the entry `name` of the note `note_key` to `value`, or removes it. An empty note is removed too.
pub fn set_note_entry(settings: &mut QueueSettings, note_key: &str, name: &str, value: Option<&str>) {
    let mut entries = match settings.notes.remove(note_key) {
        Some(Value::Object(entries)) => entries,
        _ => serde_json::Map::new(),
    };
    match value {
        Some(value) => entries.insert(name.to_owned(), value.into()),
        None => entries.remove(name),
    };
    if !entries.is_empty() {
        settings.notes.insert(note_key.to_owned(), entries.into());
    }
}

pub fn store_attribute(settings: &mut QueueSettings, name: &str, value: Option<&str>) {
    set_note_entry(settings, ATTRIBUTES_NOTE, name, value);
}

/// Returns the settings of a queue that CreateQueue creates with no attributes other than `FifoQueue`.
pub fn build_default_settings(is_fifo: bool) -> QueueSettings {
    let mut settings = QueueSettings::without_dead_letters();
    settings.retention = Some(DEFAULT_RETENTION);
    settings.expire_in_flight = true;
    settings.count_every_delivery = true;
    settings.dead_letters_keep_history = true;
    settings.ordered = is_fifo;
    settings.strict_receipts = is_fifo;
    store_attribute(&mut settings, FIFO_QUEUE, is_fifo.then_some("true"));
    settings
}

pub fn is_fifo_requested(attributes: &StringMap) -> bool {
    attributes.get(FIFO_QUEUE).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Returns the current values of the settable attributes. Unlimited retention is reported as the SQS maximum.
pub fn list_attributes(settings: &QueueSettings, region: &str, app: &str) -> Vec<(&'static str, String)> {
    let stored = StoredAttributes(settings);
    let get_or_default = |name, default: &str| Some(stored.get_attribute(name).unwrap_or(default).to_owned());
    let keep_if_fifo = |value: Option<String>| value.filter(|_| settings.ordered);
    let redrive_policy = match (&settings.dead_letters, settings.max_redeliveries) {
        (DeadLetterTarget::Queue { name }, Some(max_redeliveries)) => Some(
            json!({ "deadLetterTargetArn": address::build_queue_arn(region, app, name), "maxReceiveCount": u64::from(max_redeliveries) + 1 })
                .to_string(),
        ),
        _ => None,
    };
    let attributes = [
        ("VisibilityTimeout", Some(settings.lease.as_secs().to_string())),
        ("DelaySeconds", Some(settings.delay.as_secs().to_string())),
        ("MessageRetentionPeriod", Some(settings.retention.unwrap_or(MAX_RETENTION).as_secs().to_string())),
        (MAXIMUM_MESSAGE_SIZE, Some(stored.get_max_message_bytes().to_string())),
        (RECEIVE_WAIT_TIME, get_or_default(RECEIVE_WAIT_TIME, "0")),
        // Version 0.1.0 stored requests for encryption in the notes. They have no effect, so they are not reported.
        (MANAGED_SSE, Some("false".into())),
        (KMS_KEY_REUSE_PERIOD, get_or_default(KMS_KEY_REUSE_PERIOD, "300").filter(|seconds| seconds != "300")),
        (POLICY, policy::read_policy(settings)),
        (REDRIVE_POLICY, redrive_policy),
        (REDRIVE_ALLOW_POLICY, stored.get_attribute(REDRIVE_ALLOW_POLICY).map(str::to_owned)),
        (FIFO_QUEUE, keep_if_fifo(Some("true".into()))),
        (CONTENT_BASED_DEDUPLICATION, keep_if_fifo(get_or_default(CONTENT_BASED_DEDUPLICATION, "false"))),
        (
            DEDUPLICATION_SCOPE,
            keep_if_fifo(Some(if settings.dedupe_per_group { "messageGroup" } else { "queue" }.into())),
        ),
        (THROUGHPUT_LIMIT, keep_if_fifo(get_or_default(THROUGHPUT_LIMIT, "perQueue"))),
    ];
    attributes.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RedriveAllowPolicy {
    redrive_permission: String,
    source_queue_arns: Option<Vec<String>>,
}

impl RedriveAllowPolicy {
    fn from_json(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|policy: &Self| {
            match (&*policy.redrive_permission, &policy.source_queue_arns) {
                ("allowAll" | "denyAll", None) => true,
                ("byQueue", Some(arns)) => arns.len() <= 10,
                _ => false,
            }
        })
    }

    fn is_source_allowed(&self, app: &str, source: &str) -> bool {
        let mut arns = self.source_queue_arns.iter().flatten().filter_map(|arn| address::parse_queue_arn(arn));
        self.redrive_permission == "allowAll"
            || arns.any(|arn| arn.account_id == get_account_id(app) && arn.name == source)
    }
}

/// The queue whose attributes are being set.
pub struct AttributeTarget<'a> {
    pub engine: &'a Engine,
    pub app: &'a str,
    pub name: &'a str,
}

impl AttributeTarget<'_> {
    pub fn apply_attributes(&self, settings: &mut QueueSettings, attributes: &StringMap) -> Result<()> {
        for (name, value) in attributes {
            self.apply_attribute(settings, name, value)?;
        }
        if StoredAttributes(settings).get_attribute(THROUGHPUT_LIMIT) == Some("perMessageGroupId")
            && !settings.dedupe_per_group
        {
            return Err(AwsError::invalid_attribute_value(
                "FifoThroughputLimit can be perMessageGroupId only when DeduplicationScope is messageGroup.",
            ));
        }
        Ok(())
    }

    fn apply_attribute(&self, settings: &mut QueueSettings, name: &str, value: &str) -> Result<()> {
        let build_error = || AwsError::invalid_attribute_value(format_args!("Invalid value for the parameter {name}."));
        let parse_number = |range: RangeInclusive<u64>| {
            value.parse().ok().filter(|number| range.contains(number)).ok_or_else(build_error)
        };
        let parse_seconds = |range| parse_number(range).map(Duration::from_secs);
        let parse_boolean = || value.to_ascii_lowercase().parse::<bool>().map_err(|_| build_error());
        match name {
            FIFO_QUEUE | CONTENT_BASED_DEDUPLICATION | DEDUPLICATION_SCOPE | THROUGHPUT_LIMIT if !settings.ordered => {
                return Err(build_unknown_attribute_error(name));
            }
            // The queue type cannot change after creation.
            FIFO_QUEUE if parse_boolean()? => {}
            "VisibilityTimeout" => settings.lease = parse_seconds(0..=MAX_VISIBILITY_SECONDS)?,
            "DelaySeconds" => settings.delay = parse_seconds(0..=900)?,
            "MessageRetentionPeriod" => settings.retention = Some(parse_seconds(60..=MAX_RETENTION.as_secs())?),
            DEDUPLICATION_SCOPE if ["queue", "messageGroup"].contains(&value) => {
                settings.dedupe_per_group = value == "messageGroup"
            }
            REDRIVE_POLICY => self.apply_redrive_policy(settings, value)?,
            MAXIMUM_MESSAGE_SIZE => {
                store_attribute(settings, name, Some(&parse_number(1024..=MAX_MESSAGE_BYTES)?.to_string()))
            }
            RECEIVE_WAIT_TIME => store_attribute(settings, name, Some(&parse_number(0..=20)?.to_string())),
            KMS_KEY_REUSE_PERIOD => store_attribute(settings, name, Some(&parse_number(60..=86_400)?.to_string())),
            CONTENT_BASED_DEDUPLICATION => store_attribute(settings, name, Some(&parse_boolean()?.to_string())),
            MANAGED_SSE if parse_boolean()? => return Err(build_encryption_error(name, value)),
            KMS_KEY_ID if !value.is_empty() => return Err(build_encryption_error(name, value)),
            MANAGED_SSE | KMS_KEY_ID => store_attribute(settings, name, None),
            THROUGHPUT_LIMIT if ["perQueue", "perMessageGroupId"].contains(&value) => {
                store_attribute(settings, name, Some(value))
            }
            POLICY | REDRIVE_ALLOW_POLICY if value.is_empty() => store_attribute(settings, name, None),
            POLICY | REDRIVE_ALLOW_POLICY if value.len() > MAX_POLICY_BYTES => return Err(build_error()),
            POLICY => {
                policy::validate_policy(value)?;
                store_attribute(settings, name, Some(value));
            }
            REDRIVE_ALLOW_POLICY if RedriveAllowPolicy::from_json(value).is_some() => {
                store_attribute(settings, name, Some(value))
            }
            FIFO_QUEUE | DEDUPLICATION_SCOPE | THROUGHPUT_LIMIT | REDRIVE_ALLOW_POLICY => return Err(build_error()),
            _ => return Err(build_unknown_attribute_error(name)),
        }
        Ok(())
    }

    fn apply_redrive_policy(&self, settings: &mut QueueSettings, value: &str) -> Result<()> {
        if value.is_empty() {
            settings.dead_letters = DeadLetterTarget::None;
            settings.max_redeliveries = None;
            return Ok(());
        }
        let build_error = |reason: &str| AwsError::from_invalid_parameter(REDRIVE_POLICY, reason);
        let policy: Value =
            serde_json::from_str(value).map_err(|_| build_error("Redrive policy is not a valid JSON map"))?;
        let mut keys = policy.as_object().into_iter().flat_map(|members| members.keys());
        if let Some(key) = keys.find(|key| !["deadLetterTargetArn", "maxReceiveCount"].contains(&key.as_str())) {
            return Err(build_error(&format!(
                "Only deadLetterTargetArn and maxReceiveCount are supported, not {key:.80}"
            )));
        }
        let max_receive_count = &policy["maxReceiveCount"];
        let max_receive_count = max_receive_count
            .as_u64()
            .or_else(|| max_receive_count.as_str()?.parse().ok())
            .filter(|max_receive_count| (1..=1000).contains(max_receive_count));
        let max_receive_count =
            max_receive_count.ok_or_else(|| build_error("maxReceiveCount is required, from 1 to 1000"))?;
        let arn = policy["deadLetterTargetArn"].as_str().and_then(address::parse_queue_arn);
        let address::QueueArn { account_id, name } =
            arn.ok_or_else(|| build_error("deadLetterTargetArn is required, and is the ARN of a queue"))?;
        let target = self.engine.get_queue(self.app, name).filter(|_| account_id == get_account_id(self.app));
        let target = target.ok_or_else(|| build_error("Dead letter target does not exist"))?.get_record();
        let dead_letters = DeadLetterTarget::Queue { name: name.to_owned() };
        if dead_letters != settings.dead_letters && target.settings.ordered != settings.ordered {
            return Err(build_error("Dead-letter queue must be same type of queue as the source"));
        }
        if StoredAttributes(&target.settings)
            .get_attribute(REDRIVE_ALLOW_POLICY)
            .and_then(RedriveAllowPolicy::from_json)
            .is_some_and(|policy| !policy.is_source_allowed(self.app, self.name))
        {
            return Err(build_error("The dead-letter queue's RedriveAllowPolicy does not allow this source"));
        }
        settings.dead_letters = dead_letters;
        // The first receive is not a redelivery.
        settings.max_redeliveries = Some(max_receive_count as u32 - 1);
        Ok(())
    }
}

fn build_encryption_error(name: &str, value: &str) -> AwsError {
    AwsError::invalid_attribute_value(format_args!(
        "Invalid value {value:.80} for the parameter {name}: Siding does not encrypt messages at rest. Remove the \
         attribute, and encrypt the store's disk or the message bodies."
    ))
}

pub fn build_unknown_attribute_error(name: &str) -> AwsError {
    AwsError::invalid_attribute_name(format_args!("Unknown Attribute {name:.80}."))
}
