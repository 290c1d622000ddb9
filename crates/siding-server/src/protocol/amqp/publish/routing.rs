//! Routing a publish to its target queues, and returning an unroutable mandatory message.

use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use siding::{Content, Message, Meta};
use siding_core::engine::Engine;
use tokio::sync::watch;

use crate::{
    error::ErrorKind,
    protocol::amqp::{
        codec::{
            self, Reader, Writer,
            method::{self, Method},
        },
        content::{self, DIRECT_REPLY_TO, PublishMetadata},
        error::{AmqpError, Result},
        session::SessionContext,
    },
    service::topology::routing::{RouteTarget, RoutingProperties},
};

const NO_ROUTE_REPLY_CODE: u16 = 312;

/// The state of the catalog cache at the start of the current batch of frames.
pub struct CatalogState {
    revisions: watch::Receiver<u64>,
    revision: u64,
    /// False if the cache could not be made current, as during a store outage.
    pub is_current: bool,
}

impl CatalogState {
    pub fn new(engine: &Engine) -> Self {
        Self { revisions: engine.subscribe_to_catalog(), revision: 0, is_current: false }
    }

    pub fn update_revision(&mut self, is_current: bool) {
        self.revision = *self.revisions.borrow();
        self.is_current = is_current;
    }
}

/// The metadata and targets of a publish. Consecutive publishes with the same method and properties share one.
pub struct PublishRoute {
    meta: Arc<Meta>,
    pub targets: Vec<RouteTarget>,
    /// Whether the message is mandatory and unroutable.
    must_return: bool,
    catalog_revision: u64,
}

impl PublishRoute {
    /// Whether the route can be reused. An empty route from a cache that may be stale could lose a message.
    pub fn is_valid(&self, catalog: &CatalogState) -> bool {
        self.catalog_revision == catalog.revision && (catalog.is_current || !self.targets.is_empty())
    }

    pub fn build_message(&self, target: &RouteTarget, body: Bytes) -> Message {
        let mut message = Message::from(Content { body, meta: Some(self.meta.clone()) });
        message.priority = target.priority;
        message.transient = target.transient;
        message.expire = target.expire;
        message.deliver = target.deliver;
        message
    }

    /// Writes basic.return if the message is mandatory and unroutable.
    pub fn write_return_if_unroutable(
        &self,
        channel_number: u16,
        body: &[u8],
        frame_max: usize,
        output: &mut BytesMut,
    ) {
        if !self.must_return {
            return;
        }
        let (exchange, routing_key) = content::get_exchange_and_routing_key(self.meta.route.as_ref(), "");
        output.put_method(channel_number, method::RETURN, |fields| {
            fields.put_u16(NO_ROUTE_REPLY_CODE);
            fields.put_short_string("NO_ROUTE");
            fields.put_short_string(exchange);
            fields.put_short_string(routing_key);
        });
        let properties = content::get_published_properties(&self.meta).unwrap_or_default();
        output.put_content(channel_number, properties, body, frame_max);
    }
}

/// Routes a publish, given the encoded fields of its basic.publish and its encoded properties. Returns `None` if it is
/// unroutable according to a catalog cache that may be stale.
pub fn route_publish(
    context: &SessionContext,
    method_fields: &[u8],
    properties: &[u8],
    reply_address: Option<&str>,
) -> Result<Option<PublishRoute>> {
    let decoded = method::decode_method(method::PUBLISH, Reader(method_fields))?;
    let Method::Publish { exchange, routing_key, mandatory, immediate: false } = decoded.method else {
        return Err(AmqpError::not_implemented("immediate=true"));
    };
    match context.scope.check_publish_exchange(exchange) {
        Err(error) if error.kind == ErrorKind::NotFound && !context.catalog.is_current => return Ok(None),
        result => result?,
    }

    let metadata =
        PublishMetadata::parse_publish(exchange, routing_key, properties, context.get_user(), reply_address)?;
    let routing_properties = RoutingProperties {
        keys: &metadata.routing_keys,
        headers: metadata.get_headers(),
        priority: metadata.priority,
        is_persistent: metadata.is_persistent,
        expiration: metadata.expiration,
    };
    let targets = context.scope.route_message(exchange, &routing_properties)?;
    if targets.is_empty() && !context.catalog.is_current {
        return Ok(None);
    }

    let is_direct_reply = exchange.is_empty() && routing_key.starts_with(DIRECT_REPLY_TO);
    let must_return = mandatory && targets.is_empty() && !is_direct_reply;
    let meta = metadata.into_meta()?;
    if must_return {
        check_return_size(&meta, context.parameters.frame_max)?;
    }
    Ok(Some(PublishRoute { meta, targets, must_return, catalog_revision: context.catalog.revision }))
}

/// The properties can be larger than those that were sent, because a direct reply-to address replaces a shorter name.
fn check_return_size(meta: &Meta, frame_max: usize) -> Result<()> {
    let frame_size = codec::get_header_frame_size(content::get_published_properties(meta).unwrap_or_default());
    if frame_size > frame_max {
        return Err(AmqpError::precondition_failed(format_args!(
            "the message is unroutable, and its basic.return needs a frame of {frame_size} bytes, but frame_max is {frame_max}"
        )));
    }
    Ok(())
}
