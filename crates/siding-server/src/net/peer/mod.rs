//! Identifies the operating-system user at the other end of a loopback connection.
//!
//! A loopback address does not show that a client is local: a reverse proxy connects from one too, and need not add a
//! forwarding header. The uid that owns the client's socket distinguishes the two.

#[cfg(any(not(target_os = "linux"), test))]
mod lsof;
#[cfg(target_os = "linux")]
mod sock_diag;

use std::{cell::OnceCell, io, net::SocketAddr};

use tokio::net::TcpStream;

const ROOT_UID: u32 = 0;

tokio::task_local! {
    /// The peer of the connection that the current task serves. Each connection has one task, which also runs its
    /// request handlers, so this costs no allocation per request.
    static CURRENT_PEER: io::Result<Peer>;
}

/// The client end of an accepted connection.
pub struct Peer {
    client_address: SocketAddr,
    server_address: SocketAddr,
    /// The kernel's unique id of the accepted socket.
    #[cfg(target_os = "linux")]
    socket_cookie: u64,
    /// Set by the first successful lookup.
    uid: OnceCell<u32>,
}

impl Peer {
    pub fn from_stream(stream: &TcpStream) -> io::Result<Self> {
        // A dual-stack listener reports IPv4 connections with IPv4-mapped addresses.
        let to_canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        Ok(Self {
            client_address: to_canonical(stream.peer_addr()?),
            server_address: to_canonical(stream.local_addr()?),
            #[cfg(target_os = "linux")]
            socket_cookie: socket2::SockRef::from(stream).cookie()?,
            uid: OnceCell::new(),
        })
    }

    fn get_uid(&self) -> io::Result<u32> {
        if let Some(uid) = self.uid.get() {
            return Ok(*uid);
        }
        #[cfg(target_os = "linux")]
        let uid = sock_diag::find_client_uid(self)?;
        #[cfg(not(target_os = "linux"))]
        let uid = tokio::task::block_in_place(|| lsof::find_client_uid(self))?;
        Ok(*self.uid.get_or_init(|| uid))
    }
}

/// Opens the socket that lookups need, before connections can exhaust the file descriptors.
pub fn prepare_lookups() {
    #[cfg(target_os = "linux")]
    if let Err(error) = sock_diag::get_netlink_socket() {
        tracing::warn!(%error, "cannot look up the uid of a client, so anonymous requests will be refused");
    }
}

/// Runs `connection` with `peer` as the subject of [`authorize_current_peer`].
pub fn run_with_peer<F: Future>(peer: io::Result<Peer>, connection: F) -> impl Future<Output = F::Output> {
    CURRENT_PEER.scope(peer, connection)
}

/// Succeeds if the client of the current task's connection runs as the server's user or as root. The error is the cause.
pub fn authorize_current_peer() -> Result<(), String> {
    let lookup = CURRENT_PEER.try_with(|peer| match peer {
        Ok(peer) => peer.get_uid().map_err(|error| error.to_string()),
        Err(error) => Err(error.to_string()),
    });
    let cause = match lookup {
        Ok(Ok(uid)) if uid == ROOT_UID || uid == rustix::process::geteuid().as_raw() => return Ok(()),
        Ok(Ok(uid)) => format!("this connection is from uid {uid}"),
        Ok(Err(error)) => format!("the uid of this connection cannot be determined ({error})"),
        Err(_) => "this request has no TCP connection".to_owned(),
    };
    Err(format!("anonymous access is limited to root and the user who runs the server, and {cause}"))
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;

    use super::*;
    use crate::net::listen;

    /// Returns the client's socket, the accepted socket and its peer. IPv6 cases give `None` on a host without IPv6.
    async fn open_connection(listen_ip: &str, client_ip: &str) -> Option<(std::net::TcpStream, TcpStream, Peer)> {
        let listener = match listen::bind_listener(SocketAddr::new(listen_ip.parse().unwrap(), 0)) {
            Err(_) if listen_ip.contains(':') => return None,
            listener => listener.unwrap(),
        };
        let client = std::net::TcpStream::connect((client_ip, listener.local_addr().unwrap().port())).unwrap();
        let (accepted, _) = listener.accept().await.unwrap();
        let peer = Peer::from_stream(&accepted).unwrap();
        Some((client, accepted, peer))
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn lookup_finds_uid_for_every_address_family() {
        let expected_uid = rustix::process::geteuid().as_raw();
        let cases = [
            ("127.0.0.1", "127.0.0.1"),
            ("::1", "::1"),
            ("127.0.0.1", "::ffff:127.0.0.1"),
            ("::ffff:127.0.0.1", "127.0.0.1"),
        ];
        for (listen_ip, client_ip) in cases {
            let Some((client, _accepted, peer)) = open_connection(listen_ip, client_ip).await else { continue };
            if which::which("lsof").is_ok() {
                assert_eq!(lsof::find_client_uid(&peer).unwrap(), expected_uid, "lsof: {client_ip} to {listen_ip}");
            }
            client.shutdown(Shutdown::Write).unwrap();
            assert_eq!(peer.get_uid().unwrap(), expected_uid, "{client_ip} to {listen_ip}");
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn lookup_fails_after_client_closes_socket() {
        let (client, _accepted, peer) = open_connection("127.0.0.1", "127.0.0.1").await.unwrap();
        drop(client);
        assert!(peer.get_uid().is_err());
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn lookup_fails_if_addresses_belong_to_another_connection() {
        let (_client, _accepted, mut peer) = open_connection("127.0.0.1", "127.0.0.1").await.unwrap();
        peer.socket_cookie += 1;
        assert!(peer.get_uid().is_err());
    }
}
