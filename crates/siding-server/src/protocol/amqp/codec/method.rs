//! Method ids, and the decoding of the methods that a client sends.

use super::Reader;
use crate::protocol::amqp::error::{AmqpError, Result};

/// A class id, and a method number within that class.
pub type MethodId = (u16, u16);

/// The encoded size of a [`MethodId`].
pub const ID_BYTES: usize = 4;

/// The failed method of a close that no method caused.
pub const NONE: MethodId = (0, 0);
pub const START: MethodId = (10, 10);
pub const START_OK: MethodId = (10, 11);
pub const TUNE: MethodId = (10, 30);
pub const TUNE_OK: MethodId = (10, 31);
pub const CONNECTION_OPEN: MethodId = (10, 40);
pub const CONNECTION_CLOSE: MethodId = (10, 50);
pub const CONNECTION_CLOSE_OK: MethodId = (10, 51);
pub const BLOCKED: MethodId = (10, 60);
pub const UNBLOCKED: MethodId = (10, 61);
pub const UPDATE_SECRET: MethodId = (10, 70);
pub const CHANNEL_OPEN: MethodId = (20, 10);
pub const CHANNEL_FLOW: MethodId = (20, 20);
pub const CHANNEL_CLOSE: MethodId = (20, 40);
pub const CHANNEL_CLOSE_OK: MethodId = (20, 41);
pub const ACCESS_REQUEST: MethodId = (30, 10);
pub const EXCHANGE_DECLARE: MethodId = (40, 10);
pub const EXCHANGE_DELETE: MethodId = (40, 20);
pub const EXCHANGE_BIND: MethodId = (40, 30);
pub const EXCHANGE_UNBIND: MethodId = (40, 40);
pub const EXCHANGE_UNBIND_OK: MethodId = (40, 51);
pub const QUEUE_DECLARE: MethodId = (50, 10);
pub const QUEUE_BIND: MethodId = (50, 20);
pub const QUEUE_PURGE: MethodId = (50, 30);
pub const QUEUE_DELETE: MethodId = (50, 40);
pub const QUEUE_UNBIND: MethodId = (50, 50);
pub const QOS: MethodId = (60, 10);
pub const CONSUME: MethodId = (60, 20);
pub const CANCEL: MethodId = (60, 30);
pub const CANCEL_OK: MethodId = (60, 31);
pub const PUBLISH: MethodId = (60, 40);
pub const RETURN: MethodId = (60, 50);
pub const DELIVER: MethodId = (60, 60);
pub const GET: MethodId = (60, 70);
pub const GET_OK: MethodId = (60, 71);
pub const GET_EMPTY: MethodId = (60, 72);
pub const ACK: MethodId = (60, 80);
pub const REJECT: MethodId = (60, 90);
pub const RECOVER_ASYNC: MethodId = (60, 100);
pub const RECOVER: MethodId = (60, 110);
pub const NACK: MethodId = (60, 120);
pub const CONFIRM_SELECT: MethodId = (85, 10);
pub const TX_SELECT: MethodId = (90, 10);
pub const TX_COMMIT: MethodId = (90, 20);
pub const TX_ROLLBACK: MethodId = (90, 30);

pub fn get_response_id(request_id: MethodId) -> MethodId {
    if request_id == EXCHANGE_UNBIND {
        return EXCHANGE_UNBIND_OK;
    }
    let (class_id, method_number) = request_id;
    (class_id, method_number + 1)
}

/// The encoded entries of a field table.
pub type EncodedTable<'a> = &'a [u8];

