//! Sample code that pushes a message to a queue, for each supported client.

use maud::{Markup, html};
use serde_json::json;
use siding_core::engine::DEFAULT_APP;

use super::{
    request::{PageRequest, format_resource_path},
    widgets::{self, SECRET_MASK},
};
use crate::{
    auth::{
        AnonymousAccess,
        login::Login,
        principal::{ADMIN_USER, Principal},
    },
    service::apps::{get_account_id, get_vhost_name},
    util::url::{escape_url_component, format_url_host},
};

/// Replaces the admin token, which no page contains.
const ADMIN_TOKEN_PLACEHOLDER: &str = "YOUR_ADMIN_TOKEN";

#[derive(Clone, Copy)]
struct Credentials<'a> {
    user: &'a str,
    password: &'a str,
}

struct SnippetContext<'a> {
    request: &'a PageRequest,
    app: &'a str,
    queue_name: &'a str,
    queue_exists: bool,
    /// `None` if anonymous access is sufficient.
    credentials: Option<Credentials<'a>>,
}

/// Renders the snippet that the query parameter `client` selects. It authenticates as `login`, or else as the
/// request's principal. The caller must check that the principal may read the password of `login`.
pub fn render_snippet_card(
    request: &PageRequest,
    title: &str,
    app: &str,
    queue_name: &str,
    login: Option<&Login>,
) -> Markup {
    let login = login.or(if let Principal::Login(own_login) = &request.principal { Some(own_login) } else { None });
    let allows_anonymous =
        app == DEFAULT_APP && request.state.http.authenticator.anonymous_access != AnonymousAccess::Disabled;
    let credentials = match login {
        Some(login) => {
            Some(Credentials { user: &login.user, password: widgets::mask_secret(request, login.password.as_deref()) })
        }
        None if allows_anonymous => None,
        None => Some(Credentials { user: ADMIN_USER, password: ADMIN_TOKEN_PLACEHOLDER }),
    };
    let queue_exists = request.state.engine.get_queue(app, queue_name).is_some();
    let context = SnippetContext { request, app, queue_name, queue_exists, credentials };
    let snippet = match request.get_query_parameter("client") {
        Some("rust") => context.format_rust_snippet(),
        Some("boto3") => context.format_boto3_snippet(),
        Some("amqplib") => context.format_amqplib_snippet(),
        _ => context.format_curl_snippet(),
    };
    let clients = [("curl", "curl"), ("rust", "Rust"), ("boto3", "boto3"), ("amqplib", "amqplib")];
    let content = html! {
        .toolbar {
            (widgets::render_choice_links(request, "client", clients))
            @if login.is_some() { (widgets::render_secrets_toggle(request)) }
        }
        (widgets::render_copyable_block(snippet))
    };
    widgets::render_card(title, content)
}

impl SnippetContext<'_> {
    /// Returns the `user:password@` component of a URL, or an empty string if there are no credentials.
    fn format_user_info(&self) -> String {
        let Some(Credentials { user, password }) = self.credentials else {
            return String::new();
        };
        let user = escape_url_component(user);
        // Percent-encoding would make the mask unrecognizable.
        if password == SECRET_MASK {
            return format!("{user}:{SECRET_MASK}@");
        }
        format!("{user}:{}@", escape_url_component(password))
    }

    fn format_http_url(&self) -> String {
        self.request.base_url.replacen("://", &format!("://{}", self.format_user_info()), 1)
    }

    fn format_curl_snippet(&self) -> String {
        let url = format!("{}/v1{}", self.format_http_url(), format_resource_path(self.app, "queues", self.queue_name));
        let create_command = if self.queue_exists { "" } else { "curl -X PUT \"$QUEUE\"\n" };
        format!(
            "QUEUE='{}'\n\n{create_command}curl \"$QUEUE/messages\" -d '{{\"messages\": [{{\"body\": \"hello\"}}]}}'\n\
             curl \"$QUEUE/reserve\" -d '{{\"wait_seconds\": 5}}'",
            url.replace('\'', "%27")
        )
    }

    fn format_rust_snippet(&self) -> String {
        format!(
            "// cargo add siding --features remote\nlet siding = siding::Siding::open({:?}).await?;\n\
             let queue = siding.app({:?}).queue({:?}).await?;\nqueue.push(\"hello\").await?;",
            self.format_http_url(),
            self.app,
            self.queue_name
        )
    }

    fn format_boto3_snippet(&self) -> String {
        let base_url = &self.request.base_url;
        // boto3 requires credentials even if the server does not.
        let credentials = self.credentials.unwrap_or(Credentials { user: "local", password: "local" });
        let url_expression = if self.queue_exists {
            let url = format!("{base_url}/{}/{}", get_account_id(self.app), escape_url_component(self.queue_name));
            json!(url).to_string()
        } else {
            format!("sqs.create_queue(QueueName={})[\"QueueUrl\"]", json!(self.queue_name))
        };
        format!(
            "import boto3\n\nsqs = boto3.client(\n    \"sqs\",\n    endpoint_url={},\n    \
             region_name=\"us-east-1\",\n    aws_access_key_id={},\n    aws_secret_access_key={},\n)\n\
             url = {url_expression}\nsqs.send_message(QueueUrl=url, MessageBody=\"hello\")",
            json!(base_url),
            json!(credentials.user),
            json!(credentials.password)
        )
    }

    fn format_amqplib_snippet(&self) -> String {
        let addresses = &self.request.state.http.addresses;
        let Some((address, base_url)) = addresses.amqp.zip(self.request.base_url.parse().ok()) else {
            return "// AMQP is disabled on this server. Enable it with `siding serve --amqp ADDRESS`.".to_owned();
        };
        let scheme = if addresses.tls { "amqps" } else { "amqp" };
        let user_info = self.format_user_info();
        let host = addresses.resolve_client_host(Some(address.ip()), &base_url);
        let vhost = escape_url_component(get_vhost_name(self.app));
        let url = json!(format!("{scheme}://{user_info}{}:{}/{vhost}", format_url_host(&host), address.port()));
        let queue_name = json!(self.queue_name);
        let declare_method = if self.queue_exists { "checkQueue" } else { "assertQueue" };
        format!(
            "import amqp from \"amqplib\";\n\nconst connection = await amqp.connect({url});\n\
             const channel = await connection.createConfirmChannel();\nawait channel.{declare_method}({queue_name});\n\
             channel.sendToQueue({queue_name}, Buffer.from(\"hello\"), {{ persistent: true }});\n\
             await channel.waitForConfirms();\nawait connection.close();"
        )
    }
}
