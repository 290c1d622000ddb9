//! SendMessage and SendMessageBatch.

use std::time::Duration;

use siding::{Message, MessageId, Pushed, QueueSettings};

use super::{
    ActionContext,
    attributes::{self, MAX_MESSAGE_BYTES, StoredAttributes},
    content::{self, Attribute, Attributes, Checksum},
    input::{Input, require_parameter, validate_range},
};
use crate::{
    http::add_trace_context,
    net::request::get_header_text,
    protocol::aws::{
        error::{AwsError, Result},
        output::{BatchEntryResult, Output},
    },
};

pub const TRACE_ATTRIBUTE: &str = "AWSTraceHeader";

/// The MD5 checksums of a message as the client sent it.
#[derive(Clone, Copy)]
struct MessageChecksums {
    body: Checksum,
    attributes: Option<Checksum>,
    system_attributes: Option<Checksum>,
}

struct SendResult {
    pushed: Pushed,
    checksums: MessageChecksums,
}

/// Validates `id`, the value of the parameter `name`: a group, deduplication or receive attempt ID.
pub fn validate_id(name: &str, id: Option<&str>) -> Result<()> {
    if id.is_none_or(|id| (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Ok(());
    }
    Err(AwsError::from_invalid_parameter(
        name,
        "It can only include alphanumeric and punctuation characters, 1 to 128 in length",
    ))
}

pub fn format_sequence_number(id: MessageId) -> String {
    format!("{:020}", id.sequence)
}

pub fn write_message_id(output: &mut Output<'_>, id: MessageId) {
    output.write_unescaped_field("MessageId", id.encode_into(&mut [0; 36]));
}

/// Checks that `entry` has the parameters that a FIFO queue requires. An error fails the whole batch.
fn validate_fifo_parameters(settings: &QueueSettings, entry: &Input) -> Result<()> {
    let stored = StoredAttributes(settings);
    if settings.ordered && entry.message_group_id.is_none() {
        return Err(AwsError::from_missing_parameter("MessageGroupId"));
    }
    if stored.is_sqs_fifo_queue()
        && entry.message_deduplication_id.is_none()
        && !stored.is_enabled(attributes::CONTENT_BASED_DEDUPLICATION)
    {
        return Err(AwsError::invalid_value(
            "The queue should either have ContentBasedDeduplication enabled or MessageDeduplicationId provided explicitly",
        ));
    }
    Ok(())
}

fn take_system_attributes(entry: &mut Input) -> Result<Attributes> {
    let parse_attribute =
        |(name, input): (String, super::input::AttributeInput)| match (input.data_type, input.string_value) {
            (Some(data_type), Some(value))
                if name == TRACE_ATTRIBUTE
                    && data_type == "String"
                    && value.len() <= 4096
                    && content::is_valid_text(&value) =>
            {
                Ok((name, Attribute { data_type, value: value.into() }))
            }
            _ => {
                Err(AwsError::invalid_value("The only message system attribute is AWSTraceHeader, of the type String."))
            }
        };
    entry.message_system_attributes.take().into_iter().flatten().map(parse_attribute).collect()
}

impl ActionContext<'_> {
    /// Validates `entry` and converts it to a message. Adds its size to `total_bytes`, even if it is invalid.
    fn build_message(
        &self,
        settings: &QueueSettings,
        mut entry: Input,
        total_bytes: &mut usize,
    ) -> Result<(Message, MessageChecksums)> {
        let body = entry.message_body.take().unwrap_or_default();
        let attributes = content::parse_attributes(entry.message_attributes.take());
        let size_bytes = body.len() + attributes.as_ref().map_or(0, content::sum_attribute_sizes);
        *total_bytes += size_bytes;
        let attributes = attributes?;
        let system_attributes = take_system_attributes(&mut entry)?;
        let limit = StoredAttributes(settings).get_max_message_bytes();
        if body.is_empty() {
            return Err(AwsError::empty_value("The request must contain the parameter MessageBody."));
        }
        if size_bytes as u64 > limit {
            return Err(AwsError::invalid_value(format_args!(
                "One or more parameters are invalid. Reason: Message must be shorter than {limit} bytes."
            )));
        }
        if !content::is_valid_text(&body) {
            return Err(AwsError::invalid_message_contents(
                "The message has characters outside #x9 | #xA | #xD | #x20 to #xD7FF | #xE000 to #xFFFD | #x10000 to #x10FFFF.",
            ));
        }
        validate_id("MessageGroupId", entry.message_group_id.as_deref())?;
        validate_id("MessageDeduplicationId", entry.message_deduplication_id.as_deref())?;
        let refuse_parameter = |name| {
            Err(AwsError::from_invalid_parameter(
                name,
                "The request includes a parameter that is not valid for this queue type",
            ))
        };
        let delay = match validate_range(entry.delay_seconds, "DelaySeconds", 0..=900)? {
            Some(1..) if settings.ordered => return refuse_parameter("DelaySeconds"),
            _ if !settings.ordered && entry.message_deduplication_id.is_some() => {
                return refuse_parameter("MessageDeduplicationId");
            }
            delay => delay.filter(|_| !settings.ordered).map(Duration::from_secs),
        };

        let checksums = MessageChecksums {
            body: Checksum::from_bytes(body.as_bytes()),
            attributes: Checksum::from_attributes(&attributes),
            system_attributes: Checksum::from_attributes(&system_attributes),
        };
        let mut deduplication_id = entry.message_deduplication_id;
        if deduplication_id.is_none()
            && settings.ordered
            && StoredAttributes(settings).is_enabled(attributes::CONTENT_BASED_DEDUPLICATION)
        {
            deduplication_id =
                Some(hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, body.as_bytes())));
        }
        let mut message = Message::from(body);
        if let Some(delay) = delay {
            message = message.delay(delay);
        }
        if let Some(group_id) = entry.message_group_id {
            message = message.group(group_id);
        }
        if let Some(deduplication_id) = deduplication_id {
            message = message.dedupe(deduplication_id);
        }
        let trace_attribute =
            system_attributes.get(TRACE_ATTRIBUTE).map(|trace| String::from_utf8_lossy(&trace.value).into_owned());
        let trace =
            trace_attribute.or_else(|| get_header_text(self.trace_headers, "x-amzn-trace-id").map(str::to_owned));
        content::attach_attributes(&mut message.content, attributes, trace);
        Ok((add_trace_context(message, self.trace_headers), checksums))
    }

    pub(super) async fn send_message(&self, input: Box<Input>, output: &mut Output<'_>) -> Result<()> {
        let queue = self.find_queue(&input).await?.allow_undeliverable_pushes();
        let record = queue.get_record();
        require_parameter(&input.message_body, "MessageBody")?;
        validate_fifo_parameters(&record.settings, &input)?;
        let (message, checksums) = self.build_message(&record.settings, *input, &mut 0)?;
        let pushed = queue.push_message(message).await?;
        write_send_result(output, &SendResult { pushed, checksums }, record.settings.ordered);
        Ok(())
    }

    pub(super) async fn send_message_batch(&self, mut input: Box<Input>, output: &mut Output<'_>) -> Result<()> {
        let queue = self.find_queue(&input).await?.allow_undeliverable_pushes();
        let record = queue.get_record();
        let entries = input.take_entries()?;
        for entry in &entries {
            validate_fifo_parameters(&record.settings, entry)
                .map_err(|error| AwsError::invalid_value(error.message))?;
        }

        let mut total_bytes = 0;
        let mut messages = Vec::with_capacity(entries.len());
        let mut validated_entries = Vec::with_capacity(entries.len());
        for mut entry in entries {
            let id = entry.id.take().unwrap_or_default();
            let result = match self.build_message(&record.settings, entry, &mut total_bytes) {
                Ok((message, checksums)) => {
                    messages.push(message);
                    Ok(checksums)
                }
                Err(error) => Err(error),
            };
            validated_entries.push(BatchEntryResult { id, result });
        }
        if total_bytes as u64 > MAX_MESSAGE_BYTES {
            return Err(AwsError::batch_too_long(format_args!(
                "Batch requests cannot be longer than {MAX_MESSAGE_BYTES} bytes. You have sent {total_bytes} bytes."
            )));
        }

        // Only the valid entries have push results, in the same order.
        let mut push_results = queue.push_messages(messages).await?.into_iter();
        let mut results = Vec::with_capacity(validated_entries.len());
        for BatchEntryResult { id, result } in validated_entries {
            let result = result.and_then(|checksums| {
                let pushed = push_results.next().expect("the engine returns one result per message")?;
                Ok(SendResult { pushed, checksums })
            });
            results.push(BatchEntryResult { id, result });
        }
        output
            .write_batch_results(&results, |output, result| write_send_result(output, result, record.settings.ordered));
        Ok(())
    }
}

fn write_send_result(output: &mut Output<'_>, SendResult { pushed, checksums }: &SendResult, is_fifo: bool) {
    write_message_id(output, pushed.id);
    output.write_unescaped_field("MD5OfMessageBody", checksums.body.as_str());
    if let Some(checksum) = checksums.attributes {
        output.write_unescaped_field("MD5OfMessageAttributes", checksum.as_str());
    }
    if let Some(checksum) = checksums.system_attributes {
        output.write_unescaped_field("MD5OfMessageSystemAttributes", checksum.as_str());
    }
    if is_fifo {
        output.write_unescaped_field("SequenceNumber", &format_sequence_number(pushed.id));
    }
}
