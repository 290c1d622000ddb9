-- Deleting and releasing messages and setting their leases, each subject to a precondition.

-- One action on some messages of one batch. `Settlement` in settlements.rs is its JSON form.
CREATE TYPE versioned.settlement AS (
    -- An index into the call's queues.
    queue_index int4,
    batch_id int8,
    mask int8,
    -- 'lease_active', 'lease_expired', 'not_in_flight' or 'none'. Null requires only that `lease_token` matches.
    precondition text,
    lease_token int8,
    -- 'release' or 'set_lease'. Null deletes.
    action text,
    duration int8,
    can_shorten_lease bool,
    delivery_count int8,
    failure_count int8,
    last_error text,
    pending_dead_letter_reason text,
    -- For a move, the indexes of the queues that must exist.
    destination_indexes int4[]
);

-- Whether there is a clear bit between two set bits.
CREATE FUNCTION versioned.has_gap(mask int8) RETURNS bool LANGUAGE sql IMMUTABLE
RETURN ((mask | (mask - 1)) >> 1) & ~(mask | (mask - 1)) <> 0;

-- Segments are delivered whole, so a waiting segment must never have messages on both sides of a message in another
-- segment. Releasing a mask with gaps would cause that, and so would a late receipt for the middle of a waiting segment.
-- This returns `changes` with both cases split into one segment per message.
CREATE FUNCTION versioned.split_noncontiguous_segments(changes versioned.segment_change[])
RETURNS versioned.segment_change[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT change FROM unnest(changes) change
        WHERE (change.state <> siding.state_in_flight() AND versioned.has_gap(change.mask)) IS NOT TRUE
        UNION ALL
        SELECT versioned.new_segment_change(
            segment_tid => waiting.segment_tid,
            mask => 1::int8 << batch_offset,
            is_whole_segment => false,
            state => waiting.state,
            due_at => waiting.due_at,
            lease_token => waiting.lease_token,
            delivery_count => waiting.delivery_count,
            failure_count => waiting.failure_count,
            last_error => waiting.last_error,
            pending_dead_letter_reason => waiting.pending_dead_letter_reason,
            first_delivered_at => waiting.first_delivered_at
        )
        FROM (
            SELECT segment_tid, mask, state, due_at, lease_token, delivery_count, failure_count, last_error,
                pending_dead_letter_reason, first_delivered_at
            FROM unnest(changes) WHERE state <> siding.state_in_flight() AND versioned.has_gap(mask)
            UNION ALL
            SELECT segment.ctid, segment.mask # changed.mask, segment.state, segment.due_at, segment.lease_token,
                segment.delivery_count, segment.failure_count, segment.last_error, segment.pending_dead_letter_reason,
                segment.first_delivered_at
            FROM (
                SELECT segment_tid, bit_or(mask) AS mask FROM unnest(changes) GROUP BY segment_tid HAVING bool_or(state IS NOT NULL)
            ) changed
            JOIN siding.part segment ON segment.ctid = changed.segment_tid WHERE segment.state <> siding.state_in_flight()
        ) waiting, generate_series(0, 62) batch_offset
        WHERE waiting.mask >> batch_offset & 1 = 1
    );
END $$;

-- Returns, for each segment that a settlement matched: the settlement's number, the matched messages, and an error code
-- or null. If any settlement is a move, `applied_settlements` says of each whether it was applied.
--
-- One statement locks the segments, checks the preconditions and computes the changes, because it is on the hot path.
CREATE FUNCTION versioned.apply_settlements(
    queues siding.queue[], settlements_json text, now int8,
    OUT settlement_numbers int4[], OUT matched_masks int8[], OUT error_codes text[], OUT applied_settlements bool[]
) LANGUAGE plpgsql AS $$
DECLARE
    settlements versioned.settlement[];
    changes versioned.segment_change[];
    expected_count int8;
    matched_count int8;
    may_interleave bool;
    may_have_keys bool;
