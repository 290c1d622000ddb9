//! The protocol-neutral error of every service. `http` and each protocol adapter map it to their own errors.

use std::fmt::Display;

use siding::Error;

pub type Result<T, E = ServiceError> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The input failed validation.
    Invalid,
    /// The credentials are missing or invalid.
    Unauthenticated,
    /// The principal may not perform the operation.
    Forbidden,
    NotFound,
    AlreadyExists,
    /// The state of a message or a document does not allow the operation.
    Conflict,
    /// The queue is exclusive to another connection.
    Locked,
    TooLarge,
    /// A queue, a quota or the store is at a limit.
    Full,
    /// The client stopped sending its request.
    RequestTimeout,
    /// The operation needs a feature that is not implemented.
    Unsupported,
    /// A retry may succeed.
    Unavailable,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ServiceError {
    pub kind: ErrorKind,
    pub message: String,
    /// The engine error that this was converted from, which an adapter can map more precisely than `kind`.
    pub engine_error: Option<Box<Error>>,
    /// Whether the error concerns one part of a larger input; see [`Self::add_location`].
    pub has_location: bool,
}

impl ServiceError {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), engine_error: None, has_location: false }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn forbidden(message: impl Display) -> Self {
        Self::new(ErrorKind::Forbidden, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn already_exists(message: impl Display) -> Self {
        Self::new(ErrorKind::AlreadyExists, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// Prefixes the message with `location`, such as a line number or an index in a batch.
    pub fn add_location(mut self, location: impl Display) -> Self {
        self.message = format!("{location}: {}", self.message);
        self.has_location = true;
        self
    }
}

impl From<Error> for ServiceError {
    fn from(error: Error) -> Self {
        let cause = match &error {
            Error::Partial { cause, .. } => cause.as_ref(),
            other => other,
        };
        let kind = match cause {
            Error::Invalid(_) | Error::InvalidReceipt => ErrorKind::Invalid,
            Error::TooLarge { .. } => ErrorKind::TooLarge,
            Error::Full(_) => ErrorKind::Full,
            Error::NoSuchQueue(_) | Error::NoSuchMessage(_) => ErrorKind::NotFound,
            Error::LeaseLost | Error::LeaseEnded | Error::InFlight | Error::Conflict(_) => ErrorKind::Conflict,
            Error::Denied(_) => ErrorKind::Forbidden,
            _ => ErrorKind::Unavailable,
        };
        Self { kind, message: error.to_string(), engine_error: Some(Box::new(error)), has_location: false }
    }
}

impl From<std::io::Error> for ServiceError {
    fn from(error: std::io::Error) -> Self {
        Self::unavailable(error)
    }
}
