//! Merges concurrent claims on one queue into one statement. Each queue has at most one claim statement in progress.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_postgres::types::Type;

use super::{
    database::Parameter,
    decode::{RecordReader, decode_messages, get_records},
    encode::{encode_duration, get_batch_id},
    node::Node,
    records::encode_lease_kind,
};
use crate::{
    Error, LeaseKind, QueueId, Result,
    limits::MAX_BATCH_MESSAGES,
    store::{Claim, Claimed, ReplySender, TokenGenerator},
};

/// A scan from the start of the index that takes longer than this is passing many dead rows.
const SLOW_SCAN_THRESHOLD: Duration = Duration::from_millis(4);
/// After a slow scan, claims resume where the previous one ended, for this many times the scan's duration.
const SLOW_SCAN_BACKOFF_FACTOR: u32 = 10;
/// How often an empty claim is repeated while an ordered queue has unsequenced messages, which may be in a free group.
const MAX_SEQUENCING_RETRIES: usize = 10;

pub struct ClaimScheduler {
    queues: Mutex<HashMap<QueueId, ClaimQueue>>,
    tokens: Mutex<TokenGenerator>,
    /// Keeps half of the pool for commits and reads.
    connection_permits: Semaphore,
    in_doubt_claims: Mutex<Vec<InDoubtClaim>>,
}

/// A claim whose result was lost. It may have leased messages that no consumer has, with no timeout.
#[derive(Clone, Copy)]
pub struct InDoubtClaim {
    pub queue: QueueId,
    pub lease_token: u64,
}

struct PendingClaim {
    claim: Claim,
    replier: ReplySender<Claimed>,
}

struct ClaimQueue {
    pending_claims: VecDeque<PendingClaim>,
    /// `None` while a task is serving this queue, and owns the cursor.
    idle_cursor: Option<ClaimCursor>,
}

/// The state that this node's claims on one queue pass from each to the next.
#[derive(Default)]
struct ClaimCursor {
    /// The last fair group that was served at each priority. Only the SQL reads it.
    round_robin_state: Option<String>,
    /// The lowest batch id in the last claim that returned messages.
    resume_batch_id: i64,
    /// Until this time, claims scan from `resume_batch_id` and not from the start.
    resume_until: Option<Instant>,
}

impl ClaimScheduler {
    pub fn new(pool_size: usize) -> Self {
        debug_assert!(pool_size >= 2, "claims need at least one connection permit");
        Self {
            queues: Mutex::default(),
            tokens: Mutex::new(TokenGenerator::new()),
            connection_permits: Semaphore::new(pool_size / 2),
            in_doubt_claims: Mutex::default(),
        }
    }

    pub fn remove_idle_queue(&self, queue: QueueId) {
        let mut queues = self.queues.lock();
        if queues.get(&queue).is_some_and(|claim_queue| claim_queue.idle_cursor.is_some()) {
            queues.remove(&queue);
        }
    }

    pub fn take_in_doubt_claims(&self) -> Vec<InDoubtClaim> {
        std::mem::take(&mut self.in_doubt_claims.lock())
    }

    /// Removes the first pending claim and the compatible ones that follow it, and returns them with their merged
    /// claim. If there is none, it stores `cursor` and so marks the queue idle.
    fn take_next_claims(&self, queue: QueueId, cursor: &mut ClaimCursor) -> Option<(Claim, Vec<PendingClaim>)> {
        let mut queues = self.queues.lock();
        let claim_queue = queues.get_mut(&queue)?;
        debug_assert!(claim_queue.idle_cursor.is_none(), "one task serves a queue at a time");
        let Some(first) = claim_queue.pending_claims.pop_front() else {
            claim_queue.idle_cursor = Some(std::mem::take(cursor));
            return None;
        };
        let mut merged = first.claim;
        let mut claims = vec![first];
        while let Some(next) = claim_queue.pending_claims.pop_front_if(|next| can_merge(&merged, &next.claim)) {
            merged.max_messages += next.claim.max_messages;
            merged.ignore_overdue |= next.claim.ignore_overdue;
            claims.push(next);
        }
        Some((merged, claims))
    }
}

fn can_merge(merged: &Claim, next: &Claim) -> bool {
    // Consecutive messages of one ordered group must not be divided among callers.
    let batches_by_group = merged.batch_by_group || next.batch_by_group;
    !batches_by_group
        && next.lease_kind == merged.lease_kind
        && next.lease_duration == merged.lease_duration
        && merged.max_messages + next.max_messages <= MAX_BATCH_MESSAGES
}

pub fn submit_claim(node: &Arc<Node>, claim: Claim, replier: ReplySender<Claimed>) {
    let mut queues = node.claims.queues.lock();
    let claim_queue = queues
        .entry(claim.queue)
        .or_insert_with(|| ClaimQueue { pending_claims: VecDeque::new(), idle_cursor: Some(ClaimCursor::default()) });
    claim_queue.pending_claims.push_back(PendingClaim { claim, replier });
    let idle_cursor = claim_queue.idle_cursor.take();
    drop(queues);
    if let Some(cursor) = idle_cursor {
        node.tasks.spawn_on(serve_claims(node.clone(), claim.queue, cursor), &node.runtime);
    }
}

