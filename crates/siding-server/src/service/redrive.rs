//! Redrive tasks, which move dead letters to another queue at a limited rate.
//!
//! They are stored in the catalog, so they survive a restart. One node at a time runs a queue's tasks.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use siding::{Error, MessageId, QueueId, Timestamp};
use siding_core::retry::RetryBackoff;
use siding_core::{
    engine::{Engine, QueueHandle, Search},
    store::{DocumentKey, Edit, ExpectedVersion, Lifetime},
};
use tokio_util::sync::CancellationToken;

use crate::{
    error::Result,
    util::{secrets::generate_secret, shutdown::ShutdownHandle},
};

const TASKS_KIND: &str = "sqs-move";
/// The lock of the process that runs a queue's tasks. It is removed when that process exits.
const RUNNER_KIND: &str = "sqs-move-runner";
const MAX_TASKS_PER_QUEUE: usize = 10;
/// The batch size of a task without a rate limit.
const DEFAULT_BATCH_SIZE: u64 = 1000;
/// A task with a rate limit moves one batch of `max_messages_per_second` messages in each period.
const RATE_LIMIT_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum RedriveStatus {
    Running,
    Completed,
    Cancelling,
    Cancelled,
    Failed,
}

/// The state of one task. The serialized field names are keys in the stored document.
#[derive(Clone, Serialize, Deserialize)]
pub struct RedriveTask {
    pub id: String,
    source: QueueId,
    pub destination: Option<String>,
    #[serde(rename = "per_second")]
    pub max_messages_per_second: Option<u64>,
    pub status: RedriveStatus,
    #[serde(rename = "moved")]
    pub moved_count: u64,
    #[serde(rename = "to_move")]
    pub total_count: u64,
    /// The result of [`get_failure_code`], if the task has failed.
    #[serde(rename = "failure")]
    pub failure_code: Option<String>,
    pub started_at: Timestamp,
    /// The sequence number of the newest message at the start. Later dead letters are not moved. A task that version
    /// 0.1.0 started gets it when it resumes.
    #[serde(default)]
    last_sequence: Option<u64>,
    /// The last message that has been moved or skipped.
    #[serde(default)]
    cursor: Option<MessageId>,
    /// Fields that a newer version has written. `Edit::replace` does not keep those of an array's elements.
    #[serde(flatten)]
    unknown_fields: serde_json::Map<String, serde_json::Value>,
}

impl RedriveTask {
    fn is_active(&self) -> bool {
        matches!(self.status, RedriveStatus::Running | RedriveStatus::Cancelling)
    }
}

/// A queue's tasks share one document, newest first, so that two cannot start at once.
fn build_tasks_key(source: &QueueHandle) -> DocumentKey {
    DocumentKey::new(TASKS_KIND, source.get_app(), source.get_name())
}

/// Returns the tasks of `source`, without those of a deleted queue that had the same name.
fn load_tasks(source: &QueueHandle) -> Vec<RedriveTask> {
    let stored = source
        .get_engine()
        .get_document(&build_tasks_key(source))
        .and_then(|document| document.parse_value::<Vec<RedriveTask>>());
    stored.iter().flat_map(|tasks| tasks.iter()).filter(|task| task.source == source.get_id()).cloned().collect()
}

/// Applies `change` to the tasks of `source` and stores them, unless it returns `None`.
async fn edit_tasks<T>(source: &QueueHandle, change: impl Fn(&mut Vec<RedriveTask>) -> Option<T>) -> Result<Option<T>> {
    let plan = || {
        let document = source.get_engine().get_document(&build_tasks_key(source));
        let mut tasks = load_tasks(source);
        let Some(result) = change(&mut tasks) else { return Ok((Vec::new(), None)) };
        Ok((vec![Edit::upsert(build_tasks_key(source), document.as_deref(), &tasks)], Some(result)))
    };
    source.get_engine().edit_catalog(plan).await
}

/// The stored format records a failure as an SQS error code.
fn get_failure_code(error: &Error) -> &'static str {
    match error {
        Error::NoSuchQueue(_) => "AWS.SimpleQueueService.NonExistentQueue",
        Error::Full(_) => "OverLimit",
        Error::Conflict(_) => "ServiceUnavailable",
        _ => "InvalidParameterValue",
    }
}

/// Stores redrive tasks, and runs those that no other node runs.
pub struct RedriveService {
    engine: Engine,
    shutdown: ShutdownHandle,
}

impl RedriveService {
    pub fn new(engine: Engine, shutdown: ShutdownHandle) -> Self {
        Self { engine, shutdown }
    }

    pub fn start_runner(self: &Arc<Self>) {
        self.shutdown.spawn_until_shutdown(claim_tasks(self.clone()));
    }

    /// Lists the latest tasks of `source`, newest first.
    pub fn list_tasks(&self, source: &QueueHandle) -> Vec<RedriveTask> {
        load_tasks(source)
    }

