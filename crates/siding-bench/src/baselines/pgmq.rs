//! pgmq, a queue implemented as Postgres functions.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use tokio::process::Command;
use tokio_postgres::{Client, Statement};

use super::{BATCH_SIZE, MessageCounts};
use crate::{
    load::{
        LoadSize,
        feature::{GROUP_COUNT, QueueFeature},
        generate_text,
    },
    process::run_command,
    runner::Runner,
    statistics::compute_rate,
    store::TemporarySchema,
};

const PGMQ_VERSION: &str = "0.34.0-alpha.7";

/// Reads the installation script from the crate `pgmq`. `cargo info` downloads and unpacks that crate.
async fn read_install_script() -> Result<String> {
    run_command(Command::new("cargo").args(["info", "--quiet", &format!("pgmq@{PGMQ_VERSION}")])).await?;
    let cargo_home = match std::env::var_os("CARGO_HOME") {
        Some(path) => PathBuf::from(path),
        None => std::env::home_dir().context("neither CARGO_HOME nor a home directory is set")?.join(".cargo"),
    };
    let registries_directory = cargo_home.join("registry/src");
    let script_path = format!("pgmq-{PGMQ_VERSION}/src/install/embedded/sql/pgmq.sql");
    std::fs::read_dir(&registries_directory)?
        .flatten()
        .find_map(|registry| std::fs::read_to_string(registry.path().join(&script_path)).ok())
        .with_context(|| format!("no registry in {} contains {script_path}", registries_directory.display()))
}

/// Connections that each send, read and delete a batch in a loop.
#[derive(Clone, Copy)]
pub struct PgmqLoad {
    size: LoadSize,
    batch_size: usize,
    feature: QueueFeature,
}

struct PreparedClient {
    client: Client,
    send: Statement,
    read: Statement,
    delete: Statement,
}

impl PgmqLoad {
    /// The configuration with the highest throughput: large batches, and one connection per core.
    pub fn new_batched(feature: QueueFeature) -> Self {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        Self { size: LoadSize::from_client_count(core_count), batch_size: BATCH_SIZE, feature }
    }

    /// One message per call, and one connection per client.
    pub fn new_unbatched(size: LoadSize) -> Self {
        Self { size, batch_size: 1, feature: QueueFeature::Plain }
    }

    /// Returns cycles per second.
    pub async fn measure_rate(self, runner: &Runner) -> Result<f64> {
        // pgmq is installed in a temporary schema, so that an existing installation in the database is unaffected.
        let schema = TemporarySchema::new(runner)?;
        let admin_client = schema.open_connection().await?;
        admin_client.batch_execute(&read_install_script().await?.replace("pgmq", &schema.name)).await?;
        admin_client.batch_execute(&format!("SELECT {}.create('work')", schema.name)).await?;
        let bodies = vec![format!("\"{}\"", generate_text(self.size.body_bytes)); self.batch_size];
        let clients = try_join_all((0..self.size.client_count).map(|_| self.prepare_client(&schema))).await?;

        let started_at = Instant::now();
        let duration = runner.get_load_duration();
        let counts =
            try_join_all(clients.iter().map(|client| client.run_cycles(&bodies, started_at, duration))).await?;
        let total: MessageCounts = counts.into_iter().sum();
        let rate = compute_rate(total.removed, started_at);
        let count_query = format!("SELECT count(*) FROM {}.q_work", schema.name);
        total.check_remaining_count(admin_client.query_one(&count_query, &[]).await?.get(0))?;
        Ok(rate)
    }

    async fn prepare_client(self, schema: &TemporarySchema) -> Result<PreparedClient> {
        let read_function = match self.feature {
            QueueFeature::Plain => "read",
            QueueFeature::FairGroups => "read_grouped_rr",
            QueueFeature::OrderedGroups => "read_grouped_head",
            other => bail!("pgmq has no equivalent of {:?}", other.get_label()),
        };
        // Renaming the schema in the installation script also renamed the header `x-pgmq-group`.
        let name = &schema.name;
        let headers_argument = if self.feature == QueueFeature::Plain {
            String::new()
        } else {
            format!(
                ", ARRAY(SELECT jsonb_build_object('x-{name}-group', floor(random() * {GROUP_COUNT})::text) \
                 FROM unnest($1::text[]))"
            )
        };
        let send_sql = format!("SELECT count(*) FROM {name}.send_batch('work', $1::text[]::jsonb[]{headers_argument})");
        let read_sql = format!("SELECT msg_id, message::text FROM {name}.{read_function}('work', 30, $1)");
        let delete_sql = format!("SELECT count(*) FROM {name}.delete('work', $1::int8[])");
        let client = schema.open_connection().await?;
        let send = client.prepare(&send_sql).await?;
        let read = client.prepare(&read_sql).await?;
        let delete = client.prepare(&delete_sql).await?;
        Ok(PreparedClient { client, send, read, delete })
    }
}

impl PreparedClient {
    async fn run_cycles(&self, bodies: &[String], started_at: Instant, duration: Duration) -> Result<MessageCounts> {
        let mut counts = MessageCounts::default();
        while started_at.elapsed() < duration {
            let sent_count: i64 = self.client.query_one(&self.send, &[&bodies]).await?.get(0);
            let rows = self.client.query(&self.read, &[&(bodies.len() as i32)]).await?;
            let message_ids: Vec<i64> = rows.iter().map(|row| row.get(0)).collect();
            let deleted_count: i64 = self.client.query_one(&self.delete, &[&message_ids]).await?.get(0);
            counts.pushed += sent_count.unsigned_abs();
            counts.removed += deleted_count.unsigned_abs();
        }
        Ok(counts)
    }
}
