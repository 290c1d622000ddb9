//! The reference model: one queue as a list of messages in push order, with each rule as a scan of that list.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use siding::{
    DeathReason, Error, Limit, MessageId, MessageState, Overflow, Pushed, QueueSettings, Result, Timestamp, Verdict,
};
use siding_core::Receipt;

use super::{
    coverage::{Coverage, Rule},
    fairness::{FairGroup, FairnessChecker},
    generator::{BACKOFF, KeySpec, MessageSpec},
};

pub struct ModelMessage {
    pub id: MessageId,
    pub spec: MessageSpec,
    /// Identifies the push call that added the message.
    batch_number: u32,
    enqueued_at: Timestamp,
    is_leased: bool,
    /// The end of the lease if `is_leased`, otherwise the end of the delay.
    pub due_at: Timestamp,
    pub delivery_count: u32,
    pub failure_count: u32,
}

impl ModelMessage {
    pub fn get_state(&self, now: Timestamp) -> MessageState {
        if self.is_leased {
            MessageState::InFlight
        } else if self.due_at > now {
            MessageState::Delayed
        } else {
            MessageState::Ready
        }
    }

    fn get_fair_group(&self) -> FairGroup {
        FairGroup { priority: self.spec.priority, group: self.spec.group }
    }
}

struct DedupeRecord {
    key: u8,
    group: Option<u8>,
    message_id: MessageId,
    expires_at: Timestamp,
}

/// The parameters of a reserve.
#[derive(Clone, Copy, Debug)]
pub struct ReserveSpec {
    pub max_messages: usize,
    pub lease: Duration,
    /// In an ordered queue, whether the ready messages that follow a group's first are delivered with it.
    pub batch_by_group: bool,
}

pub struct QueueModel {
    pub settings: QueueSettings,
    pub now: Timestamp,
    pub messages: Vec<ModelMessage>,
    /// The number and the death reason of each dead-lettered message.
    pub dead_letters: Vec<(u32, DeathReason)>,
    pub coverage: Coverage,
    batch_count: u32,
    dedupe_records: Vec<DedupeRecord>,
    used_unique_keys: BTreeSet<u8>,
    delivery_times: Vec<Timestamp>,
    fairness: FairnessChecker,
}

impl QueueModel {
    pub fn new(settings: QueueSettings, now: Timestamp) -> Self {
        Self {
            settings,
            now,
            messages: Vec::new(),
            dead_letters: Vec::new(),
            coverage: Coverage::default(),
            batch_count: 0,
            dedupe_records: Vec::new(),
            used_unique_keys: BTreeSet::new(),
            delivery_times: Vec::new(),
            fairness: FairnessChecker::default(),
        }
    }

    pub fn count_messages(&self, state: MessageState) -> u64 {
        self.messages.iter().filter(|message| message.get_state(self.now) == state).count() as u64
    }

    pub fn count_bytes(&self) -> u64 {
        self.messages.iter().map(|message| message.spec.size).sum()
    }

    fn find_index(&self, id: MessageId) -> Option<usize> {
        self.messages.iter().position(|message| message.id == id)
    }

    /// Discards the state that a store keeps only in process memory.
    pub fn restart(&mut self, keeps_rate_window: bool) {
        self.fairness = FairnessChecker::default();
        if !keeps_rate_window {
            self.delivery_times.clear();
        }
    }
}

