//! Test declaration, server startup and shared helpers.

use std::{
    env,
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use siding_sqs::{
    Client, ClientBuilder, Delivery, Queue,
    sdk::{
        self,
        config::{ConfigBag, Intercept, RuntimeComponents, interceptors::BeforeTransmitInterceptorContextRef},
        error::BoxError,
        types::QueueAttributeName,
    },
};
use tempfile::TempDir;

pub const ADMIN_TOKEN: &str = "a-token-for-tests";
/// Long enough that only a hung test reaches it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);
/// Set in the subprocess that runs a test's body.
const SUBPROCESS_VARIABLE: &str = "SIDING_TEST_SUBPROCESS";

/// Declares a test against Siding and a test against moto for each function. The prefix `siding:` omits moto.
macro_rules! declare_tests {
    (siding: $($name:ident),* $(,)?) => {
        declare_tests!(@on siding, Siding, #[cfg(test)], $($name),*);
    };
    ($($name:ident),* $(,)?) => {
        declare_tests!(siding: $($name),*);
        declare_tests!(@on moto, Moto, #[ignore = "needs moto at SIDING_TEST_MOTO"], $($name),*);
    };
    (@on $module:ident, $server_kind:ident, #[$attribute:meta], $($name:ident),*) => {
        mod $module {$(
            #[test]
            #[$attribute]
            fn $name() -> anyhow::Result<()> {
                let test_path = concat!(module_path!(), "::", stringify!($name));
                crate::support::run_test(test_path, crate::support::ServerKind::$server_kind, super::$name)
            }
        )*}
    };
}
pub(crate) use declare_tests;

pub enum ServerKind {
    Siding,
    Moto,
}

/// Runs `test_body` in a subprocess whose environment has dummy credentials and a loopback endpoint. The SDK reads
/// its configuration from the environment, which a multi-threaded test process cannot safely modify.
pub fn run_test(
    test_path: &str,
    server_kind: ServerKind,
    test_body: impl AsyncFnOnce(&TestContext) -> Result<()>,
) -> Result<()> {
    if env::var_os(SUBPROCESS_VARIABLE).is_some() {
        let test = async {
            let context = TestContext::new().await?;
            test_body(&context).await
        };
        return tokio::runtime::Runtime::new()?.block_on(async { tokio::time::timeout(TEST_TIMEOUT, test).await? });
    }
    let temporary_directory = TempDir::new()?;
    let server = match server_kind {
        ServerKind::Siding => Some(start_siding_server(&temporary_directory)?),
        ServerKind::Moto => None,
    };
    let endpoint_url = match &server {
        Some(server) => server.endpoint_url.clone(),
        None => env::var("SIDING_TEST_MOTO").context("SIDING_TEST_MOTO is not set")?,
    };
    let (_crate_name, test_name) = test_path.split_once("::").context("test_path has no crate name")?;
    let output = Command::new(env::current_exe()?)
        .args([test_name, "--exact", "--include-ignored"])
        .env_clear()
        .env(SUBPROCESS_VARIABLE, "1")
        .env("HOME", temporary_directory.path())
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .env("AWS_ENDPOINT_URL", endpoint_url)
        .env("AWS_REGION", "eu-west-1")
        .env("AWS_ACCESS_KEY_ID", "admin")
        .env("AWS_SECRET_ACCESS_KEY", ADMIN_TOKEN)
        .output()?;
    // The exit status would also report success if `test_name` matched no test.
    let stdout = String::from_utf8_lossy(&output.stdout);
    ensure!(stdout.contains(" 1 passed"), "{stdout}{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// A Siding server that is killed on drop.
struct ServerProcess {
    child: Child,
    endpoint_url: String,
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        if let Err(error) = self.child.kill().and_then(|()| self.child.wait()) {
            eprintln!("failed to stop server process {}: {error}", self.child.id());
        }
    }
}

fn start_siding_server(data_directory: &TempDir) -> Result<ServerProcess> {
    let executable = match env::var_os("SIDING_BIN") {
        Some(path) => PathBuf::from(path),
        None => env::current_exe()?.with_file_name("../siding"),
    };
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let child = Command::new(&executable)
        .args(["serve", "--amqp", "off", "--http", &address.to_string(), "--data-dir"])
        .arg(data_directory.path())
        .env_clear()
        .env("SIDING_TOKEN", ADMIN_TOKEN)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .with_context(|| format!("failed to start {}: build it, or set SIDING_BIN", executable.display()))?;
    let mut server = ServerProcess { child, endpoint_url: format!("http://{address}") };
    while TcpStream::connect(address).is_err() {
        if let Some(status) = server.child.try_wait()? {
            bail!("the server exited with {status} before listening on {address}");
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(server)
}

/// An SDK interceptor that records the `X-Amz-Target` header of each request.
#[derive(Clone, Debug, Default)]
struct RequestRecorder(Arc<Mutex<Vec<String>>>);

impl Intercept for RequestRecorder {
    fn name(&self) -> &'static str {
        "RequestRecorder"
    }

    fn read_before_transmit(
        &self,
        context: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        if let Some(target) = context.request().headers().get("x-amz-target") {
            self.0.lock().push(target.to_owned());
        }
        Ok(())
    }
}

pub struct TestContext {
    pub client: Client,
    recorder: RequestRecorder,
    /// Isolates the queues of tests that share one moto server.
    queue_name_prefix: u32,
}

impl TestContext {
    async fn new() -> Result<Self> {
        let recorder = RequestRecorder::default();
        let config =
            Client::from_env().await?.get_sdk_client().config().to_builder().interceptor(recorder.clone()).build();
        let client = Client::builder().build_over(sdk::Client::from_conf(config));
        Ok(Self { client, recorder, queue_name_prefix: fastrand::u32(..) })
    }

    pub fn format_queue_name(&self, name: &str) -> String {
        format!("{}-{name}", self.queue_name_prefix)
    }

    pub fn open_queue(&self, name: &str) -> Queue {
        self.client.queue(&self.format_queue_name(name))
    }

    /// Opens the same queue as `open_queue`, through a separate client with the options of `builder`.
    pub fn open_queue_with(&self, name: &str, builder: ClientBuilder) -> Queue {
        builder.build_over(self.client.get_sdk_client().clone()).queue(&self.format_queue_name(name))
    }

    pub fn count_requests(&self, action: &str) -> usize {
        self.recorder.0.lock().iter().filter(|target| target.strip_prefix("AmazonSQS.") == Some(action)).count()
    }

    pub async fn set_attribute(&self, queue: &Queue, name: QueueAttributeName, value: &str) -> Result<()> {
        let url = queue.fetch_url().await?;
        self.client.get_sdk_client().set_queue_attributes().queue_url(url).attributes(name, value).send().await?;
        Ok(())
    }

    /// Sets a redrive policy on `queue`, and returns its dead-letter queue.
    pub async fn add_dead_letter_queue(&self, queue: &Queue, max_receive_count: u32) -> Result<Queue> {
        let dead_letter_queue = self.client.queue(&format!("dead-{}", queue.get_name()));
        let arn = dead_letter_queue.queue_arn().await?;
        let policy = serde_json::json!({"deadLetterTargetArn": arn, "maxReceiveCount": max_receive_count});
        self.set_attribute(queue, QueueAttributeName::RedrivePolicy, &policy.to_string()).await?;
        Ok(dead_letter_queue)
    }
}

pub async fn reserve_one(queue: &Queue) -> Result<Delivery> {
    let delivery = queue.reserve().wait(TEST_TIMEOUT).await?;
    delivery.with_context(|| format!("queue {:?} delivered no message within {TEST_TIMEOUT:?}", queue.get_name()))
}

/// Reserves and deletes `message_count` messages, asserts that none remain, and returns the bodies in delivery order.
pub async fn drain_messages(queue: &Queue, message_count: usize) -> Result<Vec<String>> {
    let mut bodies = Vec::new();
    while bodies.len() < message_count {
        for delivery in queue.reserve_many(10).wait(TEST_TIMEOUT).await? {
            bodies.push(delivery.body().to_owned());
            delivery.delete().await?;
        }
    }
    assert_eq!(count_ready_and_in_flight(queue).await?, [0, 0]);
    Ok(bodies)
}

pub async fn count_ready_and_in_flight(queue: &Queue) -> Result<[u64; 2]> {
    let attributes = queue.fetch_attributes().await?;
    Ok([attributes.approximate_number_of_messages, attributes.approximate_number_of_messages_not_visible])
}
