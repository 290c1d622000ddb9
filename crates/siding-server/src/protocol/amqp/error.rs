//! The errors that close a channel or a connection, with RabbitMQ's reply codes.

use std::fmt::Display;

use crate::error::{ErrorKind, ServiceError};

pub type Result<T, E = AmqpError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reply_text}")]
pub struct AmqpError {
    pub reply_code: u16,
    pub reply_text: String,
}

/// Defines a constructor for each reply code. As in RabbitMQ, the reply text starts with the name of the code.
macro_rules! define_reply_codes {
    ($($name:ident: $code:literal $label:literal;)*) => {
        impl AmqpError {$(
            pub fn $name(cause: impl Display) -> Self {
                Self { reply_code: $code, reply_text: format!(concat!($label, " - {}"), cause) }
            }
        )*}
    };
}

define_reply_codes! {
    connection_forced: 320 "CONNECTION_FORCED";
    access_refused: 403 "ACCESS_REFUSED";
    not_found: 404 "NOT_FOUND";
    resource_locked: 405 "RESOURCE_LOCKED";
    precondition_failed: 406 "PRECONDITION_FAILED";
    frame_error: 501 "FRAME_ERROR";
    command_invalid: 503 "COMMAND_INVALID";
    channel_error: 504 "CHANNEL_ERROR";
    unexpected_frame: 505 "UNEXPECTED_FRAME";
    resource_error: 506 "RESOURCE_ERROR";
    not_allowed: 530 "NOT_ALLOWED";
    not_implemented: 540 "NOT_IMPLEMENTED";
    internal_error: 541 "INTERNAL_ERROR";
}

impl AmqpError {
    /// Whether the error closes only its channel, and not the connection.
    pub fn is_channel_error(&self) -> bool {
        (403..=406).contains(&self.reply_code)
    }

    /// Whether the cause is a shutdown, a deleted login or a store error, and not something that the client sent.
    pub fn is_caused_by_server(&self) -> bool {
        matches!(self.reply_code, 320 | 541)
    }
}

impl From<siding::Error> for AmqpError {
    fn from(error: siding::Error) -> Self {
        match error {
            siding::Error::NoSuchQueue(_) => Self::not_found(error),
            siding::Error::Unavailable(_) | siding::Error::Closed | siding::Error::Conflict(_) => {
                Self::internal_error(error)
            }
            _ => Self::precondition_failed(error),
        }
    }
}

impl From<ServiceError> for AmqpError {
    fn from(error: ServiceError) -> Self {
        if let Some(engine_error) = error.engine_error {
            return Self::from(*engine_error);
        }
        match error.kind {
            ErrorKind::Unauthenticated | ErrorKind::Forbidden => Self::access_refused(error),
            ErrorKind::NotFound => Self::not_found(error),
            ErrorKind::Locked => Self::resource_locked(error),
            ErrorKind::Unsupported => Self::not_implemented(error),
            ErrorKind::Unavailable | ErrorKind::Conflict => Self::internal_error(error),
            _ => Self::precondition_failed(error),
        }
    }
}