/// Push.
impl QueueModel {
    /// Checks the result of each message of one push. `other_quota_bytes` is what the other queues of the quota store.
    pub fn check_push(&mut self, specs: Vec<MessageSpec>, results: Vec<Result<Pushed>>, other_quota_bytes: u64) {
        assert_eq!(results.len(), specs.len(), "result count");
        self.batch_count += 1;
        for (spec, result) in specs.into_iter().zip(results) {
            if self.is_undeliverable(&spec) {
                self.coverage.record_rule(Rule::RefusedAsUndeliverable);
                assert!(matches!(result, Err(Error::Invalid(_))), "result of {spec:?} is {result:?}");
            } else if let Some(original_id) = self.find_duplicate(&spec) {
                let actual = result.map(|pushed| (pushed.duplicate, pushed.id));
                assert_eq!(actual, Ok((true, original_id)), "(duplicate, id) of {spec:?}");
            } else if let Some(limit) = self.find_refusing_limit(spec.size, other_quota_bytes) {
                assert_eq!(result, Err(Error::Full(limit)), "result of {spec:?}");
            } else {
                let pushed = result.unwrap_or_else(|error| panic!("push of {spec:?} failed: {error}"));
                assert!(!pushed.duplicate, "{spec:?} was reported as a duplicate of {}", pushed.id);
                self.add_message(pushed.id, spec);
            }
        }
    }

    /// Returns whether the message would expire before its delay ends.
    fn is_undeliverable(&self, spec: &MessageSpec) -> bool {
        let delay = spec.delay.unwrap_or(self.settings.delay);
        !delay.is_zero()
            && spec.expire_after.into_iter().chain(self.settings.retention).any(|lifetime| delay >= lifetime)
    }

    fn find_duplicate(&mut self, spec: &MessageSpec) -> Option<MessageId> {
        match spec.key? {
            KeySpec::Dedupe(key) => self.find_dedupe_match(key, spec.group),
            KeySpec::Unique(key) => {
                let original = self.messages.iter().find(|message| message.spec.key == spec.key);
                let is_released = original.is_none() && self.used_unique_keys.contains(&key);
                self.coverage.record_rule_if(Rule::UniqueKeyMatched, original.is_some());
                self.coverage.record_rule_if(Rule::UniqueKeyReleased, is_released);
                original.map(|message| message.id)
            }
        }
    }

    fn find_dedupe_match(&mut self, key: u8, group: Option<u8>) -> Option<MessageId> {
        let is_per_group = self.settings.dedupe_per_group;
        for record in self.dedupe_records.iter().filter(|record| record.key == key) {
            if record.expires_at <= self.now {
                self.coverage.record_rule(Rule::DedupeWindowElapsed);
            } else if is_per_group && record.group != group {
                self.coverage.record_rule(Rule::DedupeKeyIgnoredAcrossGroups);
            } else {
                let rule = if is_per_group { Rule::DedupeKeyMatchedInGroup } else { Rule::DedupeKeyMatched };
                self.coverage.record_rule(rule);
                return Some(record.message_id);
            }
        }
        None
    }

    fn find_refusing_limit(&mut self, size: u64, other_quota_bytes: u64) -> Option<Limit> {
        if self.settings.overflow == Overflow::Refuse
            && let Some(limit) = self.find_exceeded_limit(Some(size))
        {
            let rule = if limit == Limit::Messages { Rule::RefusedByMaxMessages } else { Rule::RefusedByMaxBytes };
            self.coverage.record_rule(rule);
            return Some(limit);
        }
        // A quota refuses even under `drop_oldest`, and always counts messages in flight.
        let quota_bytes = self.settings.quota.as_ref()?.max_bytes?;
        if other_quota_bytes + self.count_bytes() + size > quota_bytes {
            self.coverage.record_rule(Rule::RefusedByQuota);
            return Some(Limit::Quota);
        }
        None
    }

    /// Returns the limit that the queue exceeds, after the addition of a message of `added_size` bytes if given.
    fn find_exceeded_limit(&mut self, added_size: Option<u64>) -> Option<Limit> {
        let find_limit = |counts_in_flight: bool| {
            let counted = self.messages.iter().filter(|message| counts_in_flight || !message.is_leased);
            let sizes: Vec<u64> = counted.map(|message| message.spec.size).chain(added_size).collect();
            if self.settings.max_messages.is_some_and(|max_messages| sizes.len() as u64 > max_messages) {
                Some(Limit::Messages)
            } else if self.settings.max_bytes.is_some_and(|max_bytes| sizes.iter().sum::<u64>() > max_bytes) {
                Some(Limit::Bytes)
            } else {
                None
            }
        };
        let with_in_flight = find_limit(true);
        let without_in_flight = find_limit(false);
        let depends_on_setting = with_in_flight != without_in_flight;
        if self.settings.limits_count_in_flight {
            self.coverage.record_rule_if(Rule::InFlightCountedTowardsLimits, depends_on_setting);
            with_in_flight
        } else {
            self.coverage.record_rule_if(Rule::InFlightExcludedFromLimits, depends_on_setting);
            without_in_flight
        }
    }

