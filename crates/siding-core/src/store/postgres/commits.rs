//! Group commit: one statement at a time carries every commit that has arrived since the previous one started.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::sleep};
use tokio_postgres::types::Type;

use super::{
    database::StatementError,
    decode::{RecordReader, get_records},
    node::Node,
    notifications::announce_commit,
    purge::start_purge,
    pushes::{BatchingPolicy, EncodedPushes, EnqueueResult, PushRequest},
    settlements::{EncodedSettlements, SettlementRequest},
};
use crate::{
    Error, QueueId, Result,
    store::{Action, Applied, Batch, Change, ReplySender},
};

/// No further commit joins a statement that has reached either of these.
const TARGET_STATEMENT_CHANGES: usize = 4000;
const TARGET_STATEMENT_BYTES: u64 = 32 << 20;
/// Beyond this, even one commit is split.
const MAX_STATEMENT_BYTES: u64 = 256 << 20;
/// How often a push polls for a key that an open transaction has locked.
const LOCKED_KEY_POLL_INTERVAL: Duration = Duration::from_millis(100);

type CommitResults = Batch<Result<Applied>>;

/// A caller's commit. It replies when the last of its changes is dropped.
struct PendingCommit {
    replier: Option<ReplySender<CommitResults>>,
    results: Mutex<Result<CommitResults>>,
}

impl Drop for PendingCommit {
    fn drop(&mut self) {
        if let Some(replier) = self.replier.take() {
            replier.send(std::mem::replace(self.results.get_mut(), Err(Error::Closed)));
        }
    }
}

/// One change of a commit. If it is dropped without a result, its result is `Error::Closed`.
pub struct PendingChange {
    commit: Arc<PendingCommit>,
    index: usize,
    change: Change,
}

impl PendingChange {
    pub fn from_commit(changes: Batch<Change>, replier: ReplySender<CommitResults>) -> Batch<Self> {
        let results = Mutex::new(Ok(changes.iter().map(|_| Err(Error::Closed)).collect()));
        let commit = Arc::new(PendingCommit { replier: Some(replier), results });
        changes.into_iter().enumerate().map(|(index, change)| Self { commit: commit.clone(), index, change }).collect()
    }

    pub fn set_result(self, result: Result<Applied>) {
        if let Ok(results) = &mut *self.commit.results.lock() {
            results[self.index] = result;
        }
    }

    /// Fails the whole commit that this change belongs to.
    pub fn fail_commit(self, error: Error) {
        *self.commit.results.lock() = Err(error);
    }

    fn is_purge(&self) -> bool {
        matches!(self.change, Change::Purge { .. })
    }
}

/// What a statement does about a key that an open transaction has locked. See the SQL function `acquire_keys`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LockWaitPolicy {
    Fail,
    Skip,
}

impl LockWaitPolicy {
    fn as_str(self) -> &'static str {
        match self {
            Self::Fail => "fail",
            Self::Skip => "skip",
        }
    }
}

/// Runs until the sender is dropped and every change has been sent to the database.
pub async fn run_commit_loop(node: Arc<Node>, mut receiver: mpsc::UnboundedReceiver<Batch<PendingChange>>) {
    let mut backlog = VecDeque::<PendingChange>::new();
    let mut received = Vec::new();
    loop {
        if backlog.is_empty() || !receiver.is_empty() {
            if receiver.recv_many(&mut received, usize::MAX).await == 0 {
                return;
            }
            backlog.extend(received.drain(..).flatten());
        }
        if let Some(pending) = backlog.pop_front_if(|pending| pending.is_purge()) {
            let Change::Purge { queue, in_flight } = pending.change else { unreachable!("it is a purge") };
            start_purge(&node, queue, in_flight, pending).await;
            continue;
        }
        let blocked = commit_changes(&node, take_next_statement(&mut backlog), LockWaitPolicy::Fail).await;
        spawn_locked_key_retries(&node, blocked);
    }
}

/// Removes whole commits from `backlog`, up to the first purge. The SQL settles a message at most once per statement,
/// so a second change to one message stays for the next.
fn take_next_statement(backlog: &mut VecDeque<PendingChange>) -> Vec<PendingChange> {
    let mut statement = Vec::<PendingChange>::new();
    let mut deferred = Vec::new();
    let mut settled_ids = HashSet::default();
    let mut byte_count = 0;
    while let Some(pending) = backlog.pop_front_if(|next| {
        let is_below_target = statement.len() < TARGET_STATEMENT_CHANGES && byte_count < TARGET_STATEMENT_BYTES;
        let continues_commit = statement.last().is_some_and(|last| Arc::ptr_eq(&last.commit, &next.commit));
        !next.is_purge() && (is_below_target || continues_commit && byte_count < MAX_STATEMENT_BYTES)
    }) {
        match &pending.change {
            Change::Settle { id, .. } if !settled_ids.insert(*id) => {
                deferred.push(pending);
                continue;
            }
            Change::Settle { action: Action::Move(pushes), .. } => {
                byte_count += pushes.iter().map(|push| push.message.content.get_size()).sum::<u64>();
            }
            Change::Push(push) => byte_count += push.message.content.get_size(),
            _ => {}
        }
        statement.push(pending);
    }
    for pending in deferred.into_iter().rev() {
        backlog.push_front(pending);
    }
    debug_assert!(!statement.is_empty(), "the commit loop must make progress");
    statement
}

