-- Reading messages and counts, without locks.

-- Returns the segments that contain the given messages, in the order given, until their sizes reach `max_bytes`. Each
-- is two elements: its state as a binary record, whose fields decode.rs reads in order, and its contents.
CREATE FUNCTION versioned.read_segments(target_queue_id int8, batch_ids int8[], masks int8[], max_bytes int8)
RETURNS bytea[] LANGUAGE plpgsql STABLE @planner_settings AS $$
BEGIN
    RETURN ARRAY(
        SELECT unnest(ARRAY[
            record_send(ROW(
                batch_id, mask, delivery_count, failure_count, pending_dead_letter_reason, last_error, priority, state,
                enqueued_at, due_at, expires_at, first_delivered_at, lease_token
            )),
            versioned.slice_contents(contents, content_offsets, contents_start, mask)
        ])
        FROM (
            SELECT segment.*,
                sum(segment.size_bytes) OVER (ORDER BY requested.index GROUPS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
                    AS preceding_bytes
            FROM unnest(batch_ids, masks) WITH ORDINALITY requested (batch_id, mask, index), LATERAL (
                SELECT stored.queue_id, stored.size_bytes, stored.batch_id, stored.mask & requested.mask AS mask,
                    stored.priority, stored.state, stored.enqueued_at, stored.due_at, stored.expires_at,
                    stored.first_delivered_at, stored.delivery_count, stored.failure_count, stored.last_error,
                    stored.pending_dead_letter_reason, stored.lease_token, stored.content_offsets, stored.contents_start,
                    stored.contents
                FROM siding.part stored WHERE stored.batch_id = requested.batch_id AND stored.mask & requested.mask <> 0 OFFSET 0
            ) segment
            WHERE segment.queue_id = target_queue_id
        ) matched
        WHERE coalesce(preceding_bytes, 0) < max_bytes
    );
END $$;

-- Returns, as `read_segments` does, the whole batches that contain the next `max_messages` after `after_sequence`. A
-- null `state_filter` selects every state.
CREATE FUNCTION versioned.browse_segments(
    target_queue_id int8, after_sequence int8, state_filter int2, max_messages int8, max_bytes int8
) RETURNS bytea[] LANGUAGE plpgsql STABLE @planner_settings AS $$
DECLARE
    batch_ids int8[];
    masks int8[];
BEGIN
    SELECT array_agg(batch_id ORDER BY batch_id), array_agg(mask ORDER BY batch_id) INTO batch_ids, masks
    FROM (
        SELECT batch_id, bit_or(mask) AS mask,
            sum(siding.count_mask_bits(bit_or(mask))) OVER (ORDER BY batch_id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
                AS preceding_count
        FROM generate_series(coalesce(state_filter, siding.state_ready()), coalesce(state_filter, siding.state_in_flight())) scanned_state,
            LATERAL (
                SELECT stored.batch_id, CASE
                    WHEN stored.batch_id = after_sequence >> 6 THEN stored.mask & (-2::int8 << (after_sequence & 63)::int4)
                    ELSE stored.mask
                END AS mask
                FROM siding.part stored
                WHERE stored.queue_id = target_queue_id AND stored.state BETWEEN scanned_state AND scanned_state
                    AND stored.batch_id >= after_sequence >> 6
                -- The first and the last batch may each have 63 segments.
                ORDER BY stored.state, stored.batch_id LIMIT max_messages + 126
            ) segment
        WHERE mask <> 0 GROUP BY batch_id
    ) batch
    WHERE coalesce(preceding_count, 0) < max_messages;
    RETURN versioned.read_segments(target_queue_id, batch_ids, masks, max_bytes);
END $$;

-- Returns a row for each of `queue_ids`. A queue that does not exist counts as empty.
CREATE FUNCTION versioned.count_messages(queue_ids int8[], manual_time int8)
RETURNS TABLE (ready int8, delayed int8, in_flight int8, bytes int8, oldest_ready_age int8, is_overdue bool)
LANGUAGE plpgsql STABLE @planner_settings AS $$
DECLARE
    now constant int8 := versioned.get_time(manual_time);
BEGIN
    RETURN QUERY
    SELECT counts.ready, counts.delayed, counts.in_flight, counts.bytes,
        CASE WHEN counts.ready > 0 THEN (
            SELECT greatest(0, now - segment.ready_at) FROM siding.part segment
            WHERE segment.queue_id = requested.id AND segment.state BETWEEN siding.state_ready() AND siding.state_ready()
            ORDER BY segment.state, segment.batch_id LIMIT 1
        ) END,
        CASE WHEN counts.ready + counts.delayed + counts.in_flight > 0 THEN (
            SELECT versioned.get_next_due_time(queue) <= now FROM siding.queue queue WHERE queue.id = requested.id
        ) END IS TRUE
    FROM unnest(queue_ids) requested (id),
        versioned.sum_count_deltas((SELECT queue.id FROM siding.queue queue WHERE queue.id = requested.id)) counts;
END $$;

-- Returns the catalog revision, and those of `queue_ids` in which a claim may find a message.
CREATE FUNCTION versioned.poll_changes(queue_ids int8[], OUT catalog_revision int8, OUT ready_queue_ids int8[])
LANGUAGE plpgsql STABLE @planner_settings AS $$
BEGIN
    SELECT catalog.revision, ARRAY(
        SELECT polled_id FROM unnest(queue_ids) polled_id WHERE coalesce(
            (
                SELECT true FROM siding.part WHERE queue_id = polled_id AND state = siding.state_ready() AND is_group_head
                ORDER BY priority DESC LIMIT 1
            ),
            (SELECT true FROM versioned.list_unsequenced_batches(polled_id) LIMIT 1)
        )
    ) INTO catalog_revision, ready_queue_ids FROM siding.catalog catalog;
END $$;
