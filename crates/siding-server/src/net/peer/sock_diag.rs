//! Finds the owner of a TCP socket on Linux, with one hash table lookup in the kernel. See `sock_diag(7)`.

use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr},
    sync::LazyLock,
};

use bytes::BufMut;
use parking_lot::Mutex;
use socket2::{Domain, Protocol, Socket, Type};

use super::Peer;

// From <linux/netlink.h>, <linux/sock_diag.h> and <linux/inet_diag.h>.
const AF_NETLINK: i32 = 16;
const NETLINK_SOCK_DIAG: i32 = 4;
const NLMSG_ERROR: u16 = 2;
const NLM_F_REQUEST: u16 = 1;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_NOCOOKIE: u64 = u64::MAX;
const TCP_LISTEN: u8 = 10;
const LOOPBACK_INTERFACE_INDEX: u32 = 1;

/// The size of `nlmsghdr`.
const HEADER_BYTES: usize = 16;
/// The sizes of `inet_diag_req_v2` and `inet_diag_msg`.
const REQUEST_BYTES: usize = 56;
const RESPONSE_BYTES: usize = 72;
/// Offsets in `nlmsghdr` and `inet_diag_msg`.
const MESSAGE_TYPE_OFFSET: usize = 4;
const STATE_OFFSET: usize = 1;
const UID_OFFSET: usize = 64;
const INODE_OFFSET: usize = 68;

struct SocketInfo {
    state: u8,
    uid: u32,
    inode: u32,
}

/// Shared by all lookups, so that they still work when the process has no free file descriptor.
static NETLINK_SOCKET: LazyLock<io::Result<Mutex<Socket>>> = LazyLock::new(|| {
    let socket = Socket::new(Domain::from(AF_NETLINK), Type::DGRAM, Some(Protocol::from(NETLINK_SOCK_DIAG)))?;
    // The kernel queues the response before `send` returns, so a read never has to wait.
    socket.set_nonblocking(true)?;
    Ok(Mutex::new(socket))
});

/// Opens the socket on the first call.
pub fn get_netlink_socket() -> io::Result<&'static Mutex<Socket>> {
    NETLINK_SOCKET.as_ref().map_err(|error| io::Error::other(format!("cannot open an AF_NETLINK socket: {error}")))
}

pub fn find_client_uid(peer: &Peer) -> io::Result<u32> {
    let netlink = get_netlink_socket()?.lock();
    let client = query_socket(&netlink, peer.client_address, peer.server_address, INET_DIAG_NOCOOKIE)?;
    // A closed or TIME_WAIT socket has no inode and reports uid 0. Without an exact match, the kernel returns any
    // listener on the client's port.
    if client.inode == 0 || client.state == TCP_LISTEN {
        return Err(io::Error::other("the client has closed its socket"));
    }
    // After a reset, another user's connection can reuse both addresses. The accepted socket is then gone.
    query_socket(&netlink, peer.server_address, peer.client_address, peer.socket_cookie)?;
    Ok(client.uid)
}

fn query_socket(mut netlink: &Socket, local: SocketAddr, remote: SocketAddr, cookie: u64) -> io::Result<SocketInfo> {
    netlink.send(&encode_request(local, remote, cookie))?;
    let mut response = [0; 1024];
    let length = netlink.read(&mut response)?;
    let (header, payload) = response.split_at(HEADER_BYTES);
    let read_u32 = |offset: usize| u32::from_ne_bytes(std::array::from_fn(|index| payload[offset + index]));
    match u16::from_ne_bytes([header[MESSAGE_TYPE_OFFSET], header[MESSAGE_TYPE_OFFSET + 1]]) {
        SOCK_DIAG_BY_FAMILY if length >= HEADER_BYTES + RESPONSE_BYTES => {
            Ok(SocketInfo { state: payload[STATE_OFFSET], uid: read_u32(UID_OFFSET), inode: read_u32(INODE_OFFSET) })
        }
        NLMSG_ERROR => {
            let error = io::Error::from_raw_os_error(-read_u32(0).cast_signed());
            Err(io::Error::other(format!("sock_diag lookup of {local} failed: {error}")))
        }
        other => Err(io::Error::other(format!("sock_diag returned message type {other} with {length} bytes"))),
    }
}

fn encode_request(local: SocketAddr, remote: SocketAddr, cookie: u64) -> Vec<u8> {
    let mut request = Vec::with_capacity(HEADER_BYTES + REQUEST_BYTES);
    // nlmsghdr: length, type, flags, sequence number and port id.
    request.put_u32_ne((HEADER_BYTES + REQUEST_BYTES) as u32);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(NLM_F_REQUEST);
    request.put_bytes(0, 8);
    // inet_diag_req_v2: family, protocol, extensions, padding and a mask of states.
    request.put_u8(i32::from(Domain::for_address(local)) as u8);
    request.put_u8(i32::from(Protocol::TCP) as u8);
    request.put_bytes(0, 2);
    request.put_u32_ne(u32::MAX);
    // inet_diag_sockid: ports and addresses in network byte order, interface and cookie.
    request.put_u16(local.port());
    request.put_u16(remote.port());
    for ip in [local.ip(), remote.ip()] {
        match ip {
            IpAddr::V4(ip) => {
                request.put_slice(&ip.octets());
                request.put_bytes(0, 12);
            }
            IpAddr::V6(ip) => request.put_slice(&ip.octets()),
        }
    }
    request.put_u32_ne(LOOPBACK_INTERFACE_INDEX);
    request.put_u32_ne(cookie as u32);
    request.put_u32_ne((cookie >> 32) as u32);
    request
}
