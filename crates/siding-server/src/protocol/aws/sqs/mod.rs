//! Amazon SQS. Each action is implemented once, on an `Input` and an `Output` that support both the JSON and the Query
//! protocol.

mod address;
mod attributes;
mod content;
mod error;
mod input;
mod move_tasks;
mod policy;
mod queues;
mod receive;
mod receive_attempts;
mod send;
mod settle;

use std::{borrow::Cow, sync::Arc};

use axum::{
    body::Body,
    http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header, request::Parts},
    response::Response,
};
use siding_core::engine::Engine;

use self::{input::Input, settle::SettleAction};
use super::{
    Protocol, ServiceMetadata, TARGET_HEADER,
    error::{AwsError, Result},
    json::decode_json_request,
    output::Output,
    query::QueryRequest,
    signature::{Identity, authenticate_request},
};
use crate::{
    auth::{principal::Principal, request::check_same_origin},
    http::{HttpContext, body, delivery::build_delivery_body, response::build_response},
    net::request::get_header_text,
    service::{apps::AppService, redrive::RedriveService, topology::TopologyService},
};

pub use self::{address::build_queue_arn, queues::declare_queue};

/// Fits a batch of 1 MiB in which every byte is escaped.
const MAX_REQUEST_BYTES: usize = 8 << 20;

const SERVICE: ServiceMetadata = ServiceMetadata {
    signing_name: "sqs",
    xml_namespace: "http://queue.amazonaws.com/doc/2012-11-05/",
    json_namespace: "com.amazonaws.sqs",
    actions_without_result: &[
        "DeleteQueue",
        "PurgeQueue",
        "SetQueueAttributes",
        "DeleteMessage",
        "ChangeMessageVisibility",
        "TagQueue",
        "UntagQueue",
        "AddPermission",
        "RemovePermission",
    ],
    build_encoding_error: AwsError::invalid_message_contents,
};

/// The state of the SQS adapter.
pub struct SqsState {
    pub engine: Engine,
    pub http: Arc<HttpContext>,
    pub apps: Arc<AppService>,
    pub topology: Arc<TopologyService>,
    pub redrive: Arc<RedriveService>,
    pub attempts: receive_attempts::ReceiveAttemptCache,
}

/// The context of one authenticated request.
struct ActionContext<'a> {
    state: &'a SqsState,
    principal: Principal,
    region: &'a str,
    request: &'a Parts,
    trace_headers: &'a HeaderMap,
}

/// Returns whether `request` is for SQS, which has no path prefix and shares its port with the other HTTP APIs.
pub fn is_sqs_request<B>(request: &Request<B>) -> bool {
    let path = request.uri().path();
    let first_segment = path.split('/').nth(1).unwrap_or_default();
    let is_queue_path = first_segment == "queue"
        || (first_segment.len() == 12 && first_segment.bytes().all(|byte| byte.is_ascii_digit()));
    let has_action =
        || request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair.starts_with("Action=")));
    let is_form = || {
        get_header_text(request.headers(), header::CONTENT_TYPE)
            .is_some_and(|content_type| content_type.contains("form-urlencoded"))
    };
    request.headers().contains_key(TARGET_HEADER)
        || is_queue_path
        || has_action()
        || (path == "/" && request.method() == Method::POST && is_form())
}

pub async fn handle_request(state: Arc<SqsState>, request: Request<Body>) -> Response {
    let (request, body) = request.into_parts();
    let protocol = Protocol::from_headers(&request.headers);
    let request_id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid();
    let request_id = &*request_id.hyphenated().encode_lower(&mut [0; 36]).to_owned();
    let result = dispatch_request(&state, &request, body, protocol, request_id).await;
    let mut response = result.unwrap_or_else(|error| error.into_response(&SERVICE, protocol, request_id));
    response.headers_mut().insert("x-amzn-requestid", HeaderValue::from_str(request_id).expect("a UUID is ASCII"));
    response
}

