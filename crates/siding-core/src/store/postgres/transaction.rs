//! Encodes a push as one statement, which the caller executes in its own transaction.

use tokio_postgres::{GenericClient, types::Type};

use super::{
    PostgresStore,
    database::{build_unavailable_error, get_column, get_first_row},
    decode::{RecordReader, build_decode_error},
    pushes::{BatchingPolicy, EncodedPushes, EnqueueResult, PushRequest},
};
use crate::{
    Pushed, Result,
    store::{Applied, Push},
};

const ENQUEUE_SQL: &str =
    "SELECT record_send(versioned.enqueue_in_transaction($1, versioned.decode_batches($2), $3, $4, $5, $6)) AS result";

/// A push that is ready to be executed on the caller's connection.
pub struct TransactionalPush {
    sql: String,
    encoded: EncodedPushes,
    manual_time: Option<i64>,
}

impl PostgresStore {
    /// Encodes `push` for execution in a transaction on this store's database.
    pub fn encode_transactional_push(&self, push: &Push) -> TransactionalPush {
        TransactionalPush {
            sql: self.node.database.schema.qualify_names(ENQUEUE_SQL),
            encoded: EncodedPushes::new(&[PushRequest::new(push)], |_| BatchingPolicy::Never),
            manual_time: self.node.get_manual_time(),
        }
    }
}

impl TransactionalPush {
    /// Executes the push in a tokio-postgres `transaction`.
    pub async fn execute_in(self, transaction: &(impl GenericClient + Sync)) -> Result<Pushed> {
        let parameters = self.encoded.build_parameters(&[(&self.manual_time, Type::INT8)]);
        let rows =
            transaction.query_typed(&self.sql, &parameters).await.map_err(|error| build_unavailable_error(&error))?;
        let row = get_first_row(rows)?;
        decode_push_result(&self.encoded, get_column(&row, "result")?)
    }

    /// Executes the push in a sqlx `transaction`.
    #[cfg(feature = "sqlx")]
    pub async fn execute_in_sqlx(self, transaction: &mut sqlx::PgConnection) -> Result<Pushed> {
        let query = sqlx::query_scalar(sqlx::AssertSqlSafe(self.sql))
            .bind(&self.encoded.queues.ids)
            .bind(&self.encoded.batches_json)
            .bind(&self.encoded.message_sizes)
            .bind(&self.encoded.content_offsets)
            .bind(&self.encoded.contents)
            .bind(self.manual_time);
        let record: Vec<u8> = query.fetch_one(transaction).await.map_err(|error| build_unavailable_error(&error))?;
        decode_push_result(&self.encoded, &record)
    }
}

fn decode_push_result(encoded: &EncodedPushes, record: &[u8]) -> Result<Pushed> {
    let result = EnqueueResult::from_record(&mut RecordReader::new(record))?;
    // A push inside a transaction waits for a locked key, so it always has a result.
    match encoded.get_push_result(0, &result).transpose()? {
        Some(Applied::Pushed(pushed) | Applied::PushedWithoutKey(pushed)) => Ok(pushed),
        _ => Err(build_decode_error("the push has no result")),
    }
}
