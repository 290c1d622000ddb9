//! The public API, which is the same over an engine in this process and over a remote server.

mod app;
mod backend;
mod dead_letters;
mod delivery;
mod queue;
mod requests;
mod siding;
mod source;
#[cfg(feature = "postgres")]
mod transaction;

pub use app::{App, QueueRequest};
pub use dead_letters::DeadLetters;
pub use delivery::Delivery;
pub use queue::Queue;
pub use requests::{BrowseRequest, ReserveMany, ReserveOne};
pub use siding::{Siding, SidingBuilder};
