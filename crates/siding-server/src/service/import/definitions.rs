//! Importing a RabbitMQ definitions file.

use std::collections::BTreeSet;

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};
use siding::{Header, Headers};

use super::{ImportReport, ImportService};
use crate::{
    auth::principal::Principal,
    error::{ErrorKind, Result, ServiceError},
    service::{
        apps::get_app_of_vhost,
        topology::{declaration::QueueDeclaration, scope::parse_exchange},
    },
};

/// The policy keys that correspond to queue arguments, without the `x-` prefix.
const POLICY_KEYS: [&str; 10] = [
    "message-ttl",
    "expires",
    "max-length",
    "max-length-bytes",
    "overflow",
    "dead-letter-exchange",
    "dead-letter-routing-key",
    "dead-letter-strategy",
    "delivery-limit",
    "consumer-timeout",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RabbitMqDefinitions {
    vhosts: Vec<Definition>,
    exchanges: Vec<Definition>,
    queues: Vec<Definition>,
    bindings: Vec<Definition>,
    policies: Vec<Definition>,
    #[serde(flatten)]
    other_sections: Map<String, Value>,
}

/// The union of the fields of virtual hosts, exchanges, queues, bindings and policies.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Definition {
    name: String,
    /// An export of a single virtual host omits it.
    vhost: Option<String>,
    #[serde(rename = "type")]
    kind: String,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    arguments: Value,
    source: String,
    destination: String,
    destination_type: String,
    routing_key: String,
    pattern: String,
    #[serde(rename = "apply-to")]
    apply_to: Option<String>,
    priority: i64,
    #[serde(rename = "definition")]
    policy_settings: Map<String, Value>,
    metadata: Value,
}

impl Definition {
    fn get_vhost(&self) -> &str {
        self.vhost.as_deref().unwrap_or("/")
    }
}

/// A policy that applies to queues, and its compiled name pattern.
struct QueuePolicy<'a> {
    definition: &'a Definition,
    pattern: Regex,
}

impl ImportService {
    /// Applies `definitions`, and reports those that it omits.
    pub async fn import_definitions(&self, definitions: &RabbitMqDefinitions) -> Result<ImportReport> {
        definitions.check_format()?;
        let mut report = ImportReport { documents: self.create_apps(definitions).await?, ..ImportReport::default() };
        for exchange in &definitions.exchanges {
            let result = self.import_exchange(exchange).await;
            let description = format!("the exchange {:?}", exchange.name);
            report.documents += record_result(&mut report.not_applied, &description, exchange, result)?;
        }
        let policies = definitions.list_queue_policies(&mut report.not_applied);
        for queue in &definitions.queues {
            let result = self.import_queue(queue, definitions.is_quorum_queue(queue), &policies).await;
            let description = format!("the queue {:?}", queue.name);
            report.queues += record_result(&mut report.not_applied, &description, queue, result)?;
        }
        for binding in &definitions.bindings {
            let result = self.import_binding(binding).await;
            let description = format!("the binding of {:?} to {:?}", binding.destination, binding.source);
            report.documents += record_result(&mut report.not_applied, &description, binding, result)?;
        }
        definitions.report_other_sections(&mut report.not_applied);
        Ok(report)
    }

    /// Creates the missing apps for the virtual hosts, and returns their count.
    async fn create_apps(&self, definitions: &RabbitMqDefinitions) -> Result<u64> {
        let declared_vhosts = definitions.vhosts.iter().map(|vhost| vhost.name.as_str());
        let vhosts = declared_vhosts.chain(definitions.iter_topology().map(Definition::get_vhost));
        let apps: BTreeSet<_> = vhosts.map(get_app_of_vhost).filter(|app| !app.is_empty()).collect();
        let plan_edits = || {
            let missing_apps = apps.iter().filter(|app| !self.apps.has_app(app));
            let edits: Vec<_> = missing_apps.filter_map(|app| self.apps.plan_app_creation(app)).collect();
            let app_count = edits.len() as u64;
            Ok::<_, ServiceError>((edits, app_count))
        };
        self.engine.edit_catalog(plan_edits).await
    }

    /// Like the next two methods, returns whether the object is new.
    async fn import_exchange(&self, definition: &Definition) -> Result<bool> {
        let flags = [definition.durable, definition.auto_delete, definition.internal];
        let exchange = parse_exchange(&definition.kind, flags, &convert_to_headers(&definition.arguments))?;
        let scope = self.topology.open_scope(Principal::Admin, get_app_of_vhost(definition.get_vhost()));
        scope.declare_exchange(&definition.name, &exchange).await
    }

