//! A client of a server's native API. [`Siding::open`](crate::Siding::open) uses it for `http://` stores.

mod client;
mod queue;

pub use client::Client;
pub use queue::RemoteQueue;
