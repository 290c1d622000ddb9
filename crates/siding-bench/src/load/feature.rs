//! The queue features that a library load can use.

use std::time::Duration;

use siding::{Backoff, Message, QueueRequest};

pub const GROUP_COUNT: u64 = 100_000;
const SMALL_GROUP_COUNT: u64 = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueueFeature {
    Plain,
    Priorities,
    Delays,
    DedupeKeys,
    Failures,
    UniqueKeys,
    FairGroups,
    GroupInFlightLimit,
    OrderedGroups,
    FewOrderedGroups,
    InFlightLimit,
    RateLimit,
    TraceContext,
}

impl QueueFeature {
    pub fn get_label(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Priorities => "10 priorities",
            Self::Delays => "delays",
            Self::DedupeKeys => "dedupe keys",
            Self::Failures => "10% failing",
            Self::UniqueKeys => "unique keys",
            Self::FairGroups => "fair, 100,000 groups",
            Self::GroupInFlightLimit => "in-flight limit per group, 100,000 groups",
            Self::OrderedGroups => "ordered, 100,000 groups",
            Self::FewOrderedGroups => "ordered, 100 groups",
            Self::InFlightLimit => "in-flight limit",
            Self::RateLimit => "rate limit",
            Self::TraceContext => "trace context",
        }
    }

    /// The limits are never reached, so the measurement shows only the overhead of enforcing them.
    pub fn configure_queue(self, request: QueueRequest) -> QueueRequest {
        match self {
            Self::Failures => request.backoff(Backoff::constant(Duration::ZERO)),
            Self::GroupInFlightLimit => request.max_in_flight_per_group(10),
            Self::OrderedGroups | Self::FewOrderedGroups => request.ordered(),
            Self::InFlightLimit => request.max_in_flight(100_000),
            Self::RateLimit => request.rate(100_000_000, Duration::from_secs(1)),
            _ => request,
        }
    }

    /// `message_number` must be unique within a load, because it is used as a key.
    pub fn decorate_message(self, message: Message, message_number: u64) -> Message {
        match self {
            Self::Priorities => message.priority(fastrand::u8(..10)),
            Self::Delays => message.delay(Duration::from_millis(fastrand::u64(1..=20))),
            Self::DedupeKeys => message.dedupe(message_number.to_string()),
            Self::UniqueKeys => message.unique(message_number.to_string()),
            Self::FairGroups | Self::GroupInFlightLimit | Self::OrderedGroups => {
                message.group((message_number % GROUP_COUNT).to_string())
            }
            Self::FewOrderedGroups => message.group((message_number % SMALL_GROUP_COUNT).to_string()),
            // A trace id of zero is invalid.
            Self::TraceContext => message.header("traceparent", format!("00-{0:032x}-{0:016x}-01", message_number + 1)),
            _ => message,
        }
    }
}
