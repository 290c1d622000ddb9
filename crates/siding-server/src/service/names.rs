//! Rules for the names of apps, queues, logins and caches, and for the environment variables derived from them.

use crate::error::{Result, ServiceError};

pub const QUEUE_SUFFIXES: [&str; 10] =
    ["URL", "QUEUE", "DEAD_LETTER_QUEUE", "MAX_DELIVERIES", "HOST", "PORT", "USER", "PASSWORD", "HTTP_URL", "SQS_URL"];
pub const CACHE_SUFFIXES: [&str; 4] = ["URL", "HOST", "PORT", "PASSWORD"];
const MAX_NAME_LENGTH: usize = 80;

/// Fails unless `name` is safe in environment variable names, URLs and file names. `subject` is, for example, "an app".
pub fn check_name(subject: &str, name: &str) -> Result<()> {
    let is_valid = name.len() <= MAX_NAME_LENGTH
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if is_valid {
        return Ok(());
    }
    // The name can be as long as a request body.
    let mut displayed_name: String = name.chars().take(MAX_NAME_LENGTH).collect();
    if displayed_name.len() < name.len() {
        displayed_name.push('…');
    }
    Err(ServiceError::invalid(format_args!(
        "{displayed_name:?} is not a valid name for {subject}: it must have 1 to {MAX_NAME_LENGTH} letters, digits, \
         `_`, `-` or `.`, and start with a letter or a digit"
    )))
}

pub fn build_variable_name(name: &str, suffix: &str) -> String {
    format!("{}_{suffix}", name.to_ascii_uppercase().replace(['-', '.'], "_"))
}

/// Fails if `name` and one of `existing_names` would set the same environment variable.
///
/// For example, the queues `jobs` and `jobs-http` would both set `…_JOBS_HTTP_URL`.
pub fn check_variable_collision<'a>(
    name: &str,
    existing_names: impl Iterator<Item = &'a str>,
    suffixes: &[&str],
) -> Result<()> {
    let prefix = build_variable_name(name, "");
    let variables: Vec<_> = suffixes.iter().map(|suffix| build_variable_name(name, suffix)).collect();
    for existing_name in existing_names {
        // Two variables can be equal only if one name's prefix starts with the other's.
        let existing_prefix = build_variable_name(existing_name, "");
        if !prefix.starts_with(&existing_prefix) && !existing_prefix.starts_with(&prefix) {
            continue;
        }
        let mut existing_variables = suffixes.iter().map(|suffix| build_variable_name(existing_name, suffix));
        if let Some(variable) = existing_variables.find(|variable| variables.contains(variable)) {
            return Err(ServiceError::already_exists(format_args!(
                "{name:?} and {existing_name:?} would both set a variable that ends in {variable}; choose another name"
            )));
        }
    }
    Ok(())
}
