//! `siding logins`.

use reqwest::Method;
use serde_json::json;

use super::{
    arguments::ResourceName,
    client::ApiClient,
    output::{OutputFormat, format_optional, print_table, row},
};
use crate::service::logins::LoginView;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Lists an app's logins
    List {
        app: String,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Creates a login, and prints its password
    Create(ResourceName),
    /// Replaces a login's password, and prints the new one
    RotatePassword(ResourceName),
    /// Deletes a login and closes its connections; its queues are kept
    Delete(ResourceName),
}

impl Command {
    pub async fn run_command(self, client: &ApiClient) -> anyhow::Result<()> {
        let build_request = |login: &ResourceName, method, path: &[&str]| {
            client.build_api_request(method, &[&["apps", &login.app, "logins", &login.name], path].concat())
        };
        match self {
            Self::List { app, format } => {
                let request = client.build_api_request(Method::GET, &["apps", &app, "logins"]);
                let logins: Vec<LoginView> = client.fetch_json(request).await?;
                format.print_list(&logins, "No logins.", &["USER", "QUEUE", "CREATED"], build_login_row)?;
            }
            Self::Create(login) => {
                let request = build_request(&login, Method::PUT, &[]).json(&json!({}));
                print_credentials(client.fetch_json(request).await?)?;
            }
            Self::RotatePassword(login) => {
                let request = build_request(&login, Method::POST, &["rotate-password"]);
                print_credentials(client.fetch_json(request).await?)?;
            }
            Self::Delete(login) => {
                client.send_request(build_request(&login, Method::DELETE, &[])).await?;
            }
        }
        Ok(())
    }
}

fn build_login_row(login: &LoginView) -> Vec<String> {
    row![login.user, format_optional(login.queue.as_ref()), format!("{:.0}", login.created_at)]
}

fn print_credentials(login: LoginView) -> std::io::Result<()> {
    print_table(&[], [row!["user", login.user], row!["password", format_optional(login.password)]])
}
