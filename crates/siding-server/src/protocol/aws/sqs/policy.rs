//! The `Policy` attribute, AddPermission and RemovePermission. Policies are not evaluated: an Allow statement is
//! stored and grants nothing, which fails closed, and any other statement is refused.

use serde_json::{Value, json};
use siding::QueueSettings;

use super::{
    ActionContext, address,
    attributes::{self, POLICY, StoredAttributes},
    input::{Input, is_valid_identifier, require_parameter},
};
use crate::protocol::aws::error::{AwsError, Result};

const MAX_STATEMENTS: usize = 20;
const MAX_ACTIONS: usize = 7;
const MAX_ACCOUNTS: usize = 50;
const GRANTABLE_ACTIONS: [&str; 9] = [
    "*",
    "SendMessage",
    "ReceiveMessage",
    "DeleteMessage",
    "ChangeMessageVisibility",
    "GetQueueAttributes",
    "GetQueueUrl",
    "ListDeadLetterSourceQueues",
    "PurgeQueue",
];

/// Removes and returns the `Statement` member of `policy`, which is a list or a single statement.
fn take_statements(policy: &mut Value) -> Vec<Value> {
    match policy["Statement"].take() {
        Value::Array(statements) => statements,
        Value::Null => Vec::new(),
        statement => vec![statement],
    }
}

fn parse_policy(text: &str) -> Option<Value> {
    serde_json::from_str(text).ok().filter(Value::is_object)
}

fn is_allow_statement(statement: &Value) -> bool {
    statement["Effect"] == "Allow"
}

/// Refuses `text` unless it is a policy with only Allow statements.
pub fn validate_policy(text: &str) -> Result<()> {
    let mut policy = parse_policy(text).ok_or_else(|| {
        AwsError::invalid_attribute_value("Invalid value for the parameter Policy: it must be a JSON object.")
    })?;
    match take_statements(&mut policy).iter().find(|statement| !is_allow_statement(statement)) {
        Some(statement) => Err(AwsError::invalid_attribute_value(format_args!(
            "Invalid value for the parameter Policy: a statement has the Effect {}, and only \"Allow\" is accepted, \
             because Siding does not evaluate policies. Restrict access with apps and logins.",
            statement["Effect"]
        ))),
        None => Ok(()),
    }
}

/// Returns the stored policy. Version 0.1.0 also stored Deny statements, which are omitted because they have no effect.
pub fn read_policy(settings: &QueueSettings) -> Option<String> {
    let text = StoredAttributes(settings).get_attribute(POLICY)?;
    let mut policy = parse_policy(text)?;
    let mut statements = take_statements(&mut policy);
    if statements.iter().all(is_allow_statement) {
        return Some(text.to_owned());
    }
    statements.retain(is_allow_statement);
    if statements.is_empty() {
        return None;
    }
    policy["Statement"] = statements.into();
    Some(policy.to_string())
}

/// Applies `edit` to the statements of the stored policy. `arn` is used only in the ID of a new policy.
fn edit_statements(
    settings: &mut QueueSettings,
    arn: &str,
    edit: impl FnOnce(&mut Vec<Value>) -> Result<()>,
) -> Result<()> {
    let stored = read_policy(settings).as_deref().and_then(parse_policy);
    let mut policy =
        stored.unwrap_or_else(|| json!({ "Version": "2008-10-17", "Id": format!("{arn}/SQSDefaultPolicy") }));
    let mut statements = take_statements(&mut policy);
    edit(&mut statements)?;
    let is_empty = statements.is_empty();
    policy["Statement"] = statements.into();
    attributes::store_attribute(settings, POLICY, (!is_empty).then(|| policy.to_string()).as_deref());
    Ok(())
}

/// Encodes `values` as policies do: a single value is not wrapped in an array.
fn encode_policy_list(values: Vec<String>) -> Value {
    if let [value] = &values[..] { json!(value) } else { json!(values) }
}

impl ActionContext<'_> {
    pub(super) async fn add_permission(&self, input: &Input) -> Result<()> {
        let queue = self.find_queue(input).await?;
        let label = require_parameter(&input.label, "Label")?;
        let require_list = |list: &Option<Vec<String>>, name| {
            list.clone().filter(|list| !list.is_empty()).ok_or_else(|| AwsError::from_missing_parameter(name))
        };
        let accounts = require_list(&input.account_ids, "AWSAccountIds")?;
        let actions = require_list(&input.actions, "Actions")?;
        if !is_valid_identifier(label) {
            return Err(AwsError::from_invalid_parameter(
                "Label",
                "It is 1 to 80 alphanumeric characters, hyphens and underscores",
            ));
        }
        if actions.len() > MAX_ACTIONS || accounts.len() > MAX_ACCOUNTS {
            return Err(AwsError::over_limit(format_args!(
                "A statement has at most {MAX_ACTIONS} actions and {MAX_ACCOUNTS} accounts; the request has {} and {}.",
                actions.len(),
                accounts.len()
            )));
        }
        if !actions.iter().all(|action| GRANTABLE_ACTIONS.contains(&action.as_str())) {
            return Err(AwsError::from_invalid_parameter(
                "ActionName",
                "Only the queue owner is allowed to invoke this action",
            ));
        }
        let arn = address::build_queue_arn(self.region, queue.get_app(), queue.get_name());
        let statement = json!({
            "Sid": label,
            "Effect": "Allow",
            "Principal": { "AWS": encode_policy_list(accounts.iter().map(|account| format!("arn:aws:iam::{account:.20}:root")).collect()) },
            "Action": encode_policy_list(actions.iter().map(|action| format!("SQS:{action}")).collect()),
            "Resource": arn,
        });
        let add_statement = |statements: &mut Vec<Value>| {
            if statements.iter().any(|existing| existing["Sid"] == label) {
                return Err(AwsError::from_invalid_parameter("Label", "Already exists"));
            }
            if statements.len() >= MAX_STATEMENTS {
                return Err(AwsError::over_limit(format_args!("A policy has at most {MAX_STATEMENTS} statements.")));
            }
            statements.push(statement.clone());
            Ok(())
        };
        queue.try_update_settings(|settings| edit_statements(settings, &arn, add_statement)).await
    }

    pub(super) async fn remove_permission(&self, input: &Input) -> Result<()> {
        let queue = self.find_queue(input).await?;
        let label = require_parameter(&input.label, "Label")?;
        let remove_statement = |statements: &mut Vec<Value>| {
            let removed_count = statements.extract_if(.., |statement| statement["Sid"] == label).count();
            if removed_count == 0 {
                return Err(AwsError::from_invalid_parameter("Label", "can't find label on existing policy"));
            }
            Ok(())
        };
        queue.try_update_settings(|settings| edit_statements(settings, "", remove_statement)).await
    }
}
