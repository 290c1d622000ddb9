//! Counts how often each rule decided a result, so that the test cannot pass without exercising it.

use std::collections::BTreeMap;

macro_rules! declare_rules {
    ($($rule:ident,)*) => {
        /// A rule that both the Rust stores and the Postgres functions implement.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Rule {
            $($rule,)*
        }

        const ALL_RULES: &[Rule] = &[$(Rule::$rule,)*];
    };
}

declare_rules! {
    // Push.
    MessageDelay,
    QueueDelay,
    DedupeKeyMatched,
    DedupeKeyMatchedInGroup,
    DedupeKeyIgnoredAcrossGroups,
    DedupeWindowElapsed,
    UniqueKeyMatched,
    UniqueKeyReleased,
    RefusedAsUndeliverable,
    RefusedByMaxMessages,
    RefusedByMaxBytes,
    RefusedByQuota,
    InFlightCountedTowardsLimits,
    InFlightExcludedFromLimits,
    // Reserve.
    Priority,
    OrderedGroupBlocked,
    OrderedGroupBatched,
    RoundRobin,
    RateLimit,
    QueueInFlightLimit,
    GroupInFlightLimit,
    Paused,
    BatchSplitByReserve,
    // Settle.
    BatchSplitBySettle,
    ReceiptOfRemovedMessage,
    ReceiptOfEarlierDelivery,
    ReceiptOfEndedLeaseRefused,
    ReceiptOfEndedLeaseAccepted,
    DeliveryLimit,
    Rejected,
    // Maintenance.
    LeaseExpiry,
    MessageExpiry,
    Retention,
    ExpiredInFlight,
    ExpiryPostponedInFlight,
    DroppedByMaxMessages,
    DroppedByMaxBytes,
    ExpiredMessageDeadLettered,
    DroppedMessageDeadLettered,
    // Administration.
    Cancelled,
    CancelRefusedInFlight,
    PurgeKeptInFlight,
    PurgeRemovedInFlight,
}

/// The number of occurrences of each rule.
#[derive(Debug, Default)]
pub struct Coverage(BTreeMap<Rule, u64>);

impl Coverage {
    pub fn record_rule(&mut self, rule: Rule) {
        *self.0.entry(rule).or_default() += 1;
    }

    pub fn record_rule_if(&mut self, rule: Rule, has_occurred: bool) {
        if has_occurred {
            self.record_rule(rule);
        }
    }

    pub fn add_counts(&mut self, other: &Self) {
        for (rule, count) in &other.0 {
            *self.0.entry(*rule).or_default() += count;
        }
    }

    pub fn list_unexercised_rules(&self) -> Vec<Rule> {
        ALL_RULES.iter().copied().filter(|rule| !self.0.contains_key(rule)).collect()
    }
}