BEGIN
    SELECT array_agg(settlement), sum(siding.count_mask_bits(mask)), CASE WHEN count(destination_indexes) > 0 THEN array_agg(false) END
    INTO settlements, expected_count, applied_settlements
    FROM json_populate_recordset(NULL::versioned.settlement, settlements_json::json) settlement;
    LOOP
        SELECT array_agg(settlement.ordinality),
            array_agg(segment.matched_mask),
            array_agg(checked.error_code),
            coalesce(sum(siding.count_mask_bits(segment.matched_mask)), 0),
            array_agg(CASE
                WHEN settlement.action IS NULL THEN
                    versioned.new_segment_deletion(segment.ctid, segment.matched_mask, segment.matched_mask = segment.mask)
                ELSE versioned.new_segment_change(
                    segment_tid => segment.ctid,
                    mask => segment.matched_mask,
                    is_whole_segment => segment.matched_mask = segment.mask,
                    state => CASE
                        WHEN settlement.action = 'set_lease' THEN siding.state_in_flight()
                        WHEN settlement.duration > 0 THEN siding.state_delayed()
                        ELSE siding.state_ready()
                    END,
                    due_at => CASE
                        WHEN settlement.action = 'release' THEN nullif(now + settlement.duration, now)
                        WHEN settlement.can_shorten_lease IS NOT TRUE AND segment.lease_kind = siding.lease_kind_timed()
                            THEN greatest(now + settlement.duration, segment.due_at)
                        ELSE now + settlement.duration
                    END,
                    lease_token => segment.lease_token,
                    lease_kind => CASE WHEN settlement.action = 'set_lease' THEN siding.lease_kind_timed() END,
                    delivery_count => coalesce(settlement.delivery_count, segment.delivery_count),
                    failure_count => coalesce(settlement.failure_count, segment.failure_count),
                    last_error => coalesce(settlement.last_error, segment.last_error),
                    pending_dead_letter_reason => CASE
                        WHEN settlement.delivery_count IS NULL THEN segment.pending_dead_letter_reason
                        ELSE settlement.pending_dead_letter_reason
                    END,
                    first_delivered_at => segment.first_delivered_at
                )
            END) FILTER (WHERE checked.error_code IS NULL),
            bool_or(
                settlement.action IS NOT NULL AND (segment.state <> siding.state_in_flight() OR versioned.has_gap(segment.matched_mask))
            ),
            bool_or(segment.has_keys)
        INTO settlement_numbers, matched_masks, error_codes, matched_count, changes, may_interleave, may_have_keys
        FROM unnest(settlements) WITH ORDINALITY settlement,
            LATERAL (
                SELECT stored.ctid, stored.queue_id, stored.mask, stored.mask & settlement.mask AS matched_mask, stored.state,
                    stored.due_at, stored.lease_token, stored.lease_kind, stored.delivery_count, stored.failure_count,
                    stored.last_error, stored.pending_dead_letter_reason, stored.first_delivered_at,
                    num_nonnulls(stored.unique_keys, stored.ordered_groups) > 0 AS has_keys
                FROM siding.part stored WHERE stored.batch_id = settlement.batch_id AND stored.mask & settlement.mask <> 0
                OFFSET 0 FOR UPDATE
            ) segment,
            LATERAL (SELECT CASE
                WHEN segment.queue_id IS DISTINCT FROM (queues[settlement.queue_index]).id THEN 'no_such_message'
                -- Token 0 stands for a message that has had no delivery.
                WHEN coalesce(settlement.precondition = 'lease_active', true) AND CASE
                    WHEN settlement.lease_token = 0 AND segment.state <> siding.state_in_flight() THEN segment.delivery_count <> 0
                    ELSE segment.lease_token <> settlement.lease_token
                END THEN 'lease_lost'
                WHEN settlement.precondition = 'lease_active' AND (segment.state <> siding.state_in_flight() OR segment.due_at <= now)
                    THEN 'lease_ended'
                WHEN settlement.precondition = 'lease_expired' AND segment.lease_token <> settlement.lease_token THEN 'lease_lost'
                WHEN settlement.precondition = 'lease_expired' AND segment.state <> siding.state_in_flight() THEN 'lease_ended'
                WHEN settlement.precondition = 'lease_expired' AND coalesce(segment.due_at > now, true) THEN 'in_flight'
                WHEN settlement.precondition = 'not_in_flight' AND segment.state = siding.state_in_flight() THEN 'in_flight'
                WHEN settlement.destination_indexes IS NOT NULL AND EXISTS (
                    SELECT FROM unnest(settlement.destination_indexes) destination_index WHERE (queues[destination_index]).id IS NULL
                ) THEN 'no_such_queue'
            END AS error_code OFFSET 0) checked;
        EXIT WHEN matched_count = expected_count;
        -- A message that another node was splitting off is in a row that only a later statement can see.
        EXIT WHEN matched_count >= (
            SELECT coalesce(sum(siding.count_mask_bits(segment.mask & settlement.mask)), 0)
            FROM unnest(settlements) settlement,
                LATERAL (SELECT stored.mask FROM siding.part stored WHERE stored.batch_id = settlement.batch_id OFFSET 0) segment
        );
    END LOOP;
    IF changes IS NULL THEN
        RETURN;
    END IF;
    IF may_interleave THEN
        changes := versioned.split_noncontiguous_segments(changes);
    END IF;
    PERFORM versioned.apply_segment_changes(changes, may_have_keys);
    IF applied_settlements IS NOT NULL THEN
        FOR match_index IN 1..cardinality(settlement_numbers) LOOP
            applied_settlements[settlement_numbers[match_index]] := error_codes[match_index] IS NULL;
        END LOOP;
    END IF;
