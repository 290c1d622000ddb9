//! Opens the store that the server's options select.

use std::path::Path;

use anyhow::bail;
use siding::Siding;

use super::options::{ServerOptions, Size, parse_size_option};
use crate::{
    config::{STORE_FILE, get_environment_variable},
    util::units,
};

pub async fn open_store(options: &ServerOptions, data_directory: &Path) -> anyhow::Result<Siding> {
    check_railway_volume(options)?;
    let mut builder = Siding::builder();
    if let Some(suffix) = &options.dead_letter_suffix {
        builder = builder.dead_letter_suffix(suffix);
    }
    let store_url =
        options.store.clone().unwrap_or_else(|| format!("sqlite:{}", data_directory.join(STORE_FILE).display()));
    if store_url.starts_with("http") {
        bail!("store must be `memory`, `sqlite:PATH` or `postgres://…`, not an HTTP URL");
    }
    let max_memory = parse_size_option(options.max_memory.as_ref(), "max_memory", units::MB)?;
    if let Some(bytes) = max_memory {
        if store_url.starts_with("postgres") {
            bail!("max_memory does not apply to Postgres, which keeps no messages in this process; remove the option");
        }
        builder = builder.max_memory_bytes(bytes);
    }
    let parse_sqlite_size = |size: &Option<Size>, name: &str| {
        if size.is_some() && !store_url.starts_with("sqlite:") {
            bail!("{name} applies only to a SQLite store; remove the option");
        }
        parse_size_option(size.as_ref(), name, units::MB)
    };
    if let Some(bytes) = parse_sqlite_size(&options.body_cache, "body_cache")? {
        if let Some(max_memory) = max_memory.filter(|max_memory| bytes > max_memory / 4) {
            bail!(
                "body_cache ({}) must be at most a quarter of max_memory ({})",
                units::format_bytes(bytes),
                units::format_bytes(max_memory)
            );
        }
        builder = builder.cache_bytes(bytes);
    }
    if let Some(bytes) = parse_sqlite_size(&options.min_free_disk, "min_free_disk")? {
        builder = builder.min_free_disk_bytes(bytes);
    }
    Ok(builder.open(&store_url).await?)
}

/// Railway erases a service's file system at each deploy, except for its volume.
fn check_railway_volume(options: &ServerOptions) -> anyhow::Result<()> {
    if get_environment_variable("RAILWAY_ENVIRONMENT_ID").is_some()
        && get_environment_variable("RAILWAY_VOLUME_MOUNT_PATH").is_none()
    {
        if options.store.is_none() {
            bail!(
                "this Railway service has no volume, so each deploy would erase the queues. Attach a volume, or choose \
                 a store with SIDING_STORE: postgres://…, or `memory` if they need not persist"
            );
        }
        tracing::warn!("this Railway service has no volume: each deploy erases all data that is not in Postgres");
    }
    Ok(())
}