/// Completes `changes`, except for the pushes whose keys are locked, which it returns.
///
/// The first attempt is optimistic, because skipping locked keys and doing without batches are both slow.
async fn commit_changes(node: &Node, changes: Vec<PendingChange>, mut policy: LockWaitPolicy) -> Vec<PendingChange> {
    let mut trusts_queue_cache = true;
    let statement_result = loop {
        let get_batching_policy =
            move |queue| if trusts_queue_cache { node.get_batching_policy(queue) } else { BatchingPolicy::Never };
        match execute_statement(node, &changes, policy, get_batching_policy).await {
            Err(StatementError::LockTimeout) if policy == LockWaitPolicy::Fail => policy = LockWaitPolicy::Skip,
            // Another node has changed a queue's `ordered`.
            Err(StatementError::Other(Error::Conflict(_))) if trusts_queue_cache => trusts_queue_cache = false,
            result => break result.map_err(Error::from),
        }
    };
    let mut blocked = Vec::new();
    match statement_result {
        Ok(results) => {
            debug_assert_eq!(results.len(), changes.len());
            for (pending, result) in changes.into_iter().zip(results) {
                match result {
                    Some(result) => pending.set_result(result),
                    None => blocked.push(pending),
                }
            }
        }
        Err(error) => changes.into_iter().for_each(|pending| pending.fail_commit(error.clone())),
    }
    blocked
}

/// Each commit retries separately, so that one whose keys were only skipped does not wait for another's locked keys.
fn spawn_locked_key_retries(node: &Arc<Node>, blocked: Vec<PendingChange>) {
    let mut blocked = blocked.into_iter().peekable();
    while let Some(commit) = blocked.peek().map(|pending| pending.commit.clone()) {
        let changes = std::iter::from_fn(|| blocked.next_if(|pending| Arc::ptr_eq(&pending.commit, &commit)));
        node.tasks.spawn(retry_locked_keys(node.clone(), changes.collect()));
    }
}

async fn retry_locked_keys(node: Arc<Node>, mut blocked: Vec<PendingChange>) {
    while !blocked.is_empty() {
        if node.shutdown.run_until_cancelled(sleep(LOCKED_KEY_POLL_INTERVAL)).await.is_none() {
            return;
        }
        let _guard = node.locked_key_retry.lock().await;
        blocked = commit_changes(&node, blocked, LockWaitPolicy::Skip).await;
    }
}

/// Returns a result for each of `changes`, which is `None` for a push whose key is locked.
async fn execute_statement(
    node: &Node,
    changes: &[PendingChange],
    lock_wait_policy: LockWaitPolicy,
    get_batching_policy: impl Fn(QueueId) -> BatchingPolicy,
) -> Result<Vec<Option<Result<Applied>>>, StatementError> {
    let mut settlements = Vec::new();
    for pending in changes {
        debug_assert!(!pending.is_purge(), "a purge has its own statements");
        if let Change::Settle { id, precondition: guard, action } = &pending.change {
            settlements.push(SettlementRequest { id: *id, precondition: *guard, action });
        }
    }
    let encoded_settlements = EncodedSettlements::new(&settlements);

    // The pushes of moves are interleaved with the callers' own, so that all keep their order.
    let mut pushes = Vec::new();
    let mut own_push_indexes = Vec::new();
    let mut settlement_locations = encoded_settlements.locations.iter();
    for pending in changes {
        if let Change::Push(push) = &pending.change {
            own_push_indexes.push(pushes.len());
            pushes.push(PushRequest::new(push));
        } else if let Change::Settle { action, .. } = &pending.change {
            let settlement_number = settlement_locations.next().map(|location| location.settlement_number);
            if let Action::Move(moved) = action {
                pushes.extend(moved.iter().map(|push| PushRequest { push, settlement_number }));
            }
        }
    }
    let encoded_pushes = EncodedPushes::new(&pushes, get_batching_policy);

    let manual_time = node.get_manual_time();
    let lock_wait_policy = lock_wait_policy.as_str();
    let parameters = encoded_pushes.build_parameters(&[
        (&manual_time, Type::INT8),
        (&encoded_settlements.queues.ids, Type::INT8_ARRAY),
        (&encoded_settlements.settlements_json, Type::TEXT),
        (&lock_wait_policy, Type::TEXT),
    ]);
    let expression = "ARRAY[record_send(versioned.commit_changes($1, $2, $3, $4, $5, $6, $7, $8, $9))]";
    let row = node.database.evaluate_and_commit(expression, &parameters).await?;
    let mut reader = RecordReader::from_first(&get_records(&row)?);
    let enqueue_result = EnqueueResult::from_record(&mut reader)?;
    let mut settlement_results = encoded_settlements.decode_results(&mut reader)?.into_iter();
    announce_commit(node, &pushes, &settlements, enqueue_result.enqueued_at);

    let mut own_push_indexes = own_push_indexes.into_iter();
    let get_result = |pending: &PendingChange| match pending.change {
        Change::Push(_) => encoded_pushes.get_push_result(own_push_indexes.next()?, &enqueue_result),
        _ => settlement_results.next(),
    };
    Ok(changes.iter().map(get_result).collect())
}
