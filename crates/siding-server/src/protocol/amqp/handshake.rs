//! The handshake, from connection.start to connection.open-ok.

use std::time::Duration;

use bytes::{BufMut, BytesMut};
use siding::{Header, Headers};

use super::{
    AmqpState,
    codec::{
        Frame, Writer,
        method::{self, Method},
        table::{decode_table, encode_table},
    },
    error::{AmqpError, Result},
};
use crate::{
    auth::principal::Principal,
    service::{apps::get_app_of_vhost, topology::scope::TopologyScope},
    util::secrets::is_same_secret,
};

const CHANNEL_MAX: u16 = 2047;
/// The largest `frame_max` that a client can negotiate.
pub const FRAME_MAX: usize = 131_072;
/// The smallest `frame_max`. RabbitMQ requires twice this, which excludes amqplib before 0.10.6.
const FRAME_MIN: usize = 4096;
const HEARTBEAT_TIMEOUT_SECONDS: u16 = 60;
/// The user name, and the password, of an anonymous client.
pub const GUEST_USER: &str = "guest";
const SERVER_CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

/// The negotiated limits and the client's capabilities.
#[derive(Clone, Copy, Default)]
pub struct ConnectionParameters {
    pub channel_max: usize,
    /// Zero until connection.tune-ok.
    pub frame_max: usize,
    /// Zero disables heartbeats.
    pub heartbeat_timeout: Duration,
    pub supports_cancel_notification: bool,
    pub supports_blocked_notification: bool,
    /// Celery, which uses py-amqp, keeps delayed tasks unacked and raises its prefetch limit for each. So its basic.qos
    /// must also apply to running consumers.
    pub is_py_amqp: bool,
}

#[derive(Default)]
pub struct Handshake {
    pub parameters: ConnectionParameters,
    /// `None` until connection.start-ok.
    principal: Option<Principal>,
}

pub enum HandshakeProgress {
    Continue,
    Open(TopologyScope),
    /// The socket must be closed without a connection.close.
    Disconnect,
}

pub fn write_connection_start(output: &mut BytesMut) {
    let capabilities = SERVER_CAPABILITIES.into_iter().map(|name| (name.to_owned(), true.into())).collect();
    let properties = [
        ("product", "Siding".into()),
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("platform", "Rust".into()),
        ("copyright", "The Siding maintainers".into()),
        ("information", env!("CARGO_PKG_LICENSE").into()),
        ("cluster_name", "siding".into()),
        ("capabilities", Header::Table(capabilities)),
    ];
    let properties = Headers::from(properties.map(|(name, value)| (name.to_owned(), value)));
    output.put_method(0, method::START, |fields| {
        let protocol_version = [0, 9];
        fields.put_slice(&protocol_version);
        fields.put_length_prefixed(|table| encode_table(&properties, table));
        fields.put_long_string(b"PLAIN AMQPLAIN ANONYMOUS");
        fields.put_long_string(b"en_US");
    });
}

struct Credentials {
    user: String,
    password: String,
}

/// Returns `None` for an unknown SASL `mechanism` or a malformed `response`.
fn parse_credentials(mechanism: &str, response: &[u8]) -> Option<Credentials> {
    match mechanism {
        "PLAIN" => {
            let (_authorization_identity, user_and_password) = std::str::from_utf8(response).ok()?.split_once('\0')?;
            let (user, password) = user_and_password.split_once('\0')?;
            Some(Credentials { user: user.to_owned(), password: password.to_owned() })
        }
        "AMQPLAIN" => {
            let fields = decode_table(response).ok()?;
            Some(Credentials {
                user: fields.get("LOGIN")?.as_str()?.to_owned(),
                password: fields.get("PASSWORD")?.as_str()?.to_owned(),
            })
        }
        "ANONYMOUS" => Some(Credentials { user: GUEST_USER.to_owned(), password: GUEST_USER.to_owned() }),
        _ => None,
    }
}

enum Authentication {
    Accepted(Principal),
    Refused { cause: Option<String> },
}

