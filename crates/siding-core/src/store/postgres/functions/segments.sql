-- Splitting, updating and deleting segments, which are the rows of `part`.
--
-- Segments are always locked by one statement and changed by the next. Locking returns a row's latest version, which a
-- change in the same statement might not see.

-- The array index of the highest message that `mask` selects.
CREATE FUNCTION versioned.get_last_index(mask int8) RETURNS int4 LANGUAGE sql IMMUTABLE
RETURN 65 - position(B'1' IN mask::bit(64));

CREATE FUNCTION versioned.keep_lowest_bits(mask int8, bit_count int8) RETURNS int8 LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    higher_bits int8 := mask;
BEGIN
    FOR iteration IN 1..bit_count LOOP
        higher_bits := higher_bits & (higher_bits - 1);
    END LOOP;
    RETURN mask # higher_bits;
END $$;

-- The elements of a per-message array that `mask` selects, with their offsets in the batch.
CREATE FUNCTION versioned.unnest_by_mask(names text[], mask int8)
RETURNS TABLE (name text, batch_offset int4) LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM (
        SELECT unnest(names), generate_series(array_lower(names, 1) - 1, array_upper(names, 1) - 1)
    ) element (name, batch_offset)
    WHERE mask >> batch_offset & 1 = 1
$$;

-- Reduces a per-message array to one element, at its original index, if `mask` selects one message.
CREATE FUNCTION versioned.slice_array(elements anyarray, mask int8) RETURNS anyarray LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN elements IS NULL OR mask & (mask - 1) <> 0 THEN elements
        ELSE array_fill(elements[siding.get_first_index(mask)], '{1}', ARRAY[siding.get_first_index(mask)])
    END
$$;

CREATE FUNCTION versioned.sum_message_sizes(message_sizes int4[], mask int8) RETURNS int8 LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF mask & (mask - 1) = 0 THEN
        RETURN message_sizes[siding.get_first_index(mask)];
    END IF;
    RETURN (
        SELECT sum(message.size) FROM unnest(message_sizes) WITH ORDINALITY message (size, index)
        WHERE mask >> (message.index - 1)::int4 & 1 = 1
    );
END $$;

-- The bytes of `contents` from the lowest to the highest message that `mask` selects.
CREATE FUNCTION versioned.slice_contents(contents bytea, content_offsets int4[], contents_start int4, mask int8)
RETURNS bytea LANGUAGE sql IMMUTABLE
RETURN substr(
    contents,
    content_offsets[siding.get_first_index(mask)] - contents_start + 1,
    content_offsets[versioned.get_last_index(mask) + 1] - content_offsets[siding.get_first_index(mask)]
);

-- The new state of the messages that `mask` selects in a locked segment. A null `state` deletes them.
CREATE TYPE versioned.segment_change AS (
    segment_tid tid,
    mask int8,
    is_whole_segment bool,
    state int2,
    due_at int8,
    lease_token int8,
    lease_kind int2,
    node_id int8,
    delivery_count int8,
    failure_count int8,
    last_error text,
    pending_dead_letter_reason text,
    first_delivered_at int8,
    -- Null keeps the current position.
    group_position int8
);

-- Lets callers name the fields. The planner inlines it.
CREATE FUNCTION versioned.new_segment_change(
    segment_tid tid, mask int8, is_whole_segment bool, state int4 DEFAULT NULL, due_at int8 DEFAULT NULL,
    lease_token int8 DEFAULT NULL, lease_kind int4 DEFAULT NULL, node_id int8 DEFAULT NULL,
    delivery_count int8 DEFAULT NULL, failure_count int8 DEFAULT NULL, last_error text DEFAULT NULL,
    pending_dead_letter_reason text DEFAULT NULL, first_delivered_at int8 DEFAULT NULL, group_position int8 DEFAULT NULL
) RETURNS versioned.segment_change LANGUAGE sql IMMUTABLE
RETURN ROW(
    segment_tid, mask, is_whole_segment, state, due_at, lease_token, lease_kind, node_id, delivery_count, failure_count,
    last_error, pending_dead_letter_reason, first_delivered_at, group_position
)::versioned.segment_change;

