//! Requests and responses that return messages.

use std::sync::Arc;

use siding_core::json_fields::{join_body, join_key, split_body, split_key};

use super::{Base64, Seconds};
use crate::{
    Content, Death, DeliveryState, Envelope, Error, Headers, MessageId, MessageState, Meta, Result, Route,
    StoredMessage, Timestamp,
};

wire_struct! {
    /// A stored message. A field that is absent is empty, zero or false.
    MessageView {
        /// The message's id.
        id: MessageId,
        /// The receipt for settling this delivery. Only a reserve returns one.
        receipt?: Option<String>,
        /// The body, if it is UTF-8 text.
        body?: Option<String>,
        /// The body, if it is not UTF-8 text.
        body_base64?: Option<Base64>,
        /// Typed values by name.
        #[cfg_attr(feature = "openapi", schema(value_type = Object))]
        headers?: Headers,
        /// Messages with a higher priority are delivered first.
        priority?: u8,
        /// The current state.
        state: MessageState,
        /// The message group.
        group?: Option<String>,
        /// The dedupe key that it was pushed with.
        dedupe_key?: Option<String>,
        /// The unique key that it was pushed with.
        unique_key?: Option<String>,
        /// Whether a restart may lose it.
        transient?: bool,
        /// The time of the push to this queue.
        enqueued_at: Timestamp,
        /// The time at which its delay or its timed lease ends.
        due_at?: Option<Timestamp>,
        /// The message's own expiry.
        expires_at?: Option<Timestamp>,
        /// The time of the first delivery, if there was an earlier one.
        first_delivered_at?: Option<Timestamp>,
        /// The number of deliveries.
        deliveries?: u32,
        /// The number of deliveries that failed.
        failures?: u32,
        /// The last error recorded in this queue.
        last_error?: Option<String>,
        /// The records of dead-lettering, most recent first.
        deaths?: Vec<Death>,
        /// The exchange and keys that it was published with.
        route?: Option<Route>,
        /// Protocol-specific properties.
        envelope?: Option<Envelope>,
    }
}

impl From<&StoredMessage> for MessageView {
    fn from(message: &StoredMessage) -> Self {
        let meta = message.get_meta();
        let (body, body_base64) = split_body(message.body());
        let (dedupe_key, unique_key) = split_key(meta.key.as_ref());
        Self {
            id: message.id,
            receipt: None,
            body,
            body_base64,
            headers: meta.headers.clone(),
            priority: message.priority,
            state: message.state,
            group: message.get_group().map(str::to_owned),
            dedupe_key,
            unique_key,
            transient: message.transient,
            enqueued_at: message.enqueued_at,
            due_at: message.due_at,
            expires_at: message.expires_at,
            first_delivered_at: message.first_delivered_at,
            deliveries: message.delivery_state.deliveries,
            failures: message.delivery_state.failures,
            last_error: message.delivery_state.last_error.as_deref().map(str::to_owned),
            deaths: meta.deaths.clone(),
            route: meta.route.clone(),
            envelope: meta.envelope.clone(),
        }
    }
}

impl TryFrom<MessageView> for StoredMessage {
    type Error = Error;

    fn try_from(view: MessageView) -> Result<Self> {
        let mut meta = Meta::default();
        meta.headers = view.headers;
        meta.group = view.group.map(Arc::from);
        meta.key = join_key(view.dedupe_key, view.unique_key)?;
        meta.route = view.route;
        meta.envelope = view.envelope;
        meta.deaths = view.deaths;

        let mut message = Self::default();
        message.id = view.id;
        message.content = Arc::new(Content::new(join_body(view.body, view.body_base64)?, meta));
        message.priority = view.priority;
        message.transient = view.transient;
        message.state = view.state;
        message.enqueued_at = view.enqueued_at;
        message.due_at = view.due_at;
        message.expires_at = view.expires_at;
        message.first_delivered_at = view.first_delivered_at;
        message.delivery_state = DeliveryState::new(view.deliveries, view.failures);
        message.delivery_state.last_error = view.last_error.map(Arc::from);
        Ok(message)
    }
}

wire_struct! {
    /// A request to reserve messages.
    #[serde(deny_unknown_fields)]
    ReserveRequest {
        /// The maximum number of messages: 1 by default, 10,000 at most.
        max?: Option<u32>,
        /// The maximum wait for the first message: 60 seconds at most.
        wait_seconds?: Option<Seconds>,
        /// The lease duration. The default is the queue's setting.
        lease_seconds?: Option<Seconds>,
    }
}

wire_struct! {
    /// A batch or a page of messages.
    MessageList {
        /// The messages.
        messages: Vec<MessageView>,
        /// Pass it as `after` for the next page. A filtered page can be empty even if more pages follow.
        next?: Option<MessageId>,
        /// The number of messages that were scanned.
        scanned?: u64,
    }
}

wire_struct! {
    /// The result of a bulk operation.
    Affected {
        /// The number of items that were changed.
        count: u64,
    }
}
