//! Queue declarations: their validation, their conversion to settings, and the check of a redeclaration.

use std::{fmt::Display, time::Duration};

use serde::{Deserialize, Serialize};
use siding::{DeadLetterTarget, Header, Headers, Overflow, QueueSettings};
use siding_core::engine::QueueHandle;

use super::arguments::{ArgumentTable, check_against_settings, check_supported_arguments};
use crate::error::{ErrorKind, Result, ServiceError};

/// The key of the declaration in the queue's notes.
const NOTE_KEY: &str = "amqp";
/// Ten years.
pub const MAX_TTL_MILLIS: u64 = 315_360_000_000;
const DEFAULT_DELIVERY_LIMIT: u32 = 20;
/// The retention of a queue with a TTL of 0. Each AMQP publish to it sets a shorter expiry of its own.
const ZERO_TTL_RETENTION: Duration = Duration::from_secs(1);

/// The arguments that a redeclaration must repeat.
const EQUIVALENCE_ARGUMENTS: [&str; 12] = [
    "x-message-ttl",
    "x-expires",
    "x-max-length",
    "x-max-priority",
    "x-single-active-consumer",
    "x-max-length-bytes",
    "x-overflow",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-dead-letter-strategy",
    "x-queue-type",
    "x-delivery-limit",
];

/// The flags and arguments of a queue's declaration. It is stored in the queue's notes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueueDeclaration {
    arguments: Headers,
    #[serde(flatten)]
    pub options: QueueOptions,
}

/// The options of a declared queue that the server implements, because the engine's settings do not cover them. The
/// field names are keys in the stored note.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueOptions {
    pub durable: bool,
    pub auto_delete: bool,
    /// The id of the connection that an exclusive queue belongs to.
    pub owner: Option<u64>,
    pub is_quorum: bool,
    pub max_priority: u8,
    pub has_zero_ttl: bool,
    pub expires_millis: Option<u64>,
    pub is_single_active: bool,
    pub dead_letters_refused: bool,
    pub consumer_timeout_millis: Option<u64>,
    /// False for a declaration of format 1, which did not store `x-dead-letter-strategy`.
    pub records_dead_letter_strategy: bool,
}

/// Returns `None` for a queue that was not created from a [`QueueDeclaration`]. It does not allocate.
pub fn get_queue_options(settings: &QueueSettings) -> Option<QueueOptions> {
    QueueOptions::deserialize(settings.notes.get(NOTE_KEY)?).ok()
}

/// As [`get_queue_options`], with every option disabled for a queue that has none.
pub fn get_effective_options(queue: &QueueHandle) -> QueueOptions {
    get_queue_options(&queue.get_record().settings).unwrap_or_default()
}

impl QueueOptions {
    pub fn is_transient_auto_delete(&self) -> bool {
        self.auto_delete && !self.durable
    }
}

impl QueueDeclaration {
    fn from_settings(settings: &QueueSettings) -> Option<Self> {
        Self::deserialize(settings.notes.get(NOTE_KEY)?).ok()
    }

    pub fn new(durable: bool, auto_delete: bool, owner: Option<u64>, arguments: Headers) -> Self {
        Self { arguments, options: QueueOptions { durable, auto_delete, owner, ..QueueOptions::default() } }
    }

    /// Validates the declaration, and converts it to the settings of a new queue. `policy` supplies default arguments,
    /// which a redeclaration need not repeat.
    pub fn into_settings(mut self, policy: &Headers) -> Result<QueueSettings> {
        let merged_arguments = policy.clone().into_iter().chain(self.arguments.clone()).collect();
        let arguments = ArgumentTable(&merged_arguments);
        let is_quorum = self.validate_queue_type(&arguments)?;
        check_supported_arguments(&merged_arguments)?;

        let ttl_millis = arguments.parse_integer("x-message-ttl", 0, MAX_TTL_MILLIS)?;
        let overflow = arguments.parse_choice("x-overflow", &["drop-head", "reject-publish", "reject-publish-dlx"])?;
        let parse_boolean = |value: &Header| if let Header::Bool(flag) = value { Some(*flag) } else { None };
        let is_single_active = arguments.parse_argument("x-single-active-consumer", "a boolean", parse_boolean)?;
        self.options = QueueOptions {
            is_quorum,
            max_priority: arguments.parse_integer("x-max-priority", 0, u8::MAX.into())?.unwrap_or(0) as u8,
            has_zero_ttl: ttl_millis == Some(0),
            expires_millis: arguments.parse_integer("x-expires", 1, MAX_TTL_MILLIS)?,
            is_single_active: is_single_active.unwrap_or(false),
            dead_letters_refused: overflow == Some("reject-publish-dlx"),
            consumer_timeout_millis: arguments.parse_integer("x-consumer-timeout", 1, MAX_TTL_MILLIS)?,
            records_dead_letter_strategy: true,
            ..self.options
        };

        let mut settings = QueueSettings::without_dead_letters();
        settings.retention =
            ttl_millis.map(|millis| if millis == 0 { ZERO_TTL_RETENTION } else { Duration::from_millis(millis) });
        settings.max_messages = arguments.parse_integer("x-max-length", 0, i64::MAX as u64)?;
        settings.max_bytes = arguments.parse_integer("x-max-length-bytes", 0, i64::MAX as u64)?;
        settings.limits_count_in_flight = false;
        let has_size_limit = settings.max_messages.is_some() || settings.max_bytes.is_some();
        if has_size_limit && matches!(overflow, None | Some("drop-head")) {
            settings.overflow = Overflow::DropOldest;
        } else if is_quorum {
            // A quorum queue refuses only once it is over its limit.
            settings.max_messages = settings.max_messages.map(|max_messages| max_messages + 1);
        }
        apply_dead_letter_arguments(&mut settings, &arguments, is_quorum)?;
        self.arguments.retain(|name, _| EQUIVALENCE_ARGUMENTS.contains(&name.as_str()));
        settings.notes.insert(NOTE_KEY.to_owned(), serde_json::json!(self));
        Ok(settings)
    }