    /// Starts a task that moves the messages of `source` to `destination`, or else to the queues that they came from.
    /// Returns its id, or `None` if `source` has an active task.
    pub async fn start_task(
        &self,
        source: &QueueHandle,
        destination: Option<&QueueHandle>,
        max_messages_per_second: Option<u64>,
    ) -> Result<Option<String>> {
        let task = RedriveTask {
            id: generate_secret(),
            source: source.get_id(),
            destination: destination.map(|destination| destination.get_name().to_owned()),
            max_messages_per_second,
            status: RedriveStatus::Running,
            moved_count: 0,
            total_count: source.count_messages().await?.get_total(),
            failure_code: None,
            started_at: self.engine.now(),
            last_sequence: Some(get_last_sequence(source).await?),
            cursor: None,
            unknown_fields: serde_json::Map::new(),
        };
        edit_tasks(source, |tasks| {
            if tasks.iter().any(RedriveTask::is_active) {
                return None;
            }
            tasks.insert(0, task.clone());
            tasks.truncate(MAX_TASKS_PER_QUEUE);
            Some(task.id.clone())
        })
        .await
    }

    /// Requests the cancellation of a task. Returns how many messages it has moved, or `None` if it is not active.
    pub async fn cancel_task(&self, source: &QueueHandle, task_id: &str) -> Result<Option<u64>> {
        edit_tasks(source, |tasks| {
            let task = tasks.iter_mut().find(|task| task.id == task_id && task.is_active())?;
            task.status = RedriveStatus::Cancelling;
            Some(task.moved_count)
        })
        .await
    }
}

/// Starts a runner for each queue that has an active task and no runner, and removes the tasks of deleted queues.
async fn claim_tasks(service: Arc<RedriveService>) {
    let engine = &service.engine;
    let mut revisions = engine.subscribe_to_catalog();
    let mut backoff = RetryBackoff::for_background_task();
    loop {
        let mut needs_retry = false;
        for document in engine.list_documents(TASKS_KIND, None) {
            let key = &document.key;
            let Some(source) = engine.get_queue(&key.app, &key.name) else {
                if let Err(error) = remove_orphaned_tasks(engine, key).await {
                    tracing::warn!(app = key.app, queue = key.name, %error, "failed to remove a deleted queue's move tasks; retrying");
                    needs_retry = true;
                }
                continue;
            };
            // This check uses the cached value, so that finished tasks are not copied at each catalog change.
            let has_active_task = document
                .parse_value::<Vec<RedriveTask>>()
                .is_some_and(|tasks| tasks.iter().any(RedriveTask::is_active));
            let runner_key = DocumentKey { kind: RUNNER_KIND.into(), ..key.clone() };
            if has_active_task
                && engine.get_document(&runner_key).is_none()
                && load_tasks(&source).iter().any(RedriveTask::is_active)
                && acquire_runner_lock(engine, &runner_key).await
            {
                // Shutdown must not cancel the task between moving a batch and recording its count.
                service.shutdown.tasks.spawn(run_tasks(source, runner_key, service.shutdown.token.clone()));
            }
        }
        if needs_retry {
            backoff.wait_before_retry().await;
        } else if revisions.changed().await.is_err() {
            return;
        }
    }
}

/// Creates the document `runner_key`, and returns whether this call owns it. Its value is a random token, because an
/// attempt that reported an error may still have been committed.
async fn acquire_runner_lock(engine: &Engine, runner_key: &DocumentKey) -> bool {
    let token = fastrand::u32(..);
    let plan = || match engine.get_document(runner_key) {
        Some(document) => Ok((Vec::new(), document.parse_value::<u32>().is_some_and(|stored| *stored == token))),
        None => Ok((vec![Edit::create(runner_key.clone(), &token).with_lifetime(Lifetime::Process)], true)),
    };
    let mut backoff = RetryBackoff::for_background_task();
    loop {
        match engine.edit_catalog(plan).await {
            Ok(is_owner) => return is_owner,
            Err(Error::Closed) => return false,
            Err(error) => {
                tracing::warn!(app = runner_key.app, queue = runner_key.name, %error, "failed to start a move task; retrying");
                backoff.wait_before_retry().await;
            }
        }
    }
}

/// Removes the document `key`, unless a new queue has taken the deleted queue's name.
async fn remove_orphaned_tasks(engine: &Engine, key: &DocumentKey) -> siding::Result<()> {
    let plan = || {
        let orphan = engine.get_document(key).filter(|_| engine.get_queue(&key.app, &key.name).is_none());
        let removal = orphan.map(|document| {
            Edit::remove(key.clone()).with_expected_version(ExpectedVersion::Version(document.version))
        });
        Ok((Vec::from_iter(removal), ()))
    };
    engine.edit_catalog(plan).await
}

