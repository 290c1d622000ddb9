//! Converts a [`Message`] to the fields of a `SendMessage` request or a `SendMessageBatch` entry.

use std::{collections::HashMap, time::SystemTime};

use aws_sdk_sqs::{
    operation::send_message::builders::SendMessageFluentBuilder,
    types::{MessageAttributeValue, SendMessageBatchRequestEntry},
};
use siding::{Error, Key, Message, Result, Timestamp};

use crate::{error::REQUIRED_FIELDS_ARE_SET, header, round_up_to_seconds};

/// The SQS limit on the size of one message, and on the total size of a batch.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 20;
/// The group of a FIFO message that specifies none. SQS requires one.
const DEFAULT_GROUP_ID: &str = "default";

/// The result of a successful push.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pushed {
    /// The message id.
    pub id: String,
    /// In a FIFO queue, a decimal number that increases with each push to a group.
    pub sequence_number: Option<String>,
}

#[derive(Clone, Copy)]
pub enum QueueType {
    Standard,
    Fifo { has_content_deduplication: bool },
}

#[derive(Clone)]
pub struct SendEntry {
    pub body: String,
    pub attributes: Option<HashMap<String, MessageAttributeValue>>,
    pub delay_seconds: Option<i32>,
    pub group_id: Option<String>,
    pub deduplication_id: Option<String>,
}

/// The SDK's request builder and batch entry builder have the same setters, but no common trait.
macro_rules! set_entry_fields {
    ($builder:expr, $entry:expr) => {{
        let entry: SendEntry = $entry;
        $builder
            .message_body(entry.body)
            .set_message_attributes(entry.attributes)
            .set_delay_seconds(entry.delay_seconds)
            .set_message_group_id(entry.group_id)
            .set_message_deduplication_id(entry.deduplication_id)
    }};
}

impl SendEntry {
    pub fn new(message: &Message, queue_type: QueueType) -> Result<Self> {
        check_supported_options(message)?;
        let meta = message.content.get_meta();
        let attributes = meta.headers.iter().map(|(name, value)| (name.clone(), header::to_attribute(value)));
        let delay_seconds = message.deliver.map(|delivery_time| {
            let now = Timestamp::from(SystemTime::now());
            round_up_to_seconds(delivery_time.to_timestamp(now).duration_since(now))
        });
        let mut entry = Self {
            body: message.content.text()?.to_owned(),
            attributes: (!meta.headers.is_empty()).then(|| attributes.collect()),
            delay_seconds,
            group_id: message.content.get_group().map(str::to_owned),
            deduplication_id: meta.key.as_ref().map(|key| key.as_str().to_owned()),
        };
        if let QueueType::Fifo { has_content_deduplication } = queue_type {
            entry.group_id.get_or_insert_with(|| DEFAULT_GROUP_ID.to_owned());
            if !has_content_deduplication {
                // The id is generated once per push, so SQS deduplicates retries of this push and nothing else.
                entry.deduplication_id.get_or_insert_with(|| uuid::Uuid::new_v4().to_string());
            }
        }
        let size = entry.compute_size();
        if size > MAX_PAYLOAD_BYTES {
            return Err(Error::TooLarge { size: size as u64, limit: MAX_PAYLOAD_BYTES as u64 });
        }
        Ok(entry)
    }

    /// Returns the number of bytes that count towards [`MAX_PAYLOAD_BYTES`].
    pub fn compute_size(&self) -> usize {
        let attributes = self.attributes.iter().flatten();
        let attribute_bytes: usize = attributes.map(|(name, value)| header::compute_attribute_size(name, value)).sum();
        self.body.len() + attribute_bytes
    }

    pub fn into_request(self, request: SendMessageFluentBuilder) -> SendMessageFluentBuilder {
        set_entry_fields!(request, self)
    }

    pub fn to_batch_entry(&self, entry_id: usize) -> SendMessageBatchRequestEntry {
        let builder = set_entry_fields!(SendMessageBatchRequestEntry::builder(), self.clone());
        builder.id(entry_id.to_string()).build().expect(REQUIRED_FIELDS_ARE_SET)
    }
}

/// Refuses the options that SQS has no equivalent for, rather than ignoring them.
fn check_supported_options(message: &Message) -> Result<()> {
    if message.priority != 0 {
        let priority = message.priority;
        return Err(Error::Invalid(format!("priority must be 0, got {priority}: SQS does not support priorities")));
    }
    if message.expire.is_some() {
        return Err(Error::Invalid("expire_after and expire_at must be unset: SQS has no per-message expiry".into()));
    }
    if let Some(Key::Unique(key)) = &message.content.get_meta().key {
        return Err(Error::Invalid(format!("the unique key must be unset, got {key:?}: SQS has no unique keys")));
    }
    Ok(())
}
