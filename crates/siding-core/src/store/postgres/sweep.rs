//! Listing overdue messages for the engine's sweeper.

use std::time::{Duration, Instant};

use tokio_postgres::types::Type;

use super::{
    database::Parameter,
    decode::{RecordReader, build_decode_error, get_records, list_message_ids},
    node::Node,
    records::decode_lease_kind,
};
use crate::{
    QueueId, Result,
    store::{Overdue, OverdueMessage, OverdueReason},
};

/// A node sweeps at least this often, because the node that set a timer may have stopped.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Periodic sweeps are at least this many times their own duration apart.
const SWEEP_DURATION_FACTOR: u32 = 20;

/// Sweeps the queue `queue_filter`, or every queue if it is `None`.
pub async fn sweep_queues(node: &Node, queue_filter: Option<QueueId>) -> Result<Overdue> {
    let started_at = Instant::now();
    if queue_filter.is_none() {
        node.notifications.begin_sweep(node.estimate_time() + SWEEP_INTERVAL);
    }
    let parameters: [Parameter<'_>; 2] =
        [(&queue_filter.map(|queue| queue.0.cast_signed()), Type::INT8), (&node.get_manual_time(), Type::INT8)];
    let row = node.database.evaluate_and_commit("versioned.sweep_queues($1, $2)", &parameters).await?;
    let mut overdue = Overdue::default();
    for record in get_records(&row)? {
        apply_sweep_result(node, RecordReader::new(record), &mut overdue)?;
    }
    if queue_filter.is_none() {
        let now = node.estimate_time();
        let periodic_sweep_at = now + SWEEP_INTERVAL.max(started_at.elapsed() * SWEEP_DURATION_FACTOR);
        let next_sweep_at = overdue.next_due_at.map_or(periodic_sweep_at, |due_at| due_at.min(periodic_sweep_at));
        overdue.next_due_at = Some(node.notifications.end_sweep(now, next_sweep_at));
    }
    Ok(overdue)
}

/// Handles one record from the SQL function `encode_sweep_result`.
fn apply_sweep_result(node: &Node, mut reader: RecordReader<'_>, overdue: &mut Overdue) -> Result<()> {
    let kind: &str = reader.read_field("kind")?;
    let next_due_at = reader.read_optional_time("next_due_at")?;
    if kind == "next_sweep" {
        overdue.next_due_at = next_due_at;
        return Ok(());
    }
    let queue = QueueId(reader.read_field::<i64>("queue_id")?.cast_unsigned());
    if kind == "ready" {
        node.notifications.broadcast_queue_change(queue);
        return Ok(());
    }
    let batch_id = reader.read_field("batch_id")?;
    let mask = reader.read_field("mask")?;
    let token = reader.read_field::<i64>("lease_token")?.cast_unsigned();
    let lease_kind: Option<i16> = reader.read_field("lease_kind")?;
    let delivery_state = reader.read_delivery_state()?;
    let reason = match kind {
        "lease_expired" => OverdueReason::LeaseExpired(decode_lease_kind(lease_kind.unwrap_or_default())?),
        "expired" => OverdueReason::Expired,
        "overflow" => OverdueReason::Overflow,
        _ => return Err(build_decode_error(format_args!("unknown sweep result kind {kind:?}"))),
    };
    for id in list_message_ids(queue, batch_id, mask) {
        overdue.messages.push(OverdueMessage { id, token, delivery_state: delivery_state.clone(), reason });
    }
    Ok(())
}
