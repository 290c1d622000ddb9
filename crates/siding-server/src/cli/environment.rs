//! `siding env`.

use reqwest::Method;

use super::{
    client::ApiClient,
    output::{OutputFormat, print_json, print_line},
};
use crate::service::environment::EnvironmentVariables;

#[derive(clap::Args)]
#[group(skip)]
pub struct EnvironmentOptions {
    pub app: String,
    /// The prefix of the variable names, instead of SIDING
    #[arg(long, value_name = "NAME")]
    prefix: Option<String>,
}

impl EnvironmentOptions {
    pub async fn fetch_variables(&self, client: &ApiClient) -> siding::Result<EnvironmentVariables> {
        let request = client.build_api_request(Method::GET, &["apps", &self.app, "env"]);
        client.fetch_json(request.query(&[("prefix", &self.prefix)])).await
    }

    pub async fn print_variables(&self, client: &ApiClient, format: OutputFormat) -> anyhow::Result<()> {
        let variables = self.fetch_variables(client).await?;
        if format.json {
            return Ok(print_json(&variables)?);
        }
        for (name, value) in &variables {
            print_line(format_args!("{name}={}", quote_value(value)))?;
        }
        Ok(())
    }
}

/// Quotes `value` with syntax that both a shell and a `.env` parser accept.
fn quote_value(value: &str) -> String {
    let is_literal = |character: char| character.is_ascii_alphanumeric() || "_-.:/@%".contains(character);
    if !value.is_empty() && value.chars().all(is_literal) {
        return value.to_owned();
    }
    if !value.contains('\'') {
        return format!("'{value}'");
    }
    let mut escaped = String::new();
    for character in value.chars() {
        if matches!(character, '\\' | '"' | '$' | '`') {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    format!("\"{escaped}\"")
}