    fn add_message(&mut self, id: MessageId, spec: MessageSpec) {
        assert_eq!(self.find_index(id), None, "{spec:?} got the id of another message");
        match spec.key {
            Some(KeySpec::Dedupe(key)) => {
                let expires_at = self.now + self.settings.dedupe_window;
                self.dedupe_records.push(DedupeRecord { key, group: spec.group, message_id: id, expires_at });
            }
            Some(KeySpec::Unique(key)) => {
                self.used_unique_keys.insert(key);
            }
            None => {}
        }
        let delay = spec.delay.unwrap_or(self.settings.delay);
        let delay_rule = if spec.delay.is_some() { Rule::MessageDelay } else { Rule::QueueDelay };
        self.coverage.record_rule_if(delay_rule, !delay.is_zero());
        self.messages.push(ModelMessage {
            id,
            spec,
            batch_number: self.batch_count,
            enqueued_at: self.now,
            is_leased: false,
            due_at: self.now + delay,
            delivery_count: 0,
            failure_count: 0,
        });
    }
}

/// Reserve.
impl QueueModel {
    /// Checks that a reserve delivered exactly as many messages as the limits allow, each at a permitted position.
    pub fn check_reserve(&mut self, request: ReserveSpec, delivered_ids: &[MessageId]) {
        let mut shares = BTreeMap::new();
        let mut previous_index = None;
        for (delivered_count, id) in delivered_ids.iter().enumerate() {
            assert!(delivered_count < request.max_messages, "more than max_messages were delivered");
            assert_eq!(self.find_delivery_limit(), None, "delivery {delivered_count} exceeds a limit");
            let index = self.find_index(*id).unwrap_or_else(|| panic!("delivered message {id} does not exist"));
            let candidates = self.list_candidates(request, previous_index);
            assert!(
                candidates.contains(&index),
                "delivery {delivered_count} is {:?}, expected one of {:?}",
                self.messages[index].spec,
                self.list_specs(&candidates)
            );
            self.lease_message(index, request.lease);
            *shares.entry(self.messages[index].get_fair_group()).or_default() += 1;
            previous_index = Some(index);
        }

        let candidates = self.list_candidates(request, previous_index);
        if delivered_ids.len() < request.max_messages && !candidates.is_empty() {
            let Some(limit) = self.find_delivery_limit() else {
                panic!("the reserve stopped although {:?} can be delivered", self.list_specs(&candidates));
            };
            self.coverage.record_rule(limit);
        }
        if let Some(index) = previous_index {
            self.coverage.record_rule_if(Rule::BatchSplitByReserve, self.has_batch_sibling(index, false));
        }
        if !self.settings.ordered {
            let waiting_groups = self.list_deliverable_groups();
            let has_competition = self.fairness.check_reserve(&shares, &waiting_groups);
            self.coverage.record_rule_if(Rule::RoundRobin, has_competition);
        }
    }

    fn list_specs(&self, indexes: &[usize]) -> Vec<&MessageSpec> {
        indexes.iter().map(|index| &self.messages[*index].spec).collect()
    }

    /// Returns whether another message of the same push has the given lease state.
    fn has_batch_sibling(&self, index: usize, is_leased: bool) -> bool {
        let message = &self.messages[index];
        let mut siblings = self.messages.iter().filter(|other| other.batch_number == message.batch_number);
        siblings.any(|other| other.id != message.id && other.is_leased == is_leased)
    }

