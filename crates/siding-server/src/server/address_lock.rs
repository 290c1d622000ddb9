//! Lock files in the data directory that record which HTTP addresses its servers listen at.
//!
//! A server holds the lock only while it listens, and the kernel releases it if the process dies. So while the lock is
//! held, no other program can own the address, and the CLI may send it the admin token of that data directory.

use std::{
    fs::{File, TryLockError},
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

fn get_lock_path(data_directory: &Path, address: SocketAddr) -> PathBuf {
    // Some file systems do not allow a colon in a name.
    let ip = address.ip().to_canonical().to_string().replace(':', "_");
    data_directory.join(format!(".http-{ip}-{}.lock", address.port()))
}

/// Locks the file for `address`, which this process must have bound. Closing the result releases the lock.
pub fn lock_address(data_directory: &Path, address: SocketAddr) -> io::Result<File> {
    let path = get_lock_path(data_directory, address);
    let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    // Only the momentary shared lock of `is_locked` can block this call.
    file.lock()?;
    Ok(file)
}

/// Lists the existing lock files of listeners that would accept a connection to `address`, an address of this host.
pub fn find_lock_files(data_directory: &Path, address: SocketAddr) -> Vec<PathBuf> {
    let ip = address.ip().to_canonical();
    // A listener at `[::]` is dual-stack.
    let mut listener_ips = vec![ip, Ipv6Addr::UNSPECIFIED.into()];
    if ip.is_ipv4() {
        listener_ips.push(Ipv4Addr::UNSPECIFIED.into());
    }
    let paths = listener_ips.into_iter().map(|ip| get_lock_path(data_directory, SocketAddr::new(ip, address.port())));
    paths.filter(|path| path.is_file()).collect()
}

pub fn is_locked(path: &Path) -> io::Result<bool> {
    match File::open(path)?.try_lock_shared() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
