//! Migrating a schema that Siding 0.1.0 wrote. The fixture's own SQL functions stand in for a 0.1.0 node.

use std::{cell::Cell, collections::HashSet, time::Duration};

use futures_util::future::{join, join_all};
use siding::{Error, Header, Message, Queue, Siding};
use tokio::time::sleep;
use tokio_postgres::Client;

use super::{LONG_TIMEOUT, connect_client, get_schema_name, open_node, query_count, run_psql_script};
use crate::support::*;

const OLD_NODE_HEARTBEAT: &str = "SELECT * FROM heartbeat(7, '8 seconds', false, '{}', '{}')";
const EXPIRE_OLD_NODE: &str = "UPDATE node SET seen_at = seen_at - interval '1 minute'";
const SELECT_FORMAT_VERSION: &str = "SELECT version::int8 FROM siding_format";

/// Loads the fixture into a new schema, and resumes its queues: `orders`, with five messages, and the empty `hooked`.
async fn load_version_1() -> (String, Client) {
    let url = create_postgres_url();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../siding-server/tests/fixtures/postgres-1.sql");
    run_psql_script(&url, &std::fs::read_to_string(path).unwrap().replace("version_1", get_schema_name(&url)));
    let client = connect_client(&url).await;
    let resume_sql = "UPDATE queue SET paused = false;
        UPDATE document SET value = jsonb_set(value::jsonb, '{settings,paused}', 'false') WHERE queue IS NOT NULL";
    client.batch_execute(resume_sql).await.unwrap();
    (url, client)
}

