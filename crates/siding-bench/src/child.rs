//! Tasks that need a separate process. The benchmark runs its own executable with `--role` for them.

use std::{net::SocketAddr, str::FromStr};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use siding::Siding;
use tokio::process::Command;

use crate::{baselines::noop_server, load::library, process::ResourceUsage};

#[derive(Clone, Serialize, Deserialize)]
pub enum ChildTask {
    /// Runs the no-op HTTP server.
    ServeNoop { address: SocketAddr, body_bytes: usize },
    /// Fills a queue, and prints the growth of the process's memory in bytes, excluding the body cache.
    FillQueue { store_url: String, queue_name: String, message_count: u64 },
}

impl ChildTask {
    pub fn build_command(&self) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--role").arg(serde_json::to_string(self)?).kill_on_drop(true);
        Ok(command)
    }

    pub async fn run_task(self) -> Result<()> {
        match self {
            Self::ServeNoop { address, body_bytes } => noop_server::serve_requests(address, body_bytes).await,
            Self::FillQueue { store_url, queue_name, message_count } => {
                let siding = Siding::open(&store_url).await?;
                let queue = siding.queue(&queue_name).await?;
                let initial_bytes = ResourceUsage::from_process_id(std::process::id())?.memory_bytes;
                let cache_bytes = siding_core::store::StoreOptions::default().cache_bytes;
                library::fill_queue(&queue, message_count, |message| message).await?;
                let final_bytes = ResourceUsage::from_process_id(std::process::id())?.memory_bytes;
                print!("{}", final_bytes.saturating_sub(initial_bytes + cache_bytes));
                Ok(siding.close().await?)
            }
        }
    }
}

impl FromStr for ChildTask {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(text)
    }
}
