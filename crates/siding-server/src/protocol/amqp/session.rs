//! The state of a connection between connection.open-ok and its close: its channels, and the state that they share.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{BufMut, BytesMut};
use foldhash::HashMap;
use futures_util::StreamExt;
use tokio::sync::mpsc;

use super::{
    AmqpState,
    channel::Channel,
    codec::{
        self, Frame, Reader, Writer,
        method::{self, Method, MethodId},
    },
    consume::{CloseKind, Consumer, REQUEUE_POLL_INTERVAL, VerdictBuffer},
    error::{AmqpError, Result},
    handshake::{ConnectionParameters, GUEST_USER},
    mailbox::{Event, Mailbox},
    publish::{CatalogState, PublishPipeline},
};
use crate::service::topology::scope::TopologyScope;

/// How often a session checks for exceeded ack timeouts, and whether it can be unblocked.
const TICK_INTERVAL: Duration = Duration::from_millis(250);
/// Lower reply codes in a client's close do not indicate an error.
const MIN_ERROR_REPLY_CODE: u16 = 400;

pub struct Session {
    pub context: SessionContext,
    /// By channel number. The value is `None` from the server's channel.close until the client's response.
    pub channels: HashMap<u16, Option<Box<Channel>>>,
    pub events: mpsc::UnboundedReceiver<Event>,
}

/// The state that the channels of a connection share.
pub struct SessionContext {
    pub state: Arc<AmqpState>,
    pub scope: TopologyScope,
    pub parameters: ConnectionParameters,
    pub mailbox: Mailbox,
    pub catalog: CatalogState,
    pub publishes: PublishPipeline,
    pub verdicts: VerdictBuffer,
    /// Consumers that have been cancelled, and are still in the consumer registry.
    pub cancelled_consumers: Vec<Arc<Consumer>>,
    /// Whether any past or present consumer of the connection has an ack timeout.
    pub has_ack_timeouts: bool,
}

pub enum FastPathResult {
    Handled,
    /// The frame was not consumed, and must be passed again when the connection is unblocked.
    Blocked,
    /// The frame must be passed to [`Session::handle_frame`].
    NeedsSlowPath,
}

/// Classifies a client's channel.close or connection.close by its reply code.
pub fn classify_close(frame: &Frame<'_>) -> CloseKind {
    let fields = frame.payload.get(method::ID_BYTES..).unwrap_or_default();
    match Reader(fields).read_u16() {
        Ok(reply_code) if reply_code < MIN_ERROR_REPLY_CODE => CloseKind::Orderly,
        _ => CloseKind::Abnormal,
    }
}

