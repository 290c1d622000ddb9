//! Reading messages and counts.

use std::time::Duration;

use tokio_postgres::{Row, types::Type};

use super::{
    database::{Parameter, get_column},
    decode::{decode_messages, get_records},
    encode::{get_batch_id, get_mask_bit},
    node::Node,
    records::encode_state,
};
use crate::{
    Counts, QueueId, Result, StoredMessage,
    store::{Browse, QueueCounts, Scope},
};

pub async fn browse_messages(node: &Node, browse: Browse) -> Result<Vec<StoredMessage>> {
    let queue_id = browse.queue.0.cast_signed();
    let max_bytes = browse.max_bytes.cast_signed();
    let row = match browse.scope {
        Scope::Exactly(sequences) => {
            let mut batch_ids = Vec::new();
            let mut masks = Vec::new();
            for batch in sequences.chunk_by(|left, right| get_batch_id(*left) == get_batch_id(*right)) {
                batch_ids.push(get_batch_id(batch[0]));
                masks.push(batch.iter().fold(0, |mask, sequence| mask | get_mask_bit(*sequence)));
            }
            let parameters: [Parameter<'_>; 4] = [
                (&queue_id, Type::INT8),
                (&batch_ids, Type::INT8_ARRAY),
                (&masks, Type::INT8_ARRAY),
                (&max_bytes, Type::INT8),
            ];
            let sql = "SELECT versioned.read_segments((versioned.require_queue($1)).id, $2, $3, $4) AS records";
            node.database.query_one(sql, &parameters).await?
        }
        Scope::After { sequence, state } => {
            let parameters: [Parameter<'_>; 5] = [
                (&queue_id, Type::INT8),
                (&i64::try_from(sequence).unwrap_or(i64::MAX), Type::INT8),
                (&state.map(encode_state), Type::INT2),
                (&(browse.max_messages as i64), Type::INT8),
                (&max_bytes, Type::INT8),
            ];
            let sql = "SELECT versioned.browse_segments((versioned.require_queue($1)).id, $2, $3, $4, $5) AS records";
            node.database.query_one(sql, &parameters).await?
        }
    };
    // The SQL returns whole batches, whose segments are in no order.
    let mut messages = decode_messages(browse.queue, &get_records(&row)?)?;
    messages.sort_unstable_by_key(|message| message.id);
    messages.truncate(browse.max_messages);
    Ok(messages)
}

/// Returns an unused batch id that is above every existing one, and below every later one.
pub async fn allocate_end_batch_id(node: &Node, queue: QueueId) -> Result<i64> {
    let sql = "SELECT nextval('siding.batch_id_seq') AS batch_id FROM versioned.require_queue($1)";
    let row = node.database.query_one(sql, &[(&queue.0.cast_signed(), Type::INT8)]).await?;
    get_column(&row, "batch_id")
}

pub async fn count_messages(node: &Node, queues: &[QueueId]) -> Result<Vec<QueueCounts>> {
    let queue_ids: Vec<_> = queues.iter().map(|queue| queue.0.cast_signed()).collect();
    let parameters: [Parameter<'_>; 2] = [(&queue_ids, Type::INT8_ARRAY), (&node.get_manual_time(), Type::INT8)];
    let rows = node.database.query("SELECT * FROM versioned.count_messages($1, $2)", &parameters).await?;
    debug_assert_eq!(rows.len(), queues.len());
    rows.iter().map(decode_counts).collect()
}

fn decode_counts(row: &Row) -> Result<QueueCounts> {
    let get_count = |name| get_column(row, name).map(i64::unsigned_abs);
    let oldest_ready_age: Option<i64> = get_column(row, "oldest_ready_age")?;
    let counts = Counts {
        ready: get_count("ready")?,
        delayed: get_count("delayed")?,
        in_flight: get_count("in_flight")?,
        dead: 0,
        bytes: get_count("bytes")?,
        oldest_ready: oldest_ready_age.map(|age| Duration::from_micros(age.unsigned_abs())),
    };
    Ok(QueueCounts { counts, has_overdue: get_column(row, "is_overdue")? })
}