    /// Returns the queue-wide rule that forbids one more delivery, if any.
    fn find_delivery_limit(&self) -> Option<Rule> {
        if self.settings.paused {
            return Some(Rule::Paused);
        }
        if let Some(max_in_flight) = self.settings.max_in_flight
            && self.count_messages(MessageState::InFlight) >= u64::from(max_in_flight)
        {
            return Some(Rule::QueueInFlightLimit);
        }
        let rate = self.settings.rate?;
        let recent_count = self.delivery_times.iter().filter(|time| **time + rate.period > self.now).count();
        (recent_count >= rate.deliveries as usize).then_some(Rule::RateLimit)
    }

    /// Lists the indexes of the ready messages that their group does not block, in push order.
    fn list_deliverable(&mut self) -> Vec<usize> {
        let mut in_flight_by_group = BTreeMap::<u8, u32>::new();
        for group in self.messages.iter().filter(|message| message.is_leased).filter_map(|message| message.spec.group) {
            *in_flight_by_group.entry(group).or_default() += 1;
        }
        let mut seen_groups = BTreeSet::new();
        let mut deliverable = Vec::new();
        let mut blocking_rule = None;
        for (index, message) in self.messages.iter().enumerate() {
            let is_first_in_group = seen_groups.insert(message.spec.group);
            if message.get_state(self.now) != MessageState::Ready {
                continue;
            }
            let in_flight_count = message.spec.group.and_then(|group| in_flight_by_group.get(&group)).unwrap_or(&0);
            let is_group_full = self.settings.max_in_flight_per_group.is_some_and(|limit| *in_flight_count >= limit);
            if self.settings.ordered && !is_first_in_group {
                blocking_rule = Some(Rule::OrderedGroupBlocked);
            } else if !self.settings.ordered && is_group_full {
                blocking_rule = Some(Rule::GroupInFlightLimit);
            } else {
                deliverable.push(index);
            }
        }
        if let Some(rule) = blocking_rule {
            self.coverage.record_rule(rule);
        }
        deliverable
    }

    fn list_deliverable_groups(&mut self) -> BTreeSet<FairGroup> {
        self.list_deliverable().into_iter().map(|index| self.messages[index].get_fair_group()).collect()
    }

    /// Lists the indexes of the messages that may be delivered after the one at `previous_index`. An ordered queue has
    /// at most one candidate. Any other queue has the oldest message of each group at the highest priority.
    fn list_candidates(&mut self, request: ReserveSpec, previous_index: Option<usize>) -> Vec<usize> {
        if self.settings.ordered
            && request.batch_by_group
            && let Some(index) = previous_index.and_then(|index| self.find_ready_successor(index))
        {
            self.coverage.record_rule(Rule::OrderedGroupBatched);
            return vec![index];
        }
        let mut candidates = self.list_deliverable();
        let oldest_index = candidates.first().copied();
        let highest_priority = candidates.iter().map(|index| self.messages[*index].spec.priority).max();
        candidates.retain(|index| Some(self.messages[*index].spec.priority) == highest_priority);
        self.coverage.record_rule_if(Rule::Priority, candidates.first().copied() != oldest_index);
        if self.settings.ordered {
            candidates.truncate(1);
        } else {
            let mut seen_groups = BTreeSet::new();
            candidates.retain(|index| seen_groups.insert(self.messages[*index].spec.group));
        }
        candidates
    }

    /// Returns the index of the next message in the same group, if that message is ready and within the group's limit.
    fn find_ready_successor(&self, index: usize) -> Option<usize> {
        let group = self.messages[index].spec.group;
        let successor = (index + 1..self.messages.len()).find(|later| self.messages[*later].spec.group == group)?;
        let preceding_count = self.messages[..successor].iter().filter(|message| message.spec.group == group).count();
        let group_limit = self.settings.max_in_flight_per_group.filter(|_| group.is_some());
        if group_limit.is_some_and(|limit| preceding_count >= limit as usize) {
            return None;
        }
        (self.messages[successor].get_state(self.now) == MessageState::Ready).then_some(successor)
    }

