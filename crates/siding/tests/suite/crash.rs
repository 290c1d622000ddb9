//! Kills real processes. The child process is this test binary, running [`run_child_workload`].

use std::{
    io::{BufRead, BufReader, Lines},
    process::{Child, ChildStdout, Command, Stdio},
};

use siding::{Message, Siding};

use crate::support::*;

const STORE_URL_VARIABLE: &str = "SIDING_TEST_CHILD_STORE";
const READY_LINE: &str = "workload started";

pub struct ChildWorkload {
    pub process: Child,
    output_lines: Lines<BufReader<ChildStdout>>,
}

impl ChildWorkload {
    /// Returns once the child has one message in a worker, one under a timed lease and one delayed, and is pushing.
    pub fn start(store_url: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", "crash::run_child_workload", "--nocapture"])
            .env(STORE_URL_VARIABLE, store_url)
            .stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut output_lines = BufReader::new(process.stdout.take().unwrap()).lines();
        output_lines.by_ref().map(Result::unwrap).find(|line| line.ends_with(READY_LINE)).unwrap();
        Self { process, output_lines }
    }

    /// Kills the child after `push_count` acknowledged pushes. Returns the bodies of all acknowledged pushes.
    pub fn kill_after_pushes(&mut self, push_count: usize) -> Vec<String> {
        let mut acknowledged_bodies: Vec<_> = self.output_lines.by_ref().take(push_count).map(Result::unwrap).collect();
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        acknowledged_bodies.extend(self.output_lines.by_ref().map(Result::unwrap));
        acknowledged_bodies
    }
}

impl Drop for ChildWorkload {
    fn drop(&mut self) {
        if let Err(error) = self.process.kill().and_then(|()| self.process.wait()) {
            eprintln!("cannot stop child process {}: {error}", self.process.id());
        }
    }
}

/// Without `STORE_URL_VARIABLE` this is an ordinary test, which checks the initial state on a memory store.
#[tokio::test(flavor = "multi_thread")]
async fn run_child_workload() {
    let store_url = std::env::var(STORE_URL_VARIABLE);
    let siding = Siding::open(store_url.as_deref().unwrap_or("memory")).await.unwrap();
    let jobs = siding.queue("jobs").await.unwrap();
    let stream = siding.queue("stream").await.unwrap();
    push_each(&jobs, &["deleted", "timed", "running"]).await;
    jobs.push(Message::new("delayed").delay(SECOND * 3600)).await.unwrap();
    reserve_one(&jobs).await.delete().await.unwrap();
    jobs.reserve().lease(SECOND * 3600).await.unwrap();
    let (sender, mut started) = tokio::sync::mpsc::unbounded_channel();
    jobs.worker(move || sender.send(()).map(|()| std::future::pending::<()>()).unwrap()).concurrency(1).start();
    started.recv().await;
    assert_eq!(get_counts(&jobs).await, [0, 1, 2, 0]);
    if store_url.is_ok() {
        println!("{READY_LINE}");
        let push_forever = async |task_index| {
            for push_index in 0.. {
                stream.push(format!("{task_index}-{push_index}")).await.unwrap();
                println!("{task_index}-{push_index}");
                // Slows down so that the stdout pipe does not fill while the parent is not reading it.
                if push_index > 200 {
                    tokio::time::sleep(SECOND / 4).await;
                }
            }
        };
        futures_util::future::join_all((0..20).map(push_forever)).await;
    }
}

/// Asserts the store's state after the child was killed and its worker's lease has expired.
pub async fn assert_state_after_crash(siding: &Siding, acknowledged_bodies: Vec<String>) {
    let jobs = siding.queue("jobs").await.unwrap();
    let redelivered = reserve_one(&jobs).await;
    assert_eq!(redelivered.text().unwrap(), "running");
    assert_eq!(redelivered.get_attempt(), 2, "a crash during the handler increments the failure count");
    assert_eq!(get_counts(&jobs).await, [0, 1, 2, 0]);
    let stream = siding.queue("stream").await.unwrap();
    let mut stored_bodies = std::collections::HashSet::new();
    while get_counts(&stream).await[0] > 0 {
        stored_bodies.extend(reserve_all_bodies(&stream).await);
    }
    assert!(acknowledged_bodies.iter().all(|body| stored_bodies.contains(body)));
}

#[tokio::test]
async fn kill_loses_no_acknowledged_push_and_releases_worker_leases() {
    let directory = tempfile::TempDir::new().unwrap();
    let store_url = format!("sqlite:{}", directory.path().join("queue.db").display());
    let mut child = ChildWorkload::start(&store_url);
    let error = Siding::open(&store_url).await.unwrap_err().to_string();
    assert!(error.contains(&format!("in use by process {}", child.process.id())), "{error}");

    let acknowledged_bodies = child.kill_after_pushes(2000);
    assert_state_after_crash(&Siding::open(&store_url).await.unwrap(), acknowledged_bodies).await;
}
