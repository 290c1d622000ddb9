//! What Siding's server, SQS client and tests need from this crate. It can change in any release.

use siding_core::engine::{Engine, QueueHandle};

use crate::{Queue, Siding};

/// The client of the native API.
#[cfg(feature = "remote")]
pub mod remote {
    pub use crate::remote::*;
}

/// Trace context propagation.
pub mod trace {
    pub use crate::trace::*;
}

/// The JSON types of the native API.
pub mod wire {
    pub use crate::wire::*;
}

/// Gives access to the engine behind a [`Siding`].
pub trait EngineAccess {
    /// Returns the engine, or `None` if the store is a remote server.
    fn get_engine(&self) -> Option<&Engine>;
}

impl EngineAccess for Siding {
    fn get_engine(&self) -> Option<&Engine> {
        self.backend.as_local()
    }
}

/// Gives access to the engine's handle behind a [`Queue`].
pub trait QueueHandleAccess {
    /// Returns the handle, or `None` if the queue is on a remote server.
    fn get_handle(&self) -> Option<&QueueHandle>;
}

impl QueueHandleAccess for Queue {
    fn get_handle(&self) -> Option<&QueueHandle> {
        self.get_backend().as_local()
    }
}
