//! Reading and editing the catalog's documents, and the copy of each queue's settings that the SQL reads.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use siphasher::sip::SipHasher24;
use tokio_postgres::{Row, types::Type};

use super::{
    database::get_column,
    decode::{RecordReader, build_decode_error, get_records},
    encode::{encode_duration, to_json},
    node::Node,
    notifications::announce_commit,
    pushes::{EncodedPushes, EnqueueResult, PushRequest},
    records::{decode_document_key, encode_document_key},
};
use crate::{
    Error, Overflow, Result, Timestamp,
    store::{Applied, CatalogChanges, Document, DocumentKey, Edit, ExpectedVersion, Lifetime, Push, QueueRecord},
};

/// The JSON form of the SQL type `catalog_edit`.
#[derive(Serialize)]
struct CatalogEdit {
    key: String,
    expected_version: Option<u64>,
    value: Option<String>,
    owner_node_id: Option<i64>,
    queue_row: Option<Value>,
}

impl CatalogEdit {
    fn new(edit: &Edit, node_id: i64) -> Result<Self> {
        let queue_document = edit.value.as_ref().filter(|_| edit.key.kind == QueueRecord::KIND);
        let queue_record = queue_document.map(QueueRecord::deserialize).transpose().map_err(Error::invalid)?;
        Ok(Self {
            key: encode_document_key(&edit.key),
            expected_version: match edit.expected_version {
                ExpectedVersion::Any => None,
                ExpectedVersion::Absent => Some(0),
                ExpectedVersion::Version(version) => Some(version),
            },
            value: edit.value.as_ref().map(to_json),
            owner_node_id: (edit.lifetime == Lifetime::Process).then_some(node_id),
            queue_row: queue_record.map(|record| build_queue_row(&edit.key, &record)),
        })
    }
}

/// Names are stored as `bytea`, because they can contain NUL, which `text` cannot.
fn encode_bytea(text: &str) -> String {
    let hex_digits: String = text.bytes().map(|byte| format!("{byte:02x}")).collect();
    format!("\\x{hex_digits}")
}

/// The JSON form of a row of the table `queue`.
fn build_queue_row(key: &DocumentKey, QueueRecord { id, settings, .. }: &QueueRecord) -> Value {
    let quota = settings.quota.as_ref();
    let quota_id = quota.map(|quota| SipHasher24::new().hash(format!("{}\0{}", key.app, quota.name).as_bytes()));
    json!({
        "id": id.0.cast_signed(),
        "app": encode_bytea(&key.app),
        "name": encode_bytea(&key.name),
        "paused": settings.paused,
        "ordered": settings.ordered,
        "delay": encode_duration(settings.delay),
        "retention": settings.retention.map(encode_duration),
        "expire_in_flight": settings.expire_in_flight,
        "dedupe_window": encode_duration(settings.dedupe_window),
        "dedupe_per_group": settings.dedupe_per_group,
        "max_message_bytes": settings.max_message_bytes,
        "max_messages": settings.max_messages,
        "max_bytes": settings.max_bytes,
        "limits_count_in_flight": settings.limits_count_in_flight,
        "drops_oldest": settings.overflow == Overflow::DropOldest,
        "quota": quota_id.map(u64::cast_signed),
        "quota_bytes": quota.and_then(|quota| quota.max_bytes),
        "max_in_flight": settings.max_in_flight,
        "max_in_flight_per_group": settings.max_in_flight_per_group,
        "rate": settings.rate.map(|rate| rate.deliveries),
        "rate_period": settings.rate.map(|rate| encode_duration(rate.period)),
    })
}

/// Commits `edits` and `pushes` in one transaction, and returns a result for each push.
pub async fn commit_edits(node: &Node, edits: &[Edit], pushes: &[Push]) -> Result<Vec<Result<Applied>>> {
    let edits = edits.iter().map(|edit| CatalogEdit::new(edit, node.id)).collect::<Result<Vec<_>>>()?;
    let edits_json = to_json(&edits);
    let pushes: Vec<_> = pushes.iter().map(PushRequest::new).collect();
    let encoded_pushes = EncodedPushes::new(&pushes, |queue| node.get_batching_policy(queue));
    let manual_time = node.get_manual_time();
    let parameters = encoded_pushes.build_parameters(&[(&manual_time, Type::INT8), (&edits_json, Type::TEXT)]);
    // `edit_catalog` is inside an argument, so that it runs before the pushes.
    let expression = "ARRAY[record_send(versioned.commit_changes(
        $1, $2, $3, $4, $5, $6, settlement_queue_ids => '{}',
        settlements_json => CASE WHEN versioned.edit_catalog($7) > 0 THEN '[]' END, lock_wait_policy => 'fail'
    ))]";
    let row = node.database.evaluate_and_commit(expression, &parameters).await?;
    let enqueue_result = EnqueueResult::from_record(&mut RecordReader::from_first(&get_records(&row)?))?;
    node.notifications.broadcast_catalog_change();
    announce_commit(node, &pushes, &[], enqueue_result.enqueued_at);

    // The policy 'fail' skips no key, so every push has a result.
    let results = (0..pushes.len()).filter_map(|index| encoded_pushes.get_push_result(index, &enqueue_result));
    Ok(results.collect())
}

pub async fn list_changes(node: &Node, since_revision: u64) -> Result<CatalogChanges> {
    let sql = "SELECT * FROM versioned.list_catalog_changes($1)";
    let rows = node.database.query(sql, &[(&since_revision.cast_signed(), Type::INT8)]).await?;
    let changes = decode_changes(&rows)?;

    let update = node.queue_cache.write().apply_changes(&changes);
    for queue in update.deleted_queues {
        node.notifications.remove_waiter(queue);
        node.claims.remove_idle_queue(queue);
    }
    if update.has_changed_settings {
        // A new retention or limit can make messages overdue at once.
        node.notifications.request_sweep(Timestamp::EPOCH);
    }
    Ok(changes)
}

fn decode_changes(rows: &[Row]) -> Result<CatalogChanges> {
    let first_row = rows.first().ok_or_else(|| build_decode_error("the catalog has no revision"))?;
    let mut changes = CatalogChanges {
        revision: get_column::<i64>(first_row, "revision")?.cast_unsigned(),
        is_full_snapshot: get_column(first_row, "is_complete")?,
        ..CatalogChanges::default()
    };
    for row in rows {
        let Some(key_json) = get_column::<Option<&str>>(row, "key")? else { continue };
        let key = decode_document_key(key_json)?;
        let Some(value_json) = get_column::<Option<&str>>(row, "value")? else {
            changes.removed_keys.push(key);
            continue;
        };
        let value = serde_json::from_str(value_json)
            .map_err(|error| build_decode_error(format_args!("catalog document {key_json} is not JSON: {error}")))?;
        let version = get_column::<i64>(row, "version")?.cast_unsigned();
        let lifetime = if get_column(row, "has_owner")? { Lifetime::Process } else { Lifetime::Durable };
        changes.written_documents.push(Arc::new(Document::new(key, version, lifetime, value)));
    }
    Ok(changes)
}
