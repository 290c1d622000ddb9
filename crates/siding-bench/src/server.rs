//! The Siding server as a child process.

use std::{net::SocketAddr, path::PathBuf, rc::Rc};

use anyhow::{Result, ensure};
use axum::http::Method;
use siding::{Siding, internal::remote::Client};
use tokio::process::Command;
use url::Url;

use crate::{
    process::{HttpServerProcess, find_free_address},
    runner::{Runner, require_option},
    statistics::measure_median_millis,
    store::{StoreKind, TemporaryStore, generate_unique_name},
};

#[derive(Clone, Copy)]
pub enum ConsolePage {
    Overview,
    Queue,
}

impl ConsolePage {
    pub const ALL: [Self; 2] = [Self::Overview, Self::Queue];

    pub fn get_label(self) -> &'static str {
        match self {
            Self::Overview => "console overview",
            Self::Queue => "console queue page",
        }
    }
}

pub struct Server {
    pub process: HttpServerProcess,
    pub admin_token: String,
    amqp_address: SocketAddr,
    executable: PathBuf,
    /// Fields are dropped in order, so the process is killed before its store is removed.
    pub store: Rc<TemporaryStore>,
}

impl Server {
    pub async fn start_with_new_store(runner: &Runner, store_kind: StoreKind) -> Result<Self> {
        Self::start_with_store(runner, Rc::new(TemporaryStore::new(runner, store_kind)?)).await
    }

    pub async fn start_with_caches(runner: &Runner) -> Result<Self> {
        require_option(&runner.options.valkey, "--valkey")?;
        Self::start_with_new_store(runner, StoreKind::Sqlite).await
    }

    pub async fn start_with_store(runner: &Runner, store: Rc<TemporaryStore>) -> Result<Self> {
        let default_executable = Some(std::env::current_exe()?.with_file_name("siding")).filter(|path| path.exists());
        let executable = require_option(&runner.options.siding.clone().or(default_executable), "--siding")?.clone();
        let http_address = find_free_address()?;
        let amqp_address = find_free_address()?;
        let admin_token = generate_unique_name();
        let mut command = Command::new(&executable);
        command.args(["serve", "--http", &http_address.to_string(), "--amqp", &amqp_address.to_string()]);
        command.arg("--data-dir").arg(store.directory.path());
        // The store URL can contain a password, so it is not passed as an argument.
        command.env("SIDING_STORE", &store.url).env("SIDING_TOKEN", &admin_token);
        if let Some(valkey_executable) = &runner.options.valkey {
            command.env("SIDING_CACHE_PROGRAM", valkey_executable);
        }
        let process = HttpServerProcess::spawn_server(&mut command, http_address).await?;
        Ok(Self { process, admin_token, amqp_address, executable, store })
    }

    pub fn get_http_url(&self) -> String {
        format!("http://{}", self.process.address)
    }

    fn get_admin_url(&self) -> String {
        format!("http://admin:{}@{}", self.admin_token, self.process.address)
    }

    pub fn get_amqp_url(&self) -> Result<Url> {
        Ok(format!("amqp://admin:{}@{}", self.admin_token, self.amqp_address).parse()?)
    }

    /// Connects the library API to this server, for case setup and verification.
    pub async fn connect_library(&self) -> Result<Siding> {
        Ok(Siding::open(&self.get_admin_url()).await?)
    }

    pub fn create_admin_client(&self) -> Result<Client> {
        Ok(Client::new(&self.get_admin_url())?)
    }

    /// Checks the total number of messages in all queues.
    pub async fn check_message_count(&self, expected: u64) -> Result<()> {
        let queues = self.create_admin_client()?.list_queues(None).await?;
        let actual: u64 = queues.iter().map(|queue| queue.counts.get_total()).sum();
        ensure!(actual == expected, "the server has {actual} messages, expected {expected}");
        Ok(())
    }

    /// Builds a `siding` CLI command that connects to this server.
    pub fn build_cli_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.executable);
        command.args(arguments).kill_on_drop(true);
        command.env("SIDING_URL", self.get_http_url()).env("SIDING_TOKEN", &self.admin_token);
        command
    }

    /// Fetches a console page, and checks that it shows `queue_name`, a queue of the default app.
    pub async fn fetch_console_page(&self, page: ConsolePage, queue_name: &str) -> Result<()> {
        let path: &[&str] = match page {
            ConsolePage::Overview => &[],
            ConsolePage::Queue => &["apps", "default", "queues", queue_name],
        };
        let client = Client::new(&self.get_http_url())?;
        let request = client.build_request(Method::GET, path).bearer_auth(&self.admin_token);
        let html = client.send_request(request).await?.text().await?;
        ensure!(html.contains(queue_name), "the {} does not contain {queue_name:?}", page.get_label());
        Ok(())
    }

    pub async fn measure_console_page_millis(&self, page: ConsolePage, queue_name: &str) -> Result<f64> {
        measure_median_millis(async |_| self.fetch_console_page(page, queue_name).await).await
    }
}
