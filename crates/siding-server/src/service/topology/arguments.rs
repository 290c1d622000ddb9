//! Validation of the arguments of queue declarations and consumers, and of headers that the server acts on.
//!
//! As in RabbitMQ, an unknown argument is ignored. One that requests a known feature that is missing here is refused.

use std::time::Duration;

use siding::{DeadLetterTarget, Header, Headers, Overflow, QueueSettings};

use super::declaration::MAX_TTL_MILLIS;
use crate::error::{Result, ServiceError};

/// Prefixes of argument names, each with the unsupported feature that it configures.
const UNSUPPORTED_PREFIXES: [(&str, &str); 4] = [
    ("x-stream-", "streams"),
    ("x-max-age", "streams"),
    ("x-delayed-retry-", "delayed retries"),
    ("x-message-deduplication", "deduplication plugins"),
];

/// Reads typed values from a table of arguments. Each method returns `None` for an absent argument.
pub struct ArgumentTable<'a>(pub &'a Headers);

impl ArgumentTable<'_> {
    pub fn parse_argument<'a, T>(
        &'a self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&'a Header) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.0.get(name) else { return Ok(None) };
        let build_error =
            || ServiceError::invalid(format_args!("invalid arg '{name}': it must be {expected}, but is '{value}'"));
        convert(value).map(Some).ok_or_else(build_error)
    }

    pub fn parse_integer(&self, name: &str, min: u64, max: u64) -> Result<Option<u64>> {
        let convert =
            |value: &Header| u64::try_from(value.as_int()?).ok().filter(|number| (min..=max).contains(number));
        self.parse_argument(name, &format!("an integer from {min} to {max}"), convert)
    }

    pub fn parse_choice(&self, name: &str, choices: &[&str]) -> Result<Option<&str>> {
        self.parse_argument(name, &choices.join(" or "), |value| value.as_str().filter(|text| choices.contains(text)))
    }
}

/// Refuses an argument that enables an unsupported feature.
pub fn check_supported_arguments(arguments: &Headers) -> Result<()> {
    for (name, value) in arguments {
        let is_disabled = matches!(value, Header::Null | Header::Bool(false)) || value.as_str() == Some("disabled");
        if let Some((_, feature)) = UNSUPPORTED_PREFIXES.iter().find(|(prefix, _)| name.starts_with(prefix))
            && !is_disabled
        {
            return Err(ServiceError::invalid(format_args!(
                "invalid arg '{name}' with value '{value}': {feature} are not supported"
            )));
        }
    }
    Ok(())
}

/// Checks the declaration of a queue that was not created over AMQP. A declaration never changes such a queue, so each
/// argument that has an effect must match `settings`.
pub fn check_against_settings(arguments: &Headers, settings: &QueueSettings, queue_name: &str) -> Result<()> {
    // A dead-letter queue is equivalent to the default exchange with that queue's name as the routing key.
    let (dead_letter_exchange, dead_letter_key) = match &settings.dead_letters {
        DeadLetterTarget::Queue { name } => (Some(""), Some(name.as_str())),
        DeadLetterTarget::Exchange { name, key } => (Some(name.as_str()), key.as_deref()),
        _ => (None, None),
    };
    let overflow = match settings.overflow {
        Overflow::Refuse => "reject-publish",
        Overflow::DropOldest => "drop-head",
    };
    let to_header = |number: u64| Header::Int(number.cast_signed());
    let mut current_values = vec![
        ("x-message-ttl", settings.retention.map(|retention| to_header(retention.as_millis() as u64))),
        ("x-expires", None),
        ("x-max-length", settings.max_messages.map(to_header)),
        ("x-max-length-bytes", settings.max_bytes.map(to_header)),
        ("x-overflow", Some(overflow.into())),
        ("x-max-priority", None),
        ("x-single-active-consumer", Some(false.into())),
        ("x-dead-letter-exchange", dead_letter_exchange.map(Header::from)),
        ("x-dead-letter-routing-key", dead_letter_key.map(Header::from)),
        ("x-delivery-limit", Some(Header::Int(settings.max_redeliveries.map_or(-1, i64::from)))),
        ("x-consumer-timeout", None),
    ];
    // At-least-once dead-lettering also satisfies a request for at-most-once.
    if settings.discard_unroutable_dead_letters {
        current_values.push(("x-dead-letter-strategy", Some("at-most-once".into())));
    }
    for (name, current) in current_values {
        let received = match arguments.get(name) {
            // An exchange without a routing key requests the message's own key, and a length requests drop-head.
            None if name == "x-dead-letter-routing-key" && arguments.contains_key("x-dead-letter-exchange") => None,
            None if name == "x-overflow" && arguments.keys().any(|name| name.starts_with("x-max-length")) => {
                Some(Header::from("drop-head"))
            }
            None => continue,
            received => received.cloned(),
        };
        if received != current {
            let received = received.unwrap_or_else(|| "none".into());
            let current = current.unwrap_or_else(|| "none".into());
            return Err(ServiceError::invalid(format_args!(
                "inequivalent arg '{name}' for queue '{queue_name}': received '{received}' but current is '{current}'; \
                 the queue was not created over AMQP, and queue.declare does not change its settings"
            )));
        }
    }
    Ok(())
}

/// Parses an `x-delay` header, in milliseconds. A void, zero or negative value means no delay.
pub fn parse_delay(header: &Header) -> Result<Option<Duration>> {
    if *header == Header::Null {
        return Ok(None);
    }
    match header.to_string().parse::<f64>() {
        Ok(millis) if millis <= 0.0 => Ok(None),
        Ok(millis) if millis <= MAX_TTL_MILLIS as f64 => Ok(Some(Duration::from_secs_f64(millis / 1000.0))),
        _ => Err(ServiceError::invalid(format_args!(
            "invalid message: the x-delay header must be a number of milliseconds up to {MAX_TTL_MILLIS}, but is '{header}'"
        ))),
    }
}
