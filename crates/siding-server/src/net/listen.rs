//! Accepting connections, with or without TLS, for both ports.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::either::Either;

use super::peer::{self, Peer};
use crate::util::shutdown::ShutdownHandle;

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE_IDLE_TIME: Duration = Duration::from_secs(60);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(20);
const LISTEN_BACKLOG: i32 = 4096;

pub type ClientStream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub fn bind_listener(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        // On a host without IPv6, the wildcard address falls back to IPv4.
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return bind_listener((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(cfg!(unix))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(LISTEN_BACKLOG)?;
    TcpListener::from_std(socket.into())
}

fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_IDLE_TIME))
}

/// Runs `serve_connection` on each connection, until the server starts to shut down.
pub async fn accept_connections<F>(
    shutdown: ShutdownHandle,
    listener: TcpListener,
    tls_acceptor: Option<TlsAcceptor>,
    serve_connection: impl FnOnce(ClientStream) -> F + Clone + Send + 'static,
) where
    F: Future<Output = ()> + Send,
{
    let mut is_failing = false;
    while let Some(accepted) = shutdown.token.run_until_cancelled(listener.accept()).await {
        let stream = match accepted {
            Ok((stream, _)) => stream,
            Err(error) => {
                // The usual cause is EMFILE. Open connections are unaffected, and new ones wait in the backlog.
                if !is_failing {
                    is_failing = true;
                    tracing::warn!(%error, "cannot accept a connection");
                }
                tokio::time::sleep(ACCEPT_RETRY_INTERVAL).await;
                continue;
            }
        };
        is_failing = false;
        let tls_acceptor = tls_acceptor.clone();
        let serve_connection = serve_connection.clone();
        shutdown.tasks.spawn(async move {
            if let Err(error) = set_socket_options(&stream) {
                tracing::debug!(%error, "cannot set TCP_NODELAY and SO_KEEPALIVE on a connection");
            }
            let peer = Peer::from_stream(&stream);
            let stream = match tls_acceptor {
                None => Either::Left(stream),
                Some(acceptor) => {
                    match tokio::time::timeout(HANDSHAKE_TIMEOUT, Box::pin(acceptor.accept(stream))).await {
                        Ok(Ok(tls_stream)) => Either::Right(Box::new(tls_stream)),
                        Ok(Err(error)) => return tracing::debug!(%error, "TLS handshake failed"),
                        Err(_) => return tracing::debug!("TLS handshake timed out after {HANDSHAKE_TIMEOUT:?}"),
                    }
                }
            };
            peer::run_with_peer(peer, serve_connection(stream)).await;
        });
    }
}
