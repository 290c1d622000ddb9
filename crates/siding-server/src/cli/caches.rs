//! `siding caches`.

use reqwest::Method;

use super::{
    arguments::{ResourceName, build_confirmation_error},
    client::ApiClient,
    output::{OutputFormat, format_count, format_optional, print_json, print_line, print_table, row},
};
use crate::{
    service::caches::{CacheView, Eviction, NewCache},
    util::units::{self, format_bytes},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Starts a Valkey server for an app, and waits until it responds
    #[command(
        after_help = "Examples:\n  siding caches create shop sessions\n  siding caches create shop jobs --memory 512 --eviction noeviction --persist --storage 5"
    )]
    Create {
        #[command(flatten)]
        cache: ResourceName,
        /// The memory limit, from 64 MB to 4 GB; data can use 75% of it [default: 256]
        #[arg(long, value_name = "MB", value_parser = units::parse_megabytes)]
        memory: Option<u64>,
        /// The eviction policy at the memory limit
        #[arg(long, value_name = "POLICY", default_value_t)]
        eviction: Eviction,
        /// Keeps an append-only file, flushed about every second. Without it, a restart empties the cache
        #[arg(long)]
        persist: bool,
        /// The disk limit, from 1 to 20 GB; requires --persist [default: four times --memory, and at least 1]
        #[arg(long, value_name = "GB", value_parser = units::parse_gigabytes)]
        storage: Option<u64>,
        /// Uses this cache for the app's REDIS_URL
        #[arg(long)]
        default: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Lists caches with their usage
    List {
        app: Option<String>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Shows a cache's state and usage
    Show {
        #[command(flatten)]
        cache: ResourceName,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Replaces a cache's password; its data and open connections are kept
    RotatePassword(ResourceName),
    /// Stops a cache, and removes its files and its password
    Delete {
        #[command(flatten)]
        cache: ResourceName,
        /// Must equal the cache's name. Without it, the command only prints what it would delete
        #[arg(long, value_name = "NAME")]
        confirm: Option<String>,
    },
}

const HEADINGS: [&str; 11] =
    ["APP", "CACHE", "STATE", "NODE", "PORT", "MEMORY", "DISK", "KEYS", "HIT RATE", "EVICTIONS", "POLICY"];

fn format_usage(used_bytes: Option<u64>, limit_bytes: u64) -> String {
    format!("{} of {}", format_optional(used_bytes.map(format_bytes)), format_bytes(limit_bytes))
}

fn build_cache_row(cache: &CacheView) -> Vec<String> {
    let usage = cache.usage;
    let state = match &cache.problem {
        Some(error) => format!("{}: {error}", cache.state),
        None => cache.state.clone(),
    };
    let disk_usage = cache.storage_bytes.map(|limit| format_usage(usage.map(|usage| usage.disk_bytes), limit));
    let hit_rate = usage.and_then(|usage| usage.hit_rate).map(|rate| format!("{:.1}%", rate * 100.0));
    row![
        cache.app,
        cache.name,
        state,
        cache.node,
        cache.port,
        format_usage(usage.map(|usage| usage.memory_bytes), cache.memory_bytes),
        format_optional(disk_usage),
        format_optional(usage.map(|usage| usage.keys)),
        format_optional(hit_rate),
        format_optional(usage.map(|usage| usage.evictions)),
        cache.eviction,
    ]
}

impl Command {
    pub async fn run_command(self, client: &ApiClient) -> anyhow::Result<()> {
        let build_request = |cache: &ResourceName, method, path: &[&str]| {
            client.build_api_request(method, &[&["apps", &cache.app, "caches", &cache.name], path].concat())
        };
        match self {
            Self::Create { cache: ResourceName { app, name }, memory, eviction, persist, storage, default, format } => {
                let body = NewCache { name, memory_bytes: memory, eviction, persist, storage_bytes: storage, default };
                let request = client.build_api_request(Method::POST, &["apps", &app, "caches"]).json(&body);
                let view: CacheView = client.fetch_json(request).await?;
                let text = format!(
                    "Created {} on port {}. REDIS_URL refers to {}; `siding env {app}` prints the variables.",
                    view.name, view.port, view.redis_url_names
                );
                format.print_item(&view, text)?;
            }
            Self::List { app, format } => {
                let path = app.as_deref().map_or(vec!["caches"], |app| vec!["apps", app, "caches"]);
                let views: Vec<CacheView> = client.fetch_json(client.build_api_request(Method::GET, &path)).await?;
                let empty_text = "No caches. `siding caches create APP NAME` creates one.";
                format.print_list(&views, empty_text, &HEADINGS, build_cache_row)?;
            }
            Self::Show { cache, format } => {
                let view: CacheView = client.fetch_json(build_request(&cache, Method::GET, &[])).await?;
                if format.json {
                    return Ok(print_json(&view)?);
                }
                let fields = HEADINGS.iter().zip(build_cache_row(&view));
                print_table(&[], fields.map(|(name, value)| row![name.to_lowercase(), value]))?;
            }
            Self::RotatePassword(cache) => {
                client.send_request(build_request(&cache, Method::POST, &["rotate-password"])).await?;
                let ResourceName { app, name } = cache;
                print_line(format_args!("The cache {name} has a new password. `siding env {app}` prints it."))?;
            }
            Self::Delete { cache, confirm } if confirm.as_ref() == Some(&cache.name) => {
                client.send_request(build_request(&cache, Method::DELETE, &[])).await?;
                print_line(format_args!("Deleted the cache {}.", cache.name))?;
            }
            Self::Delete { cache, .. } => {
                let CacheView { name, usage, .. } = client.fetch_json(build_request(&cache, Method::GET, &[])).await?;
                let keys = usage.map_or("its keys".to_owned(), |usage| format_count(usage.keys, "key"));
                print_line(format_args!(
                    "This would delete the cache {name}, with {keys}, its files and its password."
                ))?;
                return Err(build_confirmation_error(&name));
            }
        }
        Ok(())
    }
}
