//! Removes the server's and the admin's secrets from the environment that the command inherits.

use std::path::Path;

use percent_encoding::percent_decode_str;
use tokio::process::Command;

use crate::{config::get_environment_variable, server::ServerOptions};

const SECRET_VARIABLES: [&str; 4] = ["SIDING_STORE", "SIDING_TOKEN", "SIDING_METRICS_TOKEN", "SIDING_WEBHOOK_SECRET"];

pub fn remove_secrets(command: &mut Command) {
    for name in SECRET_VARIABLES {
        command.env_remove(name);
    }
    // Otherwise `PGPASSWORD` is for the app's own database.
    if get_environment_variable("PGPASSWORD").is_some_and(|password| is_store_password(&password)) {
        command.env_remove("PGPASSWORD");
    }
    let Some(Ok(mut url)) = get_environment_variable("SIDING_URL").map(|url| reqwest::Url::parse(&url)) else {
        command.env_remove("SIDING_URL");
        return;
    };
    let has_credentials = !url.username().is_empty() || url.password().is_some();
    if has_credentials {
        url.set_password(None).and_then(|()| url.set_username("")).expect("a URL with credentials has a host");
        command.env("SIDING_URL", url.as_str().trim_end_matches('/'));
    }
}

/// Whether a server with this environment would connect to Postgres with `pgpassword`. True if that is unknown.
fn is_store_password(pgpassword: &str) -> bool {
    let Ok(store_url) = find_store_url() else { return true };
    let Some(store_url) = store_url.filter(|url| url.starts_with("postgres")) else { return false };
    find_url_password(&store_url).is_none_or(|encoded| percent_decode_str(encoded).eq(pgpassword.bytes()))
}

fn find_store_url() -> anyhow::Result<Option<String>> {
    if let Some(store_url) = get_environment_variable("SIDING_STORE") {
        return Ok(Some(store_url));
    }
    let Some(settings_path) = get_environment_variable("SIDING_CONFIG") else { return Ok(None) };
    anyhow::ensure!(settings_path != "-", "SIDING_CONFIG is standard input, which the command inherits");
    Ok(ServerOptions::read_settings_file(Path::new(&settings_path))?.store)
}

/// Returns the percent-encoded password of a Postgres URL. `Url` cannot parse libpq's lists of hosts.
fn find_url_password(url: &str) -> Option<&str> {
    let (_, after_scheme) = url.split_once("://")?;
    let (address, query) = after_scheme.split_once('?').unwrap_or((after_scheme, ""));
    // As in libpq, the last value applies.
    let query_password = query.rsplit('&').find_map(|parameter| parameter.strip_prefix("password="));
    let credentials = address.split_once('@').and_then(|(credentials, _)| credentials.split_once(':'));
    query_password.or(credentials.map(|(_, password)| password)).filter(|password| !password.is_empty())
}
