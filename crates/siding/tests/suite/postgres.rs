//! Behaviour that is specific to Postgres: several nodes, and the caller's own transactions.

mod catalog;
mod migrations;
mod restore;

use std::{
    collections::HashSet,
    io::Write,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use futures_util::future::{join, join_all};
use siding::internal::{EngineAccess, QueueHandleAccess};
use siding::{Error, Header, Message, Queue, Siding, Verdict};
use siding_core::{LeaseKind, engine::Reserve};
use tokio_postgres::{Client, NoTls};

use crate::{
    crash::{ChildWorkload, assert_state_after_crash},
    support::*,
};

const LONG_TIMEOUT: Duration = Duration::from_secs(60);

async fn open_node(url: &str) -> Queue {
    Siding::open(url).await.unwrap().queue("jobs").await.unwrap()
}

fn get_schema_name(url: &str) -> &str {
    url.rsplit('=').next().unwrap()
}

/// A connection whose search path is the store's schema.
async fn connect_client(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url.split('?').next().unwrap(), NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute(&format!("SET search_path = {}", get_schema_name(url))).await.unwrap();
    client
}

async fn query_count(client: &Client, sql: &str) -> i64 {
    client.query_one(sql, &[]).await.unwrap().get(0)
}

fn build_pgbouncer_url() -> String {
    format!("{}?siding_schema=pooled_{:x}", std::env::var("SIDING_TEST_PGBOUNCER").unwrap(), fastrand::u64(..))
}

/// Runs `psql` or `pg_dump` on the database of `url`, with `input` on its standard input, and returns its output.
fn run_postgres_tool(tool: &str, url: &str, arguments: &[&str], input: &str) -> String {
    let mut input_file = tempfile::NamedTempFile::new().unwrap();
    input_file.write_all(input.as_bytes()).unwrap();
    let output = Command::new(Path::new(&std::env::var("SIDING_TEST_POSTGRES_BIN").unwrap()).join(tool))
        .args(arguments)
        .args(["--dbname", url.split('?').next().unwrap()])
        .stdin(input_file.reopen().unwrap())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn run_psql_script(url: &str, script: &str) {
    run_postgres_tool("psql", url, &["--no-psqlrc", "--set=ON_ERROR_STOP=1"], script);
}

async fn assert_two_nodes_share_state(url: &str) {
    let first_node = open_node(url).await;
    let second_node = open_node(url).await;
    let pushing = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        first_node.push(Message::new("a").dedupe("k")).await.unwrap()
    };
    let (delivery, pushed) =
        await_with_timeout(join(second_node.reserve().wait(LONG_TIMEOUT).into_future(), pushing)).await;
    assert_eq!(second_node.push(Message::new("b").dedupe("k")).await.unwrap().id, pushed.id);
    first_node.settle(&delivery.unwrap().unwrap().receipt(), Verdict::Delete).await.unwrap();
    first_node.pause().await.unwrap();
    second_node.push("c").await.unwrap();
    assert!(reserve_all_bodies(&second_node).await.is_empty());
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn nodes_share_notifications_receipts_keys_and_pauses() {
    assert_two_nodes_share_state(&create_postgres_url()).await;
}

#[tokio::test]
#[ignore = "needs PgBouncer"]
async fn nodes_work_through_pgbouncer_in_transaction_mode() {
    assert_two_nodes_share_state(&build_pgbouncer_url()).await;
}

#[tokio::test]
#[ignore = "needs Postgres with TLS"]
async fn sslmode_verifies_certificate_as_libpq_does() {
    let url = create_postgres_url();
    let authority = std::env::var("SIDING_TEST_AUTHORITY").unwrap();
    // The server's certificate names localhost, and not its address.
    let by_name = url.replace("127.0.0.1", "localhost");
    for (url, options, should_open) in [
        (&url, "sslmode=disable".to_owned(), true),
        (&url, "sslmode=require".to_owned(), true),
        (&url, format!("sslmode=verify-ca&sslrootcert={authority}"), true),
        (&url, format!("sslmode=verify-full&sslrootcert={authority}"), false),
        (&by_name, format!("sslmode=verify-full&sslrootcert={authority}"), true),
        (&by_name, "sslmode=verify-full".to_owned(), false),
    ] {
        let opened = Siding::open(&format!("{url}&{options}")).await;
        assert_eq!(opened.is_ok(), should_open, "{options}: {opened:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn ten_concurrent_nodes_deliver_each_message_once() {
    let url = create_postgres_url();
    let nodes = join_all((0..10).map(|_| open_node(&url))).await;
    join_all(nodes.iter().map(|queue| queue.push_all(vec!["x"; 300]))).await;
    let reserved = join_all(nodes.iter().map(async |queue| {
        let mut ids = Vec::new();
        while get_counts(queue).await[0] > 0 {
            let batch = queue.reserve_many(17).await.unwrap();
            assert!(batch.len() <= 17);
            ids.extend(batch.iter().map(|delivery| delivery.id));
            let results =
                queue.settle_all(batch.into_iter().map(|delivery| (delivery, Verdict::Delete))).await.unwrap();
            assert!(results.iter().all(Result::is_ok));
        }
        ids
    }));
    let reserved = reserved.await.concat();
    assert_eq!(reserved.len(), 3000);
    assert_eq!(reserved.iter().collect::<HashSet<_>>().len(), 3000);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn limits_and_schedules_apply_across_nodes() {
    let url = create_postgres_url();
    let clock = siding::Clock::manual(std::time::SystemTime::now());
    let stores = join_all((0..4).map(async |_| Siding::builder().clock(clock.clone()).open(&url).await.unwrap())).await;
    let nodes =
        join_all(stores.iter().map(async |store| store.queue("jobs").max_messages(50).max_in_flight(9).await.unwrap()))
            .await;
    let pushes = join_all(nodes.iter().cycle().take(200).map(|queue| queue.push("x"))).await;
    assert_eq!(pushes.iter().flatten().count(), 50);
    assert_eq!(join_all(nodes.iter().cycle().take(40).map(reserve_all_bodies)).await.concat().len(), 9);

    let ticks = stores[0].queue("ticks").await.unwrap();
    ticks.schedule("each second", siding::Timing::every(SECOND), "tick").await.unwrap();
    for _ in 0..20 {
        clock.advance(SECOND);
        let engines = stores.iter().map(|siding| siding.get_engine().unwrap());
        join_all(
            engines.map(async |engine| engine.refresh_catalog().await.and(engine.run_due_maintenance().await).unwrap()),
        )
        .await;
    }
    assert_eq!(get_counts(&ticks).await[0], 20);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn push_in_stores_message_only_on_commit() {
    let url = create_postgres_url();
    let queue = open_node(&url).await;
    let mut client = connect_client(&url).await;
    let rolled_back = client.transaction().await.unwrap();
    queue.push_in(&rolled_back, Message::new("never").dedupe("k")).await.unwrap();
    rolled_back.rollback().await.unwrap();

    let transaction = client.transaction().await.unwrap();
    let pushed = queue.push_in(&transaction, Message::new("committed").dedupe("k")).await.unwrap();
    assert_eq!(get_counts(&queue).await, [0; 4]);
    let (delivery, _) =
        await_with_timeout(join(queue.reserve().wait(LONG_TIMEOUT).into_future(), transaction.commit())).await;
    assert_eq!(delivery.unwrap().unwrap().id, pushed.id);
}

#[cfg(feature = "sqlx")]
#[tokio::test]
#[ignore = "needs Postgres"]
async fn push_in_sqlx_stores_message_only_on_commit() {
    use sqlx::Connection;

    let url = create_postgres_url();
    let queue = open_node(&url).await;
    let mut connection = sqlx::PgConnection::connect(url.split('?').next().unwrap()).await.unwrap();
    for (body, should_commit) in [("never", false), ("committed", true)] {
        let mut transaction = connection.begin().await.unwrap();
        queue.push_in_sqlx(&mut transaction, Message::from(body).header("n", 1)).await.unwrap();
        if should_commit { transaction.commit().await } else { transaction.rollback().await }.unwrap();
    }
    assert_eq!(reserve_all_bodies(&queue).await, ["committed"]);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn sql_push_works_in_trigger_and_reports_invalid_arguments() {
    let url = create_postgres_url();
    let queue = open_node(&url).await;
    let client = connect_client(&url).await;
    let script = r#"
        CREATE TABLE orders (id int);
        CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM push('jobs', to_jsonb(NEW), headers => '{"n": 1, "none": null}', priority => 5, dedupe_key => NEW.id::text);
            RETURN NULL;
        END $$;
        CREATE TRIGGER announce AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION announce();
        INSERT INTO orders VALUES (7), (7);
        SELECT push('jobs', '\x00ff'::bytea, delay => '1 hour')"#;
    client.batch_execute(script).await.unwrap();
    let id: String = client.query_one("SELECT push('jobs', 'text')::text", &[]).await.unwrap().get(0);

    let order = reserve_one(&queue).await;
    let text = reserve_one(&queue).await;
    assert_eq!(order.text().unwrap(), r#"{"id": 7}"#);
    assert_eq!(order.priority, 5);
    assert_eq!(order.get_header("n"), Some(&Header::Int(1)));
    assert_eq!(text.id.to_string(), id);
    assert_eq!(get_counts(&queue).await, [0, 1, 2, 0]);
    for (arguments, cause) in [
        ("'nowhere', 'x'", "does not exist"),
        ("'jobs', 'x', priority => 256", "priority"),
        (r#"'jobs', 'x', headers => '{"a": {}}'"#, "headers"),
        ("'jobs', NULL::text", "null"),
    ] {
        let error = client.batch_execute(&format!("SELECT push({arguments})")).await.unwrap_err();
        assert!(error.as_db_error().unwrap().message().contains(cause), "{error:?}");
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn open_transaction_blocks_only_its_key_and_appends_to_its_group() {
    let url = create_postgres_url();
    let queue = Siding::open(&url).await.unwrap().queue("jobs").ordered().max_messages(100).await.unwrap();
    let mut client = connect_client(&url).await;
    let transaction = client.transaction().await.unwrap();
    let late = queue.push_in(&transaction, Message::new("late").group("g").dedupe("k")).await.unwrap();

    let same_key = queue.push(Message::new("duplicate").dedupe("k"));
    let others = async {
        queue.push(Message::new("early").group("g").dedupe("other")).await.unwrap();
        let early = reserve_one(&queue).await;
        transaction.commit().await.unwrap();
        assert!(reserve_all_bodies(&queue).await.is_empty(), "the group already has a message in flight");
        early.delete().await.unwrap();
    };
    let (same_key, ()) = await_with_timeout(join(same_key, others)).await;
    assert_eq!(same_key.map(|pushed| (pushed.duplicate, pushed.id)), Ok((true, late.id)));
    assert_eq!(reserve_all_bodies(&queue).await, ["late"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn node_reclaims_leases_only_after_their_node_is_killed() {
    let url = create_postgres_url();
    let mut child_node = ChildWorkload::start(&url);
    let siding = Siding::open(&url).await.unwrap();
    let jobs = siding.queue("jobs").await.unwrap();
    assert!(jobs.reserve().wait(SECOND * 10).await.unwrap().is_none());

    let acknowledged = child_node.kill_after_pushes(100);
    let killed_at = Instant::now();
    wait_until(async || get_counts(&jobs).await[0] == 1).await;
    assert!(killed_at.elapsed() < SECOND * 15);
    assert_state_after_crash(&siding, acknowledged).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn frozen_node_blocks_nothing_and_loses_its_leases() {
    let url = create_postgres_url();
    let child_node = ChildWorkload::start(&url);
    let send_signal = |name: &str| {
        assert!(Command::new("kill").args([name, &child_node.process.id().to_string()]).status().unwrap().success())
    };
    send_signal("-STOP");
    let siding = Siding::open(&url).await.unwrap();
    let jobs = siding.queue("jobs").await.unwrap();
    let stream = siding.queue("stream").await.unwrap();
    await_with_timeout(stream.push(Message::new("urgent").priority(1))).await.unwrap();
    assert_eq!(reserve_one(&stream).await.text().unwrap(), "urgent");

    let leased = await_with_timeout(jobs.reserve().wait(LONG_TIMEOUT)).await.unwrap().unwrap();
    send_signal("-CONT");
    tokio::time::sleep(SECOND * 2).await;
    assert_eq!(leased.text().unwrap(), "running");
    assert_eq!(leased.delete().await, Ok(()));
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn open_fails_permanently_for_missing_database() {
    let url = create_postgres_url().replacen('?', "_missing?", 1);
    assert!(matches!(Siding::open(&url).await, Err(Error::Open(cause)) if cause.contains("does not exist")));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn frozen_node_with_unread_claim_result_holds_no_lock() {
    let url = create_postgres_url();
    let queue = Siding::open(&url).await.unwrap().queue("jobs").ordered().await.unwrap();
    queue.push(Message::new(vec![0; 15 << 20]).group("large")).await.unwrap();
    queue.push(Message::new("small").group("small")).await.unwrap();

    // The queue's advisory lock holds the claim in Postgres until its node is frozen.
    let client = connect_client(&url).await;
    client.batch_execute("SELECT pg_advisory_lock(id) FROM queue").await.unwrap();
    let (freeze_sender, freeze_receiver) = tokio::sync::oneshot::channel();
    let (frozen_sender, frozen_receiver) = tokio::sync::oneshot::channel();
    let (resume_sender, resume_receiver) = std::sync::mpsc::channel::<()>();
    let frozen_node = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let queue = open_node(&url).await;
            let reserving = tokio::spawn(async move { queue.reserve().await.map(|delivery| delivery.is_some()) });
            freeze_receiver.await.unwrap();
            frozen_sender.send(()).unwrap();
            // Blocks the runtime until the sender is dropped.
            resume_receiver.recv().unwrap_err();
            reserving.await.unwrap()
        })
    });
    let find_blocked_claim =
        "SELECT FROM pg_stat_activity WHERE query LIKE '%claim%' AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
    wait_until(async || !client.query(find_blocked_claim, &[]).await.unwrap().is_empty()).await;
    freeze_sender.send(()).unwrap();
    frozen_receiver.await.unwrap();
    client.batch_execute("SELECT pg_advisory_unlock_all()").await.unwrap();

    wait_until(async || get_counts(&queue).await[2] == 1).await;
    assert_eq!(reserve_one(&queue).await.text().unwrap(), "small");
    drop(resume_sender);
    assert_eq!(frozen_node.join().unwrap(), Ok(true));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn settle_fails_after_lease_is_reclaimed() {
    let url = create_postgres_url();
    let queue = open_node(&url).await;
    queue.push("a").await.unwrap();
    let (resume_sender, resume_receiver) = std::sync::mpsc::channel::<()>();
    let frozen_node = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let queue = open_node(&url).await;
            let leased = queue
                .get_handle()
                .unwrap()
                .reserve_messages(Reserve::with_process_lease(1, LeaseKind::Worker))
                .await
                .unwrap();
            // Blocks the runtime until the sender is dropped.
            resume_receiver.recv().unwrap_err();
            queue.get_handle().unwrap().settle_message(leased.iter_receipts().next().unwrap(), Verdict::Delete).await
        })
    });
    wait_until(async || get_counts(&queue).await[2] == 1).await;
    let reclaimed = await_with_timeout(queue.reserve().wait(LONG_TIMEOUT)).await.unwrap().unwrap();
    drop(resume_sender);
    assert_eq!(frozen_node.join().unwrap(), Err(Error::LeaseLost));
    assert_eq!(reclaimed.delete().await, Ok(()));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn node_timeout_excludes_time_with_no_heartbeats_from_any_node() {
    let url = create_postgres_url();
    ChildWorkload::start(&url).kill_after_pushes(10);
    connect_client(&url)
        .await
        .batch_execute("UPDATE node SET last_heartbeat_at = last_heartbeat_at - interval '1 minute'")
        .await
        .unwrap();
    let started = Instant::now();
    let queue = open_node(&url).await;
    await_with_timeout(queue.reserve().wait(LONG_TIMEOUT)).await.unwrap().unwrap();
    assert!(started.elapsed() >= SECOND * 8);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn rate_and_group_limits_apply_across_nodes() {
    let url = create_postgres_url();
    let stores = join_all((0..4).map(async |_| Siding::open(&url).await.unwrap())).await;
    let rate_limited =
        join_all(stores.iter().map(async |store| store.queue("rate_limited").rate(7, LONG_TIMEOUT).await.unwrap()))
            .await;
    let group_limited = join_all(
        stores.iter().map(async |store| store.queue("group_limited").max_in_flight_per_group(3).await.unwrap()),
    );
    for (nodes, expected_count) in [(rate_limited, 7), (group_limited.await, 6)] {
        nodes[0].push_all((0..100).map(|index| Message::new("x").group((index % 2).to_string()))).await.unwrap();
        let reserved = join_all(nodes.iter().cycle().take(40).map(|queue| queue.reserve().into_future())).await;
        assert_eq!(reserved.into_iter().filter_map(Result::unwrap).count(), expected_count);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn ordered_group_advances_when_next_message_is_updated_concurrently() {
    let url = create_postgres_url();
    let queue = Siding::open(&url).await.unwrap().queue("jobs").ordered().await.unwrap();
    push_each(&queue, &["first", "next"]).await;
    let first = reserve_one(&queue).await;
    let mut client = connect_client(&url).await;
    // Simulates another node that is ending the next message's delay.
    let update_transaction = client.transaction().await.unwrap();
    update_transaction.batch_execute("UPDATE part SET due_at = NULL WHERE state = 0").await.unwrap();
    let commit = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        update_transaction.commit().await.unwrap();
    };
    join(first.delete(), commit).await.0.unwrap();
    assert_eq!(reserve_all_bodies(&queue).await, ["next"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn many_locked_keys_block_no_other_push() {
    let url = create_postgres_url();
    let queue = open_node(&url).await;
    let mut client = connect_client(&url).await;
    let transaction = client.transaction().await.unwrap();
    let script = "SELECT push('jobs', 'locked', dedupe_key => n::text) FROM generate_series(1, 3900) n";
    transaction.batch_execute(script).await.unwrap();
    let same_keys = queue
        .get_handle()
        .unwrap()
        .push_messages((1..=3900).map(|index| Message::new("again").dedupe(index.to_string())));
    let (plain, keyed) =
        await_with_timeout(join(queue.push("plain"), queue.push(Message::new("keyed").dedupe("free")))).await;
    assert!(plain.is_ok() && keyed.is_ok());
    transaction.commit().await.unwrap();
    assert!(await_with_timeout(same_keys).await.unwrap().into_iter().all(|result| result.unwrap().duplicate));
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn ordered_batch_keeps_order_when_first_key_is_locked() {
    let url = create_postgres_url();
    let queue = Siding::open(&url).await.unwrap().queue("jobs").ordered().await.unwrap();
    let mut client = connect_client(&url).await;
    let transaction = client.transaction().await.unwrap();
    queue.push_in(&transaction, Message::new("never").dedupe("1")).await.unwrap();
    let batch = [Message::new("1").dedupe("1"), Message::new("2").dedupe("2"), Message::new("3")];
    let pushing = queue.get_handle().unwrap().push_messages(batch);
    queue.push(Message::new("other").group("other")).await.unwrap();
    transaction.rollback().await.unwrap();
    await_with_timeout(pushing).await.unwrap();
    assert_eq!(get_bodies(&queue.browse().await.unwrap().messages), ["other", "1", "2", "3"]);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn change_of_ordered_setting_applies_to_concurrent_pushes() {
    let url = create_postgres_url();
    let queue = open_node(&url).await;
    let mut client = connect_client(&url).await;
    let transaction = client.transaction().await.unwrap();
    queue.push_in(&transaction, "unordered").await.unwrap();
    assert!(matches!(queue.update_settings(|settings| settings.ordered = true).await, Err(Error::Invalid(_))));
    transaction.rollback().await.unwrap();

    // A change that is not in this node's cache yet.
    client.batch_execute("UPDATE queue SET ordered = true").await.unwrap();
    queue.push_all(["1", "2"]).await.unwrap();
    assert_eq!(reserve_all_bodies(&queue).await, ["1"]);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn compaction_sequences_backlog_without_claims() {
    let url = create_postgres_url();
    let queue = Siding::open(&url).await.unwrap().queue("jobs").ordered().await.unwrap();
    queue.push_all((0..5000).map(|index| Message::new("x").group(if index < 4999 { "a" } else { "b" }))).await.unwrap();
    let client = connect_client(&url).await;
    let unsequenced_count_sql =
        "SELECT coalesce(sum(count_mask_bits(mask)), 0)::int8 FROM part WHERE group_position IS NULL";
    wait_until(async || query_count(&client, unsequenced_count_sql).await <= 1000).await;
    assert_eq!(queue.reserve_many(10).await.unwrap().len(), 2);
}

/// With no rows in its statistics, the planner estimates a full index scan to be as cheap as one lookup.
#[tokio::test]
#[ignore = "needs Postgres"]
async fn no_statement_scans_whole_index_when_statistics_are_stale() {
    let url = create_postgres_url();
    Siding::open(&url).await.unwrap().close().await.unwrap();
    let client = connect_client(&url).await;
    // Another queue's rows in every index, with a low fill factor so that few rows take many pages.
    let build_insert_sql = |count| {
        format!(
            "INSERT INTO part (batch_id, mask, queue_id, size_bytes, enqueued_at, ready_at, due_at, expires_at,
                group_position, delivery_count, failure_count, state, priority, is_group_head, ordered_groups, fair_group,
                message_sizes, content_offsets, contents_start, contents)
            SELECT -n, 1, 1, 0, 0, 0, n, n, nullif(n % 2, 0), 0, 0, n % 3, 0, n % 5 < 3, '{{g}}', 'g', '{{0}}', '{{0,0}}', 0, ''
            FROM generate_series({count}, 1, -1) n;"
        )
    };
    let indexes = "FROM pg_statio_user_indexes WHERE relid = 'part'::regclass";
    let set_fillfactor =
        format!("SELECT string_agg(format('ALTER INDEX %I SET (fillfactor = 10);', indexrelname), '') {indexes}");
    let set_fillfactor: String = client.query_one(&set_fillfactor, &[]).await.unwrap().get(0);
    let freeze_statistics = "ALTER TABLE part SET (autovacuum_enabled = false), DISABLE TRIGGER USER;";
    let setup_sql = format!(
        "{freeze_statistics} {set_fillfactor} {} DELETE FROM part; ANALYZE part; {}",
        build_insert_sql(1),
        build_insert_sql(60_000)
    );
    client.batch_execute(&format!("{setup_sql} ALTER TABLE part ENABLE TRIGGER USER")).await.unwrap();
    client.batch_execute("SELECT pg_stat_force_next_flush()").await.unwrap();
    let page_counts_sql = format!(
        "SELECT sum(idx_blks_hit + idx_blks_read)::int8, max(pg_relation_size(indexrelid)) / 8192 / 2 {indexes}"
    );
    let before = client.query_one(&page_counts_sql, &[]).await.unwrap();

    let name = get_schema_name(&url);
    let siding = Siding::open(&url.replace('?', &format!("?application_name={name}&"))).await.unwrap();
    for queue in [siding.queue("a").max_in_flight_per_group(5), siding.queue("b").ordered()] {
        let queue = queue.await.unwrap();
        queue.push_all(["1", "2", "3"].map(|body| Message::new(body).group("g"))).await.unwrap();
        queue.reserve().await.unwrap().unwrap().defer(Duration::ZERO).await.unwrap();
        queue.reserve().await.unwrap().unwrap().reject("no").await.unwrap();
        assert_eq!(queue.counts().await.unwrap().ready, 2);
        queue.purge().await.unwrap();
    }
    siding.close().await.unwrap();
    // A backend reports its statistics when it exits.
    let backends_sql = "SELECT FROM pg_stat_activity WHERE application_name = $1";
    wait_until(async || client.query(backends_sql, &[&name]).await.unwrap().is_empty()).await;
    let read_page_count =
        client.query_one(&page_counts_sql, &[]).await.unwrap().get::<_, i64>(0) - before.get::<_, i64>(0);
    assert!(
        (1..before.get(1)).contains(&read_page_count),
        "{read_page_count} pages were read, and half an index has {}",
        before.get::<_, i64>(1)
    );
}
