//! Serves HTTP/1.1 connections.

use std::{pin::pin, time::Duration};

use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::router::HttpRouter;
use crate::{
    net::listen::{ClientStream, accept_connections},
    util::shutdown::ShutdownHandle,
};

/// The timeout for reading a request's head, which includes idle time. It exceeds the usual 60 s idle timeout of load
/// balancers, so that they never reuse a connection that the server is closing.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_HEAD_BYTES: usize = 256 << 10;

pub async fn serve_http(
    service: HttpRouter,
    shutdown: ShutdownHandle,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
) {
    let shutdown_token = shutdown.token.clone();
    let serve_connection = async move |stream: ClientStream| {
        // Closes the connection of a client that does not read its response, which frees the response.
        #[cfg(target_os = "linux")]
        {
            let socket = match &stream {
                tokio_util::either::Either::Left(tcp_stream) => tcp_stream,
                tokio_util::either::Either::Right(tls_stream) => tls_stream.get_ref().0,
            };
            if let Err(error) = socket2::SockRef::from(socket).set_tcp_user_timeout(Some(HEAD_TIMEOUT)) {
                tracing::debug!(%error, "cannot set TCP_USER_TIMEOUT on a connection");
            }
        }
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)));
        // A child token, so that connections do not share a lock each time they are polled.
        let result = match shutdown_token.child_token().run_until_cancelled(connection.as_mut()).await {
            Some(result) => result,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = result {
            tracing::debug!(%error, "HTTP connection ended with an error");
        }
    };
    accept_connections(shutdown, listener, tls, serve_connection).await;
}
