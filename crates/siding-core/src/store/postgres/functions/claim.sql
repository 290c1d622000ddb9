-- Claims: the queue's limits around `lease_segments`.

-- claims.rs reads these fields in order.
CREATE TYPE versioned.claim_summary AS (
    has_more bool,
    -- The queue needs a sweep first, and nothing was leased.
    is_overdue bool,
    claimed_at int8,
    rate_limited_until int8,
    scan_duration int8,
    round_robin_state text
);

-- Returns a binary `claim_summary`, followed by the leased segments as `read_segments` returns them.
--
-- While an old snapshot blocks vacuum, a scan from the start of the index passes many dead rows. `scan_duration` tells
-- the node so, and it then passes a `min_batch_id` other than 0 to most of its claims.
CREATE FUNCTION versioned.claim_messages(
    target_queue_id int8, max_messages int8, max_bytes int8, new_lease_token int8, new_lease_kind int2,
    lease_duration int8, claiming_node_id int8, batch_by_group bool, ignore_overdue bool, min_batch_id int8,
    manual_time int8, round_robin_state text
) RETURNS bytea[] LANGUAGE plpgsql @planner_settings AS $$
DECLARE
    queue constant siding.queue := versioned.require_queue(target_queue_id);
    is_serialized constant bool :=
        queue.ordered OR coalesce(queue.max_in_flight, queue.max_in_flight_per_group, queue.rate) IS NOT NULL;
    -- Retries of a claim that leased nothing although a ready segment exists. The advisory lock excludes other claims of
    -- a serialized queue, so one retry covers a segment that another operation had locked.
    serialized_retry_count constant int4 := 1;
    -- Without that lock, a concurrent claim can lock the segment first on any attempt.
    concurrent_retry_count constant int4 := 3;
    started_at int8;
    now int8;
    allowed_count int8 := max_messages;
    has_unsequenced bool := false;
    window_count int8;
    window_expires_at int8;
    last_cumulative_count int8;
    lease versioned.lease;
    leased record;
    summary versioned.claim_summary;
BEGIN
    -- Take the queue's lock if its limits require it, read the time, and return early if a sweep is due.
    IF is_serialized THEN
        PERFORM pg_advisory_xact_lock(queue.id);
    END IF;
    started_at := versioned.get_time();
    now := coalesce(manual_time, started_at);
    summary.claimed_at := now;
    summary.is_overdue := (NOT ignore_overdue AND min_batch_id = 0 AND versioned.get_next_due_time(queue) <= now) IS TRUE;
    IF summary.is_overdue THEN
        summary.has_more := false;
        summary.scan_duration := 0;
        summary.round_robin_state := round_robin_state;
        RETURN ARRAY[record_send(summary)];
    END IF;

    -- Sequence new pushes, and reduce `allowed_count` to what the queue's limits permit.
    IF queue.paused THEN
        allowed_count := 0;
    -- An unordered queue can have unsequenced messages too, from a transaction whose snapshot still showed it as ordered.
    ELSIF queue.ordered OR min_batch_id = 0 THEN
        has_unsequenced := versioned.assign_group_positions(queue.id);
    END IF;
    IF queue.max_in_flight IS NOT NULL THEN
        allowed_count := least(allowed_count, queue.max_in_flight - (SELECT in_flight FROM versioned.sum_count_deltas(queue.id)));
    END IF;
    IF queue.rate IS NOT NULL THEN
        -- `cumulative_count` is a running total that includes its own row's `delivery_count`. So the deliveries in the
        -- window are the newest total, minus the total before the oldest unexpired row. That reads two rows, not all.
        SELECT cumulative_count INTO last_cumulative_count FROM siding.rate_window
        WHERE queue_id = queue.id ORDER BY expires_at DESC, cumulative_count DESC LIMIT 1;
        SELECT last_cumulative_count - cumulative_count + delivery_count, expires_at INTO window_count, window_expires_at
        FROM siding.rate_window WHERE queue_id = queue.id AND expires_at > now ORDER BY expires_at, cumulative_count LIMIT 1;
        window_count := coalesce(window_count, 0);
        allowed_count := least(allowed_count, queue.rate - window_count);
    END IF;

    -- Lease the messages.
    lease.token := new_lease_token;
    lease.kind := new_lease_kind;
    lease.started_at := now;
    IF new_lease_kind = siding.lease_kind_timed() THEN
        lease.expires_at := now + lease_duration;
    ELSE
        lease.node_id := claiming_node_id;
    END IF;
    FOR remaining_retries IN REVERSE CASE WHEN is_serialized THEN serialized_retry_count ELSE concurrent_retry_count END..0 LOOP
        leased := versioned.lease_segments(
            queue, allowed_count, max_bytes, lease, batch_by_group, min_batch_id, coalesce(round_robin_state, '{}')::jsonb
        );
        EXIT WHEN leased.message_count > 0 OR allowed_count <= 0 OR remaining_retries = 0;
        -- Another node may have locked a large segment to lease a few of its messages. Wait for its statement to end.
        -- The unlocked query decides whether to retry. The locking query cannot: it also returns no row when the other
        -- node has replaced the segment, and the remaining messages are then visible only to the next statement.
        PERFORM FROM siding.part WHERE queue_id = queue.id AND state = siding.state_ready() AND is_group_head AND batch_id >= min_batch_id
        ORDER BY priority DESC LIMIT 1;
        EXIT WHEN NOT FOUND;
        PERFORM FROM siding.part WHERE queue_id = queue.id AND state = siding.state_ready() AND is_group_head AND batch_id >= min_batch_id
        ORDER BY priority DESC LIMIT 1 FOR UPDATE;
    END LOOP;

    -- Fill in the summary.
    IF window_count + leased.message_count >= queue.rate THEN
        summary.rate_limited_until := coalesce(window_expires_at, now + queue.rate_period);
    END IF;
    summary.has_more := has_unsequenced OR leased.message_count = max_messages OR leased.byte_count >= max_bytes;
    summary.scan_duration := coalesce(leased.first_fetch_at - started_at, 0);
    summary.round_robin_state := leased.round_robin_state::text;
    IF leased.message_count = 0 THEN
        RETURN ARRAY[record_send(summary)];
    END IF;

    -- Make the leases durable, record them in the rate window, and read the messages.
    PERFORM versioned.force_synchronous_commit();
    IF queue.rate IS NOT NULL THEN
        DELETE FROM siding.rate_window WHERE queue_id = queue.id AND expires_at <= now;
        INSERT INTO siding.rate_window (queue_id, expires_at, cumulative_count, delivery_count)
        VALUES (queue.id, now + queue.rate_period, coalesce(last_cumulative_count, 0) + leased.message_count, leased.message_count);
    END IF;
    -- A node that timed out is registered again with its first lease, so that a second timeout reclaims that lease.
    IF lease.node_id IS NOT NULL AND NOT EXISTS (SELECT FROM siding.node WHERE id = claiming_node_id) THEN
        INSERT INTO siding.node (id, last_heartbeat_at, healthy_since, function_version)
        VALUES (claiming_node_id, clock_timestamp(), clock_timestamp(), '@function_version') ON CONFLICT DO NOTHING;
    END IF;
    RETURN record_send(summary) || versioned.read_segments(queue.id, leased.batch_ids, leased.masks, versioned.max_int8());
END $$;
