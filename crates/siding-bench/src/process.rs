//! Starts child processes and measures their resource usage.

use std::{
    net::{SocketAddr, TcpListener},
    process::{Output, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use crate::load::http::Connection;

const MEMORY_SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// Excludes the end of a process's startup or of a previous load from an idle measurement.
const IDLE_WARMUP_DURATION: Duration = Duration::from_secs(1);

pub struct ResourceUsage {
    pub memory_bytes: u64,
    cpu_time: Duration,
}

impl ResourceUsage {
    pub fn from_process_id(process_id: u32) -> Result<Self> {
        let mut system = System::new();
        let pid = Pid::from_u32(process_id);
        let refresh_kind = ProcessRefreshKind::nothing().without_tasks().with_memory().with_cpu();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, refresh_kind);
        let process = system.process(pid).with_context(|| format!("process {process_id} has exited"))?;
        Ok(Self { memory_bytes: process.memory(), cpu_time: Duration::from_millis(process.accumulated_cpu_time()) })
    }

    pub fn get_memory_megabytes(&self) -> f64 {
        self.memory_bytes as f64 / 1e6
    }
}

pub fn find_free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// An HTTP server process on loopback. It is killed on drop.
pub struct HttpServerProcess {
    pub address: SocketAddr,
    pub startup_duration: Duration,
    process_id: u32,
    _child: Child,
}

impl HttpServerProcess {
    /// Spawns `command`, and waits until it responds to HTTP requests on `address`.
    pub async fn spawn_server(command: &mut Command, address: SocketAddr) -> Result<Self> {
        let log_file = NamedTempFile::new()?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log_file.reopen()?).kill_on_drop(true);
        let started_at = Instant::now();
        let mut child =
            command.spawn().with_context(|| format!("failed to start {:?}", command.as_std().get_program()))?;
        // Baseline servers have no health endpoint, so a 4xx response also indicates readiness.
        while !fetch_health_status(address).await.is_ok_and(|status| status < 500) {
            if let Some(exit_status) = child.try_wait()? {
                bail!("the server exited with {exit_status}: {}", std::fs::read_to_string(&log_file)?.trim());
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let startup_duration = started_at.elapsed();
        let process_id = child.id().context("the server exited after startup")?;
        Ok(Self { address, startup_duration, process_id, _child: child })
    }

    pub fn read_resource_usage(&self) -> Result<ResourceUsage> {
        ResourceUsage::from_process_id(self.process_id)
    }

    /// Returns the CPU usage over `duration` as a percentage of one core.
    pub async fn measure_idle_cpu_percent(&self, duration: Duration) -> Result<f64> {
        tokio::time::sleep(IDLE_WARMUP_DURATION).await;
        let initial_cpu_time = self.read_resource_usage()?.cpu_time;
        tokio::time::sleep(duration).await;
        let used_cpu_time = self.read_resource_usage()?.cpu_time - initial_cpu_time;
        Ok(used_cpu_time.div_duration_f64(duration) * 100.0)
    }
}

async fn fetch_health_status(address: SocketAddr) -> Result<u16> {
    let request = format!("GET /healthz HTTP/1.1\r\nhost: {address}\r\n\r\n");
    let mut connection = Connection::connect_to(address).await?;
    connection.write_request(request.as_bytes()).await?;
    Ok(connection.read_response().await?.status)
}

/// Runs `command`, and returns its standard output. A non-zero exit status is an error.
pub async fn run_command(command: &mut Command) -> Result<String> {
    let output = command.output().await?;
    check_exit_status(&output)?;
    Ok(String::from_utf8(output.stdout)?)
}

fn check_exit_status(output: &Output) -> Result<()> {
    ensure!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Runs `command`, and returns its highest sampled memory usage. A non-zero exit status is an error.
pub async fn measure_peak_megabytes(command: &mut Command) -> Result<f64> {
    let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let process_id = child.id().context("the command exited before its memory was sampled")?;
    let mut completion = std::pin::pin!(child.wait_with_output());
    let mut peak_megabytes = 0.0;
    loop {
        if let Ok(output) = tokio::time::timeout(MEMORY_SAMPLE_INTERVAL, &mut completion).await {
            check_exit_status(&output?)?;
            return Ok(peak_megabytes);
        }
        // Sampling fails if the process has just exited, which the next iteration detects.
        if let Ok(usage) = ResourceUsage::from_process_id(process_id) {
            peak_megabytes = usage.get_memory_megabytes().max(peak_megabytes);
        }
    }
}
