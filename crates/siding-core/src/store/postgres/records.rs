//! The stored forms of public types. Their JSON keys and numbers are part of the format, and must not change when the
//! public types do.

use std::{borrow::Cow, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use super::{decode::build_decode_error, encode::to_json};
use crate::{
    Death, DeathReason, Envelope, Headers, Key, LeaseKind, MessageId, MessageState, Meta, Result, Route, Timestamp,
    store::DocumentKey,
};

/// The value of `part.state`.
pub fn encode_state(state: MessageState) -> i16 {
    match state {
        MessageState::Ready => 0,
        MessageState::Delayed => 1,
        MessageState::InFlight => 2,
    }
}

pub fn decode_state(number: i16) -> Result<MessageState> {
    match number {
        0 => Ok(MessageState::Ready),
        1 => Ok(MessageState::Delayed),
        2 => Ok(MessageState::InFlight),
        _ => Err(build_decode_error(format_args!("unknown message state {number}"))),
    }
}

/// The value of `part.lease_kind`.
pub fn encode_lease_kind(kind: LeaseKind) -> i16 {
    match kind {
        LeaseKind::Timed => 0,
        LeaseKind::Worker => 1,
        LeaseKind::Relay => 2,
    }
}

pub fn decode_lease_kind(number: i16) -> Result<LeaseKind> {
    match number {
        0 => Ok(LeaseKind::Timed),
        1 => Ok(LeaseKind::Worker),
        2 => Ok(LeaseKind::Relay),
        _ => Err(build_decode_error(format_args!("unknown lease kind {number}"))),
    }
}

pub fn encode_death_reason(reason: DeathReason) -> &'static str {
    match reason {
        DeathReason::DeliveryLimit => "delivery_limit",
        DeathReason::Rejected => "rejected",
        DeathReason::Expired => "expired",
        DeathReason::Overflow => "overflow",
    }
}

pub fn decode_death_reason(name: &str) -> Result<DeathReason> {
    match name {
        "delivery_limit" => Ok(DeathReason::DeliveryLimit),
        "rejected" => Ok(DeathReason::Rejected),
        "expired" => Ok(DeathReason::Expired),
        "overflow" => Ok(DeathReason::Overflow),
        _ => Err(build_decode_error(format_args!("unknown dead-letter reason {name:?}"))),
    }
}

/// `document.key`. Its digest is the primary key, so the order of the fields matters too.
#[derive(Serialize, Deserialize)]
struct StoredDocumentKey<'a> {
    kind: Cow<'a, str>,
    app: Cow<'a, str>,
    name: Cow<'a, str>,
}

pub fn encode_document_key(DocumentKey { kind, app, name }: &DocumentKey) -> String {
    to_json(&StoredDocumentKey { kind: kind.into(), app: app.into(), name: name.into() })
}

pub fn decode_document_key(json: &str) -> Result<DocumentKey> {
    let StoredDocumentKey { kind, app, name } = serde_json::from_str(json)
        .map_err(|_| build_decode_error(format_args!("invalid catalog document key {json:?}")))?;
    Ok(DocumentKey { kind: kind.into_owned(), app: app.into_owned(), name: name.into_owned() })
}

/// A message's metadata in `part.contents`. The SQL function `push_message` writes it too.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredMetadata<'a> {
    #[serde(skip_serializing_if = "Headers::is_empty")]
    headers: Cow<'a, Headers>,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<StoredKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    route: Option<StoredRoute<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    envelope: Option<StoredEnvelope<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    deaths: Vec<StoredDeath<'a>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredKey {
    Dedupe(Arc<str>),
    Unique(Arc<str>),
}

#[derive(Serialize, Deserialize)]
struct StoredRoute<'a> {
    exchange: Cow<'a, str>,
    keys: Cow<'a, [String]>,
}

#[derive(Serialize, Deserialize)]
struct StoredEnvelope<'a> {
    protocol: Cow<'a, str>,
    /// Base64.
    data: String,
}

#[derive(Serialize, Deserialize)]
struct StoredDeath<'a> {
    queue: Cow<'a, str>,
    id: MessageId,
    reason: Cow<'a, str>,
    error: Option<Cow<'a, str>>,
    deliveries: u32,
    count: u32,
    enqueued_at: Timestamp,
    first_delivered_at: Option<Timestamp>,
    died_at: Timestamp,
    route: Option<StoredRoute<'a>>,
}

