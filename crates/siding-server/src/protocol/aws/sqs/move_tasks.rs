//! The actions on message move tasks, which the redrive service runs.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use siding_core::engine::QueueHandle;

use super::{
    ActionContext, address,
    input::{Input, require_parameter, validate_range},
    queues::is_dead_letter_source,
};
use crate::{
    protocol::aws::{
        error::{AwsError, Result},
        output::{CollectionNames, Output},
    },
    service::redrive::RedriveStatus,
    util::json::to_json,
};

/// The content of a `TaskHandle`, which is Base64-encoded JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TaskHandle {
    task_id: String,
    source_arn: String,
}

impl ActionContext<'_> {
    fn encode_task_handle(&self, source: &QueueHandle, task_id: &str) -> String {
        let handle = TaskHandle {
            task_id: task_id.to_owned(),
            source_arn: address::build_queue_arn(self.region, source.get_app(), source.get_name()),
        };
        BASE64_STANDARD.encode(to_json(&handle))
    }

    pub(super) async fn start_message_move_task(&self, input: &Input, output: &mut Output<'_>) -> Result<()> {
        let source = self.find_queue_by_arn("SourceArn", require_parameter(&input.source_arn, "SourceArn")?).await?;
        let max_per_second =
            validate_range(input.max_number_of_messages_per_second, "MaxNumberOfMessagesPerSecond", 1..=500)?;

        if !self
            .state
            .engine
            .list_queues(Some(source.get_app()))
            .iter()
            .any(|queue| is_dead_letter_source(queue, &source))
        {
            return Err(AwsError::invalid_value("Source queue must be configured as a Dead Letter Queue."));
        }
        let destination = match input.destination_arn.as_deref().filter(|arn| !arn.is_empty()) {
            Some(arn) => Some(self.find_queue_by_arn("DestinationArn", arn).await?),
            None => None,
        };
        if destination.as_ref().is_some_and(|destination| {
            destination.get_app() != source.get_app() || destination.get_id() == source.get_id()
        }) {
            return Err(AwsError::from_invalid_parameter(
                "DestinationArn",
                "It must be another queue of the same account",
            ));
        }
        let Some(task_id) = self.state.redrive.start_task(&source, destination.as_ref(), max_per_second).await? else {
            return Err(AwsError::invalid_value(
                "There is already a task running. Only one active task is allowed for a source queue arn at a given time.",
            ));
        };
        output.write_unescaped_field("TaskHandle", &self.encode_task_handle(&source, &task_id));
        Ok(())
    }

    pub(super) async fn list_message_move_tasks(&self, input: &Input, output: &mut Output<'_>) -> Result<()> {
        let source = self.find_queue_by_arn("SourceArn", require_parameter(&input.source_arn, "SourceArn")?).await?;
        let max_results = validate_range(input.max_results, "MaxResults", 1..=10)?.unwrap_or(1);

        let build_arn = |name| address::build_queue_arn(self.region, source.get_app(), name);
        output.write_list(
            CollectionNames { json_field: "Results", xml_element: "ListMessageMoveTasksResultEntry" },
            self.state.redrive.list_tasks(&source).iter().take(max_results as usize),
            |output, task| {
                output.write_object(|output| {
                    if task.status == RedriveStatus::Running {
                        output.write_unescaped_field("TaskHandle", &self.encode_task_handle(&source, &task.id));
                    }
                    output.write_unescaped_field("Status", serde_json::json!(task.status).as_str().unwrap_or_default());
                    output.write_text_field("SourceArn", &build_arn(source.get_name()));
                    if let Some(name) = task.destination.as_deref() {
                        output.write_text_field("DestinationArn", &build_arn(name));
                    }
                    if let Some(rate) = task.max_messages_per_second {
                        output.write_unquoted_field("MaxNumberOfMessagesPerSecond", rate);
                    }
                    output.write_unquoted_field("ApproximateNumberOfMessagesMoved", task.moved_count);
                    output.write_unquoted_field("ApproximateNumberOfMessagesToMove", task.total_count);
                    if let Some(failure) = task.failure_code.as_deref() {
                        output.write_text_field("FailureReason", failure);
                    }
                    output.write_unquoted_field("StartedTimestamp", task.started_at.as_millis());
                });
            },
        );
        Ok(())
    }

    pub(super) async fn cancel_message_move_task(&self, input: &Input, output: &mut Output<'_>) -> Result<()> {
        let decoded = BASE64_STANDARD.decode(require_parameter(&input.task_handle, "TaskHandle")?).ok();
        let handle = decoded.and_then(|json| serde_json::from_slice::<TaskHandle>(&json).ok());
        let handle = handle.ok_or_else(|| AwsError::invalid_value("Value for parameter TaskHandle is invalid."))?;
        let source = self.find_queue_by_arn("SourceArn", &handle.source_arn).await?;
        let moved_count = self.state.redrive.cancel_task(&source, &handle.task_id).await?;
        let moved_count = moved_count.ok_or_else(|| AwsError::resource_not_found("Task does not exist."))?;
        output.write_unquoted_field("ApproximateNumberOfMessagesMoved", moved_count);
        Ok(())
    }
}