async fn serve_claims(node: Arc<Node>, queue: QueueId, mut cursor: ClaimCursor) {
    loop {
        // The semaphore is never closed, so this cannot fail.
        let _permit = node.claims.connection_permits.acquire().await;
        let Some((merged, claims)) = node.claims.take_next_claims(queue, &mut cursor) else { return };
        match claim_messages(&node, &merged, &mut cursor).await {
            Ok(claimed) => distribute_messages(&node, claimed, claims),
            Err(error) => claims.into_iter().for_each(|pending| pending.replier.send(Err(error.clone()))),
        }
    }
}

/// Divides the messages of a merged claim among its callers. If a limit such as `max_bytes` ended it early, the
/// callers that get nothing are submitted again, because an empty result would say that the queue is empty.
fn distribute_messages(node: &Arc<Node>, mut claimed: Claimed, claims: Vec<PendingClaim>) {
    let mut messages = std::mem::take(&mut claimed.messages).into_iter();
    let is_truncated = claimed.has_more && messages.len() > 0;
    for PendingClaim { claim, replier } in claims {
        if messages.len() == 0 && is_truncated {
            submit_claim(node, claim, replier);
        } else {
            let own_messages = messages.by_ref().take(claim.max_messages).collect();
            replier.send(Ok(Claimed { messages: own_messages, ..claimed.clone() }));
        }
    }
    debug_assert_eq!(messages.len(), 0, "every leased message goes to a caller");
}

async fn claim_messages(node: &Node, claim: &Claim, cursor: &mut ClaimCursor) -> Result<Claimed> {
    let lease_token = node.claims.tokens.lock().next();
    // Before the statement, so that a push that commits just after its snapshot still wakes a waiter.
    node.notifications.add_waiter(claim.queue);
    let mut result = execute_claim(node, claim, lease_token, cursor).await;
    // Each retry is its own statement, so that settlements that free a group can commit between them.
    for _ in 0..MAX_SEQUENCING_RETRIES {
        if !result.as_ref().is_ok_and(|claimed| claimed.has_more && claimed.messages.is_empty()) {
            break;
        }
        result = execute_claim(node, claim, lease_token, cursor).await;
    }
    if claim.lease_kind != LeaseKind::Timed && matches!(result, Err(Error::Unavailable(_))) {
        node.claims.in_doubt_claims.lock().push(InDoubtClaim { queue: claim.queue, lease_token });
    }
    result
}

async fn execute_claim(node: &Node, claim: &Claim, lease_token: u64, cursor: &mut ClaimCursor) -> Result<Claimed> {
    let is_resuming = cursor.resume_until.is_some_and(|resume_until| Instant::now() < resume_until);
    let min_batch_id = if is_resuming { cursor.resume_batch_id } else { 0 };
    let parameters: [Parameter<'_>; 12] = [
        (&claim.queue.0.cast_signed(), Type::INT8),
        (&(claim.max_messages as i64), Type::INT8),
        (&claim.max_bytes.cast_signed(), Type::INT8),
        (&lease_token.cast_signed(), Type::INT8),
        (&encode_lease_kind(claim.lease_kind), Type::INT2),
        (&encode_duration(claim.lease_duration), Type::INT8),
        (&node.id, Type::INT8),
        (&claim.batch_by_group, Type::BOOL),
        (&claim.ignore_overdue, Type::BOOL),
        (&min_batch_id, Type::INT8),
        (&node.get_manual_time(), Type::INT8),
        (&cursor.round_robin_state, Type::TEXT),
    ];
    let expression = "versioned.claim_messages($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)";
    let row = node.database.evaluate_and_commit(expression, &parameters).await?;
    let records = get_records(&row)?;

    let mut summary = RecordReader::from_first(&records);
    let has_more = summary.read_field("has_more")?;
    let is_overdue: bool = summary.read_field("is_overdue")?;
    let claimed_at = summary.read_time("claimed_at")?;
    let rate_limited_until = summary.read_optional_time("rate_limited_until")?;
    let scan_duration = Duration::from_micros(summary.read_field::<i64>("scan_duration")?.max(0).unsigned_abs());
    cursor.round_robin_state = summary.read_field("round_robin_state")?;
    let segment_records = &records[1..];
    let messages = decode_messages(claim.queue, segment_records)?;

    if let Some(limited_until) = rate_limited_until {
        node.notifications.schedule_rate_limit_end(claim.queue, limited_until);
    }
    if let Some(lowest_sequence) = messages.iter().map(|message| message.id.sequence).min() {
        cursor.resume_batch_id = get_batch_id(lowest_sequence);
        node.record_changed_rows(segment_records.len() as u64 / 2);
        if claim.lease_kind == LeaseKind::Timed {
            node.notifications.request_sweep(claimed_at + claim.lease_duration);
        }
    }
    if min_batch_id == 0 && !is_overdue {
        // Only a scan from the start keeps the order exact, so those continue, for a tenth of the time at most.
        let is_slow = scan_duration > SLOW_SCAN_THRESHOLD && node.is_vacuum_blocked.load(Relaxed);
        cursor.resume_until = is_slow.then(|| Instant::now() + scan_duration * SLOW_SCAN_BACKOFF_FACTOR);
    }
    Ok(Claimed { token: lease_token, has_more, has_overdue: is_overdue, claimed_at, messages })
}
