//! Conversion between AMQP properties and the engine's message metadata.
//!
//! The encoded properties are stored in the message's envelope, so that AMQP consumers receive the original types. Other
//! protocols see the headers, and the text properties as additional headers.

use std::{borrow::Cow, sync::Arc, time::Duration};

use siding::{Death, DeathReason, Envelope, Header, Headers, Meta, Route, StoredMessage};

use super::{
    codec::{
        MAX_SHORT_STRING_BYTES,
        properties::{Properties, Property},
        table,
    },
    error::{AmqpError, Result},
};
use crate::service::topology::declaration::MAX_TTL_MILLIS;

/// The name of the direct reply-to pseudo-queue, and the prefix of every reply address.
pub const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";
const ENVELOPE_PROTOCOL: &str = "amqp";
const TRANSIENT_DELIVERY_MODE: &[u8] = &[1];
const PERSISTENT_DELIVERY_MODE: &[u8] = &[2];
/// The header that sets a message's group.
const GROUP_HEADER: &str = "x-siding-group";

/// The text properties, and the names of the headers that represent them in other protocols.
const PROPERTY_HEADERS: [(Property, &str); 7] = [
    (Property::ContentType, "content-type"),
    (Property::ContentEncoding, "content-encoding"),
    (Property::CorrelationId, "correlation-id"),
    (Property::ReplyTo, "reply-to"),
    (Property::MessageId, "message-id"),
    (Property::Type, "type"),
    (Property::AppId, "app-id"),
];

/// The parsed method and properties of a publish.
pub struct PublishMetadata {
    /// Its headers exclude the text properties until [`Self::into_meta`], because routing must not match those.
    meta: Meta,
    /// The routing key, followed by the keys in the `CC` and `BCC` headers.
    pub routing_keys: Vec<String>,
    pub priority: u8,
    pub is_persistent: bool,
    pub expiration: Option<Duration>,
}

impl PublishMetadata {
    /// `reply_address` is the name of the channel's direct reply-to queue, if it consumes one.
    pub fn parse_publish(
        exchange: &str,
        routing_key: &str,
        encoded_properties: &[u8],
        user: &str,
        reply_address: Option<&str>,
    ) -> Result<Self> {
        let mut properties = Properties::from_bytes(encoded_properties)?;
        if let Some(user_id) = properties.get_value(Property::UserId)
            && user_id != user.as_bytes()
        {
            return Err(AmqpError::precondition_failed(format_args!(
                "user_id property set to '{}' but authenticated user was '{user}'",
                user_id.escape_ascii()
            )));
        }
        if properties.get_value(Property::ReplyTo) == Some(DIRECT_REPLY_TO.as_bytes()) {
            let address =
                reply_address.ok_or_else(|| AmqpError::precondition_failed("fast reply consumer does not exist"))?;
            properties.set_value(Property::ReplyTo, Some(address.as_bytes()));
        }
        let expiration = properties.get_value(Property::Expiration).map(parse_expiration).transpose()?;

        let published_table = properties.get_value(Property::Headers);
        let mut headers = table::decode_table(published_table.unwrap_or_default())?;
        let mut visible_keys = vec![routing_key.to_owned()];
        visible_keys.extend(parse_routing_keys(headers.get("CC"), "CC")?);
        let mut routing_keys = visible_keys.clone();
        routing_keys.extend(parse_routing_keys(headers.remove("BCC").as_ref(), "BCC")?);

        let stored_table =
            published_table.map(|table| merge_tables(table, &Headers::new(), |key| key != b"BCC")).transpose()?;
        properties.set_value(Property::Headers, stored_table.as_deref());

        let mut meta = Meta::default();
        meta.group = parse_group(&headers)?;
        meta.headers = headers;
        meta.route = Some(Route { exchange: exchange.to_owned(), keys: visible_keys });
        meta.envelope = Some(Envelope { protocol: ENVELOPE_PROTOCOL.into(), data: properties.to_bytes().into() });
        Ok(Self {
            routing_keys,
            priority: properties.get_value(Property::Priority).map_or(0, |priority| priority[0]),
            is_persistent: properties.get_value(Property::DeliveryMode) == Some(PERSISTENT_DELIVERY_MODE),
            expiration,
            meta,
        })
    }

    pub fn get_headers(&self) -> &Headers {
        &self.meta.headers
    }

