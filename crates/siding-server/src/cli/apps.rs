//! `siding apps`.

use reqwest::Method;

use super::{
    client::ApiClient,
    output::{OutputFormat, row},
};
use crate::service::apps::AppView;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Lists apps
    List(OutputFormat),
    /// Deletes an app that has no queues, logins or caches
    Delete { app: String },
}

impl Command {
    pub async fn run_command(self, client: &ApiClient) -> anyhow::Result<()> {
        match self {
            Self::List(format) => {
                let apps: Vec<AppView> = client.fetch_json(client.build_api_request(Method::GET, &["apps"])).await?;
                let build_row = |app: &AppView| row![app.name, app.vhost, app.account];
                format.print_list(&apps, "No apps.", &["APP", "VHOST", "SQS ACCOUNT"], build_row)?;
            }
            Self::Delete { app } => {
                client.send_request(client.build_api_request(Method::DELETE, &["apps", &app])).await?;
            }
        }
        Ok(())
    }
}
