//! The state machine of one connection. Bytes and events are its input, and bytes are its output.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use bytes::{Buf, BufMut, BytesMut};
use futures_util::StreamExt;

use super::{
    AmqpState,
    codec::{
        self, Frame, Writer,
        method::{self, MethodId},
    },
    consume::CloseKind,
    error::{AmqpError, Result},
    handshake::{self, FRAME_MAX, Handshake, HandshakeProgress},
    mailbox::Event,
    session::{FastPathResult, Session, classify_close},
};

/// Deliveries are taken from the mailbox only while the output buffer is smaller than this.
const MAX_DELIVERY_OUTPUT_BYTES: usize = 256 << 10;
/// Input is processed only while the output buffer is smaller than this, which stops a client that never reads.
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// The protocol header that older clients send for AMQP 0-9.
const LEGACY_PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

enum Phase {
    AwaitingProtocolHeader,
    Handshake(Handshake),
    Open(Box<Session>),
    /// The server has sent connection.close, and discards every frame except the response.
    Closing,
    Ended,
}

/// A session that has been closed, and still has leases, consumers and exclusive queues.
struct ClosedSession {
    session: Box<Session>,
    close_kind: CloseKind,
}

/// An AMQP connection, without its socket and timers.
///
/// # Calling order
///
/// After [`new`](Self::new), the owner repeats these steps until [`is_ended`](Self::is_ended):
///
/// 1. [`poll_events`](Self::poll_events) processes deliveries and finished commits, and registers the task's waker.
/// 2. The owner writes [`output`](Self::output) to the socket, and removes the written bytes. Any method can append to it.
/// 3. [`handle_input`](Self::handle_input) consumes bytes from the socket. It leaves complete frames in the buffer when
///    [`can_accept_input`](Self::can_accept_input) becomes false, so it must be called again once that is true.
/// 4. While [`get_session`](Self::get_session) returns a session, [`Session::handle_tick`] is due at every
///    [`Session::get_tick_interval`]. Before and after that, the owner applies the handshake and close timeouts.
/// 5. If [`needs_cleanup`](Self::needs_cleanup), the owner awaits [`run_cleanup`](Self::run_cleanup).
///
/// [`close_with_error`](Self::close_with_error) starts a close at any time. However the loop ends, the owner must call
/// [`handle_disconnect`](Self::handle_disconnect) and then `run_cleanup`: the leases of unacked messages have no expiry,
/// and dropping the connection does not release them.
///
/// # Cancellation
///
/// `handle_input` and `run_cleanup` await the engine, and must run to completion. Publishes and settlements normally do
/// not wait: they are buffered, and submitted in batches when `handle_input` returns.
pub struct Connection {
    state: Arc<AmqpState>,
    phase: Phase,
    /// The bytes to write to the socket.
    pub output: BytesMut,
    closed_session: Option<ClosedSession>,
}

/// Heartbeats, settlements and closes do not read the catalog, so they never wait for it.
fn needs_catalog(frame: &Frame<'_>) -> bool {
    frame.frame_type != codec::HEARTBEAT_FRAME
        && !matches!(
            frame.get_method_id(),
            method::ACK | method::NACK | method::REJECT | method::CHANNEL_CLOSE | method::CONNECTION_CLOSE
        )
}

impl Connection {
    pub fn new(state: Arc<AmqpState>) -> Self {
        Self { state, phase: Phase::AwaitingProtocolHeader, output: BytesMut::new(), closed_session: None }
    }

    /// Returns `None` before the end of the handshake and after the start of a close.
    pub fn get_session(&mut self) -> Option<&mut Session> {
        if let Phase::Open(session) = &mut self.phase { Some(session) } else { None }
    }

    pub fn is_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    pub fn can_accept_input(&mut self) -> bool {
        self.output.len() < MAX_OUTPUT_BYTES
            && self.get_session().is_none_or(|session| session.context.publishes.flow_control.can_accept_input())
    }

