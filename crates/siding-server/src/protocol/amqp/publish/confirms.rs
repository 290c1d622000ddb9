//! Reporting the results of a commit: with basic.ack and basic.nack in confirm mode, and otherwise by closing the
//! channel.

use bytes::{BufMut, BytesMut};

use super::batch::{CommittedBatch, PublishFailure, PublishResult};
use crate::protocol::amqp::{
    channel::ChannelId,
    codec::{
        Writer,
        method::{self, MethodId},
    },
    consume::CloseKind,
    error::AmqpError,
    session::Session,
};

/// A basic.ack or basic.nack.
struct Confirm {
    method_id: MethodId,
    channel_id: ChannelId,
    sequence_number: u64,
    /// Whether it also covers all earlier sequence numbers.
    multiple: bool,
}

/// A failed publish on a channel that is not in confirm mode.
struct ChannelFailure {
    channel_id: ChannelId,
    error: AmqpError,
}

impl Session {
    pub fn report_publish_results(&mut self, batch: CommittedBatch, output: &mut BytesMut) {
        self.context.publishes.flow_control.subtract_uncommitted_bytes(batch.byte_count);
        // Commits are reported in order, so one ack can cover consecutive successful publishes of a channel.
        let mut pending_ack: Option<Confirm> = None;
        let mut channel_failures: Vec<ChannelFailure> = Vec::new();
        batch.process_results(|PublishResult { channel_id, sequence_number, failure }| {
            let Some(sequence_number) = sequence_number else {
                if let Some(PublishFailure { error, closes_channel: true }) = failure
                    && self.is_channel_open(channel_id)
                    && channel_failures.last().is_none_or(|last| last.channel_id != channel_id)
                {
                    let error = AmqpError::precondition_failed(format_args!("a publish was not stored: {error}"));
                    channel_failures.push(ChannelFailure { channel_id, error });
                }
                return;
            };
            if let Some(ack) = pending_ack.take_if(|ack| failure.is_some() || ack.channel_id != channel_id) {
                self.write_confirm(ack, output);
            }
            if failure.is_some() {
                let nack = Confirm { method_id: method::NACK, channel_id, sequence_number, multiple: false };
                self.write_confirm(nack, output);
            } else {
                let multiple = pending_ack.is_some();
                pending_ack = Some(Confirm { method_id: method::ACK, channel_id, sequence_number, multiple });
            }
        });
        if let Some(ack) = pending_ack {
            self.write_confirm(ack, output);
        }
        for ChannelFailure { channel_id, error } in channel_failures {
            // The close is orderly, because a full queue or store is not a failure of the channel's unacked messages.
            self.close_channel_with_error(channel_id.number, &error, method::PUBLISH, CloseKind::Orderly, output);
        }
    }

    /// Writes nothing if the channel has closed since the publish.
    fn write_confirm(&self, confirm: Confirm, output: &mut BytesMut) {
        if self.is_channel_open(confirm.channel_id) {
            output.put_method(confirm.channel_id.number, confirm.method_id, |fields| {
                fields.put_u64(confirm.sequence_number);
                fields.put_u8(confirm.multiple.into());
            });
        }
    }

    fn is_channel_open(&self, channel_id: ChannelId) -> bool {
        matches!(self.channels.get(&channel_id.number), Some(Some(channel)) if channel.id == channel_id)
    }
}
