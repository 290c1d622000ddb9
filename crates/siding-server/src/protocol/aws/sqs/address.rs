//! Queue URLs and ARNs.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use siding::Error;
use siding_core::engine::QueueHandle;

use super::{ActionContext, error::build_missing_queue_error, input::Input};
use crate::{
    net::request::get_base_url,
    protocol::aws::error::{AwsError, Result},
    service::apps::get_account_id,
    util::url::escape_url_component,
};

/// The components of a queue URL.
pub struct QueueAddress<'a> {
    pub account_id: Option<&'a str>,
    /// Percent-encoded.
    pub name: &'a str,
}

/// The components of a queue ARN.
pub struct QueueArn<'a> {
    pub account_id: &'a str,
    pub name: &'a str,
}

/// Parses `address`, which is a URL, a path or a queue name. The host is ignored.
pub fn parse_queue_url(address: &str) -> Option<QueueAddress<'_>> {
    let path = match address.split_once("://") {
        Some((_, rest)) if !address.starts_with('/') => rest.split_once('/')?.1,
        _ => address,
    };
    // A signature does not cover empty or `.` segments, so they must not affect which queue is selected.
    let mut segments = path.rsplit('/').filter(|segment| !["", "."].contains(segment));
    let name = segments.next()?;
    // A non-numeric segment is ignored: other SQS servers use prefixes such as `queue`, which remain in client settings.
    let account_id = segments.next().filter(|segment| segment.bytes().all(|byte| byte.is_ascii_digit()));
    Some(QueueAddress { account_id, name })
}

/// Parses `arn`. The region is ignored.
pub fn parse_queue_arn(arn: &str) -> Option<QueueArn<'_>> {
    match arn.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["arn", _, "sqs", _, account_id, name] if !name.is_empty() => Some(QueueArn { account_id, name }),
        _ => None,
    }
}

pub fn build_queue_arn(region: &str, app: &str, name: &str) -> String {
    format!("arn:aws:sqs:{region}:{}:{name}", get_account_id(app))
}

impl ActionContext<'_> {
    /// Returns the app with `account_id`, or the default app. An app that the principal cannot access gives the same
    /// error as one that does not exist.
    pub(super) fn find_app(&self, account_id: Option<&str>) -> Result<Cow<'_, str>> {
        let default_app = self.principal.get_default_app();
        let Some(account_id) = account_id.filter(|account_id| *account_id != get_account_id(default_app)) else {
            return Ok(default_app.into());
        };
        let app = self.state.apps.list_apps(&self.principal).into_iter().find(|app| get_account_id(app) == account_id);
        app.map(Into::into).ok_or_else(|| {
            AwsError::invalid_address(format_args!("The account {account_id:.20} is not valid for this endpoint."))
        })
    }

    /// Returns the queue that `QueueUrl` identifies or, without that parameter, the request path.
    pub(super) async fn find_queue(&self, input: &Input) -> Result<QueueHandle> {
        let url = input.queue_url.as_deref().unwrap_or(self.request.uri.path());
        let address = parse_queue_url(url).ok_or_else(|| match input.queue_url {
            Some(_) => build_missing_queue_error(),
            None => AwsError::from_missing_parameter("QueueUrl"),
        })?;
        let app = self.find_app(address.account_id)?;
        let name = percent_decode_str(address.name).decode_utf8_lossy();
        Ok(self.state.engine.find_queue(&app, &name).await?)
    }

    pub(super) async fn find_queue_by_arn(&self, parameter: &str, arn: &str) -> Result<QueueHandle> {
        let arn = parse_queue_arn(arn).ok_or_else(|| {
            AwsError::from_invalid_parameter(
                parameter,
                format_args!("It must be the ARN of a queue, and is `{arn:.200}`"),
            )
        })?;
        let build_not_found_error = || {
            AwsError::resource_not_found(format_args!(
                "The resource that you specified for the {parameter} parameter doesn't exist."
            ))
        };
        let app = self.find_app(Some(arn.account_id)).map_err(|_| build_not_found_error())?;
        match self.state.engine.find_queue(&app, arn.name).await {
            Err(Error::NoSuchQueue(_)) => Err(build_not_found_error()),
            result => Ok(result?),
        }
    }

    pub(super) fn build_queue_url(&self, queue: &QueueHandle) -> String {
        format!(
            "{}/{}/{}",
            get_base_url(&self.state.http.addresses, self.request),
            get_account_id(queue.get_app()),
            escape_url_component(queue.get_name())
        )
    }
}