    /// Adds the text properties as headers. A published header of the same name takes precedence.
    pub fn into_meta(self) -> Result<Arc<Meta>> {
        let mut meta = self.meta;
        let properties = Properties::from_bytes(meta.envelope.as_ref().map_or(&[], |envelope| &envelope.data))?;
        for (property, name) in PROPERTY_HEADERS {
            if let Some(value) = properties.get_value(property) {
                meta.headers.entry(name.to_owned()).or_insert_with(|| build_text_header(value));
            }
        }
        Ok(Arc::new(meta))
    }
}

fn build_text_header(bytes: &[u8]) -> Header {
    String::from_utf8_lossy(bytes).into_owned().into()
}

fn parse_expiration(expiration: &[u8]) -> Result<Duration> {
    match String::from_utf8_lossy(expiration).parse() {
        Ok(millis) if millis <= MAX_TTL_MILLIS => Ok(Duration::from_millis(millis)),
        _ => Err(AmqpError::precondition_failed(format_args!(
            "invalid expiration '{}': expected an integer from 0 to {MAX_TTL_MILLIS} milliseconds",
            expiration.escape_ascii()
        ))),
    }
}

fn parse_group(headers: &Headers) -> Result<Option<Arc<str>>> {
    match headers.get(GROUP_HEADER) {
        None | Some(Header::Null) => Ok(None),
        Some(Header::Text(group)) => Ok(Some(Arc::from(&**group))),
        Some(Header::Int(group)) => Ok(Some(group.to_string().into())),
        Some(other) => Err(AmqpError::precondition_failed(format_args!(
            "invalid message: the {GROUP_HEADER} header must be a UTF-8 string or an integer, but is '{other}'"
        ))),
    }
}

/// Parses a `CC` or `BCC` header. As in RabbitMQ, items that are not strings are ignored.
fn parse_routing_keys(header: Option<&Header>, header_name: &str) -> Result<Vec<String>> {
    match header {
        None => Ok(Vec::new()),
        Some(Header::List(keys)) => Ok(keys.iter().filter_map(Header::as_str).map(str::to_owned).collect()),
        Some(other) => Err(AmqpError::precondition_failed(format_args!(
            "invalid message: the {header_name} header must be an array, but is '{other}'"
        ))),
    }
}

/// Encodes `overrides` and the entries of `base_table` that match `keep_key`, sorted by key and without duplicate keys.
fn merge_tables(base_table: &[u8], overrides: &Headers, keep_key: impl Fn(&[u8]) -> bool) -> Result<Vec<u8>> {
    let mut override_table = Vec::new();
    table::encode_table(overrides, &mut override_table);
    let mut entries = table::split_entries(&override_table)?;
    entries.extend(table::split_entries(base_table)?.into_iter().filter(|entry| keep_key(entry.key)));
    // The sort is stable, so an override precedes the entry that it replaces.
    entries.sort_by_key(|entry| entry.key);
    entries.dedup_by_key(|entry| entry.key);

    let mut merged_table = Vec::with_capacity(base_table.len());
    table::copy_entries(&entries, &mut merged_table)?;
    Ok(merged_table)
}

/// A message without a `route` came from another protocol, and appears to have used the default exchange.
pub fn get_exchange_and_routing_key<'a>(route: Option<&'a Route>, queue_name: &'a str) -> (&'a str, &'a str) {
    match route {
        Some(route) => (&route.exchange, route.keys.first().map_or("", String::as_str)),
        None => ("", queue_name),
    }
}

/// Returns the encoded properties of a message that was published over AMQP.
pub fn get_published_properties(meta: &Meta) -> Option<&[u8]> {
    let envelope = meta.envelope.as_ref()?;
    (envelope.protocol == ENVELOPE_PROTOCOL).then_some(&*envelope.data)
}

/// Encodes the properties for a delivery. With `includes_delivery_count`, a redelivery has `x-delivery-count`.
pub fn encode_delivery_properties(message: &StoredMessage, includes_delivery_count: bool) -> Cow<'_, [u8]> {
    let properties = match get_published_properties(message.get_meta()) {
        Some(properties) => Cow::Borrowed(properties),
        None => Cow::Owned(encode_foreign_properties(message)),
    };
    let redelivery_count =
        if includes_delivery_count { message.delivery_state.deliveries.saturating_sub(1) } else { 0 };
    if redelivery_count == 0 && message.death().is_none() {
        return properties;
    }
    // Only an edited export can contain an envelope that does not decode.
    let extended_properties = add_history_headers(&properties, message, redelivery_count);
    Cow::Owned(extended_properties.unwrap_or_else(|_| encode_foreign_properties(message)))
}

