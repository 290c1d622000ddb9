//! The control connection, which sends heartbeats and receives notifications. It is not in the pool, so heartbeats
//! never wait behind other statements.

use std::{
    convert::Infallible,
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{sleep, timeout};
use tokio_postgres::{AsyncMessage, Client, types::Type};

use super::notifier::{CHANNEL, handle_notification};
use crate::{
    Error, Result, Timestamp,
    store::postgres::{
        claims::InDoubtClaim,
        database::{Parameter, StatementError, build_timeout_error, get_column, get_first_row},
        node::Node,
        schema,
    },
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A node with no heartbeat for this long is considered dead.
const NODE_TIMEOUT: Duration = Duration::from_secs(8);
/// Leaves time to reconnect before `NODE_TIMEOUT`.
const HEARTBEAT_STATEMENT_TIMEOUT: Duration = Duration::from_secs(4);
/// Orphaned leases are reclaimed this often even if no node has died.
const HEARTBEATS_PER_RECLAIM: u64 = 30;
/// The statement of an in-doubt claim may still be running, so this many heartbeats look for its leases.
const IN_DOUBT_CLAIM_CHECKS: u8 = 10;
const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(250);
const RECONNECT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(MAX_RECONNECT_DELAY)
    .with_jitter()
    .without_max_times();

struct TrackedClaim {
    claim: InDoubtClaim,
    remaining_checks: u8,
}

/// Sends the first heartbeat, so that the node is registered before it leases anything.
pub async fn register_node(node: &Node) -> Result<()> {
    let connection = node.database.acquire_connection().await?;
    Ok(send_heartbeat(node, &connection, false, &[]).await?)
}

pub async fn run_heartbeat_loop(node: Arc<Node>) {
    let mut in_doubt_claims = Vec::new();
    let mut backoff = RECONNECT_BACKOFF.build();
    loop {
        let Err(connection_error) = run_control_connection(&node, &mut in_doubt_claims).await;
        node.receives_notifications.store(false, Relaxed);
        let are_functions_missing = matches!(connection_error, StatementError::MissingFunction(_));
        let mut error = Error::from(connection_error);
        // Another release drops this one's functions if this node was frozen or disconnected for long enough.
        if are_functions_missing && let Err(migration_error) = schema::ensure_migrated(&node.database).await {
            error = migration_error;
        }
        let is_first_failure = node.connection_error.lock().replace(error.to_string()).is_none();
        if is_first_failure {
            tracing::warn!(node_id = node.id, %error, "Postgres heartbeat connection failed; reconnecting");
            backoff = RECONNECT_BACKOFF.build();
        }
        sleep(backoff.next().unwrap_or(MAX_RECONNECT_DELAY)).await;
    }
}

/// Connects, and runs until the connection fails.
async fn run_control_connection(
    node: &Node,
    in_doubt_claims: &mut Vec<TrackedClaim>,
) -> Result<Infallible, StatementError> {
    let settings = &node.database.settings;
    let connecting = timeout(NODE_TIMEOUT, settings.config.connect(settings.tls.clone()));
    let (client, mut connection) = connecting.await.map_err(|_| build_timeout_error("connecting", NODE_TIMEOUT))??;
    let receive_notifications = async {
        loop {
            match poll_fn(|context| connection.poll_message(context)).await {
                Some(Ok(AsyncMessage::Notification(notification))) => handle_notification(node, notification.payload()),
                Some(Ok(_)) => {}
                Some(Err(error)) => return StatementError::from(error),
                None => return Error::Unavailable("Postgres closed the connection".into()).into(),
            }
        }
    };
    tokio::select! {
        error = receive_notifications => Err(error),
        result = send_heartbeats(node, &client, in_doubt_claims) => result,
    }
}

async fn send_heartbeats(
    node: &Node,
    client: &Client,
    in_doubt_claims: &mut Vec<TrackedClaim>,
) -> Result<Infallible, StatementError> {
    let quoted_channel = node.database.schema.qualify_names(CHANNEL).replace('"', "\"\"");
    if let Err(error) = client.batch_execute(&format!("LISTEN \"{quoted_channel}\"")).await {
        tracing::debug!(%error, "LISTEN failed, as it does with some poolers; relying on polling");
    }
    // This tells other nodes that they have a peer, and tests whether notifications arrive.
    node.notifications.broadcast_catalog_change();
    let mut heartbeat_count = 0_u64;
    loop {
        for claim in node.claims.take_in_doubt_claims() {
            in_doubt_claims.push(TrackedClaim { claim, remaining_checks: IN_DOUBT_CLAIM_CHECKS });
        }
        let force_reclaim = heartbeat_count.is_multiple_of(HEARTBEATS_PER_RECLAIM);
        timeout(HEARTBEAT_STATEMENT_TIMEOUT, send_heartbeat(node, client, force_reclaim, in_doubt_claims))
            .await
            .map_err(|_| build_timeout_error("a heartbeat", HEARTBEAT_STATEMENT_TIMEOUT))??;
        heartbeat_count += 1;
        in_doubt_claims.retain_mut(|tracked| {
            tracked.remaining_checks -= 1;
            tracked.remaining_checks > 0
        });
        if node.connection_error.lock().take().is_some() {
            tracing::info!(node_id = node.id, "Postgres heartbeat connection restored");
        }
        sleep(HEARTBEAT_INTERVAL).await;
    }
}

async fn send_heartbeat(
    node: &Node,
    client: &Client,
    force_reclaim: bool,
    in_doubt_claims: &[TrackedClaim],
) -> Result<(), StatementError> {
    let queue_ids: Vec<_> = in_doubt_claims.iter().map(|tracked| tracked.claim.queue.0.cast_signed()).collect();
    let lease_tokens: Vec<_> = in_doubt_claims.iter().map(|tracked| tracked.claim.lease_token.cast_signed()).collect();
    let parameters: [Parameter<'_>; 5] = [
        (&node.id, Type::INT8),
        (&NODE_TIMEOUT.as_secs_f64(), Type::FLOAT8),
        (&force_reclaim, Type::BOOL),
        (&queue_ids, Type::INT8_ARRAY),
        (&lease_tokens, Type::INT8_ARRAY),
    ];
    let template = "SELECT * FROM versioned.record_heartbeat($1, $2 * interval '1 second', $3, $4, $5)";
    let row = get_first_row(client.query_typed(&node.database.schema.qualify_names(template), &parameters).await?)?;
    node.synchronize_clock(get_column(&row, "now")?);
    node.has_peers.store(get_column::<i64>(&row, "peer_count")? > 0, Relaxed);
    node.is_vacuum_blocked.store(get_column(&row, "is_vacuum_blocked")?, Relaxed);
    if get_column(&row, "has_reclaimed")? {
        node.notifications.request_sweep(Timestamp::EPOCH);
    }
    Ok(())
}
