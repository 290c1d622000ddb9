//! `siding migrate`: migrates a store to this release's format without starting a server.

use std::{io::Write, path::PathBuf};

use anyhow::bail;
use siding::Siding;
use siding_core::store::PostgresStore;

use super::output::print_line;
use crate::{
    config::{STORE_FILE, resolve_data_directory},
    server::ServerOptions,
};

const EXAMPLES: &str = "\
Examples:
  SIDING_STORE=postgres://owner:password@host/db siding migrate
  siding migrate --print --store postgres://host/db > migration.sql";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct MigrateOptions {
    /// Prints the SQL for a Postgres store, for its owner to run, without connecting
    #[arg(long)]
    print: bool,
    /// sqlite:PATH or postgres://… [default: SQLite in the data directory]
    #[arg(long, env = "SIDING_STORE", hide_env_values = true)]
    store: Option<String>,
    /// The directory of the default store [default: the platform's data directory]
    #[arg(long, env = "SIDING_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The server's TOML settings file, for its `store` and `data_dir`
    #[arg(long, env = "SIDING_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl MigrateOptions {
    pub async fn run_command(self) -> anyhow::Result<()> {
        let store_url = self.resolve_store_url()?;
        let (scheme, location) = store_url.split_once(':').unwrap_or((store_url.as_str(), ""));
        match scheme {
            "postgres" | "postgresql" if self.print => {
                let script = PostgresStore::render_migration_sql(&store_url)?;
                return Ok(std::io::stdout().write_all(script.as_bytes())?);
            }
            "postgres" | "postgresql" => PostgresStore::migrate(&store_url).await?,
            "sqlite" if self.print => bail!("--print needs a Postgres store; set one with --store or SIDING_STORE"),
            "sqlite" => {
                // Opening would create an empty store, and hide a wrong path.
                let path = location.strip_prefix("//").unwrap_or(location);
                if !std::fs::exists(path)? {
                    bail!("the SQLite store {path} does not exist; `siding serve` creates it");
                }
                Siding::open(&store_url).await?.close().await?;
            }
            // The error omits the value, because it may contain a password.
            _ => bail!("the store to migrate must be `sqlite:PATH` or `postgres://…`"),
        }
        Ok(print_line("The store is up to date.")?)
    }

    /// Returns the URL of the store that `siding serve` would open.
    fn resolve_store_url(&self) -> anyhow::Result<String> {
        let mut options = ServerOptions::default();
        options.config.clone_from(&self.config);
        options.store.clone_from(&self.store);
        options.data_dir.clone_from(&self.data_dir);
        let options = options.merge_settings_file()?;
        match options.store {
            Some(store) => Ok(store),
            None => Ok(format!("sqlite:{}", resolve_data_directory(options.data_dir)?.join(STORE_FILE).display())),
        }
    }
}
