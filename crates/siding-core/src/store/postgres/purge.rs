//! Purging a queue, in many short statements.

use std::sync::Arc;

use tokio_postgres::types::Type;

use super::{
    commits::PendingChange,
    database::{Parameter, get_column},
    node::Node,
    read::allocate_end_batch_id,
};
use crate::{Error, QueueId, Result, store::Applied};

/// Fixes which messages the purge covers, in its order among the commits, and deletes them while later commits proceed.
pub async fn start_purge(node: &Arc<Node>, queue: QueueId, include_in_flight: bool, pending: PendingChange) {
    let end_batch_id = match allocate_end_batch_id(node, queue).await {
        Ok(end_batch_id) => end_batch_id,
        Err(Error::NoSuchQueue(_)) => return pending.set_result(Err(Error::NoSuchQueue(None))),
        Err(error) => return pending.fail_commit(error),
    };
    let task_node = node.clone();
    node.tasks.spawn(async move {
        match delete_messages(&task_node, queue, end_batch_id, include_in_flight).await {
            Ok(deleted_count) => pending.set_result(Ok(Applied::Purged(deleted_count))),
            Err(error) => pending.fail_commit(error),
        }
    });
}

async fn delete_messages(node: &Node, queue: QueueId, end_batch_id: i64, include_in_flight: bool) -> Result<u64> {
    let queue_id = queue.0.cast_signed();
    let parameters: [Parameter<'_>; 3] =
        [(&queue_id, Type::INT8), (&end_batch_id, Type::INT8), (&include_in_flight, Type::BOOL)];
    let mut deleted_count = 0;
    loop {
        let result = node.database.query_one("SELECT * FROM versioned.purge_segments($1, $2, $3)", &parameters).await;
        let row = result.map_err(|error| Error::from(error).with_partial_count(deleted_count))?;
        deleted_count += get_column::<i64>(&row, "deleted_count")?.cast_unsigned();
        // Deleting a message can unblock its ordered group.
        node.notifications.broadcast_queue_change(queue);
        if get_column(&row, "is_done")? {
            return Ok(deleted_count);
        }
    }
}
