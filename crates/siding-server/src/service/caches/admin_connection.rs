//! The connection over which Siding manages a cache process: its ACL, its storage limit and its statistics.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    time::Duration,
};

use anyhow::ensure;
use aws_lc_rs::digest::{SHA256, digest};
use redis::{InfoDict, RedisResult, aio::MultiplexedConnection, cmd};
use tokio::time::{sleep, timeout};

use super::{CacheSpec, process::AOF_DIRECTORY};

/// Allows every command except those that change limits, move files, load modules, replicate, open connections or
/// stop the process. Job libraries need to list clients and to read the eviction policy.
pub const CLIENT_ACL_RULES: [&str; 6] =
    ["+@all", "-@admin", "-migrate", "+client|list", "+client|unblock", "+config|get"];
/// Added at the storage limit, where the only allowed writes are those that free space.
const STORAGE_FULL_ACL_RULES: [&str; 5] = ["-@write", "+del", "+unlink", "+flushdb", "+flushall"];
pub const ADMIN_ACL_USER: &str = "siding";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const READINESS_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns the ACL rule that adds `password` by its SHA-256 digest.
pub fn format_password_rule(password: &str) -> String {
    format!("#{}", hex::encode(digest(&SHA256, password.as_bytes())))
}

pub struct AdminConnection(MultiplexedConnection);

impl AdminConnection {
    /// Fails unless the process runs in `directory`. The password is not sufficient to identify it, because a server
    /// that was restored from a backup has the original's passwords.
    pub async fn open_connection(spec: &CacheSpec, bind_ip: IpAddr, directory: &Path) -> anyhow::Result<Self> {
        let address = SocketAddr::new(bind_ip, spec.port);
        let client = redis::Client::open(format!("redis://{ADMIN_ACL_USER}:{}@{address}", spec.admin_password))?;
        let mut connection = timeout(CONNECT_TIMEOUT, client.get_multiplexed_async_connection()).await??;
        let [_, actual_directory]: [String; 2] =
            cmd("CONFIG").arg(&["GET", "dir"]).query_async(&mut connection).await?;
        ensure!(
            Path::new(&actual_directory) == directory.canonicalize()?,
            "the cache at {address} belongs to another server: its directory is {actual_directory}"
        );
        Ok(Self(connection))
    }

    /// Polls until the process has loaded its data and accepts commands.
    pub async fn connect_when_ready(spec: &CacheSpec, bind_ip: IpAddr, directory: &Path) -> Self {
        loop {
            // Unlike CONFIG, DBSIZE fails while the append-only file is loading.
            if let Ok(mut connection) = Self::open_connection(spec, bind_ip, directory).await
                && cmd("DBSIZE").exec_async(&mut connection.0).await.is_ok()
            {
                return connection;
            }
            sleep(READINESS_POLL_INTERVAL).await;
        }
    }

    pub async fn fetch_info(&mut self) -> RedisResult<InfoDict> {
        cmd("INFO").query_async(&mut self.0).await
    }

    /// Replaces the password and the command permissions of the user that clients connect as.
    pub async fn set_client_acl(&mut self, password: &str, is_refusing_writes: bool) -> RedisResult<()> {
        let mut command = cmd("ACL");
        command.arg(&["SETUSER", "default", "resetpass", &format_password_rule(password)]).arg(&CLIENT_ACL_RULES);
        if is_refusing_writes {
            command.arg(&STORAGE_FULL_ACL_RULES);
        }
        command.exec_async(&mut self.0).await
    }

    /// Starts an AOF rewrite if one is due. Returns whether writes must be refused to stay within `limit_bytes`.
    pub async fn enforce_storage_limit(&mut self, directory: &Path, limit_bytes: u64) -> RedisResult<bool> {
        let used_bytes = measure_disk_usage(directory);
        if used_bytes < limit_bytes / 4 {
            return Ok(false);
        }
        let info = self.fetch_info().await?;
        let get_number = |field| info.get::<u64>(field).unwrap_or(0);
        let aof_bytes = get_number("aof_current_size");
        let base_bytes = get_number("aof_base_size");
        let dataset_bytes = get_number("used_memory_dataset");
        // A rewrite stores the data set again before it removes the old files.
        let peak_rewrite_bytes = aof_bytes + dataset_bytes.min(aof_bytes);
        let is_full = used_bytes.max(peak_rewrite_bytes) > limit_bytes / 5 * 4;
        let min_growth_bytes = if is_full { 0 } else { base_bytes / 2 };
        if aof_bytes > base_bytes + min_growth_bytes && get_number("aof_rewrite_in_progress") == 0 {
            cmd("BGREWRITEAOF").exec_async(&mut self.0).await?;
        }
        Ok(is_full)
    }

    pub async fn send_shutdown(&mut self) -> RedisResult<()> {
        match cmd("SHUTDOWN").exec_async(&mut self.0).await {
            // A successful SHUTDOWN closes the connection without a reply.
            Err(error) if error.is_io_error() => Ok(()),
            result => result,
        }
    }
}

/// Returns the total size in bytes of the files in a cache's `directory`.
pub fn measure_disk_usage(directory: &Path) -> u64 {
    // Errors are skipped: the AOF directory may not exist, and a rewrite removes files concurrently.
    let directories = [directory.to_owned(), directory.join(AOF_DIRECTORY)];
    let entries = directories.into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|metadata| metadata.len()).sum()
}