async fn get_last_sequence(source: &QueueHandle) -> siding::Result<u64> {
    Ok(source.get_last_message_id().await?.map_or(0, |id| id.sequence))
}

/// Runs the active tasks of `source`, then removes the document `runner_key`.
async fn run_tasks(source: QueueHandle, runner_key: DocumentKey, shutdown_token: CancellationToken) {
    let mut backoff = RetryBackoff::for_background_task();
    while !source.is_deleted()
        && !shutdown_token.is_cancelled()
        && let Some(mut task) = load_tasks(&source).into_iter().find(RedriveTask::is_active)
    {
        let mut delay = task.max_messages_per_second.map(|_| RATE_LIMIT_PERIOD);
        if task.status == RedriveStatus::Running
            && let Err(error) = move_batch(&source, &mut task).await
        {
            // Waiting for a full destination is normal, and would otherwise log a warning every second.
            if !matches!(error, Error::Full(_)) {
                tracing::warn!(app = source.get_app(), queue = source.get_name(), moved = task.moved_count, %error, "a move task's batch failed");
            }
            if error.is_retryable() || error == Error::Closed {
                delay = Some(backoff.get_next_delay());
            } else {
                task.status = RedriveStatus::Failed;
                task.failure_code = Some(get_failure_code(&error).to_owned());
            }
        }
        retry_until_shutdown(&source, &shutdown_token, || save_progress(&source, &task)).await;
        if let Some(delay) = delay {
            shutdown_token.run_until_cancelled(tokio::time::sleep(delay)).await;
        }
    }
    let remove_runner =
        || source.get_engine().edit_catalog(|| Ok::<_, Error>((vec![Edit::remove(runner_key.clone())], ())));
    retry_until_shutdown(&source, &shutdown_token, remove_runner).await;
}

/// Calls `write_catalog` at least once, and again after each error until `shutdown_token` is cancelled.
async fn retry_until_shutdown<E: std::fmt::Display, F: Future<Output = Result<(), E>>>(
    source: &QueueHandle,
    shutdown_token: &CancellationToken,
    write_catalog: impl Fn() -> F,
) {
    let mut backoff = RetryBackoff::for_background_task();
    while let Err(error) = write_catalog().await {
        tracing::warn!(app = source.get_app(), queue = source.get_name(), %error, "failed to save a move task's state");
        if shutdown_token.run_until_cancelled(backoff.wait_before_retry()).await.is_none() {
            return;
        }
    }
}

/// Stores `task`, keeping a concurrent cancellation. It writes totals, so a retry cannot count a batch twice.
async fn save_progress(source: &QueueHandle, task: &RedriveTask) -> Result<()> {
    if source.is_deleted() {
        return Ok(());
    }
    let update = |tasks: &mut Vec<RedriveTask>| {
        let stored = tasks.iter_mut().find(|stored| stored.id == task.id && stored.is_active())?;
        let is_cancelling = stored.status == RedriveStatus::Cancelling;
        stored.clone_from(task);
        if is_cancelling {
            stored.status = RedriveStatus::Cancelled;
            stored.failure_code = None;
        }
        Some(())
    };
    edit_tasks(source, update).await?;
    Ok(())
}

/// Moves the next batch after `task.cursor`, and updates `task`, also when only part of the batch moves. A message
/// that a consumer has leased or deleted is skipped. After an error the cursor is unchanged, so the next batch starts
/// with the messages that were not moved.
async fn move_batch(source: &QueueHandle, task: &mut RedriveTask) -> siding::Result<()> {
    let last_sequence = match task.last_sequence {
        Some(sequence) => sequence,
        None => *task.last_sequence.insert(get_last_sequence(source).await?),
    };
    let limit = task.max_messages_per_second.unwrap_or(DEFAULT_BATCH_SIZE) as usize;
    let page = source.browse_messages(Search { after: task.cursor, limit, ..Search::default() }).await?;
    let mut letters_by_destination = BTreeMap::<String, Vec<_>>::new();
    for letter in page.messages.into_iter().take_while(|letter| letter.id.sequence <= last_sequence) {
        // A message that is not a dead letter has no source queue. No queue has the empty name, so the task fails.
        let name = task.destination.as_deref().or(letter.death().map(|death| &*death.queue)).unwrap_or_default();
        letters_by_destination.entry(name.to_owned()).or_default().push(letter);
    }
    let mut first_error = None;
    for (name, letters) in letters_by_destination {
        let result = match source.get_engine().require_queue(source.get_app(), &name) {
            Ok(destination) => source.move_messages(&letters, &destination, &mut task.moved_count).await,
            Err(error) => Err(error),
        };
        first_error = first_error.or(result.err());
    }
    if let Some(error) = first_error {
        return Err(error);
    }
    task.cursor = page.next;
    if page.next.is_none_or(|id| id.sequence >= last_sequence) {
        task.status = RedriveStatus::Completed;
    }
    Ok(())
}