async fn authenticate_client(state: &AmqpState, mechanism: &str, response: &[u8]) -> Result<Authentication> {
    state.engine.ensure_catalog_current().await?;
    let Some(Credentials { user, password }) = parse_credentials(mechanism, response) else {
        return Ok(Authentication::Refused { cause: None });
    };
    if user == GUEST_USER && password == GUEST_USER {
        return Ok(match state.authenticator.authorize_anonymous_connection() {
            Ok(()) => Authentication::Accepted(Principal::Anonymous),
            Err(cause) => Authentication::Refused { cause: Some(cause) },
        });
    }

    Ok(match state.authenticator.verify_credentials(&user, |secret| is_same_secret(secret, &password)) {
        Some(principal) => Authentication::Accepted(principal),
        None => Authentication::Refused { cause: None },
    })
}

fn has_capability(client_properties: &Headers, name: &str) -> bool {
    let Some(Header::Table(capabilities)) = client_properties.get("capabilities") else { return false };
    capabilities.get(name) == Some(&Header::Bool(true))
}

impl Handshake {
    /// Handles connection.start-ok, connection.tune-ok and connection.open, which must arrive in that order.
    pub async fn handle_frame(
        &mut self,
        state: &AmqpState,
        frame: &Frame<'_>,
        output: &mut BytesMut,
    ) -> Result<HandshakeProgress> {
        if frame.channel_number != 0 {
            return Err(AmqpError::channel_error(format_args!(
                "received a frame on channel {} before connection.open",
                frame.channel_number
            )));
        }
        let decoded = frame.decode_method()?;
        let is_tuned = self.parameters.frame_max != 0;
        match (decoded.method, &self.principal) {
            (Method::StartOk { client_properties, mechanism, response }, None) => {
                let client_properties = decode_table(client_properties)?;
                let authentication = authenticate_client(state, mechanism, response).await?;
                self.handle_start_ok(&client_properties, authentication, output)
            }
            (Method::TuneOk { channel_max, frame_max, heartbeat }, Some(_)) if !is_tuned => {
                let frame_max = frame_max as usize;
                if !(1..=CHANNEL_MAX).contains(&channel_max) || !(FRAME_MIN..=FRAME_MAX).contains(&frame_max) {
                    return Ok(HandshakeProgress::Disconnect);
                }
                self.parameters.channel_max = channel_max.into();
                self.parameters.frame_max = frame_max;
                self.parameters.heartbeat_timeout = Duration::from_secs(heartbeat.into());
                Ok(HandshakeProgress::Continue)
            }
            (Method::ConnectionOpen { vhost }, Some(principal)) if is_tuned => {
                let app = get_app_of_vhost(vhost);
                if principal.authorize_app(app).is_err() || !state.apps.has_app(app) {
                    return Err(AmqpError::not_allowed(format_args!(
                        "vhost '{vhost}' does not exist, or the user is not authorized for it"
                    )));
                }
                output.put_method(0, method::get_response_id(decoded.id), |fields| fields.put_short_string(""));
                Ok(HandshakeProgress::Open(state.topology.open_scope(principal.clone(), app)))
            }
            _ => {
                let (class_id, method_number) = decoded.id;
                Err(AmqpError::command_invalid(format_args!(
                    "method {method_number} of class {class_id} is not the next method of the handshake"
                )))
            }
        }
    }

    fn handle_start_ok(
        &mut self,
        client_properties: &Headers,
        authentication: Authentication,
        output: &mut BytesMut,
    ) -> Result<HandshakeProgress> {
        match authentication {
            Authentication::Accepted(principal) => self.principal = Some(principal),
            Authentication::Refused { cause } if has_capability(client_properties, "authentication_failure_close") => {
                let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
                return Err(AmqpError::access_refused(format_args!(
                    "Login was refused{cause}. Use a login from `siding env`, or `admin` with the admin token."
                )));
            }
            Authentication::Refused { .. } => return Ok(HandshakeProgress::Disconnect),
        }
        self.parameters.supports_cancel_notification = has_capability(client_properties, "consumer_cancel_notify");
        self.parameters.supports_blocked_notification = has_capability(client_properties, "connection.blocked");
        self.parameters.is_py_amqp = client_properties.get("product").and_then(Header::as_str) == Some("py-amqp");
        output.put_method(0, method::TUNE, |fields| {
            fields.put_u16(CHANNEL_MAX);
            fields.put_u32(FRAME_MAX as u32);
            fields.put_u16(HEARTBEAT_TIMEOUT_SECONDS);
        });
        Ok(HandshakeProgress::Continue)
    }
}