    /// Handles and removes the complete frames at the front of `input`, while the connection can accept input.
    pub async fn handle_input(&mut self, input: &mut BytesMut) {
        let mut remaining = &input[..];
        if matches!(self.phase, Phase::AwaitingProtocolHeader)
            && let Some((header, after_header)) = remaining.split_first_chunk()
        {
            remaining = after_header;
            self.handle_protocol_header(header);
        }

        let mut has_checked_catalog = false;
        while !matches!(self.phase, Phase::AwaitingProtocolHeader | Phase::Ended) && self.can_accept_input() {
            let frame_start = remaining;
            let max_payload_size = self.get_session().map_or(FRAME_MAX, |session| session.context.parameters.frame_max);
            let frame = match Frame::decode_next(&mut remaining, max_payload_size) {
                Ok(Some(frame)) => frame,
                Ok(None) => break,
                Err(error) => {
                    // The start of the next frame is unknown, so the client's close-ok cannot be read.
                    self.close_with_error(&error, method::NONE);
                    self.phase = Phase::Ended;
                    break;
                }
            };
            if !has_checked_catalog
                && needs_catalog(&frame)
                && let Phase::Open(session) = &mut self.phase
            {
                has_checked_catalog = true;
                // A store outage must not close every connection. A frame that cannot be handled with a stale
                // catalog cache repeats the check, and reports its error.
                let is_catalog_current = session.context.scope.engine.ensure_catalog_current().await.is_ok();
                session.context.begin_frame_batch(is_catalog_current);
            }

            let fast_path_result = match &mut self.phase {
                Phase::Open(session) => session.try_fast_path(&frame, &mut self.output),
                _ => Ok(FastPathResult::NeedsSlowPath),
            };
            let result = match fast_path_result {
                Ok(FastPathResult::Handled) => continue,
                Ok(FastPathResult::Blocked) => {
                    remaining = frame_start;
                    break;
                }
                // Boxing keeps this large future out of the memory of every idle connection.
                Ok(FastPathResult::NeedsSlowPath) => Box::pin(self.handle_frame(&frame)).await,
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                self.handle_frame_error(&frame, &error).await;
            }
        }

        input.advance(input.len() - remaining.len());
        if let Some(session) = self.get_session() {
            session.submit_batches();
        }
    }

    /// Processes finished commits and mailbox events. Returns whether there were any.
    pub fn poll_events(&mut self, task_context: &mut Context<'_>) -> bool {
        let Phase::Open(session) = &mut self.phase else { return false };
        let mut has_progressed = false;
        while let Poll::Ready(Some(batch)) = session.context.publishes.commits.poll_next_unpin(task_context) {
            session.report_publish_results(batch, &mut self.output);
            has_progressed = true;
        }
        while self.output.len() < MAX_DELIVERY_OUTPUT_BYTES
            && let Poll::Ready(Some(event)) = session.events.poll_recv(task_context)
        {
            match event {
                Event::Deliver(batch) => session.handle_delivery_batch(batch, &mut self.output),
                Event::Cancel(consumer) => session.handle_server_cancel(&consumer, &mut self.output),
                Event::Close(error) => {
                    self.close_with_error(&error, method::NONE);
                    return true;
                }
            }
            has_progressed = true;
        }
        session.submit_batches();
        has_progressed
    }

    /// Sends connection.close, unless the connection is already closing.
    pub fn close_with_error(&mut self, error: &AmqpError, failed_method_id: MethodId) {
        if matches!(self.phase, Phase::Open(_) | Phase::Handshake(_)) {
            tracing::debug!(%error, "closing an AMQP connection");
            self.output.put_close(0, error, failed_method_id);
            let close_kind = if error.is_caused_by_server() { CloseKind::Orderly } else { CloseKind::Abnormal };
            self.close_session(Phase::Closing, close_kind);
        }
    }

    /// Ends the connection. If its session is still open, that is an abnormal close.
    pub fn handle_disconnect(&mut self) {
        self.close_session(Phase::Ended, CloseKind::Abnormal);
    }

    pub fn needs_cleanup(&mut self) -> bool {
        self.closed_session.is_some()
            || self.get_session().is_some_and(|session| !session.context.cancelled_consumers.is_empty())
    }

    /// Releases the resources of a closed session, or deregisters the cancelled consumers of an open one.
    pub async fn run_cleanup(&mut self) {
        if let Some(ClosedSession { session, close_kind }) = self.closed_session.take() {
            session.release_resources(close_kind).await;
        } else if let Some(session) = self.get_session() {
            session.context.deregister_cancelled_consumers().await;
        }
    }

