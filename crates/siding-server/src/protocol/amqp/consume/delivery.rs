//! Writing messages to a client, as basic.deliver or as the response to basic.get.

use std::{sync::Arc, time::Duration};

use bytes::{BufMut, BytesMut};
use siding::{DeadLetterTarget, Verdict};
use siding_core::{LeaseKind, engine::Reserve};

use super::{
    UnackedDelivery, VerdictBuffer,
    consumer::Consumer,
    dispatch::{Delivery, DeliveryBatch},
};
use crate::protocol::amqp::{
    channel::{Channel, saturate_to_u32},
    codec::{self, Writer, method},
    content,
    error::{AmqpError, Result},
    handshake::FRAME_MAX,
    session::{Session, SessionContext},
};

/// How long a message is hidden after its properties did not fit a consumer's `frame_max`.
const OVERSIZED_RETRY_DELAY: Duration = Duration::from_secs(5);
/// The maximum number of oversized messages that one basic.get skips before it returns basic.get-empty.
const MAX_GET_ATTEMPTS: usize = 1000;

#[derive(Clone, Copy)]
enum DeliveryMethod {
    Deliver,
    GetOk { ready_count: u64 },
}

impl Session {
    /// Writes the deliveries of `batch`, or releases them if their consumer has been cancelled since they were sent.
    pub fn handle_delivery_batch(&mut self, mut batch: DeliveryBatch, output: &mut BytesMut) {
        let mut must_wake_dispatchers = self.context.mailbox.subtract_backlog_bytes(batch.byte_count);
        if let Some(Some(channel)) = self.channels.get_mut(&batch.consumer.channel_number)
            && channel.consumers.is_consumer_running(&batch.consumer)
        {
            for delivery in &std::mem::take(&mut batch.deliveries) {
                let verdicts = &mut self.context.verdicts;
                channel.try_write_delivery(verdicts, &batch.consumer, delivery, DeliveryMethod::Deliver, output);
            }
        } else {
            // This releases channel credit, which the consumers of other queues may be waiting for.
            drop(batch);
            must_wake_dispatchers = true;
        }
        if must_wake_dispatchers {
            for channel in self.channels.values().flatten() {
                channel.consumers.wake_dispatchers();
            }
        }
    }
}

impl Channel {
    /// Handles basic.get, and writes its response.
    pub async fn get_message(
        &mut self,
        context: &mut SessionContext,
        queue_name: &str,
        no_ack: bool,
        output: &mut BytesMut,
    ) -> Result<()> {
        let queue = context.scope.get_queue(&self.resolve_queue_name(queue_name)?).await?;
        let consumer = Arc::new(Consumer::new(context, self.id.number, &queue, no_ack));
        if consumer.queue_options.is_some_and(|options| options.is_quorum && options.is_single_active) {
            return Err(AmqpError::resource_locked(format_args!(
                "queue '{}' has a single active consumer",
                queue.get_name()
            )));
        }
        context.has_ack_timeouts |= consumer.ack_timeout.is_some();
        context.state.topology.renew_queue(&queue).await?;

        let reserve = Reserve { wait_timeout: Duration::ZERO, ..Reserve::with_process_lease(1, LeaseKind::Relay) };
        for _ in 0..MAX_GET_ATTEMPTS {
            let Some(delivery) = queue.reserve_messages(reserve).await?.into_deliveries().next() else { break };
            // The count is advisory, and returning an error here would leak the lease.
            let ready_count = queue.count_messages().await.map_or(0, |counts| counts.ready);
            let get_ok = DeliveryMethod::GetOk { ready_count };
            if self.try_write_delivery(&mut context.verdicts, &consumer, &delivery, get_ok, output) {
                return Ok(());
            }
        }
        output.put_method(self.id.number, method::GET_EMPTY, |fields| fields.put_short_string(""));
        Ok(())
    }

    /// Returns false, and writes nothing, if the message's properties exceed the consumer's `frame_max`.
    fn try_write_delivery(
        &mut self,
        verdicts: &mut VerdictBuffer,
        consumer: &Arc<Consumer>,
        delivery: &Delivery,
        delivery_method: DeliveryMethod,
        output: &mut BytesMut,
    ) -> bool {
        let (receipt, message) = delivery;
        let includes_delivery_count = consumer.queue_options.as_ref().is_none_or(|options| options.is_quorum);
        let properties = content::encode_delivery_properties(message, includes_delivery_count);
        let frame_size = codec::get_header_frame_size(&properties);
        if frame_size > consumer.frame_max {
            skip_oversized_message(verdicts, consumer, delivery, frame_size);
            return false;
        }

        self.consumers.last_delivery_tag += 1;
        let delivery_tag = self.consumers.last_delivery_tag;
        let (exchange, routing_key) =
            content::get_exchange_and_routing_key(message.get_meta().route.as_ref(), consumer.queue.get_name());
        let put_common_fields = |fields: &mut BytesMut| {
            let is_redelivered = receipt.deliveries > 1;
            fields.put_u64(delivery_tag);
            fields.put_u8(is_redelivered.into());
            fields.put_short_string(exchange);
            fields.put_short_string(routing_key);
        };
        match delivery_method {
            DeliveryMethod::Deliver => output.put_method(self.id.number, method::DELIVER, |fields| {
                fields.put_short_string(&consumer.tag);
                put_common_fields(fields);
            }),
            DeliveryMethod::GetOk { ready_count } => output.put_method(self.id.number, method::GET_OK, |fields| {
                put_common_fields(fields);
                fields.put_u32(saturate_to_u32(ready_count));
            }),
        }
        output.put_content(self.id.number, &properties, message.body(), consumer.frame_max);

        if consumer.no_ack {
            verdicts.add_verdict(consumer, *receipt, Verdict::Delete);
        } else {
            self.consumers
                .unacked
                .insert(delivery_tag, UnackedDelivery { consumer: consumer.clone(), receipt: *receipt });
        }
        true
    }
}

/// Handles a message that `consumer` cannot receive, without blocking the messages behind it.
///
/// Another consumer on this node gets it if possible. It is dead-lettered only if no AMQP client could receive it.
/// Otherwise it is hidden for [`OVERSIZED_RETRY_DELAY`], so that the same consumer does not reserve it in a busy loop.
#[cold]
fn skip_oversized_message(
    verdicts: &mut VerdictBuffer,
    consumer: &Arc<Consumer>,
    delivery: &Delivery,
    frame_size: usize,
) {
    let is_single_active = consumer.queue_options.is_some_and(|options| options.is_single_active);
    if !is_single_active && consumer.dispatcher.try_redirect_delivery(delivery, frame_size) {
        return verdicts.release_credit(consumer);
    }

    let (receipt, message) = delivery;
    let queue = &consumer.queue;
    let error = format!(
        "its AMQP properties and headers need a frame of {frame_size} bytes, and the consumer's frame_max is {}",
        consumer.frame_max
    );
    if message.delivery_state.last_error.as_deref() != Some(&*error) {
        tracing::warn!(app = queue.get_app(), queue = queue.get_name(), id = %message.id, error, "cannot deliver a message");
    }
    // A dead-letter exchange could drop the message, and moving a dead letter again could form a cycle.
    let has_dead_letter_queue = matches!(queue.get_record().settings.dead_letters, DeadLetterTarget::Queue { .. });
    if frame_size > FRAME_MAX && has_dead_letter_queue && message.death().is_none() {
        verdicts.add_verdict(consumer, *receipt, Verdict::Reject(error.into()));
    } else {
        queue.postpone_delivery(*receipt, OVERSIZED_RETRY_DELAY, &error);
        verdicts.release_credit(consumer);
    }
}
