//! The error codes of SQS, and the conversion of engine errors to them.

use siding::Error;

use crate::{
    error::ServiceError,
    protocol::aws::error::{AwsError, define_error_constructors},
};

define_error_constructors! {
    queue_does_not_exist: BAD_REQUEST "QueueDoesNotExist" "AWS.SimpleQueueService.NonExistentQueue";
    queue_name_exists: BAD_REQUEST "QueueNameExists" "QueueAlreadyExists";
    invalid_attribute_name: BAD_REQUEST "InvalidAttributeName" "InvalidAttributeName";
    invalid_attribute_value: BAD_REQUEST "InvalidAttributeValue" "InvalidAttributeValue";
    invalid_message_contents: BAD_REQUEST "InvalidMessageContents" "InvalidMessageContents";
    empty_value: BAD_REQUEST "EmptyValue" "EmptyValue";
    empty_batch: BAD_REQUEST "EmptyBatchRequest" "AWS.SimpleQueueService.EmptyBatchRequest";
    too_many_entries: BAD_REQUEST "TooManyEntriesInBatchRequest" "AWS.SimpleQueueService.TooManyEntriesInBatchRequest";
    duplicate_entry_id: BAD_REQUEST "BatchEntryIdsNotDistinct" "AWS.SimpleQueueService.BatchEntryIdsNotDistinct";
    invalid_entry_id: BAD_REQUEST "InvalidBatchEntryId" "AWS.SimpleQueueService.InvalidBatchEntryId";
    batch_too_long: BAD_REQUEST "BatchRequestTooLong" "AWS.SimpleQueueService.BatchRequestTooLong";
    over_limit: FORBIDDEN "OverLimit" "OverLimit";
    invalid_receipt_handle: NOT_FOUND "ReceiptHandleIsInvalid" "ReceiptHandleIsInvalid";
    resource_not_found: NOT_FOUND "ResourceNotFoundException" "ResourceNotFoundException";
    invalid_address: NOT_FOUND "InvalidAddress" "InvalidAddress";
}

/// Uses Amazon's text, which does not name the queue.
pub fn build_missing_queue_error() -> AwsError {
    AwsError::queue_does_not_exist("The specified queue does not exist.")
}

impl From<Error> for AwsError {
    fn from(error: Error) -> Self {
        match error {
            Error::NoSuchQueue(_) => build_missing_queue_error(),
            Error::InvalidReceipt => {
                Self::invalid_receipt_handle("The input receipt handle is not a valid receipt handle.")
            }
            Error::Full(_) => Self::over_limit(error),
            Error::Unavailable(_) | Error::Closed | Error::Conflict(_) => Self::service_unavailable(error),
            _ => Self::invalid_value(error),
        }
    }
}

impl From<ServiceError> for AwsError {
    fn from(error: ServiceError) -> Self {
        match error.engine_error {
            Some(engine_error) => Self::from(*engine_error),
            None => Self::from_error_kind(error),
        }
    }
}
