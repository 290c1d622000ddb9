//! Runs the `siding` binary as a child process, and calls its HTTP API and its CLI.

use std::{
    collections::HashMap,
    fs::File,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Output, Stdio},
};

use reqwest::{Method, RequestBuilder};
use serde_json::Value;
use siding::{Queue, Siding};
use tempfile::TempDir;

use crate::support::{self, Kind, TestContext, wait_until};

#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Memory,
    Sqlite,
    Postgres,
}

pub fn create_http_client() -> reqwest::Client {
    // The only error is that another test has already installed the provider.
    drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

/// Builds a command for the `siding` binary that inherits no environment variable except `PATH`.
pub fn build_siding_command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_siding"));
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

pub struct Server {
    pub directory: TempDir,
    pub url: String,
    pub amqp_address: String,
    pub store: Option<String>,
    process: Option<Child>,
}

impl Server {
    /// Creates the temporary directory without starting the process.
    pub fn create_unstarted(store: Store) -> Self {
        let store = match store {
            Store::Memory => Some("memory".to_owned()),
            Store::Sqlite => None,
            Store::Postgres => Some(support::create_postgres_url()),
        };
        Self {
            directory: TempDir::new().unwrap(),
            url: String::new(),
            amqp_address: String::new(),
            store,
            process: None,
        }
    }

    pub async fn start(store: Store) -> Self {
        let mut server = Self::create_unstarted(store);
        server.start_process(&[]).await;
        server
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn read_log(&self) -> String {
        std::fs::read_to_string(self.get_path("log")).unwrap()
    }

    pub fn read_token(&self) -> String {
        std::fs::read_to_string(self.get_path("data/token")).unwrap().trim().to_owned()
    }

    fn spawn_process(&mut self, variables: &[(&str, &str)]) {
        let mut command = build_siding_command();
        command.env("SIDING_DATA_DIR", self.get_path("data")).env("SIDING_AMQP", "127.0.0.1:0");
        if variables.iter().all(|(name, _)| *name != "PORT") {
            command.env("SIDING_HTTP", "127.0.0.1:0");
        }
        if let Some(store_url) = &self.store {
            command.env("SIDING_STORE", store_url);
        }
        command.envs(variables.iter().copied());
        self.process = Some(command.stderr(File::create(self.get_path("log")).unwrap()).spawn().unwrap());
    }

    /// Starts or restarts the process on ephemeral ports, and reads their addresses from its log.
    pub async fn start_process(&mut self, variables: &[(&str, &str)]) {
        self.spawn_process(variables);
        wait_until(async || self.read_log().contains("admin token is") || self.read_log().contains("error:")).await;
        let log = self.read_log();
        let parse_address = |protocol| {
            log.split(&format!(" {protocol}=\"")).nth(1).and_then(|rest| rest.split('"').next()).expect(&log).to_owned()
        };
        self.url = parse_address("http").replace("[::]", "127.0.0.1").replace("0.0.0.0", "127.0.0.1");
        self.amqp_address = parse_address("amqp");
    }

    /// Starts the process, asserts that it exits with a failure status, and returns its log.
    pub fn start_process_expecting_failure(&mut self, variables: &[(&str, &str)]) -> String {
        self.spawn_process(variables);
        assert!(!self.process.take().unwrap().wait().unwrap().success());
        self.read_log()
    }

    pub fn stop_process(&mut self, signal: &str) -> ExitStatus {
        let mut process = self.process.take().unwrap();
        send_signal(&process, signal);
        process.wait().unwrap()
    }

    pub fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        create_http_client().request(method, format!("{}{path}", self.url))
    }

    /// Posts `body` with the form content type, as `curl -d` does.
    pub async fn post_body(&self, path: &str, body: impl ToString) -> (u16, Value) {
        send_request(
            self.build_request(Method::POST, path)
                .header("content-type", "application/x-www-form-urlencoded")
                .body(body.to_string()),
        )
        .await
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        send_request(self.build_request(Method::GET, path)).await
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = build_siding_command();
        command.args(arguments).current_dir(self.directory.path()).stdin(Stdio::null());
        command.env("SIDING_URL", &self.url).env("SIDING_DATA_DIR", self.get_path("data"));
        command
    }

    fn capture_output(&self, command_line: &str) -> Output {
        self.build_command(&command_line.split(' ').collect::<Vec<_>>()).output().unwrap()
    }

    /// Runs `command_line`, asserts that it succeeds, and returns its standard output.
    pub fn run_cli(&self, command_line: &str) -> String {
        let output = self.capture_output(command_line);
        assert!(output.status.success(), "siding {command_line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn run_cli_json(&self, command_line: &str) -> Value {
        serde_json::from_str(&self.run_cli(&format!("{command_line} --json"))).unwrap()
    }

    /// Runs `command_line`, asserts that it fails, and returns its standard output and standard error.
    pub fn run_cli_expecting_failure(&self, command_line: &str) -> String {
        let output = self.capture_output(command_line);
        assert!(!output.status.success(), "siding {command_line} succeeded");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    pub fn get_app_variables(&self, app: &str) -> HashMap<String, String> {
        serde_json::from_value(self.run_cli_json(&format!("env {app}"))).unwrap()
    }

    pub async fn connect_client(&self, user: &str, password: &str) -> siding::Result<Siding> {
        Siding::open(&self.url.replace("://", &format!("://{user}:{password}@"))).await
    }

    /// Opens a queue with the admin token.
    pub async fn open_queue(&self, app: &str, name: &str) -> Queue {
        self.connect_client("admin", &self.read_token()).await.unwrap().get_app(app).queue(name).await.unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.process.is_some() {
            self.stop_process("KILL");
        }
    }
}

pub fn send_signal(process: &Child, signal: &str) {
    let kill_command = format!("kill -{signal} {}", process.id());
    assert!(Command::new("sh").args(["-c", &kill_command]).status().unwrap().success());
}

/// Returns the status code and the JSON body of the response. An empty body is returned as null.
pub async fn send_request(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    let body = response.bytes().await.unwrap();
    (status, if body.is_empty() { Value::Null } else { serde_json::from_slice(&body).unwrap() })
}

/// Creates a context whose client connects to a router that is mounted under a path prefix in this process.
pub async fn create_remote_context() -> TestContext {
    let mut context = TestContext::new(Kind::Remote).await;
    let doors = siding_server::Doors::new(&context.host, "secret").unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://admin:secret@{}/mounted", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().nest_service("/mounted", doors.router())).into_future());
    context.siding = Siding::open(&url).await.unwrap();
    context
}