    fn lease_message(&mut self, index: usize, lease: Duration) {
        let message = &mut self.messages[index];
        message.is_leased = true;
        message.due_at = self.now + lease;
        message.delivery_count += 1;
        self.delivery_times.push(self.now);
    }
}

/// Settle, cancel and purge.
impl QueueModel {
    pub fn settle_message(&mut self, receipt: Receipt, verdict: &Verdict) -> Result<()> {
        let index = self.check_receipt(receipt, verdict)?;
        self.coverage.record_rule_if(Rule::BatchSplitBySettle, self.has_batch_sibling(index, true));
        let message = &mut self.messages[index];
        match verdict {
            Verdict::Delete => {
                self.messages.remove(index);
            }
            Verdict::Reject(_) => {
                self.coverage.record_rule(Rule::Rejected);
                self.dead_letter_message(index, DeathReason::Rejected);
            }
            Verdict::Extend(duration) | Verdict::ExtendRunning(duration) if message.is_leased => {
                message.due_at = message.due_at.max(self.now + *duration);
            }
            Verdict::Extend(duration) | Verdict::Hide(duration) => {
                message.is_leased = true;
                message.due_at = self.now + *duration;
            }
            // The failure count restarts from the receipt's, so two settlements of one delivery count once.
            Verdict::Defer(delay) => {
                message.failure_count = receipt.failures;
                self.end_lease(index, *delay, false);
            }
            Verdict::Fail { delay, .. } => {
                message.failure_count = receipt.failures;
                self.end_lease(index, delay.unwrap_or(BACKOFF), true);
            }
            _ => panic!("the model does not implement {verdict:?}"),
        }
        Ok(())
    }

    /// Returns the index of the message, if `receipt` is still valid for `verdict`.
    fn check_receipt(&mut self, receipt: Receipt, verdict: &Verdict) -> Result<usize> {
        let Some(index) = self.find_index(receipt.id) else {
            self.coverage.record_rule(Rule::ReceiptOfRemovedMessage);
            return Err(Error::NoSuchMessage(None));
        };
        if self.messages[index].delivery_count != receipt.deliveries {
            self.coverage.record_rule(Rule::ReceiptOfEarlierDelivery);
            return Err(Error::LeaseLost);
        }
        if !self.messages[index].is_leased {
            if self.requires_running_lease(verdict) {
                self.coverage.record_rule(Rule::ReceiptOfEndedLeaseRefused);
                return Err(Error::LeaseEnded);
            }
            self.coverage.record_rule(Rule::ReceiptOfEndedLeaseAccepted);
        }
        Ok(index)
    }

    fn requires_running_lease(&self, verdict: &Verdict) -> bool {
        let settings = &self.settings;
        let has_in_flight_limit = settings.max_in_flight.is_some() || settings.max_in_flight_per_group.is_some();
        match verdict {
            Verdict::ExtendRunning(_) => true,
            // Renewing an ended lease would bypass the group order or an in-flight limit.
            Verdict::Extend(_) | Verdict::Hide(_) => {
                settings.strict_receipts || settings.ordered || has_in_flight_limit
            }
            _ => settings.strict_receipts,
        }
    }

    /// Returns a message to the queue after `delay`, or dead-letters it if it exceeds `max_redeliveries`.
    fn end_lease(&mut self, index: usize, delay: Duration, is_failure: bool) {
        let message = &mut self.messages[index];
        message.is_leased = false;
        message.due_at = self.now + delay;
        if is_failure {
            message.failure_count = (message.failure_count + 1).min(message.delivery_count);
        }
        let attempt_count =
            if self.settings.count_every_delivery { message.delivery_count } else { message.failure_count };
        if self.settings.max_redeliveries.is_some_and(|limit| attempt_count > limit) {
            self.coverage.record_rule(Rule::DeliveryLimit);
            self.dead_letter_message(index, DeathReason::DeliveryLimit);
        }
    }

