-- Finding delays that have ended, and messages that need a transition: expired leases, expired messages and overflow.

-- The segments that expire soonest: up to `max_segments` by their own expiry, and as many per state by the queue's
-- retention. Here and below, WITH TIES keeps the limit from falling inside a batch, whose segments have no order.
CREATE FUNCTION versioned.list_expiring_segments(queue siding.queue, max_segments int4)
RETURNS TABLE (expires_at int8, segment_tid tid) LANGUAGE sql STABLE AS $$
    (
        SELECT expires_at, ctid FROM siding.part
        WHERE queue_id = queue.id AND expires_at IS NOT NULL
            AND (state <> siding.state_in_flight() OR queue.expire_in_flight AND pending_dead_letter_reason IS NULL)
        ORDER BY expires_at, batch_id FETCH FIRST max_segments ROWS WITH TIES
    )
    UNION ALL
    SELECT segment.*
    FROM generate_series(
        siding.state_ready(), CASE WHEN queue.expire_in_flight THEN siding.state_in_flight() ELSE siding.state_delayed() END
    ) scanned_state, LATERAL (
        SELECT enqueued_at + queue.retention, ctid FROM siding.part
        WHERE queue_id = queue.id AND state BETWEEN scanned_state AND scanned_state
            AND (state <> siding.state_in_flight() OR pending_dead_letter_reason IS NULL)
        ORDER BY state, batch_id FETCH FIRST max_segments ROWS WITH TIES
    ) segment
    WHERE queue.retention IS NOT NULL
$$;

-- When `queue` next needs a sweep: 0 if it has overflowed, or null if nothing is pending.
CREATE FUNCTION versioned.get_next_due_time(queue siding.queue) RETURNS int8 LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF queue.drops_oldest THEN
        PERFORM FROM versioned.get_limit_usage(queue) usage, versioned.sum_count_deltas(queue.id) counts
        WHERE counts.ready > 0 AND (usage.message_count > queue.max_messages OR usage.size_bytes > queue.max_bytes);
        IF FOUND THEN
            RETURN 0;
        END IF;
    END IF;
    RETURN least(
        (
            SELECT due_at FROM siding.part WHERE queue_id = queue.id AND state = siding.state_delayed() AND due_at IS NOT NULL
            ORDER BY due_at LIMIT 1
        ),
        (
            SELECT due_at FROM siding.part WHERE queue_id = queue.id AND state = siding.state_in_flight() AND due_at IS NOT NULL
            ORDER BY due_at LIMIT 1
        ),
        (SELECT min(expires_at) FROM versioned.list_expiring_segments(queue, 1))
    );
END $$;

-- One result of a sweep, as a binary record whose fields sweep.rs reads in order. `kind` is 'lease_expired', 'expired'
-- or 'overflow' for messages; 'ready' for a queue in which delays ended; or 'next_sweep', with `next_due_at`.
CREATE FUNCTION versioned.encode_sweep_result(
    kind text, next_due_at int8 DEFAULT NULL, queue_id int8 DEFAULT NULL, batch_id int8 DEFAULT NULL,
    mask int8 DEFAULT NULL, lease_token int8 DEFAULT NULL, lease_kind int2 DEFAULT NULL, delivery_count int8 DEFAULT NULL,
    failure_count int8 DEFAULT NULL, pending_dead_letter_reason text DEFAULT NULL
) RETURNS bytea LANGUAGE sql STABLE
RETURN record_send(ROW(
    kind, next_due_at, queue_id, batch_id, mask, lease_token, lease_kind, delivery_count, failure_count,
    pending_dead_letter_reason
));

-- The oldest ready messages of a `drops_oldest` queue whose removal brings it within its limits.
CREATE FUNCTION versioned.list_overflow(queue siding.queue) RETURNS SETOF bytea LANGUAGE plpgsql AS $$
DECLARE
    usage record;
    oldest record;
    message_bit int8;
    overflow_mask int8;