pub fn encode_metadata(Meta { headers, group, key, route, envelope, deaths }: &Meta) -> String {
    to_json(&StoredMetadata {
        headers: Cow::Borrowed(headers),
        group: group.clone(),
        key: key.clone().map(|key| match key {
            Key::Dedupe(key) => StoredKey::Dedupe(key),
            Key::Unique(key) => StoredKey::Unique(key),
        }),
        route: route.as_ref().map(encode_route),
        envelope: envelope.as_ref().map(|Envelope { protocol, data }| StoredEnvelope {
            protocol: protocol.into(),
            data: BASE64_STANDARD.encode(data),
        }),
        deaths: deaths.iter().map(encode_death).collect(),
    })
}

pub fn decode_metadata(json: &[u8], id: MessageId) -> Result<Meta> {
    let stored: StoredMetadata<'_> = serde_json::from_slice(json).map_err(|error| {
        build_decode_error(format_args!("the metadata of message {id} is invalid at byte {}", error.column()))
    })?;
    let decode_envelope = |StoredEnvelope { protocol, data }| -> Result<Envelope> {
        let data = BASE64_STANDARD
            .decode(data)
            .map_err(|_| build_decode_error(format_args!("the envelope of message {id} is not base64")))?;
        Ok(Envelope { protocol: Cow::into_owned(protocol), data: data.into() })
    };
    Ok(Meta {
        headers: stored.headers.into_owned(),
        group: stored.group,
        key: stored.key.map(|key| match key {
            StoredKey::Dedupe(key) => Key::Dedupe(key),
            StoredKey::Unique(key) => Key::Unique(key),
        }),
        route: stored.route.map(decode_route),
        envelope: stored.envelope.map(decode_envelope).transpose()?,
        deaths: stored.deaths.into_iter().map(decode_death).collect::<Result<_>>()?,
    })
}

fn encode_route(Route { exchange, keys }: &Route) -> StoredRoute<'_> {
    StoredRoute { exchange: exchange.into(), keys: keys.into() }
}

fn decode_route(stored: StoredRoute<'_>) -> Route {
    Route { exchange: stored.exchange.into_owned(), keys: stored.keys.into_owned() }
}

fn encode_death(death: &Death) -> StoredDeath<'_> {
    StoredDeath {
        queue: death.queue.as_str().into(),
        id: death.id,
        reason: encode_death_reason(death.reason).into(),
        error: death.error.as_deref().map(Cow::Borrowed),
        deliveries: death.deliveries,
        count: death.count,
        enqueued_at: death.enqueued_at,
        first_delivered_at: death.first_delivered_at,
        died_at: death.died_at,
        route: death.route.as_ref().map(encode_route),
    }
}

fn decode_death(stored: StoredDeath<'_>) -> Result<Death> {
    Ok(Death {
        queue: stored.queue.into_owned(),
        id: stored.id,
        reason: decode_death_reason(&stored.reason)?,
        error: stored.error.map(Cow::into_owned),
        deliveries: stored.deliveries,
        count: stored.count,
        enqueued_at: stored.enqueued_at,
        first_delivered_at: stored.first_delivered_at,
        died_at: stored.died_at,
        route: stored.route.map(decode_route),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn metadata_keeps_its_stored_form() {
        let time = "2030-01-01T00:00:00Z";
        let route = json!({"exchange": "events", "keys": ["a", "b"]});
        let stored = json!({
            "headers": {
                "plain": [null, true, 1, 1.5, "text"],
                "tagged": [{"bytes": "AP8="}, {"decimal": "1.10"}, {"timestamp": time}, {"table": {"a": 1}}],
            },
            "group": "g",
            "key": {"unique": "k"},
            "route": route,
            "envelope": {"protocol": "amqp", "data": "AP8="},
            "deaths": [{
                "queue": "orders", "id": "00000000-0000-0001-0000-000000000040", "reason": "delivery_limit",
                "error": "timeout", "deliveries": 2, "count": 1, "enqueued_at": time, "first_delivered_at": null,
                "died_at": time, "route": route,
            }],
        });
        let metadata = decode_metadata(stored.to_string().as_bytes(), MessageId::default()).unwrap();
        assert_eq!(metadata.envelope.as_ref().unwrap().data.as_ref(), [0, 255]);
        assert_eq!(serde_json::from_str::<Value>(&encode_metadata(&metadata)).unwrap(), stored);
    }
}
