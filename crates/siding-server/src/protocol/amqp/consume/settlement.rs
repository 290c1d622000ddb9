//! Settling a channel's deliveries: by ack, nack, reject or recover, in a transaction, and when the channel closes.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use siding::{Timestamp, Verdict};

use super::{
    ChannelConsumers, UnackedDelivery, VerdictBuffer,
    requeue::{RELEASE, build_failure_verdict, build_requeue_verdict},
};
use crate::protocol::amqp::{
    channel::Channel,
    codec::method::Settlement,
    error::{AmqpError, Result},
    publish::PublishMode,
    session::SessionContext,
};

/// How a channel ended, which decides whether its unacked messages count a failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CloseKind {
    /// The client closed it without an error, or the server closed it for a cause of its own.
    Orderly,
    /// The socket was lost, a delivery timed out, or the client caused or reported an error.
    Abnormal,
}

/// A settlement that takes effect at tx.commit.
pub struct UncommittedSettlement {
    delivery_tag: u64,
    delivery: UnackedDelivery,
    settlement: Settlement,
}

impl Channel {
    /// Settles the delivery `delivery_tag`. With `multiple`, it also settles all earlier ones, and tag 0 means all.
    pub fn settle_deliveries(
        &mut self,
        verdicts: &mut VerdictBuffer,
        delivery_tag: u64,
        multiple: bool,
        settlement: Settlement,
    ) -> Result<()> {
        let unacked = &mut self.consumers.unacked;
        let build_error = || AmqpError::precondition_failed(format_args!("unknown delivery tag {delivery_tag}"));
        if !multiple {
            // Acks usually arrive in order, and the first entry is the cheapest to find.
            let delivery = match unacked.first_entry() {
                Some(first) if *first.key() == delivery_tag => first.remove(),
                _ => unacked.remove(&delivery_tag).ok_or_else(build_error)?,
            };
            self.settle_delivery(verdicts, delivery_tag, delivery, settlement);
            return Ok(());
        }

        let later_deliveries = match delivery_tag {
            0 => BTreeMap::new(),
            _ if unacked.contains_key(&delivery_tag) => unacked.split_off(&(delivery_tag + 1)),
            _ => return Err(build_error()),
        };
        for (delivery_tag, delivery) in std::mem::replace(unacked, later_deliveries) {
            self.settle_delivery(verdicts, delivery_tag, delivery, settlement);
        }
        Ok(())
    }

    fn settle_delivery(
        &mut self,
        verdicts: &mut VerdictBuffer,
        delivery_tag: u64,
        delivery: UnackedDelivery,
        settlement: Settlement,
    ) {
        if self.publisher.mode == PublishMode::Transaction {
            self.consumers.transaction.push(UncommittedSettlement { delivery_tag, delivery, settlement });
        } else {
            self.consumers.apply_settlement(verdicts, delivery, settlement);
        }
    }
}

impl ChannelConsumers {
    /// Converts `settlement` to a verdict. [`super::requeue`] explains the rules for requeues.
    fn apply_settlement(&mut self, verdicts: &mut VerdictBuffer, delivery: UnackedDelivery, settlement: Settlement) {
        let consumer = &delivery.consumer;
        if settlement != Settlement::RequeueByReject {
            verdicts.fail_pending_requeues();
        }
        let verdict = match settlement {
            Settlement::Ack => Verdict::Delete,
            Settlement::DeadLetter => Verdict::Reject("its AMQP consumer rejected it".into()),
            _ if consumer.is_basic_get() => build_requeue_verdict(),
            _ if !self.is_consumer_running(consumer) => self.requeue_history.classify_requeue_after_cancel(&delivery),
            // Without a redelivery limit, the classification is not worth a delay.
            Settlement::RequeueByReject if consumer.queue.get_record().settings.max_redeliveries.is_some() => {
                return verdicts.pending_requeues.add_requeue(delivery, Instant::now());
            }
            Settlement::RequeueByReject | Settlement::RequeueByNack => build_requeue_verdict(),
        };
        verdicts.add_verdict(consumer, delivery.receipt, verdict);
    }

    /// Releases all unacked deliveries, and counts no failure.
    pub fn recover_deliveries(&mut self, verdicts: &mut VerdictBuffer) {
        for delivery in std::mem::take(&mut self.unacked).into_values() {
            verdicts.add_verdict(&delivery.consumer, delivery.receipt, RELEASE);
        }
    }

    pub fn commit_settlements(&mut self, verdicts: &mut VerdictBuffer) {
        for UncommittedSettlement { delivery, settlement, .. } in std::mem::take(&mut self.transaction) {
            self.apply_settlement(verdicts, delivery, settlement);
        }
    }

    pub fn roll_back_settlements(&mut self) {
        for UncommittedSettlement { delivery_tag, delivery, .. } in self.transaction.drain(..) {
            self.unacked.insert(delivery_tag, delivery);
        }
    }

    /// Cancels the consumers and releases their messages. After an abnormal close, each consumer's oldest unacked message
    /// counts a failure: the consumer was presumably processing that one, and had not started on the others.
    pub fn close_consumers(&mut self, context: &mut SessionContext, close_kind: CloseKind) {
        // A shutdown can close the connection between a client's requeues and its cancel.
        let is_shutting_down = context.state.shutdown.token.is_cancelled();
        if !is_shutting_down {
            context.verdicts.fail_pending_requeues();
        }
        let consumer_tags: Vec<_> = self.by_tag.keys().cloned().collect();
        for consumer_tag in consumer_tags {
            self.cancel_consumer(context, &consumer_tag);
        }
        self.roll_back_settlements();

        let counts_failure = close_kind == CloseKind::Abnormal && !is_shutting_down;
        let mut failed_consumers = HashSet::new();
        for UnackedDelivery { consumer, receipt } in std::mem::take(&mut self.unacked).into_values() {
            // The key includes the queue, because the consumers of all basic.get calls have the same id.
            let is_failed = counts_failure && failed_consumers.insert((consumer.queue.get_id(), consumer.id));
            let verdict = if is_failed { build_failure_verdict("its AMQP channel closed abnormally") } else { RELEASE };
            context.verdicts.add_verdict(&consumer, receipt, verdict);
        }
    }

    /// Returns the ack timeout that an unacked delivery has exceeded at `now`, if there is one.
    pub fn find_exceeded_ack_timeout(&self, now: Timestamp) -> Option<Duration> {
        self.unacked.values().find_map(|delivery| {
            let ack_timeout = delivery.consumer.ack_timeout?;
            (delivery.receipt.issued_at + ack_timeout <= now).then_some(ack_timeout)
        })
    }
}
