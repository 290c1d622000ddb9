//! DeleteMessage, ChangeMessageVisibility and their batch forms.

use std::time::Duration;

use siding::{Error, Verdict};
use siding_core::{Receipt, engine::QueueHandle};

use super::{
    ActionContext,
    attributes::MAX_VISIBILITY_SECONDS,
    input::{Input, require_parameter, validate_range},
};
use crate::protocol::aws::{
    error::{AwsError, Result},
    output::{BatchEntryResult, Output},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SettleAction {
    Delete,
    ChangeVisibility,
}

/// Whether a settlement is a request by itself or an entry of a batch. Their error codes differ.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RequestForm {
    Single,
    BatchEntry,
}

impl SettleAction {
    fn parse_settlement(self, queue: &QueueHandle, entry: &Input) -> Result<(Receipt, Verdict)> {
        let receipt = queue.verify_receipt(require_parameter(&entry.receipt_handle, "ReceiptHandle")?)?;
        if self == Self::Delete {
            return Ok((receipt, Verdict::Delete));
        }
        let seconds = validate_range(entry.visibility_timeout, "VisibilityTimeout", 0..=MAX_VISIBILITY_SECONDS)?;
        let seconds = seconds.ok_or_else(|| AwsError::from_missing_parameter("VisibilityTimeout"))?;
        if queue.get_engine().now().duration_since(receipt.issued_at).as_secs() + seconds > MAX_VISIBILITY_SECONDS {
            return Err(AwsError::from_invalid_parameter(
                "VisibilityTimeout",
                "Total VisibilityTimeout for the message is beyond the limit [43200 seconds]",
            ));
        }
        Ok((receipt, Verdict::Hide(Duration::from_secs(seconds))))
    }

    /// Converts the engine's `result` to Amazon's. On a standard queue, a superseded receipt handle succeeds, although it
    /// has no effect.
    fn convert_result(self, result: siding::Result<()>, is_fifo: bool, form: RequestForm) -> Result<()> {
        match result {
            Err(Error::LeaseLost) if !is_fifo => Ok(()),
            Err(Error::LeaseLost) if form == RequestForm::BatchEntry => {
                Err(AwsError::invalid_receipt_handle("The receipt handle has expired."))
            }
            Err(Error::LeaseLost | Error::LeaseEnded) => {
                Err(AwsError::from_invalid_parameter("ReceiptHandle", "The receipt handle has expired"))
            }
            Err(Error::NoSuchMessage(_)) if self == Self::Delete => Ok(()),
            Err(Error::NoSuchMessage(_)) => Err(AwsError::from_invalid_parameter(
                "ReceiptHandle",
                "Message does not exist or is not available for visibility timeout change",
            )),
            other => Ok(other?),
        }
    }
}

impl ActionContext<'_> {
    pub(super) async fn settle_message(&self, input: Box<Input>, action: SettleAction) -> Result<()> {
        let queue = self.find_queue(&input).await?;
        let (receipt, verdict) = action.parse_settlement(&queue, &input)?;
        let result = queue.settle_message(receipt, verdict).await;
        action.convert_result(result, queue.get_record().settings.ordered, RequestForm::Single)
    }

    pub(super) async fn settle_message_batch(
        &self,
        mut input: Box<Input>,
        action: SettleAction,
        output: &mut Output<'_>,
    ) -> Result<()> {
        let queue = self.find_queue(&input).await?;
        let entries = input.take_entries()?;
        let is_fifo = queue.get_record().settings.ordered;
        let mut settlements = Vec::with_capacity(entries.len());
        let mut results = Vec::with_capacity(entries.len());
        for entry in entries {
            let result = match action.parse_settlement(&queue, &entry) {
                Ok(settlement) => {
                    settlements.push(settlement);
                    Ok(())
                }
                Err(error) => Err(error),
            };
            results.push(BatchEntryResult { id: entry.id.unwrap_or_default(), result });
        }
        // Only the valid entries have engine results, in the same order.
        let engine_results = queue.settle_messages(settlements).await?;
        for (entry, engine_result) in results.iter_mut().filter(|entry| entry.result.is_ok()).zip(engine_results) {
            entry.result = action.convert_result(engine_result, is_fifo, RequestForm::BatchEntry);
        }
        output.write_batch_results(&results, |_, ()| {});
        Ok(())
    }
}