    fn handle_protocol_header(&mut self, header: &[u8; 8]) {
        if header == codec::PROTOCOL_HEADER || header == LEGACY_PROTOCOL_HEADER {
            handshake::write_connection_start(&mut self.output);
            self.phase = Phase::Handshake(Handshake::default());
        } else {
            // The specification requires the supported header as the response.
            self.output.put_slice(codec::PROTOCOL_HEADER);
            self.phase = Phase::Ended;
        }
    }

    /// Handles a frame that may have to wait for the engine.
    async fn handle_frame(&mut self, frame: &Frame<'_>) -> Result<()> {
        let is_close = matches!(frame.get_method_id(), method::CONNECTION_CLOSE | method::CONNECTION_CLOSE_OK);
        if is_close && frame.channel_number == 0 {
            self.handle_close(frame).await;
            return Ok(());
        }
        if matches!(self.phase, Phase::Closing) {
            return Ok(());
        }
        self.validate_frame_type(frame)?;
        if frame.frame_type == codec::HEARTBEAT_FRAME {
            return Ok(());
        }

        match &mut self.phase {
            Phase::Open(session) => session.handle_frame(frame, &mut self.output).await?,
            Phase::Handshake(handshake) => match handshake.handle_frame(&self.state, frame, &mut self.output).await? {
                HandshakeProgress::Continue => {}
                HandshakeProgress::Disconnect => self.phase = Phase::Ended,
                HandshakeProgress::Open(scope) => {
                    let session = Session::new(self.state.clone(), scope, handshake.parameters);
                    self.phase = Phase::Open(Box::new(session));
                }
            },
            Phase::AwaitingProtocolHeader | Phase::Closing | Phase::Ended => {}
        }
        Ok(())
    }

    fn validate_frame_type(&self, frame: &Frame<'_>) -> Result<()> {
        let channel_number = frame.channel_number;
        let can_have_content = channel_number != 0 && matches!(self.phase, Phase::Open(_));
        match frame.frame_type {
            codec::HEARTBEAT_FRAME if channel_number != 0 => Err(AmqpError::unexpected_frame(format_args!(
                "a heartbeat must be on channel 0, but is on channel {channel_number}"
            ))),
            codec::HEADER_FRAME | codec::BODY_FRAME if !can_have_content => Err(AmqpError::unexpected_frame(
                format_args!("expected a method frame on channel {channel_number}, but received content"),
            )),
            codec::METHOD_FRAME | codec::HEADER_FRAME | codec::BODY_FRAME | codec::HEARTBEAT_FRAME => Ok(()),
            frame_type => Err(AmqpError::frame_error(format_args!("unknown frame type {frame_type}"))),
        }
    }

    /// Closes the frame's channel or the whole connection, depending on the reply code of `error`.
    async fn handle_frame_error(&mut self, frame: &Frame<'_>, error: &AmqpError) {
        let method_id = frame.get_method_id();
        if let Phase::Open(session) = &mut self.phase
            && error.is_channel_error()
            && frame.channel_number != 0
        {
            let output = &mut self.output;
            session.flush_pending_commits(output).await;
            session.close_channel_with_error(frame.channel_number, error, method_id, CloseKind::Abnormal, output);
        } else {
            self.close_with_error(error, method_id);
        }
    }

    /// Handles connection.close or connection.close-ok. The response follows the cleanup, so that a client that
    /// reconnects finds its messages released and its exclusive queues deleted.
    async fn handle_close(&mut self, frame: &Frame<'_>) {
        if let Phase::Open(session) = &mut self.phase {
            // A publish that is refused now must still be reported.
            session.flush_pending_commits(&mut self.output).await;
        }
        self.close_session(Phase::Ended, classify_close(frame));
        self.run_cleanup().await;
        if frame.get_method_id() == method::CONNECTION_CLOSE {
            self.output.put_method(0, method::CONNECTION_CLOSE_OK, |_| {});
        }
    }

    /// Enters `next_phase`, and keeps any open session for [`run_cleanup`](Self::run_cleanup).
    fn close_session(&mut self, next_phase: Phase, close_kind: CloseKind) {
        if let Phase::Open(session) = std::mem::replace(&mut self.phase, next_phase) {
            self.closed_session = Some(ClosedSession { session, close_kind });
        }
    }
}
