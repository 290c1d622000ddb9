//! Assembling a message from its method, header and body frames, and buffering the messages of a transaction.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use siding::limits::DEFAULT_MAX_MESSAGE_BYTES;

use super::{
    flow_control::MESSAGE_OVERHEAD_BYTES,
    routing::{PublishRoute, route_publish},
};
use crate::protocol::amqp::{
    channel::Channel,
    codec::{BASIC_CLASS, Frame, Reader, method},
    error::{AmqpError, Result},
    session::{FastPathResult, SessionContext},
};

/// The largest allocation for a body whose size has been declared but whose bytes have not arrived.
const MAX_PREALLOCATION_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum PublishMode {
    #[default]
    Unconfirmed,
    Confirm,
    Transaction,
}

#[derive(Default)]
enum ExpectedFrame {
    #[default]
    Method,
    Header,
    Body {
        body_size: usize,
        body: Vec<u8>,
    },
}

struct UncommittedPublish {
    route: Arc<PublishRoute>,
    body: Bytes,
}

/// The publishing state of a channel.
#[derive(Default)]
pub struct Publisher {
    pub mode: PublishMode,
    expected_frame: ExpectedFrame,
    last_sequence_number: u64,
    /// The encoded fields of the latest basic.publish. With `properties`, they are the cache key of `route`.
    method_fields: Vec<u8>,
    properties: Vec<u8>,
    route: Option<Arc<PublishRoute>>,
    transaction: Vec<UncommittedPublish>,
}

impl Publisher {
    pub fn is_expecting_content(&self) -> bool {
        !matches!(self.expected_frame, ExpectedFrame::Method)
    }

    pub fn select_mode(&mut self, mode: PublishMode) -> Result<()> {
        if self.mode != PublishMode::Unconfirmed && self.mode != mode {
            return Err(AmqpError::precondition_failed("cannot switch between confirm and tx modes"));
        }
        self.mode = mode;
        Ok(())
    }

    /// Discards the open transaction and any incomplete message.
    pub fn discard_buffered_messages(&mut self, context: &mut SessionContext) {
        self.take_transaction(context);
        if let ExpectedFrame::Body { body_size, .. } = std::mem::take(&mut self.expected_frame) {
            context.publishes.flow_control.subtract_buffered_bytes(body_size);
        }
    }

    fn take_transaction(&mut self, context: &mut SessionContext) -> Vec<UncommittedPublish> {
        let byte_count = self.transaction.iter().map(|publish| publish.body.len() + MESSAGE_OVERHEAD_BYTES).sum();
        context.publishes.flow_control.subtract_buffered_bytes(byte_count);
        std::mem::take(&mut self.transaction)
    }
}

impl Channel {
    pub fn handle_publish_method(
        &mut self,
        context: &mut SessionContext,
        frame: &Frame<'_>,
        output: &mut BytesMut,
    ) -> Result<FastPathResult> {
        let publisher = &mut self.publisher;
        if publisher.mode == PublishMode::Unconfirmed
            && context.publishes.flow_control.try_block(&context.scope.engine, context.parameters, output)
        {
            return Ok(FastPathResult::Blocked);
        }
        let method_fields = &frame.payload[method::ID_BYTES..];
        if publisher.method_fields != method_fields {
            // Decoding here reports a malformed method at its own frame. Routing decodes it again.
            method::decode_method(method::PUBLISH, Reader(method_fields))?;
            method_fields.clone_into(&mut publisher.method_fields);
            publisher.route = None;
        }
        publisher.expected_frame = ExpectedFrame::Header;
        Ok(FastPathResult::Handled)
    }