CREATE FUNCTION versioned.new_segment_deletion(segment_tid tid, mask int8, is_whole_segment bool)
RETURNS versioned.segment_change LANGUAGE sql IMMUTABLE
RETURN versioned.new_segment_change(segment_tid, mask, is_whole_segment, state => NULL);

-- For ordered groups whose heads were just deleted: makes the next message the head, or deletes the empty group's key.
CREATE FUNCTION versioned.advance_group_heads(queue_ids int8[], group_names text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    new_head_tids tid[];
    unused_key_tids tid[];
BEGIN
    SELECT array_agg(advanced.next_tid) FILTER (WHERE advanced.next_tid IS NOT NULL),
        array_agg((
            SELECT stored.ctid FROM siding.key stored WHERE stored.queue_id = advanced.queue_id AND stored.name = 'o' || advanced.name
        )) FILTER (WHERE advanced.next_tid IS NULL)
    INTO new_head_tids, unused_key_tids
    FROM (
        SELECT *, (
            SELECT segment.ctid FROM siding.part segment
            WHERE segment.queue_id = ordered_group.queue_id AND segment.group_position > 0
                AND segment.ordered_groups[siding.get_first_index(segment.mask)] = ordered_group.name
            ORDER BY segment.group_position, segment.batch_id, segment.mask LIMIT 1 FOR UPDATE
        ) AS next_tid
        FROM unnest(queue_ids, group_names) ordered_group (queue_id, name) OFFSET 0
    ) advanced;
    IF new_head_tids IS NOT NULL THEN
        UPDATE siding.part SET is_group_head = true WHERE ctid = ANY (new_head_tids);
    END IF;
    IF unused_key_tids IS NOT NULL THEN
        DELETE FROM siding.key WHERE ctid = ANY (unused_key_tids);
    END IF;
END $$;

-- Applies `changes`, with one statement for each kind of change that occurs among them. A change to part of a segment
-- inserts a new segment and clears those bits in the old one.
--
-- `may_have_keys` says whether a deleted message may have a unique key or an ordered group. A caller that deletes from
-- an ordered queue holds that queue's advisory lock.
CREATE FUNCTION versioned.apply_segment_changes(changes versioned.segment_change[], may_have_keys bool)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    has_whole_update bool;
    has_partial_change bool;
    has_partial_update bool;
    deleted_tids tid[];
    headless_queue_ids int8[];
    headless_groups text[];
BEGIN
    SELECT bool_or(is_whole_segment AND state IS NOT NULL), bool_or(NOT is_whole_segment),
        bool_or(NOT is_whole_segment AND state IS NOT NULL),
        array_agg(segment_tid) FILTER (WHERE is_whole_segment AND state IS NULL)
    INTO has_whole_update, has_partial_change, has_partial_update, deleted_tids FROM unnest(changes);

    IF may_have_keys THEN
        DELETE FROM siding.key WHERE ctid = ANY (ARRAY(
            SELECT (
                SELECT stored.ctid FROM siding.key stored WHERE stored.queue_id = segment.queue_id AND stored.name = 'u' || unique_key.name
                    -- A forced message can have a key that another message has acquired.
                    AND stored.sequence = (segment.batch_id << 6 | unique_key.batch_offset)
            )
            FROM unnest(changes) change JOIN siding.part segment ON segment.ctid = change.segment_tid,
                versioned.unnest_by_mask(segment.unique_keys, change.mask) unique_key
            WHERE change.state IS NULL
        ));
        SELECT array_agg(segment.queue_id), array_agg(ordered_group.name) INTO headless_queue_ids, headless_groups
        FROM unnest(changes) change JOIN siding.part segment ON segment.ctid = change.segment_tid,
            versioned.unnest_by_mask(segment.ordered_groups, change.mask) ordered_group
        WHERE change.state IS NULL AND segment.is_group_head;
    END IF;

    IF has_whole_update THEN
        UPDATE siding.part segment SET
            state = change.state,
            due_at = change.due_at,
            lease_token = change.lease_token,
            lease_kind = change.lease_kind,
            node_id = change.node_id,
            delivery_count = change.delivery_count,
            failure_count = change.failure_count,
            last_error = change.last_error,
            pending_dead_letter_reason = change.pending_dead_letter_reason,
            first_delivered_at = change.first_delivered_at,
            group_position = coalesce(change.group_position, segment.group_position),
            is_group_head = coalesce(change.group_position = 0, segment.is_group_head)
        FROM unnest(changes) change
        WHERE segment.ctid = change.segment_tid AND change.is_whole_segment AND change.state IS NOT NULL;
    END IF;

    IF has_partial_update THEN
        INSERT INTO siding.part (
            batch_id, queue_id, enqueued_at, ready_at, expires_at, priority, fair_group,
            mask, state, due_at, lease_token, lease_kind, node_id, delivery_count,
            failure_count, last_error, pending_dead_letter_reason, first_delivered_at,
            group_position, is_group_head, size_bytes, unique_keys, ordered_groups, message_sizes, content_offsets,
            contents_start, contents
        )
        SELECT segment.batch_id, segment.queue_id, segment.enqueued_at, segment.ready_at, segment.expires_at,
            segment.priority, segment.fair_group,
            change.mask, change.state, change.due_at, change.lease_token, change.lease_kind, change.node_id,
            change.delivery_count, change.failure_count, change.last_error, change.pending_dead_letter_reason,
            change.first_delivered_at,
            coalesce(change.group_position, segment.group_position) AS group_position,
            coalesce(change.group_position = 0, segment.is_group_head) AS is_group_head,
            versioned.sum_message_sizes(segment.message_sizes, change.mask) AS size_bytes,
            versioned.slice_array(segment.unique_keys, change.mask) AS unique_keys,
            versioned.slice_array(segment.ordered_groups, change.mask) AS ordered_groups,
            versioned.slice_array(segment.message_sizes, change.mask) AS message_sizes,
            CASE
                WHEN siding.count_mask_bits(change.mask) > 1 THEN segment.content_offsets
                ELSE versioned.slice_array(segment.content_offsets, change.mask)
                    || segment.content_offsets[siding.get_first_index(change.mask) + 1]
            END AS content_offsets,
            segment.content_offsets[siding.get_first_index(change.mask)] AS contents_start,
            versioned.slice_contents(segment.contents, segment.content_offsets, segment.contents_start, change.mask) AS contents
        FROM unnest(changes) change JOIN siding.part segment ON segment.ctid = change.segment_tid
        WHERE NOT change.is_whole_segment AND change.state IS NOT NULL;
    END IF;

    IF has_partial_change THEN
        WITH removed AS (
            SELECT segment_tid, bit_or(mask) AS mask FROM unnest(changes) WHERE NOT is_whole_segment GROUP BY segment_tid
        ), shrunk AS (
            UPDATE siding.part segment SET
                mask = segment.mask # removed.mask,
                size_bytes = segment.size_bytes - versioned.sum_message_sizes(segment.message_sizes, removed.mask)
            FROM removed WHERE segment.ctid = removed.segment_tid AND segment.mask <> removed.mask
            RETURNING removed.segment_tid
        )
        SELECT deleted_tids || array_agg(segment_tid) INTO deleted_tids
        FROM removed WHERE segment_tid NOT IN (SELECT segment_tid FROM shrunk);
    END IF;

    IF deleted_tids IS NOT NULL THEN
        DELETE FROM siding.part WHERE ctid = ANY (deleted_tids);
    END IF;
    IF headless_queue_ids IS NOT NULL THEN
        PERFORM versioned.advance_group_heads(headless_queue_ids, headless_groups);
    END IF;
END $$;
