//! The settle request and its response.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Problem, Seconds};
use crate::Verdict;

/// A consumer's instruction for a delivered message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum SettleAction {
    /// Deletes the message.
    #[default]
    Delete,
    /// Releases the message after `seconds`, without counting a failure.
    Defer,
    /// Extends the lease to at least `seconds` from now.
    Extend,
    /// As `extend`, but only while the lease is active.
    ExtendRunning,
    /// Sets the lease to expire exactly `seconds` from now.
    Hide,
    /// Retries the message after `seconds` or the queue's backoff, or dead-letters it after `max_redeliveries`.
    Fail,
    /// Dead-letters the message.
    Reject,
    /// Releases the message without counting a delivery.
    HandBack,
}

wire_struct! {
    /// One action on several deliveries.
    #[serde(deny_unknown_fields)]
    Settlement {
        /// The action.
        action: SettleAction,
        /// The receipts of the deliveries.
        receipts: Vec<String>,
        /// The delay, or the new lease duration.
        seconds?: Option<Seconds>,
        /// The error to record, for `fail` and `reject`.
        error?: Option<String>,
    }
}

impl Settlement {
    /// Creates a settlement for `verdict`, with no receipts yet.
    pub fn from_verdict(verdict: &Verdict) -> Self {
        let (action, duration, error) = match verdict {
            Verdict::Delete => (SettleAction::Delete, None, None),
            Verdict::HandBack => (SettleAction::HandBack, None, None),
            Verdict::Defer(delay) => (SettleAction::Defer, Some(*delay), None),
            Verdict::Extend(duration) => (SettleAction::Extend, Some(*duration), None),
            Verdict::ExtendRunning(duration) => (SettleAction::ExtendRunning, Some(*duration), None),
            Verdict::Hide(duration) => (SettleAction::Hide, Some(*duration), None),
            Verdict::Fail { error, delay } => (SettleAction::Fail, *delay, Some(error.to_string())),
            Verdict::Reject(error) => (SettleAction::Reject, None, Some(error.to_string())),
            other => unreachable!("siding-core has the same version as this crate, and {other:?} is not in it"),
        };
        Self { action, receipts: Vec::new(), seconds: duration.map(Seconds), error }
    }

    /// Returns the verdict. `lease` is the queue's default lease duration.
    pub fn to_verdict(&self, lease: Duration) -> Verdict {
        let duration = self.seconds.map(|seconds| seconds.0);
        let error = || self.error.as_deref().unwrap_or("no error was given").into();
        match self.action {
            SettleAction::Delete => Verdict::Delete,
            SettleAction::HandBack => Verdict::HandBack,
            SettleAction::Defer => Verdict::Defer(duration.unwrap_or_default()),
            SettleAction::Extend => Verdict::Extend(duration.unwrap_or(lease)),
            SettleAction::ExtendRunning => Verdict::ExtendRunning(duration.unwrap_or(lease)),
            SettleAction::Hide => Verdict::Hide(duration.unwrap_or(lease)),
            SettleAction::Fail => Verdict::Fail { error: error(), delay: duration },
            SettleAction::Reject => Verdict::Reject(error()),
        }
    }
}

wire_struct! {
    /// Settlements to apply in one commit.
    #[serde(deny_unknown_fields)]
    SettleRequest {
        /// The settlements.
        settlements: Vec<Settlement>,
    }
}

wire_struct! {
    /// The response to a settle.
    SettleResponse {
        /// One for each receipt, in order: null if it was settled.
        problems: Vec<Option<Problem>>,
    }
}
