//! Operations that affect every message of a queue. The `latency` and `wide` suites measure them.

use std::time::Duration;

use anyhow::{Result, ensure};
use siding::{Error, Queue, Siding};

use crate::load::library::{check_message_count, fill_queue, reject_all_messages};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BulkOperation {
    Purge,
    DeleteQueue,
    Expiry,
    Replay,
}

impl BulkOperation {
    pub const ALL: [Self; 4] = [Self::Purge, Self::DeleteQueue, Self::Expiry, Self::Replay];

    pub fn get_label(self) -> &'static str {
        match self {
            Self::Purge => "purge",
            Self::DeleteQueue => "queue deletion",
            Self::Expiry => "expiry",
            Self::Replay => "replay",
        }
    }

    /// Creates a queue with `message_count` messages, or for `Replay` with that many dead letters.
    pub async fn prepare_queue(self, siding: &Siding, message_count: u64) -> Result<Queue> {
        let queue = siding.queue("bulk").await?;
        fill_queue(&queue, message_count, |message| message).await?;
        if self == Self::Replay {
            reject_all_messages(&queue).await?;
        }
        Ok(queue)
    }

    /// Applies the operation, and checks that it affected all `message_count` messages.
    pub async fn apply_to_queue(self, queue: &Queue, message_count: u64) -> Result<()> {
        match self {
            Self::Purge => {
                let purged_count = queue.purge().await?;
                ensure!(purged_count == message_count, "purged {purged_count} messages, expected {message_count}");
                check_message_count(queue, 0).await
            }
            Self::DeleteQueue => {
                queue.delete().await?;
                let result = queue.counts().await;
                ensure!(
                    matches!(result, Err(Error::NoSuchQueue(_))),
                    "queue {:?} still exists after deletion",
                    queue.get_name()
                );
                Ok(())
            }
            Self::Expiry => {
                queue.update_settings(|settings| settings.retention = Some(Duration::from_millis(1))).await?;
                queue.drain().await?;
                check_message_count(queue, 0).await
            }
            Self::Replay => {
                let replayed_count = queue.dead_letters().replay_all().await?;
                ensure!(
                    replayed_count == message_count,
                    "replayed {replayed_count} messages, expected {message_count}"
                );
                check_message_count(queue, message_count).await
            }
        }
    }
}
