//! A channel, and its synchronous methods.

use bytes::{BufMut, BytesMut};
use siding::Headers;

use super::{
    codec::{
        Writer,
        method::{self, BindingChange, DecodedMethod, Method},
        table::decode_table,
    },
    consume::{ChannelConsumers, CloseKind, ConsumeRequest},
    content::DIRECT_REPLY_TO,
    error::{AmqpError, Result},
    names::{generate_name, strip_line_breaks},
    publish::{PublishMode, Publisher},
    session::SessionContext,
};
use crate::service::topology::{
    declaration::QueueDeclaration,
    queue_usage::list_consumer_documents,
    scope::{TopologyScope, parse_exchange},
};

/// The ticket in access.request-ok. Servers ignore tickets since AMQP 0-9-1.
const ACCESS_TICKET: u16 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ChannelId {
    pub number: u16,
    /// Distinguishes the channel from earlier channels with the same number.
    instance: u64,
}

pub struct Channel {
    pub id: ChannelId,
    pub publisher: Publisher,
    pub consumers: ChannelConsumers,
    last_declared_queue: Option<String>,
}

/// The fields of the response to a method.
enum Response {
    /// The method has no response, or has already written it.
    Omitted,
    Empty,
    Flow {
        active: bool,
    },
    AccessTicket,
    ConsumerTag(String),
    MessageCount(u64),
    Queue {
        name: String,
        message_count: u64,
        consumer_count: usize,
    },
}

