//! Configuring, starting and stopping one Valkey process.

use std::{
    io,
    net::{IpAddr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    process::Child,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    CacheSettings, CacheSpec,
    admin_connection::{ADMIN_ACL_USER, AdminConnection, CLIENT_ACL_RULES, format_password_rule},
};
use crate::{
    error::{Result, ServiceError},
    util::{files::create_private_directory, process::build_dependent_command},
};

pub const AOF_DIRECTORY: &str = "appendonlydir";
/// The only variables that Valkey inherits. The server's environment holds secrets, some under names of the user's choice.
const INHERITED_VARIABLES: [&str; 7] = ["PATH", "HOME", "TZ", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"];
/// The time between SIGTERM and SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const PORT_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_PORT_POLLS: usize = 50;

impl CacheSettings {
    pub fn find_program(&self) -> Result<PathBuf> {
        if let Some(program) = &self.program {
            return which::which(program).map_err(|_| {
                ServiceError::invalid(format_args!(
                    "--cache-program is {program:?}, which is not an executable. Install valkey-server or redis-server \
                     (`apt install valkey-server`, `brew install valkey`), and specify its path"
                ))
            });
        }
        which::which("valkey-server").or_else(|_| which::which("redis-server")).map_err(|_| {
            ServiceError::invalid(
                "caches require valkey-server or redis-server, and neither is on the server's PATH. Install one (`apt \
                 install valkey-server`, `brew install valkey`), or specify its path with --cache-program",
            )
        })
    }
}

pub fn is_port_free(address: IpAddr, port: u16) -> bool {
    TcpListener::bind((address, port)).is_ok()
}

/// Builds the configuration that Valkey reads from standard input. It contains only digests of the passwords.
fn build_configuration(spec: &CacheSpec, bind_ip: IpAddr) -> String {
    // Client buffers count towards `maxmemory`, so without a limit they evict every key. With one, Valkey disconnects
    // the clients with the largest buffers first.
    let max_client_memory = spec.memory_bytes / 4;
    // A client that writes a value and reads it back has it in two buffers, each of which the allocator can round up
    // by a quarter.
    let max_value_bytes = max_client_memory / 3;
    let lines = [
        format!("bind {bind_ip}"),
        format!("port {}", spec.port),
        format!("maxmemory {}", spec.memory_bytes / 4 * 3),
        format!("maxmemory-clients {max_client_memory}"),
        // `maxmemory-clients` is checked between commands; this also stops one command's reply from growing.
        format!("client-output-buffer-limit normal {max_client_memory} 0 0"),
        format!("client-query-buffer-limit {max_client_memory}"),
        format!("proto-max-bulk-len {max_value_bytes}"),
        format!("maxmemory-policy {}", spec.eviction),
        "save \"\"".to_owned(),
        format!("appendonly {}", if spec.storage_bytes.is_some() { "yes" } else { "no" }),
        "appendfsync everysec".to_owned(),
        "loglevel warning".to_owned(),
        format!("user default on {} ~* &* {}", format_password_rule(&spec.password), CLIENT_ACL_RULES.join(" ")),
        format!("user {ADMIN_ACL_USER} on {} ~* &* +@all", format_password_rule(&spec.admin_password)),
    ];
    lines.join("\n") + "\n"
}

pub struct CacheProcess {
    child: Child,
    /// Returns the last line of the process's output.
    output_task: JoinHandle<String>,
}

impl CacheProcess {
    pub async fn start_process(spec: &CacheSpec, settings: &CacheSettings, directory: &Path) -> anyhow::Result<Self> {
        create_private_directory(directory)?;
        reclaim_port(spec, settings.bind_ip, directory).await?;
        let mut command = build_dependent_command(settings.find_program()?.as_os_str(), ["-"])?;
        command.env_clear();
        command.envs(INHERITED_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.current_dir(directory).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let mut stdin = child.stdin.take().context("the cache process has no standard input pipe")?;
        let stdout = child.stdout.take().context("the cache process has no standard output pipe")?;
        let stderr = child.stderr.take().context("the cache process has no standard error pipe")?;
        stdin.write_all(build_configuration(spec, settings.bind_ip).as_bytes()).await?;
        let output_task = tokio::spawn(log_output(spec.app.clone(), spec.name.clone(), stdout.chain(stderr)));
        Ok(Self { child, output_task })
    }

    /// Waits until the process exits. Returns an error with its exit status and its last line of output.
    pub async fn wait_for_exit(&mut self) -> anyhow::Error {
        let exit_status = match self.child.wait().await {
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        // A forked AOF rewrite can keep the pipes open. The error then omits the output.
        let last_line = timeout(OUTPUT_DRAIN_TIMEOUT, &mut self.output_task).await.ok().and_then(Result::ok);
        anyhow!("the process exited ({exit_status}): {}", last_line.unwrap_or_default())
    }

    /// Sends SIGTERM, on which Valkey flushes its append-only file, and SIGKILL after [`STOP_TIMEOUT`].
    pub async fn stop_process(mut self) -> io::Result<()> {
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process(pid, Signal::TERM)?;
        }
        match timeout(STOP_TIMEOUT, self.child.wait()).await {
            Ok(exit_status) => exit_status.map(drop),
            Err(_) => self.child.kill().await,
        }
    }
}

/// Logs each line of `output` at debug level, and returns the last line.
async fn log_output(app: String, cache: String, output: impl AsyncRead + Unpin) -> String {
    let mut lines = BufReader::new(output).lines();
    let mut last_line = String::new();
    while let Ok(Some(line)) = lines.next_line().await {
        tracing::debug!(app, cache, line);
        last_line = line;
    }
    last_line
}

/// Stops this cache's orphaned process, if one outlived a killed server, and waits until `spec.port` is free.
async fn reclaim_port(spec: &CacheSpec, bind_ip: IpAddr, directory: &Path) -> anyhow::Result<()> {
    if !is_port_free(bind_ip, spec.port)
        && let Ok(mut connection) = AdminConnection::open_connection(spec, bind_ip, directory).await
        && let Err(error) = connection.send_shutdown().await
    {
        tracing::warn!(app = spec.app, cache = spec.name, "cannot stop the cache's previous process: {error}");
    }
    for _ in 0..MAX_PORT_POLLS {
        if is_port_free(bind_ip, spec.port) {
            return Ok(());
        }
        sleep(PORT_POLL_INTERVAL).await;
    }
    bail!("port {} is in use by another process", spec.port)
}