#[derive(Debug, PartialEq, Eq)]
pub struct DecodedMethod<'a> {
    pub id: MethodId,
    pub method: Method<'a>,
    /// Whether the client expects no response.
    pub no_wait: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Method<'a> {
    StartOk {
        client_properties: EncodedTable<'a>,
        mechanism: &'a str,
        response: &'a [u8],
    },
    TuneOk {
        channel_max: u16,
        frame_max: u32,
        heartbeat: u16,
    },
    ConnectionOpen {
        vhost: &'a str,
    },
    ConnectionClose,
    ConnectionCloseOk,
    UpdateSecret,
    ChannelOpen,
    Flow {
        active: bool,
    },
    ChannelClose,
    ChannelCloseOk,
    AccessRequest,
    ExchangeDeclare {
        name: &'a str,
        exchange_type: &'a str,
        passive: bool,
        durable: bool,
        auto_delete: bool,
        internal: bool,
        arguments: EncodedTable<'a>,
    },
    ExchangeDelete {
        name: &'a str,
        if_unused: bool,
    },
    ChangeBinding(BindingChange<'a>),
    QueueDeclare {
        name: &'a str,
        passive: bool,
        durable: bool,
        exclusive: bool,
        auto_delete: bool,
        arguments: EncodedTable<'a>,
    },
    QueuePurge {
        name: &'a str,
    },
    QueueDelete {
        name: &'a str,
        if_unused: bool,
        if_empty: bool,
    },
    Qos {
        prefetch_size: u32,
        prefetch_count: u16,
        global: bool,
    },
    Consume {
        queue_name: &'a str,
        consumer_tag: &'a str,
        no_ack: bool,
        exclusive: bool,
        arguments: EncodedTable<'a>,
    },
    Cancel {
        consumer_tag: &'a str,
    },
    CancelOk,
    Publish {
        exchange: &'a str,
        routing_key: &'a str,
        mandatory: bool,
        immediate: bool,
    },
    Get {
        queue_name: &'a str,
        no_ack: bool,
    },
    Settle {
        delivery_tag: u64,
        multiple: bool,
        settlement: Settlement,
    },
    Recover {
        requeue: bool,
    },
    ConfirmSelect,
    TxSelect,
    TxCommit,
    TxRollback,
}

/// The fields of queue.bind, queue.unbind, exchange.bind and exchange.unbind.
#[derive(Debug, PartialEq, Eq)]
pub struct BindingChange<'a> {
    pub destination: &'a str,
    pub source: &'a str,
    pub routing_key: &'a str,
    pub arguments: EncodedTable<'a>,
    pub is_queue_destination: bool,
    pub is_unbind: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    Ack,
    /// basic.nack with `requeue`.
    RequeueByNack,
    /// basic.reject with `requeue`.
    RequeueByReject,
    /// basic.nack or basic.reject without `requeue`.
    DeadLetter,
}

/// Whether the method starts with an access ticket, which is a reserved field in AMQP 0-9-1.
fn has_ticket_field(method_id: MethodId) -> bool {
    matches!(
        method_id,
        EXCHANGE_DECLARE
            | EXCHANGE_DELETE
            | EXCHANGE_BIND
            | EXCHANGE_UNBIND
            | QUEUE_DECLARE
            | QUEUE_BIND
            | QUEUE_PURGE
            | QUEUE_DELETE
            | QUEUE_UNBIND
            | CONSUME
            | PUBLISH
            | GET
    )
}

fn skip_close_fields(fields: &mut Reader<'_>) -> Result<()> {
    let _reply_code = fields.read_u16()?;
    let _reply_text = fields.read_short_string()?;
    let _failed_method_id = fields.read_u32()?;
    Ok(())
}

