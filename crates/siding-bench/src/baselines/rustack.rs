//! `rustack`, an in-memory SQS emulator.

use anyhow::Result;
use tempfile::TempDir;
use tokio::process::Command;

use crate::{
    load::requests::HttpLoad,
    process::{HttpServerProcess, find_free_address},
    runner::{Runner, require_option},
};

/// Returns cycles per second.
pub async fn measure_rate(runner: &Runner, load: HttpLoad) -> Result<f64> {
    // The path must be absolute, because the process runs in a different working directory.
    let executable = std::path::absolute(require_option(&runner.options.rustack, "--rustack")?)?;
    let address = find_free_address()?;
    let working_directory = TempDir::new()?;
    let mut command = Command::new(executable);
    command.current_dir(&working_directory).env("GATEWAY_LISTEN", address.to_string()).env("LOG_LEVEL", "error");
    let _server = HttpServerProcess::spawn_server(&mut command, address).await?;
    load.measure_on_addresses(vec![address], runner.get_load_duration()).await
}
