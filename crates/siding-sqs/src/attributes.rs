//! Typed accessors for queue attributes.

use std::{collections::HashMap, time::Duration};

use aws_sdk_sqs::types::QueueAttributeName;
use serde_json::Value;
use siding::{Error, Result, Timestamp};

use crate::{Queue, error::build_missing_field_error};

/// A queue's dead-letter configuration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RedrivePolicy {
    /// The ARN of the dead-letter queue.
    pub dead_letter_target_arn: String,
    /// The number of receives after which a message moves to the dead-letter queue.
    pub max_receive_count: u32,
}

trait AttributeValue: Sized {
    /// The value of an attribute that the response omits, or `None` if the attribute is required.
    const DEFAULT: Option<Self> = None;

    fn parse_text(text: &str) -> Option<Self>;
}

impl AttributeValue for u64 {
    fn parse_text(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl AttributeValue for String {
    fn parse_text(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

impl AttributeValue for Duration {
    /// Some SQS-compatible servers return fractional seconds.
    fn parse_text(text: &str) -> Option<Self> {
        let seconds = text.parse().ok()?;
        Self::try_from_secs_f64(seconds).ok()
    }
}

impl AttributeValue for Timestamp {
    fn parse_text(text: &str) -> Option<Self> {
        Some(Self::EPOCH + Duration::parse_text(text)?)
    }
}

impl AttributeValue for RedrivePolicy {
    fn parse_text(text: &str) -> Option<Self> {
        let policy: Value = serde_json::from_str(text).ok()?;
        Some(Self {
            dead_letter_target_arn: policy["deadLetterTargetArn"].as_str()?.to_owned(),
            // `maxReceiveCount` is either a JSON number or a JSON string.
            max_receive_count: policy["maxReceiveCount"].to_string().trim_matches('"').parse().ok()?,
        })
    }
}

impl<T: AttributeValue> AttributeValue for Option<T> {
    const DEFAULT: Option<Self> = Some(None);

    fn parse_text(text: &str) -> Option<Self> {
        T::parse_text(text).map(Some)
    }
}

/// Parses the attribute `name`. An empty value is equivalent to an omitted one.
fn parse_attribute<T: AttributeValue>(
    attributes: &HashMap<QueueAttributeName, String>,
    name: QueueAttributeName,
) -> Result<T> {
    let Some(text) = attributes.get(&name).filter(|text| !text.is_empty()) else {
        return T::DEFAULT.ok_or_else(|| build_missing_field_error(name.as_str()));
    };
    T::parse_text(text)
        .ok_or_else(|| Error::Invalid(format!("the SQS response has an invalid {}: {text:?}", name.as_str())))
}

/// Declares a field of `Attributes` and a method of `Queue` for each attribute, named as in the SQS API.
macro_rules! declare_attributes {
    ($($(#[$documentation:meta])* $field:ident: $value_type:ty = $name:ident,)*) => {
        /// A queue's attributes, from one `GetQueueAttributes` request.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Attributes {
            $($(#[$documentation])* pub $field: $value_type,)*
        }

        /// Attribute accessors. Each call sends a request; nothing is cached.
        impl Queue {
            /// Fetches all of the attributes below in one request.
            pub async fn fetch_attributes(&self) -> Result<Attributes> {
                let attributes = self.fetch_raw_attributes(QueueAttributeName::All).await?;
                Ok(Attributes { $($field: parse_attribute(&attributes, QueueAttributeName::$name)?,)* })
            }

            $(
                $(#[$documentation])*
                pub async fn $field(&self) -> Result<$value_type> {
                    let attributes = self.fetch_raw_attributes(QueueAttributeName::$name).await?;
                    parse_attribute(&attributes, QueueAttributeName::$name)
                }
            )*
        }
    };
}

declare_attributes! {
    /// The number of ready messages.
    approximate_number_of_messages: u64 = ApproximateNumberOfMessages,
    /// The number of messages in flight.
    approximate_number_of_messages_not_visible: u64 = ApproximateNumberOfMessagesNotVisible,
    /// The number of delayed messages.
    approximate_number_of_messages_delayed: u64 = ApproximateNumberOfMessagesDelayed,
    /// The visibility timeout of a reserve that sets no `lease`.
    visibility_timeout: Duration = VisibilityTimeout,
    /// The time at which the queue was created.
    created_timestamp: Timestamp = CreatedTimestamp,
    /// The time at which the queue's attributes were last modified.
    last_modified_timestamp: Timestamp = LastModifiedTimestamp,
    /// The access policy as JSON, if the queue has one.
    policy: Option<String> = Policy,
    /// The maximum message size in bytes.
    maximum_message_size: u64 = MaximumMessageSize,
    /// The time after which a message expires.
    message_retention_period: Duration = MessageRetentionPeriod,
    /// The Amazon Resource Name of the queue.
    queue_arn: String = QueueArn,
    /// The delay of a message that sets no `delay`.
    delay_seconds: Duration = DelaySeconds,
    /// The long-poll duration of a reserve that sets no `wait`.
    receive_message_wait_time_seconds: Duration = ReceiveMessageWaitTimeSeconds,
    /// The dead-letter configuration, if the queue has one.
    redrive_policy: Option<RedrivePolicy> = RedrivePolicy,
}
