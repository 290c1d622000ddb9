-- Sequencing the pushes to an ordered queue. It happens after their commit, so a late commit joins the end of its group.

-- With `=`, the planner would drop `queue_id` from the ORDER BY, and other indexes could provide the order. `BETWEEN x AND x`
-- forces a scan of the partial index of unsequenced segments on (queue_id, batch_id), here and in `assign_group_positions`.
CREATE FUNCTION versioned.list_unsequenced_batches(target_queue_id int8)
RETURNS TABLE (batch_id int8, message_count int8) LANGUAGE sql STABLE AS $$
    SELECT segment.batch_id, siding.count_mask_bits(segment.mask) FROM siding.part segment
    WHERE segment.queue_id BETWEEN target_queue_id AND target_queue_id AND NOT segment.is_group_head AND segment.group_position IS NULL
    ORDER BY segment.queue_id, segment.batch_id
$$;

-- Assigns group positions to the next 1,000 or so unsequenced messages, and returns whether more may remain. The caller
-- holds the queue's advisory lock.
--
-- A message that inserts its group's key is the group's head. Consecutive heads stay in one segment, and every other
-- message gets its own, so that it can become a head by itself.
CREATE FUNCTION versioned.assign_group_positions(target_queue_id int8) RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    max_messages constant int4 := 1000;
    last_batch_id int8;
    has_more bool;
    segment_tids tid[];
    changes versioned.segment_change[];
BEGIN
    PERFORM FROM versioned.list_unsequenced_batches(target_queue_id) LIMIT 1;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    SELECT max(batch_id), max(cumulative_count) >= max_messages INTO last_batch_id, has_more
    FROM (
        SELECT *, sum(message_count) OVER (ROWS UNBOUNDED PRECEDING) AS cumulative_count
        FROM versioned.list_unsequenced_batches(target_queue_id) LIMIT max_messages
    ) batch
    WHERE cumulative_count - message_count < max_messages;
    segment_tids := ARRAY(
        SELECT ctid FROM siding.part
        WHERE queue_id BETWEEN target_queue_id AND target_queue_id AND NOT is_group_head AND group_position IS NULL
            AND batch_id <= last_batch_id
        ORDER BY queue_id, batch_id FOR UPDATE
    );

    WITH message AS MATERIALIZED (
        -- One row per unsequenced message. A batch holds up to 64 messages, so a sequence number is the batch id shifted
        -- left by 6 bits, with the message's offset in the low bits.
        SELECT segment.ctid AS segment_tid, segment.batch_id << 6 | ordered_group.batch_offset AS sequence,
            1::int8 << ordered_group.batch_offset AS mask, ordered_group.name AS group_name
        FROM siding.part segment, versioned.unnest_by_mask(segment.ordered_groups, segment.mask) ordered_group
        WHERE segment.ctid = ANY (segment_tids) ORDER BY sequence
    ), head AS (
        -- The first message of each group that has no head yet. The prefix 'o' (ordered group) separates these keys from
        -- the other kinds in the same table.
        INSERT INTO siding.key (queue_id, name, sequence) SELECT target_queue_id, 'o' || group_name, sequence FROM message
        ON CONFLICT DO NOTHING RETURNING sequence
    ), new_segment AS (
        -- One row per resulting segment. `follower_count` is the running count of messages that are not heads. It is
        -- constant across consecutive heads and differs for each follower, so the GROUP BY merges only consecutive heads.
        SELECT segment_tid, bit_or(mask) AS mask, is_head FROM (
            SELECT *, count(*) FILTER (WHERE NOT is_head) OVER (ROWS UNBOUNDED PRECEDING) AS follower_count
            -- `OFFSET 0` forces a separate subquery scan, so the IN test is planned once and not for each use of `is_head`.
            FROM (SELECT segment_tid, mask, sequence IN (SELECT sequence FROM head) AS is_head FROM message OFFSET 0) classified
        ) numbered
        GROUP BY segment_tid, is_head, follower_count
    )
    SELECT array_agg(versioned.new_segment_change(
        segment_tid => new_segment.segment_tid,
        mask => new_segment.mask,
        is_whole_segment => new_segment.mask = segment.mask,
        state => segment.state,
        due_at => segment.due_at,
        lease_token => segment.lease_token,
        lease_kind => segment.lease_kind,
        node_id => segment.node_id,
        delivery_count => segment.delivery_count,
        failure_count => segment.failure_count,
        last_error => segment.last_error,
        pending_dead_letter_reason => segment.pending_dead_letter_reason,
        first_delivered_at => segment.first_delivered_at,
        -- The subquery is evaluated once. Batch id and mask order the messages that share its value.
        group_position => CASE WHEN new_segment.is_head THEN 0 ELSE (SELECT nextval('siding.batch_id_seq')) END
    ))
    INTO changes FROM new_segment JOIN siding.part segment ON segment.ctid = new_segment.segment_tid;
    PERFORM versioned.apply_segment_changes(changes, may_have_keys => false);
    RETURN has_more;
END $$;