BEGIN
    SELECT * INTO usage FROM versioned.get_limit_usage(queue);
    FOR oldest IN
        SELECT * FROM (
            SELECT batch_id, mask, message_sizes, lease_token, delivery_count, failure_count FROM siding.part
            WHERE queue_id = queue.id AND state BETWEEN siding.state_ready() AND siding.state_ready()
            ORDER BY state, batch_id FETCH FIRST 200 ROWS WITH TIES
        ) segment
        ORDER BY batch_id, mask
    LOOP
        overflow_mask := 0;
        FOR message_index IN 1..array_upper(oldest.message_sizes, 1) LOOP
            message_bit := oldest.mask & (1::int8 << (message_index - 1));
            IF message_bit <> 0 AND (usage.message_count > queue.max_messages OR usage.size_bytes > queue.max_bytes) THEN
                overflow_mask := overflow_mask | message_bit;
                usage.message_count := usage.message_count - 1;
                usage.size_bytes := usage.size_bytes - oldest.message_sizes[message_index];
            END IF;
        END LOOP;
        EXIT WHEN overflow_mask = 0;
        RETURN NEXT versioned.encode_sweep_result(
            'overflow', queue_id => queue.id, batch_id => oldest.batch_id, mask => overflow_mask,
            lease_token => oldest.lease_token, delivery_count => oldest.delivery_count, failure_count => oldest.failure_count
        );
    END LOOP;
END $$;

-- Makes due delayed messages ready, and lists overdue messages, in one queue or, if `queue_id_filter` is null, in all.
-- It lists one kind per queue, because the transitions for one kind can resolve the next.
CREATE FUNCTION versioned.list_sweep_results(queue_id_filter int8, manual_time int8) RETURNS SETOF bytea LANGUAGE plpgsql AS $$
DECLARE
    now constant int8 := versioned.get_time(manual_time);
    -- Limits one call to a few thousand messages.
    remaining_segments int4 := 200;
    max_segments int4;
    listed_count int4;
    queue siding.queue;
    queue_due_at int8;
    earliest_due_at int8;
    due_tids tid[];
BEGIN
    FOR queue IN
        SELECT stored.*
        FROM (
            SELECT queue_id_filter UNION ALL SELECT id FROM versioned.list_queues_with_counts() WHERE queue_id_filter IS NULL
        ) requested (id), LATERAL (SELECT * FROM siding.queue candidate WHERE candidate.id = requested.id OFFSET 0) stored
    LOOP
        queue_due_at := versioned.get_next_due_time(queue);
        IF queue_due_at <= now THEN
            -- It skips locked rows, because it does not lock in the order that settlements do.
            due_tids := ARRAY(
                SELECT ctid FROM siding.part WHERE queue_id = queue.id AND due_at <= now AND state = siding.state_delayed()
                ORDER BY due_at LIMIT 2000 FOR UPDATE SKIP LOCKED
            );
            UPDATE siding.part SET state = siding.state_ready(), due_at = NULL WHERE ctid = ANY (due_tids);
            IF FOUND THEN
                RETURN NEXT versioned.encode_sweep_result('ready', queue_id => queue.id);
            END IF;
            queue_due_at := versioned.get_next_due_time(queue);
        END IF;
        earliest_due_at := least(earliest_due_at, queue_due_at);
        CONTINUE WHEN queue_due_at IS NULL OR queue_due_at > now;

        -- Each queue gets a few segments even past the limit, so that none waits behind another's backlog.
        max_segments := greatest(remaining_segments, 4);
        RETURN QUERY
        SELECT versioned.encode_sweep_result(
            'lease_expired', NULL, queue_id, batch_id, mask, lease_token, lease_kind, delivery_count, failure_count,
            pending_dead_letter_reason
        )
        FROM siding.part WHERE queue_id = queue.id AND due_at <= now AND state = siding.state_in_flight()
        ORDER BY due_at, batch_id FETCH FIRST max_segments ROWS WITH TIES;
        GET DIAGNOSTICS listed_count = ROW_COUNT;
        IF listed_count = 0 THEN
            RETURN QUERY
            SELECT versioned.encode_sweep_result(
                'expired', NULL, queue_id, batch_id, mask, lease_token, lease_kind, delivery_count, failure_count,
                pending_dead_letter_reason
            )
            FROM siding.part WHERE ctid = ANY (ARRAY(
                SELECT expiring.segment_tid FROM versioned.list_expiring_segments(queue, max_segments) expiring
                WHERE expiring.expires_at <= now
            ));
            GET DIAGNOSTICS listed_count = ROW_COUNT;
        END IF;
        remaining_segments := remaining_segments - listed_count;
        IF listed_count = 0 AND queue.drops_oldest THEN
            RETURN QUERY SELECT * FROM versioned.list_overflow(queue);
        END IF;
    END LOOP;
    RETURN NEXT versioned.encode_sweep_result('next_sweep', next_due_at => earliest_due_at);
END $$;

CREATE FUNCTION versioned.sweep_queues(queue_id_filter int8, manual_time int8)
RETURNS bytea[] LANGUAGE plpgsql @planner_settings AS $$
BEGIN
    RETURN ARRAY(SELECT * FROM versioned.list_sweep_results(queue_id_filter, manual_time));
END $$;