    fn dead_letter_message(&mut self, index: usize, reason: DeathReason) {
        let message = self.messages.remove(index);
        self.dead_letters.push((message.spec.number, reason));
    }

    pub fn cancel_message(&mut self, id: MessageId) -> Result<()> {
        let index = self.find_index(id).ok_or(Error::NoSuchMessage(None))?;
        if self.messages[index].is_leased {
            self.coverage.record_rule(Rule::CancelRefusedInFlight);
            return Err(Error::InFlight);
        }
        self.coverage.record_rule(Rule::Cancelled);
        self.messages.remove(index);
        Ok(())
    }

    /// Returns the number of removed messages.
    pub fn purge_messages(&mut self, includes_in_flight: bool) -> u64 {
        let rule = if includes_in_flight { Rule::PurgeRemovedInFlight } else { Rule::PurgeKeptInFlight };
        self.coverage.record_rule_if(rule, self.count_messages(MessageState::InFlight) > 0);
        self.dedupe_records.clear();
        self.messages.extract_if(.., |message| includes_in_flight || !message.is_leased).count() as u64
    }
}

/// Maintenance.
impl QueueModel {
    /// Applies the rules that no call triggers, in their order of precedence.
    pub fn run_maintenance(&mut self) {
        self.expire_leases();
        self.expire_messages();
        if self.settings.overflow == Overflow::DropOldest {
            self.drop_oldest_messages();
        }
        let deliverable_groups = self.list_deliverable_groups();
        self.fairness.retain_groups(&deliverable_groups);
    }

    fn expire_leases(&mut self) {
        // Descending, so that a removal does not shift the remaining indexes.
        for index in (0..self.messages.len()).rev() {
            if self.messages[index].is_leased && self.messages[index].due_at <= self.now {
                self.coverage.record_rule(Rule::LeaseExpiry);
                self.end_lease(index, Duration::ZERO, true);
            }
        }
    }

    fn expire_messages(&mut self) {
        for index in (0..self.messages.len()).rev() {
            let message = &self.messages[index];
            let has_elapsed = |lifetime: Duration| message.enqueued_at + lifetime <= self.now;
            let rule = if message.spec.expire_after.is_some_and(has_elapsed) {
                Rule::MessageExpiry
            } else if self.settings.retention.is_some_and(has_elapsed) {
                Rule::Retention
            } else {
                continue;
            };
            if message.is_leased && !self.settings.expire_in_flight {
                self.coverage.record_rule(Rule::ExpiryPostponedInFlight);
                continue;
            }
            self.coverage.record_rule(rule);
            self.coverage.record_rule_if(Rule::ExpiredInFlight, message.is_leased);
            self.coverage.record_rule_if(Rule::ExpiredMessageDeadLettered, self.settings.dead_letter_dropped);
            self.drop_message(index, DeathReason::Expired);
        }
    }

    fn drop_oldest_messages(&mut self) {
        while let Some(limit) = self.find_exceeded_limit(None) {
            // The messages of one push have the same age, so the store's ids break the tie.
            let oldest_index = (0..self.messages.len())
                .filter(|index| self.messages[*index].get_state(self.now) == MessageState::Ready)
                .min_by_key(|index| (self.messages[*index].batch_number, self.messages[*index].id));
            let Some(index) = oldest_index else { break };
            let rule = if limit == Limit::Messages { Rule::DroppedByMaxMessages } else { Rule::DroppedByMaxBytes };
            self.coverage.record_rule(rule);
            self.coverage.record_rule_if(Rule::DroppedMessageDeadLettered, self.settings.dead_letter_dropped);
            self.drop_message(index, DeathReason::Overflow);
        }
    }

    fn drop_message(&mut self, index: usize, reason: DeathReason) {
        if self.settings.dead_letter_dropped {
            self.dead_letter_message(index, reason);
        } else {
            self.messages.remove(index);
        }
    }
}
