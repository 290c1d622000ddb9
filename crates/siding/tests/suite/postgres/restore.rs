//! Message ids stay unique when the database is restored from a backup.

use std::{collections::HashSet, time::Instant};

use futures_util::future::join_all;
use siding::{MessageId, Siding};
use tokio_postgres::Client;

use super::{connect_client, get_schema_name, open_node, run_postgres_tool, run_psql_script};
use crate::support::*;

async fn push_with_sql(client: &Client) -> MessageId {
    client.query_one("SELECT push('jobs', 'x')::text", &[]).await.unwrap().get::<_, &str>(0).parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn restored_database_issues_only_new_ids() {
    let url = create_postgres_url();
    let schema = get_schema_name(&url);
    let original = Siding::open(&url).await.unwrap();
    let queue = original.queue("jobs").await.unwrap();
    queue.push("before the backup").await.unwrap();
    let backup = run_postgres_tool("pg_dump", &url, &["--schema", schema], "");
    let restore_script = format!("DROP SCHEMA {schema} CASCADE;\n{backup}");
    let last_original_id = queue.push("after the backup").await.unwrap().id;
    original.close().await.unwrap();

    // A user's transaction can push before any node has started.
    run_psql_script(&url, &restore_script);
    let sql_push_id = push_with_sql(&connect_client(&url).await).await;
    assert!(sql_push_id > last_original_id, "{sql_push_id} is not above {last_original_id}");

    run_psql_script(&url, &restore_script);
    let queue = open_node(&url).await;
    let node_push_id = queue.push("after the restore").await.unwrap().id;
    assert!(node_push_id > sql_push_id, "{node_push_id} is not above {sql_push_id}");
    assert_eq!(reserve_all_bodies(&queue).await, ["before the backup", "after the restore"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn ids_increase_while_concurrent_pushes_advance_sequence() {
    let url = create_postgres_url();
    open_node(&url).await;
    // This transaction advances the sequence first, and must not keep the lock for that.
    let open_transaction = connect_client(&url).await;
    open_transaction.batch_execute("BEGIN").await.unwrap();
    push_with_sql(&open_transaction).await;

    let started_at = Instant::now();
    let push_for_one_second = async |_| {
        let client = connect_client(&url).await;
        let mut ids = vec![push_with_sql(&client).await];
        while started_at.elapsed() < SECOND {
            ids.push(push_with_sql(&client).await);
        }
        assert!(ids.is_sorted());
        ids
    };
    let ids = await_with_timeout(join_all((0..8).map(push_for_one_second))).await.concat();
    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), ids.len());
}