    /// Routes the message. Returns `NeedsSlowPath`, and changes nothing, if that requires a current catalog cache.
    pub fn handle_content_header(
        &mut self,
        context: &mut SessionContext,
        payload: &[u8],
        output: &mut BytesMut,
    ) -> Result<FastPathResult> {
        let publisher = &mut self.publisher;
        let mut reader = Reader(payload);
        let class_id = reader.read_u16()?;
        let _weight = reader.read_u16()?;
        let body_size = reader.read_u64()?;
        let properties = reader.0;
        if !matches!(publisher.expected_frame, ExpectedFrame::Header) || class_id != BASIC_CLASS {
            return Err(AmqpError::unexpected_frame(format_args!(
                "a content header of class {class_id} does not follow a basic.publish"
            )));
        }
        if body_size > DEFAULT_MAX_MESSAGE_BYTES {
            return Err(AmqpError::precondition_failed(format_args!(
                "message size {body_size} is larger than the max size {DEFAULT_MAX_MESSAGE_BYTES}"
            )));
        }

        let has_valid_route = publisher.route.as_ref().is_some_and(|route| route.is_valid(&context.catalog));
        if !has_valid_route || publisher.properties != properties {
            let reply_address = self.consumers.get_reply_address();
            let Some(route) = route_publish(context, &publisher.method_fields, properties, reply_address)? else {
                return Ok(FastPathResult::NeedsSlowPath);
            };
            properties.clone_into(&mut publisher.properties);
            publisher.route = Some(Arc::new(route));
        }

        let body_size = body_size as usize;
        let body = Vec::with_capacity(body_size.min(MAX_PREALLOCATION_BYTES));
        publisher.expected_frame = ExpectedFrame::Body { body_size, body };
        context.publishes.flow_control.add_buffered_bytes(body_size)?;
        if body_size == 0 {
            // An empty message has no body frame.
            self.handle_content_body(context, &[], output)?;
        }
        Ok(FastPathResult::Handled)
    }

    /// Copies `payload`, because a slice of the input buffer would keep that whole buffer allocated.
    pub fn handle_content_body(
        &mut self,
        context: &mut SessionContext,
        payload: &[u8],
        output: &mut BytesMut,
    ) -> Result<()> {
        let publisher = &mut self.publisher;
        let ExpectedFrame::Body { body_size, body } = &mut publisher.expected_frame else {
            return Err(AmqpError::unexpected_frame("a content body does not follow a content header"));
        };
        body.extend_from_slice(payload);
        if body.len() < *body_size {
            return Ok(());
        }
        if body.len() > *body_size {
            return Err(AmqpError::frame_error(format_args!(
                "the body has {} bytes, but its content header declared {body_size}",
                body.len()
            )));
        }

        let body = Bytes::from(std::mem::take(body).into_boxed_slice());
        let route = publisher.route.as_ref().expect("the content header has set the route");
        publisher.expected_frame = ExpectedFrame::Method;
        let sequence_number = match publisher.mode {
            PublishMode::Transaction => {
                publisher.transaction.push(UncommittedPublish { route: route.clone(), body });
                return context.publishes.flow_control.add_buffered_bytes(MESSAGE_OVERHEAD_BYTES);
            }
            PublishMode::Confirm => {
                publisher.last_sequence_number += 1;
                Some(publisher.last_sequence_number)
            }
            PublishMode::Unconfirmed => None,
        };
        context.publishes.flow_control.subtract_buffered_bytes(body.len());
        route.write_return_if_unroutable(self.id.number, &body, context.parameters.frame_max, output);
        context.publishes.add_publish(self.id, sequence_number, route, body);
        Ok(())
    }

    /// Commits the publishes of the open transaction. The connection must have no other uncommitted publishes.
    pub async fn commit_publishes(&mut self, context: &mut SessionContext, output: &mut BytesMut) -> Result<()> {
        debug_assert!(context.publishes.is_empty());
        for UncommittedPublish { route, body } in self.publisher.take_transaction(context) {
            route.write_return_if_unroutable(self.id.number, &body, context.parameters.frame_max, output);
            context.publishes.add_publish(self.id, None, &route, body);
        }
        let batch = context.publishes.start_commit(&context.scope.engine).await;
        context.publishes.flow_control.subtract_uncommitted_bytes(batch.byte_count);

        let mut result = Ok(());
        batch.process_results(|publish| {
            if let Some(failure) = publish.failure {
                result = Err(AmqpError::precondition_failed(format_args!("partial tx completion: {}", failure.error)));
            }
        });
        result
    }
}