/// Decodes `fields`, which are the bytes of a method frame after `method_id`.
pub fn decode_method(method_id: MethodId, mut fields: Reader<'_>) -> Result<DecodedMethod<'_>> {
    if has_ticket_field(method_id) {
        fields.read_u16()?;
    }
    let mut no_wait = false;
    let method = match method_id {
        START_OK => {
            let client_properties = fields.read_long_string()?;
            let mechanism = fields.read_name()?;
            let response = fields.read_long_string()?;
            let _locale = fields.read_short_string()?;
            Method::StartOk { client_properties, mechanism, response }
        }
        TUNE_OK => Method::TuneOk {
            channel_max: fields.read_u16()?,
            frame_max: fields.read_u32()?,
            heartbeat: fields.read_u16()?,
        },
        CONNECTION_OPEN => {
            let vhost = fields.read_name()?;
            let _capabilities = fields.read_short_string()?;
            let _insist = fields.read_flag()?;
            Method::ConnectionOpen { vhost }
        }
        CONNECTION_CLOSE => {
            skip_close_fields(&mut fields)?;
            Method::ConnectionClose
        }
        CONNECTION_CLOSE_OK => Method::ConnectionCloseOk,
        UPDATE_SECRET => {
            let _new_secret = fields.read_long_string()?;
            let _reason = fields.read_short_string()?;
            Method::UpdateSecret
        }
        CHANNEL_OPEN => {
            let _out_of_band = fields.read_short_string()?;
            Method::ChannelOpen
        }
        CHANNEL_FLOW => Method::Flow { active: fields.read_flag()? },
        CHANNEL_CLOSE => {
            skip_close_fields(&mut fields)?;
            Method::ChannelClose
        }
        CHANNEL_CLOSE_OK => Method::ChannelCloseOk,
        ACCESS_REQUEST => {
            let _realm = fields.read_short_string()?;
            let _flags = fields.read_u8()?;
            Method::AccessRequest
        }
        EXCHANGE_DECLARE => {
            let name = fields.read_name()?;
            let exchange_type = fields.read_name()?;
            let [passive, durable, auto_delete, internal, no_wait_flag] = fields.read_flags()?;
            no_wait = no_wait_flag;
            let arguments = fields.read_long_string()?;
            Method::ExchangeDeclare { name, exchange_type, passive, durable, auto_delete, internal, arguments }
        }
        EXCHANGE_DELETE => {
            let name = fields.read_name()?;
            let [if_unused, no_wait_flag] = fields.read_flags()?;
            no_wait = no_wait_flag;
            Method::ExchangeDelete { name, if_unused }
        }
        EXCHANGE_BIND | EXCHANGE_UNBIND | QUEUE_BIND | QUEUE_UNBIND => {
            let destination = fields.read_name()?;
            let source = fields.read_name()?;
            let routing_key = fields.read_name()?;
            if method_id != QUEUE_UNBIND {
                no_wait = fields.read_flag()?;
            }
            Method::ChangeBinding(BindingChange {
                destination,
                source,
                routing_key,
                arguments: fields.read_long_string()?,
                is_queue_destination: matches!(method_id, QUEUE_BIND | QUEUE_UNBIND),
                is_unbind: matches!(method_id, EXCHANGE_UNBIND | QUEUE_UNBIND),
            })
        }
        QUEUE_DECLARE => {
            let name = fields.read_name()?;
            let [passive, durable, exclusive, auto_delete, no_wait_flag] = fields.read_flags()?;
            no_wait = no_wait_flag;
            let arguments = fields.read_long_string()?;
            Method::QueueDeclare { name, passive, durable, exclusive, auto_delete, arguments }
        }
        QUEUE_PURGE => {
            let name = fields.read_name()?;
            no_wait = fields.read_flag()?;
            Method::QueuePurge { name }
        }
        QUEUE_DELETE => {
            let name = fields.read_name()?;
            let [if_unused, if_empty, no_wait_flag] = fields.read_flags()?;
            no_wait = no_wait_flag;
            Method::QueueDelete { name, if_unused, if_empty }
        }
        QOS => Method::Qos {
            prefetch_size: fields.read_u32()?,
            prefetch_count: fields.read_u16()?,
            global: fields.read_flag()?,
        },
        CONSUME => {
            let queue_name = fields.read_name()?;
            let consumer_tag = fields.read_name()?;
            let [_no_local, no_ack, exclusive, no_wait_flag] = fields.read_flags()?;
            no_wait = no_wait_flag;
            let arguments = fields.read_long_string()?;
            Method::Consume { queue_name, consumer_tag, no_ack, exclusive, arguments }
        }
        CANCEL => {
            let consumer_tag = fields.read_name()?;
            no_wait = fields.read_flag()?;
            Method::Cancel { consumer_tag }
        }
        CANCEL_OK => {
            let _consumer_tag = fields.read_short_string()?;
            Method::CancelOk
        }
        PUBLISH => {
            let exchange = fields.read_name()?;
            let routing_key = fields.read_name()?;
            let [mandatory, immediate] = fields.read_flags()?;
            Method::Publish { exchange, routing_key, mandatory, immediate }
        }
        GET => Method::Get { queue_name: fields.read_name()?, no_ack: fields.read_flag()? },
        ACK => Method::Settle {
            delivery_tag: fields.read_u64()?,
            multiple: fields.read_flag()?,
            settlement: Settlement::Ack,
        },
        REJECT => {
            let delivery_tag = fields.read_u64()?;
            let requeue = fields.read_flag()?;
            let settlement = if requeue { Settlement::RequeueByReject } else { Settlement::DeadLetter };
            Method::Settle { delivery_tag, multiple: false, settlement }
        }
        NACK => {
            let delivery_tag = fields.read_u64()?;
            let [multiple, requeue] = fields.read_flags()?;
            let settlement = if requeue { Settlement::RequeueByNack } else { Settlement::DeadLetter };
            Method::Settle { delivery_tag, multiple, settlement }
        }
        RECOVER | RECOVER_ASYNC => {
            no_wait = method_id == RECOVER_ASYNC;
            Method::Recover { requeue: fields.read_flag()? }
        }
        CONFIRM_SELECT => {
            no_wait = fields.read_flag()?;
            Method::ConfirmSelect
        }
        TX_SELECT => Method::TxSelect,
        TX_COMMIT => Method::TxCommit,
        TX_ROLLBACK => Method::TxRollback,
        (class_id, method_number) => {
            return Err(AmqpError::command_invalid(format_args!(
                "method {method_number} of class {class_id} is not supported"
            )));
        }
    };
    fields.expect_end()?;
    Ok(DecodedMethod { id: method_id, method, no_wait })
}