/// Adds the `x-death` headers of a dead letter, and `x-delivery-count` unless `redelivery_count` is zero.
fn add_history_headers(encoded_properties: &[u8], message: &StoredMessage, redelivery_count: u32) -> Result<Vec<u8>> {
    let mut properties = Properties::from_bytes(encoded_properties)?;
    let mut history = build_death_headers(&message.get_meta().deaths, properties.get_value(Property::Expiration));
    if redelivery_count > 0 {
        history.insert("x-delivery-count".to_owned(), redelivery_count.into());
    }
    let headers = merge_tables(properties.get_value(Property::Headers).unwrap_or_default(), &history, |_| true)?;
    properties.set_value(Property::Headers, Some(&headers));
    if message.death().is_some() {
        // As in RabbitMQ, `x-death` has the expiration of a dead letter as `original-expiration`.
        properties.set_value(Property::Expiration, None);
    }
    Ok(properties.to_bytes())
}

/// Encodes the properties of a message that was pushed over another protocol.
fn encode_foreign_properties(message: &StoredMessage) -> Vec<u8> {
    let mut properties = Properties::default();
    let mut header_table = Vec::new();
    for (name, header) in message.get_headers() {
        if let Some((property, _)) = PROPERTY_HEADERS.iter().find(|(_, property_name)| property_name == name)
            && let Some(text) = header.as_str()
            && text.len() <= MAX_SHORT_STRING_BYTES
        {
            properties.set_value(*property, Some(text.as_bytes()));
        } else {
            table::encode_entry(name, header, &mut header_table);
        }
    }
    if let Some(group) = message.get_group()
        && message.get_header(GROUP_HEADER).is_none()
    {
        table::encode_entry(GROUP_HEADER, &Header::from(group), &mut header_table);
    }
    if !header_table.is_empty() {
        properties.set_value(Property::Headers, Some(&header_table));
    }
    let delivery_mode = if message.transient { TRANSIENT_DELIVERY_MODE } else { PERSISTENT_DELIVERY_MODE };
    properties.set_value(Property::DeliveryMode, Some(delivery_mode));
    if message.priority > 0 {
        properties.set_value(Property::Priority, Some(std::slice::from_ref(&message.priority)));
    }
    properties.to_bytes()
}

/// Builds `x-death`, `x-first-death-*` and `x-last-death-*`. `deaths` is ordered from the latest to the earliest.
fn build_death_headers(deaths: &[Death], expiration: Option<&[u8]>) -> Headers {
    let mut headers = Headers::new();
    let Some((latest_death, earliest_death)) = deaths.first().zip(deaths.last()) else { return headers };
    for (name, value) in build_death_summary(earliest_death) {
        headers.insert(format!("x-first-death-{name}"), value);
    }
    for (name, value) in build_death_summary(latest_death) {
        headers.insert(format!("x-last-death-{name}"), value);
    }
    let entries = deaths.iter().map(|death| build_death_entry(death, expiration.filter(|_| death == earliest_death)));
    headers.insert("x-death".to_owned(), Header::List(entries.collect()));
    headers
}

fn build_death_summary(death: &Death) -> Headers {
    let reason = if death.reason == DeathReason::Overflow { "maxlen" } else { death.reason.as_str() };
    let (exchange, _routing_key) = get_exchange_and_routing_key(death.route.as_ref(), "");
    Headers::from([
        ("queue".to_owned(), death.queue.as_str().into()),
        ("reason".to_owned(), reason.into()),
        ("exchange".to_owned(), exchange.into()),
    ])
}

fn build_death_entry(death: &Death, original_expiration: Option<&[u8]>) -> Header {
    let routing_keys = death.route.as_ref().map_or(std::slice::from_ref(&death.queue), |route| &route.keys);
    let mut entry = build_death_summary(death);
    entry.insert("count".to_owned(), death.count.into());
    entry.insert("time".to_owned(), death.died_at.into());
    entry.insert("routing-keys".to_owned(), Header::List(routing_keys.iter().map(|key| key.as_str().into()).collect()));
    if let Some(expiration) = original_expiration {
        entry.insert("original-expiration".to_owned(), build_text_header(expiration));
    }
    Header::Table(entry)
}
