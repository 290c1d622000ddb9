//! Temporary stores, which are removed on drop.

use std::fmt;

use anyhow::{Context, Result};
use siding::Siding;
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

use crate::runner::{Runner, require_option};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StoreKind {
    Memory,
    Sqlite,
    Postgres,
}

impl StoreKind {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Sqlite, Self::Postgres];

    /// Runs `operation` on a new, empty store of this kind.
    pub async fn run_on_new_store<T>(
        self,
        runner: &Runner,
        operation: impl AsyncFnOnce(&Siding) -> Result<T>,
    ) -> Result<T> {
        TemporaryStore::new(runner, self)?.open_and_run(operation).await
    }
}

impl fmt::Display for StoreKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Memory => "memory",
            Self::Sqlite => "SQLite",
            Self::Postgres => "Postgres",
        })
    }
}

/// Returns a random name that does not collide with other users of a shared server.
pub fn generate_unique_name() -> String {
    format!("bench_{:016x}", fastrand::u64(..))
}

/// The URL of a store, with the directory or schema that contains it.
pub struct TemporaryStore {
    pub url: String,
    pub directory: TempDir,
    schema: Option<TemporarySchema>,
}

impl TemporaryStore {
    pub fn new(runner: &Runner, store_kind: StoreKind) -> Result<Self> {
        let directory = TempDir::new()?;
        let (url, schema) = match store_kind {
            StoreKind::Memory => ("memory".to_owned(), None),
            StoreKind::Sqlite => (format!("sqlite:{}", directory.path().join("queue.db").display()), None),
            StoreKind::Postgres => {
                let schema = TemporarySchema::new(runner)?;
                let separator = if schema.database_url.contains('?') { '&' } else { '?' };
                (format!("{}{separator}siding_schema={}", schema.database_url, schema.name), Some(schema))
            }
        };
        Ok(Self { url, directory, schema })
    }

    pub fn get_schema(&self) -> Result<&TemporarySchema> {
        self.schema.as_ref().context("the store is not a Postgres store")
    }

    /// Opens the store, runs `operation`, and closes the store even if `operation` fails.
    pub async fn open_and_run<T>(&self, operation: impl AsyncFnOnce(&Siding) -> Result<T>) -> Result<T> {
        let siding = Siding::open(&self.url).await?;
        let result = operation(&siding).await;
        siding.close().await?;
        result
    }

    /// Evicts the store's files from the page cache, so that subsequent reads go to disk.
    pub fn drop_page_cache(&self) -> Result<()> {
        for entry in std::fs::read_dir(&self.directory)? {
            let file = std::fs::File::open(entry?.path())?;
            // The kernel does not evict dirty pages.
            file.sync_all()?;
            #[cfg(target_os = "linux")]
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
        }
        Ok(())
    }
}

/// A unique Postgres schema name. The caller creates the schema, and it is dropped with this value.
pub struct TemporarySchema {
    database_url: String,
    pub name: String,
}

pub struct TableSize {
    pub qualified_name: String,
    /// Includes the table's indexes.
    pub total_bytes: i64,
}

impl TemporarySchema {
    pub fn new(runner: &Runner) -> Result<Self> {
        let database_url = require_option(&runner.options.postgres, "--postgres")?.clone();
        Ok(Self { database_url, name: generate_unique_name() })
    }

    pub async fn open_connection(&self) -> Result<Client> {
        let (client, connection) = tokio_postgres::connect(&self.database_url, NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    pub async fn list_tables(&self) -> Result<Vec<TableSize>> {
        let query = "SELECT relid::regclass::text, pg_total_relation_size(relid) \
                     FROM pg_stat_user_tables WHERE schemaname = $1";
        let rows = self.open_connection().await?.query(query, &[&self.name]).await?;
        Ok(rows.iter().map(|row| TableSize { qualified_name: row.get(0), total_bytes: row.get(1) }).collect())
    }

    async fn drop_schema(&self) -> Result<()> {
        let statement = format!("DROP SCHEMA IF EXISTS {} CASCADE", self.name);
        Ok(self.open_connection().await?.batch_execute(&statement).await?)
    }
}

impl Drop for TemporarySchema {
    fn drop(&mut self) {
        let drop_with_retry = async {
            match self.drop_schema().await {
                Ok(()) => Ok(()),
                // The first attempt can deadlock with a statement that a killed server left running.
                Err(_) => self.drop_schema().await,
            }
        };
        if let Err(error) = tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(drop_with_retry))
        {
            eprintln!("failed to drop schema {}: {error:#}", self.name);
        }
    }
}