async fn dispatch_request(
    state: &SqsState,
    request: &Parts,
    body: Body,
    protocol: Protocol,
    request_id: &str,
) -> Result<Response> {
    check_same_origin(request)?;
    let body = body::read_bytes(&state.http, body, MAX_REQUEST_BYTES).await?;
    state.engine.ensure_catalog_current().await?;
    let Identity { principal, region, trace_headers } =
        authenticate_request(&SERVICE, &state.http.authenticator, request, &body)?;
    let (action, input) = match protocol {
        Protocol::Json => {
            let target = get_header_text(&request.headers, TARGET_HEADER).unwrap_or_default();
            let action = target.strip_prefix("AmazonSQS.").unwrap_or(target);
            (Cow::Borrowed(action), decode_json_request::<Box<Input>>(&body)?)
        }
        Protocol::Query => match Input::from_query(request.uri.query().unwrap_or_default().as_bytes(), &body)? {
            QueryRequest { action: Some(action), input } => (Cow::Owned(action), input),
            _ if request.method == Method::POST => {
                return Err(AwsError::missing_action("The request must contain the parameter Action."));
            }
            _ => {
                let mut response = build_response("text/xml", "<UnknownOperationException/>");
                *response.status_mut() = StatusCode::NOT_FOUND;
                return Ok(response);
            }
        },
    };
    let context = ActionContext { state, principal, region: &region, request, trace_headers: &trace_headers };
    let mut output = Output::new(&SERVICE, protocol, &action);
    let mut deliveries = None;
    match &*action {
        "SendMessage" => context.send_message(input, &mut output).await?,
        "SendMessageBatch" => context.send_message_batch(input, &mut output).await?,
        "ReceiveMessage" => deliveries = context.receive_message(input, &mut output).await?,
        "DeleteMessage" => context.settle_message(input, SettleAction::Delete).await?,
        "DeleteMessageBatch" => context.settle_message_batch(input, SettleAction::Delete, &mut output).await?,
        "ChangeMessageVisibility" => context.settle_message(input, SettleAction::ChangeVisibility).await?,
        "ChangeMessageVisibilityBatch" => {
            context.settle_message_batch(input, SettleAction::ChangeVisibility, &mut output).await?
        }
        "CreateQueue" | "ListQueues"
            if protocol == Protocol::Query && address::parse_queue_url(request.uri.path()).is_some() =>
        {
            return Err(AwsError::from_invalid_action(&action));
        }
        // Boxing keeps the future of the frequent message actions small.
        _ => Box::pin(context.dispatch_management_action(&action, input, &mut output)).await?,
    }
    let encoded_body = output.into_body(request_id);
    let response_body = match deliveries {
        Some((queue, reserved)) => build_delivery_body(encoded_body, queue, reserved),
        None => encoded_body.into(),
    };
    Ok(build_response(protocol.get_content_type(), response_body))
}

impl ActionContext<'_> {
    async fn dispatch_management_action(&self, action: &str, input: Box<Input>, output: &mut Output<'_>) -> Result<()> {
        match action {
            "CreateQueue" => self.create_queue(input, output).await,
            "GetQueueUrl" => self.get_queue_url(&input, output).await,
            "ListQueues" => self.list_queues(&input, output),
            "DeleteQueue" => {
                let queue = self.find_queue(&input).await?;
                Ok(self.state.topology.delete_queue(&self.principal, &queue).await?)
            }
            "PurgeQueue" => {
                let queue = self.find_queue(&input).await?;
                queue.purge_messages(true).await?;
                Ok(())
            }
            "GetQueueAttributes" => self.get_queue_attributes(&input, output).await,
            "SetQueueAttributes" => self.set_queue_attributes(&input).await,
            "ListDeadLetterSourceQueues" => self.list_dead_letter_source_queues(&input, output).await,
            "StartMessageMoveTask" => self.start_message_move_task(&input, output).await,
            "ListMessageMoveTasks" => self.list_message_move_tasks(&input, output).await,
            "CancelMessageMoveTask" => self.cancel_message_move_task(&input, output).await,
            "TagQueue" => self.tag_queue(&input).await,
            "UntagQueue" => self.untag_queue(&input).await,
            "ListQueueTags" => self.list_queue_tags(&input, output).await,
            "AddPermission" => self.add_permission(&input).await,
            "RemovePermission" => self.remove_permission(&input).await,
            _ => Err(AwsError::from_invalid_action(action)),
        }
    }
}
