//! Limits on the memory of a connection's publishes, and blocking while the store is at a limit.

use bytes::BytesMut;
use siding::Limit;
use siding_core::engine::Engine;

use crate::protocol::amqp::{
    codec::{Writer, method},
    error::{AmqpError, Result},
    handshake::ConnectionParameters,
};

/// A connection's input is not processed while this many bytes of its publishes await their commit.
const MAX_UNCOMMITTED_BYTES: usize = 16 << 20;
/// The limit on a connection's incomplete messages and open transactions.
const MAX_BUFFERED_BYTES: usize = 128 << 20;
/// The size that a message counts towards these limits in addition to its body.
pub const MESSAGE_OVERHEAD_BYTES: usize = 512;

#[derive(Default)]
pub struct FlowControl {
    uncommitted_bytes: usize,
    buffered_bytes: usize,
    /// Whether the store's limits have been checked for the current batch of frames.
    has_checked_store: bool,
    blocking_limit: Option<Limit>,
}

impl FlowControl {
    pub fn can_accept_input(&self) -> bool {
        self.uncommitted_bytes < MAX_UNCOMMITTED_BYTES && !self.is_blocked()
    }

    pub fn is_blocked(&self) -> bool {
        self.blocking_limit.is_some()
    }

    /// Makes the next publish check the store's limits again.
    pub fn invalidate_store_check(&mut self) {
        self.has_checked_store = false;
    }

    /// Blocks the connection if the store is at a limit, and returns whether it is blocked. This is for publishers
    /// without confirms, which cannot be notified of a refused message.
    pub(super) fn try_block(
        &mut self,
        engine: &Engine,
        parameters: ConnectionParameters,
        output: &mut BytesMut,
    ) -> bool {
        if !self.has_checked_store {
            self.has_checked_store = true;
            self.blocking_limit = engine.get_health().reached_limit;
            if let Some(limit) = self.blocking_limit
                && parameters.supports_blocked_notification
            {
                output.put_method(0, method::BLOCKED, |fields| fields.put_short_string(&limit.to_string()));
            }
        }
        self.is_blocked()
    }

    /// Unblocks the connection if the store is no longer at a limit.
    pub fn try_unblock(&mut self, engine: &Engine, parameters: ConnectionParameters, output: &mut BytesMut) {
        if !self.is_blocked() || engine.get_health().reached_limit.is_some() {
            return;
        }
        self.blocking_limit = None;
        if parameters.supports_blocked_notification {
            output.put_method(0, method::UNBLOCKED, |_| {});
        }
    }

    /// Counts `byte_count` even if it returns an error, because closing the channel subtracts it again.
    pub(super) fn add_buffered_bytes(&mut self, byte_count: usize) -> Result<()> {
        self.buffered_bytes += byte_count;
        if self.buffered_bytes > MAX_BUFFERED_BYTES {
            return Err(AmqpError::resource_error(format_args!(
                "incomplete messages and open transactions total {} bytes; the limit is {MAX_BUFFERED_BYTES}",
                self.buffered_bytes
            )));
        }
        Ok(())
    }

    pub(super) fn subtract_buffered_bytes(&mut self, byte_count: usize) {
        self.buffered_bytes -= byte_count;
    }

    pub(super) fn add_uncommitted_bytes(&mut self, byte_count: usize) {
        self.uncommitted_bytes += byte_count;
    }

    pub(super) fn subtract_uncommitted_bytes(&mut self, byte_count: usize) {
        self.uncommitted_bytes -= byte_count;
    }
}
