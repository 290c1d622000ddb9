//! ReceiveMessage.

use std::{borrow::Cow, time::Duration};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use siding::{Key, StoredMessage};
use siding_core::{
    Receipt,
    engine::{QueueHandle, Reserve, Reserved},
};

use super::{
    ActionContext, address,
    attributes::{MAX_VISIBILITY_SECONDS, StoredAttributes},
    content::{self, Attribute, Checksum, ENCODING_ATTRIBUTE, SqsMetadata},
    input::{Input, validate_range},
    receive_attempts::{AttemptKey, repeat_deliveries},
    send::{TRACE_ATTRIBUTE, format_sequence_number, validate_id, write_message_id},
};
use crate::{
    http::delivery::reserve_messages,
    protocol::aws::{
        error::Result,
        output::{CollectionNames, Output},
    },
    service::apps::get_account_id,
};

impl ActionContext<'_> {
    /// Returns the newly leased messages, which must be released if the response cannot be sent.
    pub(super) async fn receive_message(
        &self,
        mut input: Box<Input>,
        output: &mut Output<'_>,
    ) -> Result<Option<(QueueHandle, Reserved)>> {
        let queue = self.find_queue(&input).await?;
        let record = queue.get_record();
        let max_messages = validate_range(input.max_number_of_messages, "MaxNumberOfMessages", 1..=10)?.unwrap_or(1);
        let wait_seconds = validate_range(input.wait_time_seconds, "WaitTimeSeconds", 0..=20)?
            .unwrap_or_else(|| StoredAttributes(&record.settings).get_wait_seconds());
        let visibility_timeout =
            validate_range(input.visibility_timeout, "VisibilityTimeout", 0..=MAX_VISIBILITY_SECONDS)?;
        let visibility_timeout = visibility_timeout.map_or(record.settings.lease, Duration::from_secs);
        let attempt_id = input.receive_request_attempt_id.take().filter(|_| record.settings.ordered);
        validate_id("ReceiveRequestAttemptId", attempt_id.as_deref())?;

        let attempt_key = attempt_id.map(|attempt_id| AttemptKey { queue_id: queue.get_id(), attempt_id });
        let repeated = match attempt_key.as_ref().and_then(|key| self.state.attempts.get_deliveries(key)) {
            Some(deliveries) => Box::pin(repeat_deliveries(&queue, &deliveries, visibility_timeout)).await?,
            None => None,
        };
        let request = Reserve {
            wait_timeout: Duration::from_secs(wait_seconds),
            lease_duration: Some(visibility_timeout),
            batch_by_group: record.settings.ordered,
            ..Reserve::with_timed_lease(max_messages as usize)
        };
        let reserved = if repeated.is_some() {
            Reserved::default()
        } else {
            reserve_messages(&self.state.http, &queue, request).await?
        };
        let iter_repeated = || repeated.iter().flatten().map(|(receipt, message)| (*receipt, message));
        let iter_deliveries = || iter_repeated().chain(reserved.iter_receipts().zip(&reserved.messages));
        if let Some(key) = attempt_key {
            self.state.attempts.set_deliveries(key, iter_deliveries());
        }
        output.write_list(
            CollectionNames { json_field: "Messages", xml_element: "Message" },
            iter_deliveries(),
            |output, (receipt, message)| {
                output.write_object(|output| self.write_message(output, &queue, &input, &receipt, message));
            },
        );
        Ok(Some((queue, reserved)))
    }

    fn write_message(
        &self,
        output: &mut Output<'_>,
        queue: &QueueHandle,
        input: &Input,
        receipt: &Receipt,
        message: &StoredMessage,
    ) {
        let body = content::encode_body(message);
        // A dead letter keeps its original message ID.
        write_message_id(output, message.get_meta().deaths.last().map_or(message.id, |death| death.id));
        output.write_unescaped_field("ReceiptHandle", &queue.sign_receipt(receipt));
        output.write_unescaped_field("MD5OfBody", Checksum::from_bytes(body.as_bytes()).as_str());
        output.write_text_field("Body", &body);

        let iter_requested_names =
            || input.attribute_names.iter().chain(&input.message_system_attribute_names).flatten();
        if iter_requested_names().next().is_some() {
            let requested_attributes = self
                .list_system_attributes(queue, message)
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?)))
                .filter(|(name, _)| iter_requested_names().any(|requested| requested == "All" || requested == name));
            output.write_string_map(
                CollectionNames { json_field: "Attributes", xml_element: "Attribute" },
                requested_attributes,
            );
        }
        let patterns = input.message_attribute_names.as_deref().unwrap_or_default();
        let mut attributes =
            if patterns.is_empty() { content::Attributes::new() } else { content::build_attributes(message) };
        attributes.retain(|name, _| patterns.iter().any(|pattern| is_attribute_match(pattern, name)));
        // Included even if it was not requested, so that clients can always detect an encoded body.
        if matches!(body, Cow::Owned(_)) {
            attributes
                .insert(ENCODING_ATTRIBUTE.into(), Attribute { data_type: "String".into(), value: "data-url".into() });
        }
        if let Some(checksum) = Checksum::from_attributes(&attributes) {
            output.write_unescaped_field("MD5OfMessageAttributes", checksum.as_str());
        }
        output.write_map(
            CollectionNames { json_field: "MessageAttributes", xml_element: "MessageAttribute" },
            attributes,
            |output, Attribute { data_type, value }| {
                output.write_object(|output| {
                    if data_type.starts_with("Binary") {
                        output.write_unescaped_field("BinaryValue", &BASE64_STANDARD.encode(&value));
                    } else {
                        output.write_text_field("StringValue", &String::from_utf8_lossy(&value));
                    }
                    output.write_text_field("DataType", &data_type);
                });
            },
        );
    }

    fn list_system_attributes(
        &self,
        queue: &QueueHandle,
        message: &StoredMessage,
    ) -> [(&'static str, Option<String>); 9] {
        let is_fifo = queue.get_record().settings.ordered;
        // Deaths are stored newest first.
        let first_death = message.get_meta().deaths.last();
        let sent_at = first_death.filter(|_| !is_fifo).map_or(message.enqueued_at, |death| death.enqueued_at);
        let first_received_at = first_death.and_then(|death| death.first_delivered_at).or(message.first_delivered_at);
        let deduplication_id = match (first_death, &message.get_meta().key) {
            (Some(death), _) => Some(death.id.to_string()),
            (None, Some(Key::Dedupe(key))) => Some(key.to_string()),
            _ => None,
        };
        [
            ("SenderId", Some(get_account_id(queue.get_app()))),
            ("SentTimestamp", Some(sent_at.as_millis().to_string())),
            ("ApproximateFirstReceiveTimestamp", first_received_at.map(|timestamp| timestamp.as_millis().to_string())),
            ("ApproximateReceiveCount", Some(message.delivery_state.deliveries.to_string())),
            ("MessageGroupId", message.get_group().map(str::to_owned)),
            ("MessageDeduplicationId", deduplication_id.filter(|_| is_fifo)),
            ("SequenceNumber", is_fifo.then(|| format_sequence_number(message.id))),
            (
                "DeadLetterQueueSourceArn",
                message.death().map(|death| address::build_queue_arn(self.region, queue.get_app(), &death.queue)),
            ),
            (TRACE_ATTRIBUTE, SqsMetadata::from_content(message).trace_header),
        ]
    }
}

/// Returns whether `pattern`, a member of `MessageAttributeNames`, selects the attribute `name`.
fn is_attribute_match(pattern: &str, name: &str) -> bool {
    match pattern.strip_suffix(".*") {
        Some(prefix) => name.starts_with(prefix),
        None => ["All", "*", name].contains(&pattern),
    }
}
