//! Messages and dead letters.

use std::sync::Arc;

use axum::{
    Json,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use siding::{
    Error, Filter, Message, MessageId, MessageState, Page, Selection,
    internal::wire::{
        Affected, MessageList, MessageView, NewMessage, Problem, PushRequest, PushResponse, ReserveRequest,
        SettleAction, SettleRequest, SettleResponse, Settlement,
    },
    limits::MAX_BATCH_MESSAGES,
};
use siding_core::engine::{Reserve, Search};
use utoipa::IntoParams;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    NativeState,
    extract::{AuthorizedQueue, JsonBody, Query},
};
use crate::{
    error::{Result, ServiceError},
    http::{
        add_trace_context,
        delivery::{self, build_delivery_body},
        response::build_response,
    },
    util::json::to_json,
};

pub fn build_routes() -> OpenApiRouter<Arc<NativeState>> {
    OpenApiRouter::new()
        .routes(routes!(push_messages, browse_messages))
        .routes(routes!(show_message, cancel_message))
        .routes(routes!(reserve_messages))
        .routes(routes!(settle_messages))
        .routes(routes!(list_dead_letters))
        .routes(routes!(replay_dead_letters))
        .routes(routes!(replay_edited_dead_letter))
        .routes(routes!(discard_dead_letters))
}

fn validate_batch_size(parameter: &str, item_count: usize) -> Result<()> {
    if item_count > MAX_BATCH_MESSAGES {
        return Err(ServiceError::invalid(format_args!(
            "a batch has at most {MAX_BATCH_MESSAGES} items, but the request has {item_count} {parameter}"
        )));
    }
    Ok(())
}

/// Returns the first error in `results` if every item failed.
fn find_batch_error<T>(results: &[siding::Result<T>]) -> Option<Error> {
    let first_error = results.first()?.as_ref().err()?;
    results.iter().all(Result::is_err).then(|| first_error.clone())
}

/// Responds with `batch`. With a `batch_error`, the response also has that error's status and fields.
fn build_batch_response(batch: &impl Serialize, batch_error: Option<Error>) -> Response {
    #[derive(Serialize)]
    struct FailedBatch<'a, T> {
        #[serde(flatten)]
        problem: Problem,
        #[serde(flatten)]
        batch: &'a T,
    }

    let Some(error) = batch_error else { return build_response("application/json", to_json(batch)) };
    let text = to_json(&FailedBatch { problem: error.clone().into(), batch });
    ServiceError::from(error).into_response().map(|_| text.into())
}

/// Refuses a field that the action of `settlement` does not use.
fn validate_settlement(settlement: &Settlement) -> Result<()> {
    let action = settlement.action;
    let uses_seconds = !matches!(action, SettleAction::Delete | SettleAction::Reject | SettleAction::HandBack);
    let uses_error = matches!(action, SettleAction::Fail | SettleAction::Reject);
    let unused_field = if settlement.seconds.is_some() && !uses_seconds {
        "seconds"
    } else if settlement.error.is_some() && !uses_error {
        "error"
    } else {
        return Ok(());
    };
    Err(ServiceError::invalid(format_args!(
        "`{unused_field}` does not apply to the action {}",
        serde_json::json!(action)
    )))
}

/// Pushes up to 10,000 messages in one commit. Each message can be refused individually, so check each result. If all
/// are refused, the status is that of the first error, and the error also has `results`.
#[utoipa::path(post, operation_id = "push", path = "/v1/apps/{app}/queues/{queue}/messages", request_body = PushRequest, responses((status = 200, description = "A result for each message", body = PushResponse)))]
async fn push_messages(
    target: AuthorizedQueue,
    headers: HeaderMap,
    JsonBody(request): JsonBody<PushRequest>,
) -> Result<Response> {
    validate_batch_size("messages", request.messages.len())?;
    let convert_message = |(index, new_message): (usize, NewMessage)| match Message::try_from(new_message) {
        Ok(message) => Ok(add_trace_context(message, &headers)),
        Err(error) => Err(ServiceError::from(error).add_location(format_args!("messages[{index}]"))),
    };
    let messages = request.messages.into_iter().enumerate().map(convert_message).collect::<Result<Vec<_>>>()?;
    let results = target.queue.push_messages(messages).await?;
    let batch_error = find_batch_error(&results);
    Ok(build_batch_response(&PushResponse::new(results, target.state.engine.now()), batch_error))
}

