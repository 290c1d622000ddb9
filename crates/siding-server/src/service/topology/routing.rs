//! Routing a published message to its queues.

use std::time::Duration;

use siding::{Headers, When};
use siding_core::engine::QueueHandle;

use super::{arguments::parse_delay, declaration::get_queue_options, queue_usage::has_consumers, scope::TopologyScope};
use crate::error::{Result, ServiceError};

/// The time in which a message with a TTL of 0 must reach a waiting consumer.
const ZERO_TTL_GRACE_PERIOD: Duration = Duration::from_millis(250);

/// The properties of a published message that routing reads.
pub struct RoutingProperties<'a> {
    pub keys: &'a [String],
    pub headers: &'a Headers,
    pub priority: u8,
    pub is_persistent: bool,
    pub expiration: Option<Duration>,
}

/// A queue that a message is routed to, and how the message is pushed to it.
pub struct RouteTarget {
    pub queue: QueueHandle,
    pub priority: u8,
    pub transient: bool,
    pub deliver: Option<When>,
    pub expire: Option<When>,
    /// Whether the queue's limits come from its declaration. A push that they refuse is not an error for a publisher
    /// without confirms.
    pub has_declared_limits: bool,
    /// Whether a push that those limits refuse is dead-lettered.
    pub dead_letters_refused: bool,
}

impl TopologyScope {
    /// Fails unless `exchange_name` exists and accepts publishes from clients.
    pub fn check_publish_exchange(&self, exchange_name: &str) -> Result<()> {
        let exchange = self
            .engine
            .get_exchange(&self.app, exchange_name)
            .ok_or_else(|| self.build_not_found_error("exchange", exchange_name))?;
        if exchange.internal {
            return Err(ServiceError::forbidden(format_args!("cannot publish to internal exchange '{exchange_name}'")));
        }
        Ok(())
    }

    /// Returns a target for each queue that `exchange_name` routes the message to.
    pub fn route_message(&self, exchange_name: &str, properties: &RoutingProperties<'_>) -> Result<Vec<RouteTarget>> {
        let RoutingProperties { keys, headers, .. } = *properties;
        let queues = self.engine.route_message(&self.app, exchange_name, keys, headers);
        let delay_header = headers.get("x-delay");
        let undelayed_ids = match delay_header {
            Some(_) => self.engine.route_without_delay(&self.app, exchange_name, keys, headers),
            None => Vec::new(),
        };
        let mut targets = Vec::with_capacity(queues.len());
        for queue in queues {
            let delay = match delay_header {
                Some(header) if undelayed_ids.binary_search(&queue.get_id()).is_err() => parse_delay(header)?,
                _ => None,
            };
            targets.push(build_target(queue, properties, delay)?);
        }
        Ok(targets)
    }
}

fn build_target(
    queue: QueueHandle,
    properties: &RoutingProperties<'_>,
    delay: Option<Duration>,
) -> Result<RouteTarget> {
    let record = queue.get_record();
    // A queue's TTL runs from the publish, so such a message would expire before it became deliverable.
    if let Some((delay, ttl)) = delay.zip(record.settings.retention)
        && delay >= ttl
    {
        return Err(ServiceError::invalid(format_args!(
            "x-delay of {} ms is not less than the message TTL of queue '{}'",
            delay.as_millis(),
            queue.get_name()
        )));
    }
    let options = get_queue_options(&record.settings);
    let priority = match options {
        Some(options) if options.is_quorum => (properties.priority >= 5).into(),
        Some(options) => properties.priority.min(options.max_priority),
        None => properties.priority,
    };
    let mut expiration = properties.expiration;
    if options.is_some_and(|options| options.has_zero_ttl) {
        expiration = Some(Duration::ZERO);
    }
    if expiration == Some(Duration::ZERO) && has_consumers(&queue) {
        expiration = Some(ZERO_TTL_GRACE_PERIOD);
    }
    Ok(RouteTarget {
        priority,
        // Most clients omit delivery_mode by default, so only the declaration of a classic queue opts out of
        // persistence.
        transient: !properties.is_persistent && options.is_some_and(|options| !options.is_quorum),
        deliver: delay.map(When::After),
        expire: expiration.map(|expiration| When::After(expiration.saturating_add(delay.unwrap_or_default()))),
        has_declared_limits: options.is_some(),
        dead_letters_refused: options.is_some_and(|options| options.dead_letters_refused),
        queue,
    })
}
