//! State transitions of a message. These functions compute them from settings and delivery state, and do no I/O.

use std::{sync::Arc, time::Duration};

use crate::{
    DeadLetterTarget, DeathReason, DeliveryState, LeaseKind, QueueSettings,
    limits::{MAX_DURATION, MAX_ERROR_BYTES},
    store::{Action, OverdueMessage, OverdueReason, Precondition},
};

/// The lease token in the receipt of a message that has never been delivered.
const UNDELIVERED_TOKEN: u64 = 0;

/// A consumer's instruction for a delivered message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Deletes the message.
    Delete,
    /// Releases the message after this delay, without counting a failure.
    Defer(Duration),
    /// Releases a message that never reached its consumer, without counting a delivery or a failure.
    HandBack,
    /// Counts a failure. The message is retried, or dead-lettered if it has exceeded `max_redeliveries`.
    Fail {
        /// The error to record.
        error: Box<str>,
        /// The delay before the retry. With `None`, the queue's backoff applies.
        delay: Option<Duration>,
    },
    /// Dead-letters the message with this error.
    Reject(Box<str>),
    /// Extends the lease to at least this duration from now, even if it has just expired.
    Extend(Duration),
    /// As `Extend`, but only while the lease is active.
    ExtendRunning(Duration),
    /// Sets the lease to expire exactly this duration from now, even if that shortens it.
    Hide(Duration),
}

#[derive(Debug)]
pub enum Transition {
    /// The store can apply the action without further input.
    Apply(Action),
    /// The engine must read the message to build its dead letters.
    DeadLetter(DeathReason, DeliveryState),
}

/// The queue counters that a transition increments if it succeeds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CounterIncrements {
    pub processed: bool,
    pub failed: bool,
    pub retried: bool,
    pub dead: bool,
    pub expired: bool,
}

/// The transition that a verdict causes, and the counters that it increments.
pub struct VerdictOutcome {
    pub transition: Transition,
    pub increments: CounterIncrements,
}

/// A transition of the message `id`, which applies only if `precondition` holds.
pub struct Decision {
    pub id: crate::MessageId,
    pub precondition: Precondition,
    pub transition: Transition,
    pub increments: CounterIncrements,
}

/// Truncates `error` to [`MAX_ERROR_BYTES`] and replaces NUL, which Postgres cannot store in text.
fn sanitize_error(error: &str) -> Arc<str> {
    error[..error.floor_char_boundary(MAX_ERROR_BYTES)].replace('\0', " ").into()
}

/// Returns the precondition for applying `verdict` to the delivery with the lease token `token`.
pub fn compute_precondition(settings: &QueueSettings, token: u64, verdict: &Verdict) -> Precondition {
    let is_undelivered = token == UNDELIVERED_TOKEN;
    let needs_active_lease = match verdict {
        Verdict::HandBack => false,
        Verdict::ExtendRunning(_) => true,
        // Renewing an expired lease would bypass `ordered` or `max_in_flight`. An undelivered message has no lease to
        // renew, so requiring an active one makes the request fail rather than lease the message.
        Verdict::Extend(_) | Verdict::Hide(_) => {
            let has_in_flight_limit = settings.max_in_flight.or(settings.max_in_flight_per_group).is_some();
            settings.strict_receipts || settings.ordered || has_in_flight_limit || is_undelivered
        }
        // An undelivered message has no lease, so requiring an active one would stop its producer from deleting it.
        _ => settings.strict_receipts && !is_undelivered,
    };
    if needs_active_lease { Precondition::LeaseActive(token) } else { Precondition::Receipt(token) }
}

