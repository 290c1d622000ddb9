//! Finds the owner of a TCP socket with `lsof`, which is part of macOS.
//!
//! Unless it runs as root, `lsof` lists only the processes of its own user. Other users' sockets are not found.

use std::{io, process::Command};

use super::Peer;

const LSOF_PROGRAM: &str = if cfg!(target_os = "macos") { "/usr/sbin/lsof" } else { "lsof" };

pub fn find_client_uid(peer: &Peer) -> io::Result<u32> {
    // `-F un` prints one field per line: `u` and the uid of each process, then `n` and the addresses of each socket.
    let selection = format!("-iTCP:{}", peer.client_address.port());
    let output = Command::new(LSOF_PROGRAM).env_clear().args(["-n", "-P", "-w", &selection, "-F", "un"]).output()?;
    let expected_line = format!("n{}->{}", peer.client_address, peer.server_address);
    let mut process_uid = None;
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        if let Some(uid) = line.strip_prefix('u') {
            process_uid = uid.parse().ok();
        } else if line == expected_line
            && let Some(uid) = process_uid
        {
            return Ok(uid);
        }
    }
    Err(io::Error::other(format!("lsof lists no process with a socket at {}", peer.client_address)))
}
