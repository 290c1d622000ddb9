//! The Siding server: the simple REST API, the native API, SQS, AMQP and the console, over one engine.
//!
//! The `siding` executable serves all of them. A program that embeds the library can mount the HTTP APIs in its own
//! axum app, over its own [`Siding`](siding::Siding); see [`Doors`].

// The layers, from the lowest. Each imports only from those before it; `tests/suite/layers.rs` checks that.
//   util, error, config, net, auth, service, http, protocol, console, server, cli
mod auth;
#[doc(hidden)]
pub mod cli;
mod config;
mod console;
mod error;
mod http;
mod net;
mod protocol;
mod server;
mod service;
mod util;

pub use server::Doors;