pub fn saturate_to_u32(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

impl Channel {
    pub fn new(number: u16) -> Self {
        Self {
            id: ChannelId { number, instance: fastrand::u64(..) },
            publisher: Publisher::default(),
            consumers: ChannelConsumers::default(),
            last_declared_queue: None,
        }
    }

    /// An empty `queue_name` refers to the queue that the channel declared last.
    pub fn resolve_queue_name(&self, queue_name: &str) -> Result<String> {
        if !queue_name.is_empty() {
            return Ok(strip_line_breaks(queue_name));
        }
        self.last_declared_queue.clone().ok_or_else(|| AmqpError::not_found("no previously declared queue"))
    }

    /// Executes a method, and writes its response unless the client has set `no-wait`.
    pub async fn handle_method(
        &mut self,
        context: &mut SessionContext,
        decoded: DecodedMethod<'_>,
        output: &mut BytesMut,
    ) -> Result<()> {
        let response = self.execute_method(context, decoded.method, output).await?;
        if decoded.no_wait || matches!(response, Response::Omitted) {
            return Ok(());
        }
        output.put_method(self.id.number, method::get_response_id(decoded.id), |fields| match response {
            Response::Omitted | Response::Empty => {}
            Response::Flow { active } => fields.put_u8(active.into()),
            Response::AccessTicket => fields.put_u16(ACCESS_TICKET),
            Response::ConsumerTag(consumer_tag) => fields.put_short_string(&consumer_tag),
            Response::MessageCount(message_count) => fields.put_u32(saturate_to_u32(message_count)),
            Response::Queue { name, message_count, consumer_count } => {
                fields.put_short_string(&name);
                fields.put_u32(saturate_to_u32(message_count));
                fields.put_u32(consumer_count as u32);
            }
        });
        Ok(())
    }

    async fn execute_method(
        &mut self,
        context: &mut SessionContext,
        method: Method<'_>,
        output: &mut BytesMut,
    ) -> Result<Response> {
        let scope = &context.scope;
        let reads_topology =
            matches!(method, Method::ExchangeDeclare { .. } | Method::QueueDeclare { .. } | Method::ChangeBinding(_));
        if reads_topology && !context.catalog.is_current {
            scope.engine.ensure_catalog_current().await?;
        }
        match method {
            Method::ChannelOpen => return Err(AmqpError::channel_error("second 'channel.open' seen")),
            Method::Flow { active: true } => return Ok(Response::Flow { active: true }),
            Method::Flow { active: false } => return Err(AmqpError::not_implemented("active=false")),
            Method::AccessRequest => return Ok(Response::AccessTicket),
            Method::CancelOk => return Ok(Response::Omitted),
            Method::ExchangeDeclare { name, passive: true, .. } => {
                scope.get_exchange(&strip_line_breaks(name))?;
            }
            Method::ExchangeDeclare { name, exchange_type, durable, auto_delete, internal, arguments, .. } => {
                let exchange =
                    parse_exchange(exchange_type, [durable, auto_delete, internal], &decode_table(arguments)?)?;
                scope.declare_exchange(&strip_line_breaks(name), &exchange).await?;
            }
            Method::ExchangeDelete { name, if_unused } => {
                scope.delete_exchange(&strip_line_breaks(name), if_unused).await?;
            }
            Method::ChangeBinding(change) => self.change_binding(scope, change).await?,
            Method::QueueDeclare { name, passive, durable, exclusive, auto_delete, arguments } => {
                let owner = exclusive.then_some(scope.connection_id);
                let declaration = QueueDeclaration::new(durable, auto_delete, owner, decode_table(arguments)?);
                return self.declare_queue(context, name, (!passive).then_some(declaration)).await;
            }
            Method::QueuePurge { name } => {
                let queue = scope.get_queue(&self.resolve_queue_name(name)?).await?;
                return Ok(Response::MessageCount(queue.purge_messages(false).await?));
            }
            Method::QueueDelete { name, if_unused, if_empty } => {
                let message_count = scope.delete_queue(&self.resolve_queue_name(name)?, if_unused, if_empty).await?;
                return Ok(Response::MessageCount(message_count));
            }
            Method::Qos { prefetch_size: 1.., .. } => return Err(AmqpError::not_implemented("prefetch_size!=0")),
            Method::Qos { prefetch_count, global: true, .. } => {
                self.consumers.set_channel_prefetch(prefetch_count.into())
            }
            Method::Qos { prefetch_count, global: false, .. } => {
                self.consumers.set_consumer_prefetch(prefetch_count.into(), context.parameters.is_py_amqp);
            }
            Method::Consume { queue_name, consumer_tag, no_ack, exclusive, arguments } => {
                let arguments = decode_table(arguments)?;
                let request = ConsumeRequest { queue_name, consumer_tag, no_ack, exclusive, arguments };
                return Ok(Response::ConsumerTag(self.start_consumer(context, request).await?));
            }
            Method::Cancel { consumer_tag } => {
                self.consumers.cancel_consumer(context, consumer_tag);
                context.deregister_cancelled_consumers().await;
                return Ok(Response::ConsumerTag(consumer_tag.to_owned()));
            }
            Method::Get { queue_name, no_ack } => {
                self.get_message(context, queue_name, no_ack, output).await?;
                return Ok(Response::Omitted);
            }
            Method::Recover { requeue: false } => return Err(AmqpError::not_implemented("requeue=false")),
            Method::Recover { requeue: true } => self.consumers.recover_deliveries(&mut context.verdicts),
            Method::ConfirmSelect => self.publisher.select_mode(PublishMode::Confirm)?,
            Method::TxSelect => self.publisher.select_mode(PublishMode::Transaction)?,
            Method::TxCommit | Method::TxRollback if self.publisher.mode != PublishMode::Transaction => {
                return Err(AmqpError::precondition_failed("channel is not transactional"));
            }
            Method::TxCommit => {
                self.commit_publishes(context, output).await?;
                self.consumers.commit_settlements(&mut context.verdicts);
            }
            Method::TxRollback => {
                self.publisher.discard_buffered_messages(context);
                self.consumers.roll_back_settlements();
            }
            _ => {
                return Err(AmqpError::command_invalid(format_args!(
                    "the method is not valid while channel {} is open",
                    self.id.number
                )));
            }
        }
        Ok(Response::Empty)
    }

    async fn change_binding(&self, scope: &TopologyScope, change: BindingChange<'_>) -> Result<()> {
        let is_queue = change.is_queue_destination;
        let source = strip_line_breaks(change.source);
        let destination =
            if is_queue { self.resolve_queue_name(change.destination)? } else { strip_line_breaks(change.destination) };
        // If the queue name and the routing key are both empty, the specification defaults both to the last queue's name.
        let has_default_key = is_queue && change.destination.is_empty() && change.routing_key.is_empty();
        let routing_key = if has_default_key { &destination } else { change.routing_key };
        let arguments = decode_table(change.arguments)?;
        if change.is_unbind {
            scope.remove_binding(&source, &destination, is_queue, routing_key, arguments).await?;
        } else {
            scope.add_binding(&source, &destination, is_queue, routing_key, arguments).await?;
        }
        Ok(())
    }

    /// Handles queue.declare. `declaration` is `None` for a passive one.
    async fn declare_queue(
        &mut self,
        context: &mut SessionContext,
        requested_name: &str,
        declaration: Option<QueueDeclaration>,
    ) -> Result<Response> {
        let scope = &mut context.scope;
        if requested_name.starts_with(DIRECT_REPLY_TO) {
            // As in RabbitMQ, declaring a reply address only checks that its consumer still exists.
            if requested_name != DIRECT_REPLY_TO && scope.engine.get_queue(&scope.app, requested_name).is_none() {
                return Err(scope.build_not_found_error("queue", requested_name).into());
            }
            return Ok(Response::Queue { name: requested_name.to_owned(), message_count: 0, consumer_count: 1 });
        }

        let queue = if let Some(declaration) = declaration {
            let stripped_name = strip_line_breaks(requested_name);
            let is_name_generated = stripped_name.is_empty();
            let name = if is_name_generated { generate_name("amq.gen-") } else { stripped_name };
            let (queue, _is_new) = scope.declare_queue(&name, is_name_generated, declaration, &Headers::new()).await?;
            queue
        } else {
            scope.get_queue(&self.resolve_queue_name(requested_name)?).await?
        };
        context.state.topology.renew_queue(&queue).await?;
        self.last_declared_queue = Some(queue.get_name().to_owned());
        Ok(Response::Queue {
            name: queue.get_name().to_owned(),
            message_count: queue.count_messages().await?.ready,
            consumer_count: list_consumer_documents(&queue).len(),
        })
    }

    /// Discards the channel's buffered publishes, cancels its consumers and releases its unacked messages.
    pub fn release_resources(&mut self, context: &mut SessionContext, close_kind: CloseKind) {
        self.publisher.discard_buffered_messages(context);
        self.consumers.close_consumers(context, close_kind);
    }
}
