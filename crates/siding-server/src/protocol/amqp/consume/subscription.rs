//! Starting and cancelling a channel's consumers, and setting their prefetch limits.

use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use siding::Headers;
use siding_core::engine::QueueHandle;

use super::{ChannelConsumers, arguments::ConsumeArguments, consumer::Consumer};
use crate::{
    protocol::amqp::{
        channel::Channel,
        codec::{Writer, method},
        content::DIRECT_REPLY_TO,
        error::{AmqpError, Result},
        names::generate_name,
        session::{Session, SessionContext},
    },
    service::{consumer_registry::ConsumerView, topology::declaration::QueueDeclaration},
};

/// The prefetch limit that a quorum queue applies to a consumer without one, as in RabbitMQ.
const DEFAULT_QUORUM_PREFETCH: u32 = 2000;

/// The fields of basic.consume.
pub struct ConsumeRequest<'a> {
    pub queue_name: &'a str,
    pub consumer_tag: &'a str,
    pub no_ack: bool,
    pub exclusive: bool,
    pub arguments: Headers,
}

impl ChannelConsumers {
    /// Makes the dispatchers of the channel's consumers check their credit again.
    pub fn wake_dispatchers(&self) {
        for consumer in self.by_tag.values() {
            consumer.dispatcher.notify_credit_available();
        }
    }

    pub fn has_channel_prefetch(&self) -> bool {
        self.channel_credit.get_limit() > 0
    }

    pub fn set_channel_prefetch(&mut self, prefetch_count: u32) {
        self.channel_credit.set_limit(prefetch_count);
        self.wake_dispatchers();
    }

    /// As in RabbitMQ, this removes the channel's limit, whereas setting the channel's limit keeps the consumers' limits.
    pub fn set_consumer_prefetch(&mut self, prefetch_count: u32, applies_to_running_consumers: bool) {
        self.consumer_prefetch = prefetch_count;
        if applies_to_running_consumers {
            for consumer in self.by_tag.values() {
                consumer.credit.set_limit(prefetch_count);
            }
        }
        self.set_channel_prefetch(0);
    }

    /// Returns the name of the channel's direct reply-to queue, if it consumes one.
    pub fn get_reply_address(&self) -> Option<&str> {
        self.by_tag.values().map(|consumer| consumer.queue.get_name()).find(|name| name.starts_with(DIRECT_REPLY_TO))
    }

    /// Compares ids, because a tag can be reused after a cancel.
    pub(super) fn is_consumer_running(&self, consumer: &Consumer) -> bool {
        self.by_tag.get(&consumer.tag).is_some_and(|running| running.id == consumer.id)
    }

    /// Stops deliveries to a consumer. The deliveries that it has received stay unacked.
    pub fn cancel_consumer(&mut self, context: &mut SessionContext, consumer_tag: &str) {
        if let Some(consumer) = self.by_tag.remove(consumer_tag) {
            context.state.dispatchers.detach_consumer(&consumer);
            context.verdicts.settle_requeues_at_cancel(consumer.id);
            context.cancelled_consumers.push(consumer);
        }
    }
}

impl Channel {
    /// Handles basic.consume, and returns the consumer tag.
    pub async fn start_consumer(
        &mut self,
        context: &mut SessionContext,
        request: ConsumeRequest<'_>,
    ) -> Result<String> {
        let tag = match request.consumer_tag {
            "" => generate_name("amq.ctag-"),
            tag => tag.to_owned(),
        };
        if self.consumers.by_tag.contains_key(&tag) {
            return Err(AmqpError::not_allowed(format_args!("attempt to reuse consumer tag '{tag}'")));
        }
        let ConsumeArguments { priority, ack_timeout } = ConsumeArguments::from_table(&request.arguments)?;
        let queue = match request.queue_name {
            DIRECT_REPLY_TO => self.declare_reply_queue(context, request.no_ack).await?,
            queue_name => context.scope.get_queue(&self.resolve_queue_name(queue_name)?).await?,
        };

        let defaults = Consumer::new(context, self.id.number, &queue, request.no_ack);
        let options = defaults.queue_options.unwrap_or_default();
        if options.is_quorum && self.consumers.has_channel_prefetch() {
            return Err(AmqpError::not_implemented(format_args!(
                "queue '{}' does not support global qos",
                queue.get_name()
            )));
        }
        // As in RabbitMQ, a quorum queue ignores `exclusive`.
        let exclusive = request.exclusive && !options.is_quorum;
        if exclusive && options.is_single_active {
            return Err(AmqpError::access_refused(format_args!(
                "queue '{}' has a single active consumer, so a consumer cannot be exclusive",
                queue.get_name()
            )));
        }
        let prefetch = match self.consumers.consumer_prefetch {
            0 if options.is_quorum => DEFAULT_QUORUM_PREFETCH,
            prefetch => prefetch,
        };

        let id = fastrand::u64(1..);
        let user = context.get_user().to_owned();
        let view = ConsumerView { tag: tag.clone(), user, prefetch, unacked: 0, exclusive, priority };
        context.state.consumers.register_consumer(&queue, id, view).await?;

        let consumer = Consumer {
            id,
            tag: tag.clone(),
            priority,
            ack_timeout: ack_timeout.or(defaults.ack_timeout),
            channel_credit: (!request.no_ack).then(|| self.consumers.channel_credit.clone()),
            ..defaults
        };
        consumer.credit.set_limit(prefetch);
        context.has_ack_timeouts |= consumer.ack_timeout.is_some();
        let consumer = context.state.dispatchers.attach_consumer(&context.state.shutdown, consumer);

        let weak_consumer = Arc::downgrade(&consumer);
        let get_unacked_count =
            move || weak_consumer.upgrade().map_or(0, |consumer| consumer.credit.get_unacked_count());
        context.state.consumers.set_unacked_counter(&queue, id, get_unacked_count);
        self.consumers.by_tag.insert(tag.clone(), consumer);
        Ok(tag)
    }

    /// Direct replies use an exclusive auto-delete queue, so that they cross nodes like any other message.
    async fn declare_reply_queue(&self, context: &mut SessionContext, no_ack: bool) -> Result<QueueHandle> {
        if !no_ack {
            return Err(AmqpError::precondition_failed("reply consumer cannot acknowledge"));
        }
        if self.consumers.get_reply_address().is_some() {
            return Err(AmqpError::precondition_failed("reply consumer already set"));
        }
        let declaration = QueueDeclaration::new(false, true, Some(context.scope.connection_id), Headers::new());
        let queue_name = generate_name(&format!("{DIRECT_REPLY_TO}."));
        let (queue, _is_new) = context.scope.declare_queue(&queue_name, true, declaration, &Headers::new()).await?;
        Ok(queue)
    }
}

impl Session {
    /// Cancels `consumer` on the server's initiative, and notifies the client if it supports that.
    pub fn handle_server_cancel(&mut self, consumer: &Consumer, output: &mut BytesMut) {
        let Some(Some(channel)) = self.channels.get_mut(&consumer.channel_number) else { return };
        if !channel.consumers.is_consumer_running(consumer) {
            return;
        }
        channel.consumers.cancel_consumer(&mut self.context, &consumer.tag);
        if self.context.parameters.supports_cancel_notification {
            output.put_method(consumer.channel_number, method::CANCEL, |fields| {
                let no_wait = true;
                fields.put_short_string(&consumer.tag);
                fields.put_u8(no_wait.into());
            });
        }
    }
}