END $$;

-- Deletes up to 500 segments with a batch id below `end_batch_id`, or once there are none, up to 5,000 of their dedupe
-- keys. Call it until `is_done`.
CREATE FUNCTION versioned.purge_segments(
    target_queue_id int8, end_batch_id int8, include_in_flight bool, OUT deleted_count int8, OUT is_done bool
) LANGUAGE plpgsql @planner_settings AS $$
DECLARE
    last_state constant int4 := CASE WHEN include_in_flight THEN siding.state_in_flight() ELSE siding.state_delayed() END;
    changes versioned.segment_change[];
BEGIN
    PERFORM versioned.force_synchronous_commit();
    PERFORM pg_advisory_xact_lock(target_queue_id) FROM siding.queue WHERE id = target_queue_id AND ordered;
    is_done := false;
    SELECT coalesce(sum(siding.count_mask_bits(mask)), 0), array_agg(versioned.new_segment_deletion(ctid, mask, true))
    INTO deleted_count, changes
    FROM (
        SELECT ctid, mask FROM siding.part
        WHERE queue_id = target_queue_id AND state BETWEEN siding.state_ready() AND last_state AND batch_id < end_batch_id
        ORDER BY state, batch_id LIMIT 500 FOR UPDATE
    ) segment;
    IF deleted_count > 0 THEN
        PERFORM versioned.apply_segment_changes(changes, may_have_keys => true);
        RETURN;
    END IF;
    DELETE FROM siding.key WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM siding.key WHERE queue_id = target_queue_id AND expires_at IS NOT NULL AND sequence >> 6 < end_batch_id
        ORDER BY name LIMIT 5000 FOR UPDATE SKIP LOCKED
    ));
    IF FOUND THEN
        RETURN;
    END IF;
    -- A segment that was being split while it was locked has left rows that only a later statement can see.
    PERFORM FROM siding.part
    WHERE queue_id = target_queue_id AND state BETWEEN siding.state_ready() AND last_state AND batch_id < end_batch_id
    ORDER BY state, batch_id LIMIT 1;
    is_done := NOT FOUND;
END $$;