    /// Refuses the flags and arguments that the queue's type does not support. Returns whether it is a quorum queue.
    fn validate_queue_type(&self, arguments: &ArgumentTable<'_>) -> Result<bool> {
        if arguments.0.get("x-queue-type").and_then(Header::as_str) == Some("stream") {
            return Err(ServiceError::invalid("streams are not supported; use a classic or a quorum queue"));
        }
        let is_quorum = arguments.parse_choice("x-queue-type", &["classic", "quorum"])? == Some("quorum");
        // A policy can match queues of both types, so only the declaration's own delivery limit is refused.
        if !is_quorum && self.arguments.contains_key("x-delivery-limit") {
            return Err(ServiceError::invalid("invalid arg 'x-delivery-limit' for a classic queue"));
        }
        if is_quorum && arguments.0.contains_key("x-max-priority") {
            return Err(ServiceError::invalid("invalid arg 'x-max-priority' for a quorum queue"));
        }
        if is_quorum && (!self.options.durable || self.options.auto_delete || self.options.owner.is_some()) {
            return Err(ServiceError::invalid("a quorum queue is durable, and neither exclusive nor auto-delete"));
        }
        Ok(is_quorum)
    }

    /// Refuses a redeclaration that differs from the stored one. A queue that was not created over AMQP may be declared
    /// as any durable queue whose arguments match its settings.
    pub fn check_against(&self, settings: &QueueSettings, queue_name: &str) -> Result<()> {
        let stored_declaration = Self::from_settings(settings);
        let durable_options = QueueOptions { durable: true, ..QueueOptions::default() };
        let stored_options = stored_declaration.as_ref().map_or(durable_options, |stored| stored.options);
        let build_mismatch_error = |name: &str, received: &dyn Display, current: &dyn Display| {
            ServiceError::invalid(format_args!(
                "inequivalent arg '{name}' for queue '{queue_name}': received '{received}' but current is '{current}'"
            ))
        };
        if self.options.owner.is_some() != stored_options.owner.is_some() {
            return Err(build_locked_error(queue_name));
        }
        if self.options.durable != stored_options.durable && self.options.owner.is_none() {
            return Err(build_mismatch_error("durable", &self.options.durable, &stored_options.durable));
        }
        if self.options.auto_delete != stored_options.auto_delete {
            return Err(build_mismatch_error("auto_delete", &self.options.auto_delete, &stored_options.auto_delete));
        }
        let Some(stored_declaration) = stored_declaration else {
            return check_against_settings(&self.arguments, settings, queue_name);
        };
        for name in EQUIVALENCE_ARGUMENTS {
            if name == "x-dead-letter-strategy" && !stored_options.records_dead_letter_strategy {
                continue;
            }
            let received = self.get_normalized_argument(name);
            let current = stored_declaration.get_normalized_argument(name);
            if received != current {
                let absent = Header::from("none");
                return Err(build_mismatch_error(name, received.unwrap_or(&absent), current.unwrap_or(&absent)));
            }
        }
        Ok(())
    }

    /// Returns the argument `name`. Its default value is equivalent to no argument.
    fn get_normalized_argument(&self, name: &str) -> Option<&Header> {
        self.arguments.get(name).filter(|value| {
            !matches!(
                (name, value.as_str()),
                ("x-queue-type", Some("classic")) | ("x-dead-letter-strategy", Some("at-most-once"))
            )
        })
    }
}

/// Sets when and where messages are dead-lettered.
fn apply_dead_letter_arguments(
    settings: &mut QueueSettings,
    arguments: &ArgumentTable<'_>,
    is_quorum: bool,
) -> Result<()> {
    let exchange = arguments.parse_argument("x-dead-letter-exchange", "a string", Header::as_str)?;
    let routing_key = arguments.parse_argument("x-dead-letter-routing-key", "a string", Header::as_str)?;
    let strategy = arguments.parse_choice("x-dead-letter-strategy", &["at-most-once", "at-least-once"])?;
    let delivery_limit = arguments.parse_argument("x-delivery-limit", "an integer", Header::as_int)?;
    settings.dead_letters = match exchange {
        Some(name) => DeadLetterTarget::Exchange { name: name.to_owned(), key: routing_key.map(str::to_owned) },
        None if routing_key.is_some() => {
            return Err(ServiceError::invalid(
                "invalid arg 'x-dead-letter-routing-key': it needs x-dead-letter-exchange",
            ));
        }
        None => DeadLetterTarget::Discard,
    };
    settings.dead_letter_dropped = true;
    settings.discard_unroutable_dead_letters = strategy != Some("at-least-once");
    if is_quorum {
        // A negative limit means no limit.
        settings.max_redeliveries = delivery_limit.map_or(Some(DEFAULT_DELIVERY_LIMIT), |limit| limit.try_into().ok());
        // An explicit limit counts every delivery, as in RabbitMQ. The default limit counts only failures, so that
        // orderly closes cannot drop a message from a queue that was declared without a limit.
        settings.count_every_delivery = delivery_limit.is_some();
    }
    Ok(())
}

pub fn build_locked_error(queue_name: &str) -> ServiceError {
    ServiceError::new(
        ErrorKind::Locked,
        format_args!(
            "cannot obtain exclusive access to locked queue '{queue_name}': another connection has it, or the exclusive property differs"
        ),
    )
}