/// Leases messages, waiting up to `wait_seconds` if none is ready.
#[utoipa::path(post, operation_id = "reserve", path = "/v1/apps/{app}/queues/{queue}/reserve", request_body = ReserveRequest, responses((status = 200, description = "The messages, each with a receipt", body = MessageList)))]
async fn reserve_messages(target: AuthorizedQueue, JsonBody(request): JsonBody<ReserveRequest>) -> Result<Response> {
    let request = Reserve {
        wait_timeout: request.wait_seconds.unwrap_or_default().0,
        lease_duration: request.lease_seconds.map(|seconds| seconds.0),
        ..Reserve::with_timed_lease(request.max.unwrap_or(1) as usize)
    };
    let reserved = delivery::reserve_messages(&target.state.http, &target.queue, request).await?;
    let build_view = |(receipt, message)| MessageView {
        receipt: Some(target.queue.sign_receipt(&receipt)),
        ..MessageView::from(message)
    };
    let list = MessageList {
        messages: reserved.iter_receipts().zip(&reserved.messages).map(build_view).collect(),
        ..MessageList::default()
    };
    Ok(build_response("application/json", build_delivery_body(to_json(&list), target.queue, reserved)))
}

/// Settles up to 10,000 deliveries in one commit. If none is settled, the status is that of the first, and the error
/// also has `problems`.
#[utoipa::path(post, operation_id = "settle", path = "/v1/apps/{app}/queues/{queue}/settle", request_body = SettleRequest, responses((status = 200, description = "A result for each receipt", body = SettleResponse)))]
async fn settle_messages(target: AuthorizedQueue, JsonBody(request): JsonBody<SettleRequest>) -> Result<Response> {
    validate_batch_size("receipts", request.settlements.iter().map(|settlement| settlement.receipts.len()).sum())?;
    for (index, settlement) in request.settlements.iter().enumerate() {
        validate_settlement(settlement).map_err(|error| error.add_location(format_args!("settlements[{index}]")))?;
    }
    let queue = &target.queue;
    let lease = queue.get_record().settings.lease;
    let settle_future = queue.try_settle_messages(&mut request.settlements.iter().flat_map(|settlement| {
        let verdict = settlement.to_verdict(lease);
        settlement.receipts.iter().map(move |receipt| Ok((queue.verify_receipt(receipt)?, verdict.clone())))
    }));
    let results = settle_future.await?;
    let batch_error = find_batch_error(&results);
    let problems = results.into_iter().map(|result| result.err().map(Into::into)).collect();
    Ok(build_batch_response(&SettleResponse { problems }, batch_error))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct BrowseParameters {
    /// Only messages in this state.
    state: Option<MessageState>,
    /// The `next` value of the previous page.
    after: Option<MessageId>,
    /// The page size: 100 by default, and 10,000 at most.
    limit: Option<u32>,
    /// Only messages whose body, group or headers contain this text.
    text: Option<String>,
    /// Only messages whose last error equals this text.
    error: Option<String>,
}

impl From<BrowseParameters> for Search {
    fn from(BrowseParameters { state, after, limit, text, error }: BrowseParameters) -> Self {
        let mut filter = Filter::default();
        filter.text = text;
        filter.error = error;
        Self { state, after, limit: limit.unwrap_or(100) as usize, filter }
    }
}

fn build_message_list(Page { messages, next, scanned, .. }: Page) -> Json<MessageList> {
    Json(MessageList { messages: messages.iter().map(Into::into).collect(), next, scanned })
}

/// Reads messages without leasing them, in push order.
#[utoipa::path(get, operation_id = "browse", path = "/v1/apps/{app}/queues/{queue}/messages", params(BrowseParameters), responses((status = 200, description = "A page of messages", body = MessageList)))]
async fn browse_messages(
    target: AuthorizedQueue,
    Query(parameters): Query<BrowseParameters>,
) -> Result<Json<MessageList>> {
    Ok(build_message_list(target.queue.browse_messages(parameters.into()).await?))
}

/// Reads one message without leasing it.
#[utoipa::path(get, path = "/v1/apps/{app}/queues/{queue}/messages/{id}", responses((status = 200, description = "The message", body = MessageView)))]
async fn show_message(target: AuthorizedQueue) -> Result<Json<MessageView>> {
    let id = target.parse_message_id()?;
    let message =
        target.queue.get_message(id).await?.ok_or_else(|| Error::from_missing_message(id, target.queue.get_name()))?;
    Ok(Json((&message).into()))
}

/// Deletes a message that is not leased.
#[utoipa::path(delete, operation_id = "cancel", path = "/v1/apps/{app}/queues/{queue}/messages/{id}", responses((status = 204, description = "Cancelled")))]
async fn cancel_message(target: AuthorizedQueue) -> Result<StatusCode> {
    target.queue.cancel_message(target.parse_message_id()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Reads a queue's dead letters.
#[utoipa::path(get, operation_id = "list_dead", path = "/v1/apps/{app}/queues/{queue}/dead", params(BrowseParameters), responses((status = 200, description = "A page of dead letters", body = MessageList)))]
async fn list_dead_letters(
    target: AuthorizedQueue,
    Query(parameters): Query<BrowseParameters>,
) -> Result<Json<MessageList>> {
    Ok(build_message_list(target.queue.browse_dead_letters(parameters.into()).await?))
}

/// Moves dead letters back to their source queue, and resets their delivery history. `{"matching": {}}` selects all.
#[utoipa::path(post, operation_id = "replay", path = "/v1/apps/{app}/queues/{queue}/dead/replay", request_body = Selection, responses((status = 200, description = "The number of affected dead letters", body = Affected)))]
async fn replay_dead_letters(
    target: AuthorizedQueue,
    JsonBody(selection): JsonBody<Selection>,
) -> Result<Json<Affected>> {
    Ok(Json(Affected { count: target.queue.replay_dead_letters(selection).await? }))
}

/// Moves one dead letter back to its source queue with a new body. The request may have only `body` or `body_base64`.
#[utoipa::path(post, operation_id = "replay_edited", path = "/v1/apps/{app}/queues/{queue}/dead/{id}/replay", request_body = NewMessage, responses((status = 204, description = "Replayed")))]
async fn replay_edited_dead_letter(
    target: AuthorizedQueue,
    JsonBody(edited): JsonBody<NewMessage>,
) -> Result<StatusCode> {
    let mut without_body = edited.clone();
    without_body.body = None;
    without_body.body_base64 = None;
    let other_fields = serde_json::json!(without_body);
    if let Some(name) = other_fields.as_object().and_then(|fields| fields.keys().next()) {
        return Err(ServiceError::invalid(format_args!(
            "`{name}` cannot be changed in a replay; give only `body` or `body_base64`"
        )));
    }
    let id = target.parse_message_id()?;
    let new_body = Message::try_from(edited)?.content.body;
    target.queue.replay_with_body(id, new_body).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Permanently deletes dead letters. `{"matching": {}}` selects all.
#[utoipa::path(post, operation_id = "discard", path = "/v1/apps/{app}/queues/{queue}/dead/discard", request_body = Selection, responses((status = 200, description = "The number of affected dead letters", body = Affected)))]
async fn discard_dead_letters(
    target: AuthorizedQueue,
    JsonBody(selection): JsonBody<Selection>,
) -> Result<Json<Affected>> {
    Ok(Json(Affected { count: target.queue.discard_dead_letters(selection).await? }))
}