impl Session {
    pub fn new(state: Arc<AmqpState>, scope: TopologyScope, parameters: ConnectionParameters) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let mailbox = Mailbox::new(sender);
        let close_mailbox = mailbox.clone();
        state.connections.register_connection(scope.connection_id, &scope.principal, move |login| {
            let error = AmqpError::connection_forced(format_args!("user '{}' is deleted", login.user));
            close_mailbox.send_event(Event::Close(error));
        });
        let context = SessionContext {
            catalog: CatalogState::new(&scope.engine),
            state,
            scope,
            parameters,
            mailbox,
            publishes: PublishPipeline::default(),
            verdicts: VerdictBuffer::default(),
            cancelled_consumers: Vec::new(),
            has_ack_timeouts: false,
        };
        Self { context, channels: HashMap::default(), events }
    }

    /// Handles publishes and settlements, which do not wait for the engine.
    pub fn try_fast_path(&mut self, frame: &Frame<'_>, output: &mut BytesMut) -> Result<FastPathResult> {
        let context = &mut self.context;
        let Some(Some(channel)) = self.channels.get_mut(&frame.channel_number) else {
            return Ok(FastPathResult::NeedsSlowPath);
        };
        match frame.frame_type {
            codec::HEADER_FRAME => channel.handle_content_header(context, frame.payload, output),
            codec::BODY_FRAME => {
                channel.handle_content_body(context, frame.payload, output)?;
                Ok(FastPathResult::Handled)
            }
            codec::METHOD_FRAME if channel.publisher.is_expecting_content() => Err(AmqpError::unexpected_frame(
                format_args!("expected content on channel {}, but received a method", frame.channel_number),
            )),
            codec::METHOD_FRAME => match frame.get_method_id() {
                method::PUBLISH => {
                    context.verdicts.fail_pending_requeues();
                    channel.handle_publish_method(context, frame, output)
                }
                method::ACK | method::NACK | method::REJECT => {
                    if let Method::Settle { delivery_tag, multiple, settlement } = frame.decode_method()?.method {
                        channel.settle_deliveries(&mut context.verdicts, delivery_tag, multiple, settlement)?;
                    }
                    Ok(FastPathResult::Handled)
                }
                _ => Ok(FastPathResult::NeedsSlowPath),
            },
            _ => Ok(FastPathResult::NeedsSlowPath),
        }
    }

    /// Handles a method or content frame that the fast path has not handled.
    pub async fn handle_frame(&mut self, frame: &Frame<'_>, output: &mut BytesMut) -> Result<()> {
        if frame.get_method_id() != method::CANCEL {
            self.context.verdicts.fail_pending_requeues();
        }
        // A method must observe the effects of the publishes and settlements that preceded it.
        self.flush_pending_commits(output).await;
        match self.channels.get_mut(&frame.channel_number) {
            Some(None) => self.handle_frame_on_closing_channel(frame, output),
            Some(Some(channel)) if frame.frame_type == codec::HEADER_FRAME => {
                // The message is unroutable according to a catalog cache that may be stale.
                self.context.scope.engine.ensure_catalog_current().await?;
                self.context.begin_frame_batch(true);
                let result = channel.handle_content_header(&mut self.context, frame.payload, output)?;
                debug_assert!(matches!(result, FastPathResult::Handled));
                return Ok(());
            }
            None if frame.frame_type != codec::METHOD_FRAME => {
                return Err(AmqpError::channel_error("expected 'channel.open'"));
            }
            _ => self.handle_method(frame, output).await?,
        }
        // The method may have changed the catalog.
        self.context.begin_frame_batch(self.context.catalog.is_current);
        Ok(())
    }

    /// After the server's channel.close, every frame except a close or its response is discarded.
    fn handle_frame_on_closing_channel(&mut self, frame: &Frame<'_>, output: &mut BytesMut) {
        match frame.get_method_id() {
            method::CHANNEL_CLOSE => output.put_method(frame.channel_number, method::CHANNEL_CLOSE_OK, |_| {}),
            method::CHANNEL_CLOSE_OK => {
                self.channels.remove(&frame.channel_number);
            }
            _ => {}
        }
    }

    async fn handle_method(&mut self, frame: &Frame<'_>, output: &mut BytesMut) -> Result<()> {
        let channel_number = frame.channel_number;
        let decoded = frame.decode_method()?;
        let (class_id, method_number) = decoded.id;
        if channel_number == 0 && decoded.method == Method::UpdateSecret {
            output.put_method(0, method::get_response_id(decoded.id), |_| {});
            return Ok(());
        }
        if class_id == codec::CONNECTION_CLASS {
            return Err(AmqpError::command_invalid(format_args!(
                "connection method {method_number} is not valid on channel {channel_number} of an open connection"
            )));
        }
        if channel_number == 0 {
            return Err(AmqpError::channel_error(format_args!(
                "channel 0 accepts only connection methods, but received a method of class {class_id}"
            )));
        }

        let Some(Some(channel)) = self.channels.get_mut(&channel_number) else {
            if decoded.method != Method::ChannelOpen {
                return Err(AmqpError::channel_error("expected 'channel.open'"));
            }
            return self.open_channel(channel_number, output);
        };
        if decoded.method != Method::ChannelClose {
            return channel.handle_method(&mut self.context, decoded, output).await;
        }
        channel.release_resources(&mut self.context, classify_close(frame));
        self.channels.remove(&channel_number);
        self.flush_pending_commits(output).await;
        output.put_method(channel_number, method::CHANNEL_CLOSE_OK, |_| {});
        Ok(())
    }

    fn open_channel(&mut self, channel_number: u16, output: &mut BytesMut) -> Result<()> {
        let channel_count = self.channels.len();
        if channel_count >= self.context.parameters.channel_max {
            return Err(AmqpError::not_allowed(format_args!(
                "number of channels opened ({channel_count}) has reached the negotiated channel_max"
            )));
        }
        self.channels.insert(channel_number, Some(Box::new(Channel::new(channel_number))));
        // The only field is a reserved, empty long string.
        output.put_method(channel_number, method::get_response_id(method::CHANNEL_OPEN), |fields| fields.put_u32(0));
        Ok(())
    }

    /// Sends channel.close, unless the channel is already closing or closed.
    pub fn close_channel_with_error(
        &mut self,
        channel_number: u16,
        error: &AmqpError,
        failed_method_id: MethodId,
        close_kind: CloseKind,
        output: &mut BytesMut,
    ) {
        if let Some(mut channel) = self.channels.get_mut(&channel_number).and_then(Option::take) {
            tracing::debug!(%error, channel_number, "closing an AMQP channel");
            channel.release_resources(&mut self.context, close_kind);
            output.put_close(channel_number, error, failed_method_id);
        }
    }

    /// Starts the commits of the buffered publishes and verdicts.
    pub fn submit_batches(&mut self) {
        self.context.publishes.submit_batch(&self.context.scope.engine);
        let has_released_credit = self.context.verdicts.submit_batches();
        if has_released_credit {
            // The consumers of other queues may be waiting for the credit of their channel.
            for channel in self.channels.values().flatten().filter(|channel| channel.consumers.has_channel_prefetch()) {
                channel.consumers.wake_dispatchers();
            }
        }
    }

    /// Waits until all publishes, verdicts and consumer cancellations so far are committed, and reports the publishes.
    pub async fn flush_pending_commits(&mut self, output: &mut BytesMut) {
        self.submit_batches();
        while let Some(batch) = self.context.publishes.commits.next().await {
            self.report_publish_results(batch, output);
        }
        // A failed publish can close its channel, which adds verdicts.
        self.submit_batches();
        self.context.verdicts.wait_for_commits().await;
        self.context.deregister_cancelled_consumers().await;
    }

    /// Applies the ack and requeue timeouts, and unblocks the connection if the store is no longer at a limit.
    pub fn handle_tick(&mut self, output: &mut BytesMut) {
        let now = self.context.scope.engine.now();
        let exceeded_timeouts: Vec<_> = self
            .channels
            .values()
            .flatten()
            .filter_map(|channel| Some((channel.id.number, channel.consumers.find_exceeded_ack_timeout(now)?)))
            .collect();
        for (channel_number, timeout) in exceeded_timeouts {
            let error = AmqpError::precondition_failed(format_args!(
                "delivery acknowledgement timed out. Timeout value used: {} ms",
                timeout.as_millis()
            ));
            self.close_channel_with_error(channel_number, &error, method::NONE, CloseKind::Abnormal, output);
        }

        let context = &mut self.context;
        if context.verdicts.pending_requeues.has_timed_out(Instant::now()) {
            context.verdicts.fail_pending_requeues();
        }
        context.publishes.flow_control.try_unblock(&context.scope.engine, context.parameters, output);
        self.submit_batches();
    }

    /// Returns `None` if nothing currently depends on [`handle_tick`](Self::handle_tick).
    pub fn get_tick_interval(&self) -> Option<Duration> {
        if !self.context.verdicts.pending_requeues.is_empty() {
            return Some(REQUEUE_POLL_INTERVAL);
        }
        let needs_tick = self.context.publishes.flow_control.is_blocked() || self.context.has_ack_timeouts;
        needs_tick.then_some(TICK_INTERVAL)
    }

    /// Releases the connection's messages, deregisters it and its consumers, and deletes its exclusive queues.
    pub async fn release_resources(mut self, close_kind: CloseKind) {
        // Dropping an event releases the deliveries in it.
        self.events.close();
        while self.events.try_recv().is_ok() {}
        for mut channel in std::mem::take(&mut self.channels).into_values().flatten() {
            channel.release_resources(&mut self.context, close_kind);
        }
        // No channel is open, so there is no output.
        self.flush_pending_commits(&mut BytesMut::new()).await;
        self.context.state.connections.deregister_connection(self.context.scope.connection_id);
        self.context.scope.delete_exclusive_queues().await;
    }
}

impl SessionContext {
    pub fn get_user(&self) -> &str {
        self.scope.principal.get_user().unwrap_or(GUEST_USER)
    }

    /// Invalidates what has been cached about the catalog and the store's limits.
    pub fn begin_frame_batch(&mut self, is_catalog_current: bool) {
        self.catalog.update_revision(is_catalog_current);
        self.publishes.flow_control.invalidate_store_check();
    }

    pub async fn deregister_cancelled_consumers(&mut self) {
        // All removals are queued before the first is awaited, so that those of one queue share a catalog edit.
        let removals: Vec<_> = self
            .cancelled_consumers
            .drain(..)
            .map(|consumer| self.state.consumers.deregister_consumer(&consumer.queue, consumer.id))
            .collect();
        for removal in removals {
            removal.await;
        }
    }
}
