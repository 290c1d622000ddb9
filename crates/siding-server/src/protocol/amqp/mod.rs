//! The AMQP 0-9-1 adapter, compatible with RabbitMQ 4.
//!
//! [`socket`] owns the I/O and the timers, and drives a [`connection`] state machine. After the [`handshake`], the
//! connection has a [`session`], which passes each frame to its [`channel`]. [`publish`] and [`consume`] implement the
//! two message paths.

mod channel;
mod codec;
mod connection;
mod consume;
mod content;
mod error;
mod handshake;
mod mailbox;
mod names;
mod publish;
mod session;
mod socket;

use std::sync::Arc;

pub use consume::DispatcherMap;
use siding_core::engine::Engine;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::{
    auth::Authenticator,
    net::listen::accept_connections,
    service::{
        apps::AppService, connection_registry::ConnectionRegistry, consumer_registry::ConsumerRegistry,
        topology::TopologyService,
    },
    util::shutdown::ShutdownHandle,
};

/// The state that this node's AMQP connections share.
pub struct AmqpState {
    pub engine: Engine,
    pub authenticator: Arc<Authenticator>,
    pub apps: Arc<AppService>,
    pub topology: Arc<TopologyService>,
    pub connections: Arc<ConnectionRegistry>,
    pub consumers: Arc<ConsumerRegistry>,
    pub shutdown: ShutdownHandle,
    pub dispatchers: DispatcherMap,
}

/// Accepts and serves connections until the server shuts down.
pub async fn serve_connections(state: Arc<AmqpState>, listener: TcpListener, tls: Option<TlsAcceptor>) {
    let shutdown = state.shutdown.clone();
    accept_connections(shutdown, listener, tls, move |stream| socket::serve_connection(state, stream)).await;
}