async fn open_fixture_queue(url: &str, name: &str) -> Queue {
    Siding::open(url).await.unwrap().get_app("shop").queue(name).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn migration_keeps_in_flight_delayed_keyed_and_ordered_messages() {
    let (url, client) = load_version_1().await;
    let script = r#"
        UPDATE queue SET ordered = true WHERE name = 'hooked';
        UPDATE document SET value = jsonb_set(value::jsonb, '{settings,ordered}', 'true')
        WHERE queue = (SELECT id FROM queue WHERE name = 'hooked');
        SELECT push('hooked', body, group_key => left(body, 1), app => 'shop') FROM unnest('{a1,a2,b1,b2}'::text[]) body;
        SELECT claim(id, 1, 1000, 99, 2::int2, 0, 7, false, false, 0, NULL, NULL) FROM queue WHERE name = 'hooked';
        SELECT push('hooked', 'a3', group_key => 'a', app => 'shop')"#;
    client.batch_execute(script).await.unwrap();
    client.batch_execute(EXPIRE_OLD_NODE).await.unwrap();

    let orders = open_fixture_queue(&url, "orders").await;
    assert_eq!(get_counts(&orders).await, [2, 2, 1, 1]);
    for keyed in [Message::new("x").dedupe("for ever"), Message::new("x").unique("u")] {
        assert!(orders.push(keyed).await.unwrap().duplicate);
    }
    assert_eq!(reserve_one(&orders).await.get_header("n"), Some(&Header::Float(1.5)));

    // The stopped node's lease on `a1` is reclaimed, and each group continues in order.
    let ordered = open_fixture_queue(&url, "hooked").await;
    let mut bodies = Vec::new();
    for _ in 0..5 {
        let delivery = await_with_timeout(ordered.reserve().wait(LONG_TIMEOUT)).await.unwrap().unwrap();
        bodies.push(delivery.text().unwrap().to_owned());
        delivery.delete().await.unwrap();
    }
    bodies.sort_by_key(|body| body.starts_with('b'));
    assert_eq!(bodies, ["a1", "a2", "a3", "b1", "b2"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn migration_is_refused_while_old_node_is_alive_and_excludes_it_afterwards() {
    let (url, old_node) = load_version_1().await;
    old_node.batch_execute(OLD_NODE_HEARTBEAT).await.unwrap();
    let send_heartbeats = async {
        loop {
            old_node.batch_execute(OLD_NODE_HEARTBEAT).await.unwrap();
            sleep(Duration::from_millis(50)).await;
        }
    };
    let result = tokio::select! {
        result = Siding::open(&url) => result,
        () = send_heartbeats => unreachable!(),
    };
    assert!(matches!(&result, Err(Error::Open(cause)) if cause.contains("running node of Siding 0.1.0")), "{result:?}");
    assert_eq!(query_count(&old_node, SELECT_FORMAT_VERSION).await, 1);

    // A node that was killed 7.5 seconds ago delays the migration only until its timeout.
    old_node.batch_execute("UPDATE node SET seen_at = now() - interval '7.5 seconds'").await.unwrap();
    let orders = open_fixture_queue(&url, "orders").await;
    for statement in [
        OLD_NODE_HEARTBEAT,
        "SELECT claim(id, 9, 1000, 99, 0::int2, 0, 7, false, false, 0, NULL, NULL) FROM queue",
        "SELECT commit('{}', '[]', '{}', '{0}', '', NULL, '{}', '[]', 'fail')",
        "SELECT enqueue_in_transaction('{1}', bundles('[]'), '{}', '{0}', '', NULL)",
        "SELECT edit_catalog('[]')",
        "SELECT nextval('run_number')",
        "SELECT tidy(NULL)",
    ] {
        let error = old_node.batch_execute(statement).await.unwrap_err();
        assert!(error.as_db_error().unwrap().message().contains("does not exist"), "{error:?}");
    }
    assert_eq!(get_counts(&orders).await, [2, 2, 1, 1]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn user_transactions_with_old_grants_succeed_throughout_migration() {
    let (url, owner) = load_version_1().await;
    let schema = get_schema_name(&url);
    let grants = format!(
        "GRANT USAGE ON SCHEMA {schema} TO shop; GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO shop;
        GRANT SELECT ON queue, key, tally TO shop; GRANT INSERT ON part, key, tally TO shop; GRANT DELETE ON key TO shop"
    );
    owner.batch_execute(&grants).await.unwrap();
    let user_url = url.replace("//siding@", "//shop@");
    let push_sql =
        r#"SELECT push('hooked', 'x', '{"n": 1}', 3, group_key => 'g', unique_key => $1, app => 'shop')::text"#;
    let push =
        async |client: &Client, key: &str| client.query_one(push_sql, &[&key]).await.unwrap().get::<_, String>(0);

    // This transaction pushes before and while the migration waits for its lock.
    let long_transaction = async {
        let client = connect_client(&user_url).await;
        client.batch_execute("BEGIN").await.unwrap();
        let first_id = push(&client, "first").await;
        let migration = tokio::spawn({
            let url = url.clone();
            async move { Siding::open(&url).await.unwrap() }
        });
        let waiting_sql = "SELECT count(*) FROM pg_locks WHERE relation = 'queue'::regclass AND NOT granted";
        wait_until(async || query_count(&owner, waiting_sql).await > 0).await;
        let second_id = push(&client, "second").await;
        client.batch_execute("COMMIT").await.unwrap();
        migration.await.unwrap();
        vec![first_id, second_id, push(&client, "third").await]
    };
    let is_migrated = Cell::new(false);
    let push_until_migrated = async |client_index| {
        let client = connect_client(&user_url).await;
        let mut ids = Vec::new();
        while !is_migrated.get() {
            ids.push(push(&client, &format!("{client_index}-{}", ids.len())).await);
            sleep(Duration::from_millis(2)).await;
        }
        ids
    };
    let migrate = async {
        let ids = long_transaction.await;
        is_migrated.set(true);
        ids
    };
    let (transaction_ids, other_ids) = join(migrate, join_all((0..4).map(push_until_migrated))).await;

    let expected_ids: HashSet<_> = transaction_ids.into_iter().chain(other_ids.concat()).collect();
    let deliveries = open_fixture_queue(&url, "hooked").await.reserve_many(10_000).await.unwrap();
    assert_eq!(deliveries.iter().map(|delivery| delivery.id.to_string()).collect::<HashSet<_>>(), expected_ids);
    for delivery in &deliveries {
        assert_eq!(
            (delivery.priority, delivery.get_group(), delivery.get_header("n")),
            (3, Some("g"), Some(&Header::Int(1)))
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn killed_migration_changes_nothing_and_ten_nodes_complete_it() {
    let (url, client) = load_version_1().await;
    // This lock stops the migration after it has dropped the old functions.
    let blocker = connect_client(&url).await;
    blocker.batch_execute("BEGIN; SELECT nextval('run_number')").await.unwrap();
    let kill_sql =
        "SELECT count(pg_terminate_backend(pid)) FROM pg_locks WHERE relation = 'run_number'::regclass AND NOT granted";
    let kill_migration = wait_until(async || query_count(&client, kill_sql).await > 0);
    let (result, ()) = join(Siding::open(&url), kill_migration).await;
    assert!(matches!(result, Err(Error::Unavailable(_))), "{result:?}");
    blocker.batch_execute("ROLLBACK").await.unwrap();
    assert_eq!(query_count(&client, SELECT_FORMAT_VERSION).await, 1);
    client.batch_execute("SELECT push('orders', 'x', app => 'shop')").await.unwrap();

    let nodes = join_all((0..10).map(|_| open_fixture_queue(&url, "orders"))).await;
    assert_eq!(get_counts(&nodes[9]).await, [3, 2, 1, 1]);
    assert_eq!(query_count(&client, SELECT_FORMAT_VERSION).await, 2);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn newer_schema_opens_unless_its_minimum_reader_version_is_higher() {
    let url = create_postgres_url();
    open_node(&url).await;
    let client = connect_client(&url).await;
    client.batch_execute("UPDATE siding_format SET version = 9").await.unwrap();
    open_node(&url).await.push("x").await.unwrap();

    client.batch_execute("UPDATE siding_format SET min_reader_version = 8").await.unwrap();
    let Err(Error::Open(cause)) = Siding::open(&url).await else { panic!("the schema must be refused") };
    for expected_text in ["format version 9", "version 8 or later", "supports version 2"] {
        assert!(cause.contains(expected_text), "{cause}");
    }
}