    async fn import_queue(&self, queue: &Definition, is_quorum: bool, policies: &[QueuePolicy<'_>]) -> Result<bool> {
        let mut arguments = convert_to_headers(&queue.arguments);
        if is_quorum {
            arguments.insert("x-queue-type".to_owned(), "quorum".into());
        }
        let declaration = QueueDeclaration::new(queue.durable, queue.auto_delete, None, arguments);
        let policy_arguments = build_policy_arguments(queue, is_quorum, policies);
        let mut scope = self.topology.open_scope(Principal::Admin, get_app_of_vhost(queue.get_vhost()));
        let (_, is_new) = scope.declare_queue(&queue.name, false, declaration, &policy_arguments).await?;
        Ok(is_new)
    }

    async fn import_binding(&self, binding: &Definition) -> Result<bool> {
        let is_to_queue = binding.destination_type == "queue";
        let arguments = convert_to_headers(&binding.arguments);
        let scope = self.topology.open_scope(Principal::Admin, get_app_of_vhost(binding.get_vhost()));
        scope.add_binding(&binding.source, &binding.destination, is_to_queue, &binding.routing_key, arguments).await
    }
}

impl RabbitMqDefinitions {
    fn iter_topology(&self) -> impl Iterator<Item = &Definition> {
        self.exchanges.iter().chain(&self.queues).chain(&self.bindings)
    }

    /// Every section is optional, so any JSON object deserializes as definitions.
    fn check_format(&self) -> Result<()> {
        let has_rabbitmq_version = self.other_sections.keys().any(|key| key.starts_with("rabbit"));
        if self.vhosts.is_empty() && self.iter_topology().next().is_none() && !has_rabbitmq_version {
            return Err(ServiceError::invalid("this is neither a Siding export nor a RabbitMQ definitions file"));
        }
        Ok(())
    }

    /// Returns the policies that apply to queues, and adds each unsupported policy key to `not_applied`.
    fn list_queue_policies(&self, not_applied: &mut Vec<String>) -> Vec<QueuePolicy<'_>> {
        let mut policies = Vec::new();
        for definition in &self.policies {
            let applies_to_queues =
                definition.apply_to.as_deref().is_none_or(|target| target == "all" || target.ends_with("queues"));
            let pattern = Regex::new(&definition.pattern).ok().filter(|_| applies_to_queues);
            for key in definition.policy_settings.keys() {
                if pattern.is_none() || !POLICY_KEYS.contains(&key.as_str()) {
                    let vhost = definition.get_vhost();
                    not_applied.push(format!("{key:?} of the policy {:?} in {vhost:?}", definition.name));
                }
            }
            if let Some(pattern) = pattern {
                policies.push(QueuePolicy { definition, pattern });
            }
        }
        policies
    }

    /// The `x-queue-type` argument takes precedence over `type`, and `type` over the virtual host's default.
    fn is_quorum_queue(&self, queue: &Definition) -> bool {
        if let Some(queue_type) = queue.arguments.get("x-queue-type") {
            return queue_type == "quorum";
        }
        if !queue.kind.is_empty() {
            return queue.kind == "quorum";
        }
        let vhost = self.vhosts.iter().find(|vhost| vhost.name == queue.get_vhost());
        queue.durable && vhost.is_some_and(|vhost| vhost.metadata["default_queue_type"] == "quorum")
    }

    fn report_other_sections(&self, not_applied: &mut Vec<String>) {
        for (section, value) in &self.other_sections {
            let Some(items) = value.as_array() else { continue };
            let hint = if section == "users" { "; create a login with `siding logins create APP USER`" } else { "" };
            for item in items {
                let name = item.get("name").or(item.get("user")).unwrap_or(&Value::Null);
                not_applied.push(format!("{name} of {section}{hint}"));
            }
        }
    }
}

/// Returns the arguments of the matching policy with the highest priority. RabbitMQ applies only that one.
fn build_policy_arguments(queue: &Definition, is_quorum: bool, policies: &[QueuePolicy<'_>]) -> Headers {
    let excluded_target = if is_quorum { "classic_queues" } else { "quorum_queues" };
    let matching_policies = policies.iter().filter(|policy| {
        policy.definition.get_vhost() == queue.get_vhost()
            && policy.definition.apply_to.as_deref() != Some(excluded_target)
            && policy.pattern.is_match(&queue.name)
    });
    let Some(policy) = matching_policies.max_by_key(|policy| policy.definition.priority) else {
        return Headers::default();
    };
    let settings = policy.definition.policy_settings.iter().filter(|(key, _)| POLICY_KEYS.contains(&key.as_str()));
    settings.map(|(key, value)| (format!("x-{key}"), convert_to_header(value))).collect()
}

/// Returns the number of objects created, which is 0 or 1. An invalid definition is added to `not_applied`; only a
/// store failure stops the import.
fn record_result(
    not_applied: &mut Vec<String>,
    description: &str,
    definition: &Definition,
    result: Result<bool>,
) -> Result<u64> {
    match result {
        Ok(is_new) => Ok(is_new.into()),
        Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Conflict) => {
            Err(ServiceError::unavailable(error))
        }
        Err(error) => {
            not_applied.push(format!("{description} in {:?}: {error}", definition.get_vhost()));
            Ok(0)
        }
    }
}

fn convert_to_header(value: &Value) -> Header {
    match value {
        Value::Object(_) => Header::Table(convert_to_headers(value)),
        Value::Array(items) => Header::List(items.iter().map(convert_to_header).collect()),
        scalar => serde_json::from_value(scalar.clone()).unwrap_or(Header::Null),
    }
}

fn convert_to_headers(object: &Value) -> Headers {
    object.as_object().into_iter().flatten().map(|(name, value)| (name.clone(), convert_to_header(value))).collect()
}