/// Computes the transition for `verdict`. `state` is the state at the time of the delivery, not the stored one, so a
/// repeated settlement counts its failure only once.
pub fn compute_transition(
    settings: &QueueSettings,
    mut state: DeliveryState,
    verdict: Verdict,
    generate_jitter: fn() -> f64,
) -> VerdictOutcome {
    let is_rejected = matches!(verdict, Verdict::Reject(_));
    let (error, delay) = match verdict {
        Verdict::Delete => {
            let increments = CounterIncrements { processed: true, ..CounterIncrements::default() };
            return VerdictOutcome { transition: Transition::Apply(Action::Delete), increments };
        }
        Verdict::Extend(duration) | Verdict::ExtendRunning(duration) => {
            let duration = duration.min(MAX_DURATION);
            return build_uncounted_outcome(Action::SetLease { duration, can_shorten: false, delivery_state: None });
        }
        Verdict::Hide(duration) => {
            let duration = duration.min(MAX_DURATION);
            return build_uncounted_outcome(Action::SetLease { duration, can_shorten: true, delivery_state: None });
        }
        Verdict::HandBack => {
            state.deliveries = state.deliveries.saturating_sub(1);
            return build_uncounted_outcome(Action::Release { delay: Duration::ZERO, delivery_state: state });
        }
        Verdict::Defer(delay) => (None, Some(delay)),
        Verdict::Fail { error, delay } => (Some(error), delay),
        Verdict::Reject(error) => (Some(error), None),
    };
    let is_failure = error.is_some();
    if let Some(error) = error {
        // A lease that expires, is renewed and expires again is still one delivery, and so one failure.
        state.failures = state.failures.saturating_add(1).min(state.deliveries.max(1));
        state.last_error = Some(sanitize_error(&error));
    }
    let attempt_count = if settings.count_every_delivery { state.deliveries } else { state.failures };
    let is_exhausted = (is_failure || settings.count_every_delivery)
        && settings.max_redeliveries.is_some_and(|max| attempt_count > max);
    if (is_rejected || is_exhausted) && settings.dead_letters != DeadLetterTarget::None {
        let reason = if is_rejected { DeathReason::Rejected } else { DeathReason::DeliveryLimit };
        return VerdictOutcome {
            transition: build_dead_letter_transition(settings, reason, state),
            increments: CounterIncrements { failed: is_failure, dead: true, ..CounterIncrements::default() },
        };
    }
    let delay =
        delay.unwrap_or_else(|| settings.backoff.compute_delay(state.failures, generate_jitter())).min(MAX_DURATION);
    VerdictOutcome {
        transition: Transition::Apply(Action::Release { delay, delivery_state: state }),
        increments: CounterIncrements { failed: is_failure, retried: is_failure, ..CounterIncrements::default() },
    }
}

/// Builds an outcome that applies `action` and increments no counter.
fn build_uncounted_outcome(action: Action) -> VerdictOutcome {
    VerdictOutcome { transition: Transition::Apply(action), increments: CounterIncrements::default() }
}

fn build_dead_letter_transition(settings: &QueueSettings, reason: DeathReason, state: DeliveryState) -> Transition {
    match settings.dead_letters {
        DeadLetterTarget::Discard => Transition::Apply(Action::Delete),
        _ => Transition::DeadLetter(reason, state),
    }
}

/// Computes the transition for `message` after lease expiry, message expiry or queue overflow.
pub fn compute_overdue_transition(settings: &QueueSettings, message: OverdueMessage) -> Decision {
    let id = message.id;
    let mut state = message.delivery_state;
    let has_target = settings.dead_letters != DeadLetterTarget::None;
    let (precondition, reason) = match (message.reason, state.pending_dead_letter_reason.take()) {
        // The message was waiting for a missing dead-letter queue. Its counters were incremented at the first attempt.
        (OverdueReason::LeaseExpired(_), Some(reason)) if has_target => {
            let transition = build_dead_letter_transition(settings, reason, state);
            return Decision {
                id,
                precondition: Precondition::LeaseExpired(message.token),
                transition,
                increments: CounterIncrements::default(),
            };
        }
        (OverdueReason::LeaseExpired(kind), _) => {
            let build_failure = |error: &str| Verdict::Fail { error: error.into(), delay: Some(Duration::ZERO) };
            let verdict = match kind {
                LeaseKind::Timed => build_failure("the lease ended before the message was settled"),
                LeaseKind::Worker => build_failure("the process stopped while a handler was running"),
                LeaseKind::Relay => Verdict::Defer(Duration::ZERO),
            };
            let VerdictOutcome { transition, increments } = compute_transition(settings, state, verdict, fastrand::f64);
            return Decision { id, precondition: Precondition::LeaseExpired(message.token), transition, increments };
        }
        (OverdueReason::Expired, _) if settings.expire_in_flight => (Precondition::Any, DeathReason::Expired),
        (OverdueReason::Expired, _) => (Precondition::Waiting, DeathReason::Expired),
        (OverdueReason::Overflow, _) => (Precondition::Waiting, DeathReason::Overflow),
    };
    let should_dead_letter = settings.dead_letter_dropped && has_target;
    let transition = if should_dead_letter {
        build_dead_letter_transition(settings, reason, state)
    } else {
        Transition::Apply(Action::Delete)
    };
    Decision {
        id,
        precondition,
        transition,
        increments: CounterIncrements { expired: true, dead: should_dead_letter, ..CounterIncrements::default() },
    }
}
