-- Selecting ready messages in delivery order, and leasing them.
--
-- The `select_*` functions lock segments and return the same five results: the `changes` that lease them, their
-- `batch_ids` and `masks` in delivery order, and their `message_count` and `byte_count`. They read through explicit
-- cursors, because a FOR loop prefetches rows, and would lock segments that other nodes could have claimed.

CREATE TYPE versioned.lease AS (token int8, kind int2, node_id int8, started_at int8, expires_at int8);

-- The columns of a segment that a claim needs. The queries below select them in this order.
CREATE TYPE versioned.candidate AS (
    segment_tid tid,
    batch_id int8,
    mask int8,
    size_bytes int8,
    message_sizes int4[],
    delivery_count int8,
    failure_count int8,
    last_error text,
    first_delivered_at int8,
    ordered_groups text[] COLLATE "C",
    group_position int8,
    state int2,
    priority int2,
    fair_group text COLLATE "C",
    -- In a round-robin pass, the index of `fair_group` among the groups that are served.
    group_index int8
);

CREATE FUNCTION versioned.build_lease_change(candidate versioned.candidate, leased_mask int8, lease versioned.lease)
RETURNS versioned.segment_change LANGUAGE sql IMMUTABLE
RETURN versioned.new_segment_change(
    segment_tid => candidate.segment_tid,
    mask => leased_mask,
    is_whole_segment => leased_mask = candidate.mask,
    state => siding.state_in_flight(),
    due_at => lease.expires_at,
    lease_token => lease.token,
    lease_kind => lease.kind,
    node_id => lease.node_id,
    delivery_count => candidate.delivery_count + 1,
    failure_count => candidate.failure_count,
    last_error => candidate.last_error,
    first_delivered_at => coalesce(CASE WHEN candidate.delivery_count > 0 THEN candidate.first_delivered_at END, lease.started_at)
);

-- The first `max_messages` of the messages in `mask`.
CREATE FUNCTION versioned.limit_mask(mask int8, max_messages int8) RETURNS int8 LANGUAGE sql IMMUTABLE
RETURN CASE WHEN siding.count_mask_bits(mask) <= max_messages THEN mask ELSE versioned.keep_lowest_bits(mask, max_messages) END;

CREATE FUNCTION versioned.get_leased_bytes(candidate versioned.candidate, leased_mask int8) RETURNS int8 LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN leased_mask = candidate.mask THEN candidate.size_bytes
    ELSE versioned.sum_message_sizes(candidate.message_sizes, leased_mask)
END;

-- Selects each group head in the locked segment `heads`, followed by the consecutive ready messages of its group. Only
-- a group's first `max_per_group` messages are ever leased, which enforces that limit without counting those in flight.
CREATE FUNCTION versioned.select_heads_with_followers(
    target_queue_id int8, heads versioned.candidate, max_messages int8, max_bytes int8, lease versioned.lease, max_per_group int8,
    OUT changes versioned.segment_change[], OUT batch_ids int8[], OUT masks int8[], OUT message_count int8, OUT byte_count int8
) LANGUAGE plpgsql AS $$
DECLARE
    remaining_heads int8 := heads.mask;
    candidate versioned.candidate;
    group_name text;
    group_message_count int8;
    leased_mask int8;
BEGIN
    message_count := 0;
    byte_count := 0;
    WHILE remaining_heads <> 0 LOOP
        candidate := heads;
        leased_mask := remaining_heads & -remaining_heads;
        remaining_heads := remaining_heads # leased_mask;
        group_name := heads.ordered_groups[siding.get_first_index(leased_mask)];
        group_message_count := 0;
        LOOP
            changes := changes || versioned.build_lease_change(candidate, leased_mask, lease);
            batch_ids := batch_ids || candidate.batch_id;
            masks := masks || leased_mask;
            message_count := message_count + 1;
            byte_count := byte_count + versioned.get_leased_bytes(candidate, leased_mask);
            IF message_count >= max_messages OR byte_count >= max_bytes THEN
                RETURN;
            END IF;
            group_message_count := group_message_count + 1;
            EXIT WHEN group_message_count >= max_per_group AND group_name <> '';
            SELECT ctid, batch_id, mask, size_bytes, message_sizes, delivery_count, failure_count, last_error,
                first_delivered_at, ordered_groups, group_position, state, priority, fair_group, NULL::int8
            INTO candidate FROM siding.part
            WHERE queue_id = target_queue_id AND ordered_groups[siding.get_first_index(mask)] = group_name AND group_position > 0
                AND (group_position, batch_id, mask) > (candidate.group_position, candidate.batch_id, candidate.mask)
            ORDER BY group_position, batch_id, mask LIMIT 1 FOR UPDATE;
            EXIT WHEN NOT FOUND OR candidate.state <> siding.state_ready();
            leased_mask := candidate.mask;
        END LOOP;
    END LOOP;
END $$;

-- Selects messages below `end_priority` in index order, until it reaches a limit or a segment with a fair group. In the
-- second case it returns that segment's `next_priority` and `next_fair_group`. The empty group sorts last within its
-- priority, so this one pass serves a queue that has no fair groups.
CREATE FUNCTION versioned.select_ungrouped(
    target_queue_id int8, end_priority int2, min_batch_id int8, max_messages int8, max_bytes int8, lease versioned.lease,
    batch_by_group bool, max_per_group int8,
    OUT changes versioned.segment_change[], OUT batch_ids int8[], OUT masks int8[], OUT message_count int8, OUT byte_count int8,
    OUT next_priority int2, OUT next_fair_group text, OUT first_fetch_at int8
) LANGUAGE plpgsql AS $$
DECLARE
    candidates refcursor;
    candidate versioned.candidate;
    leased_mask int8;
    selected record;
BEGIN
    message_count := 0;
    byte_count := 0;
    OPEN candidates FOR
    SELECT ctid, batch_id, mask, size_bytes, message_sizes, delivery_count, failure_count, last_error,
        first_delivered_at, ordered_groups, group_position, state, priority, fair_group, NULL::int8
    FROM siding.part
    WHERE queue_id = target_queue_id AND state = siding.state_ready() AND is_group_head AND priority < end_priority
        AND batch_id >= min_batch_id
    ORDER BY priority DESC, fair_group DESC, batch_id, mask FOR UPDATE SKIP LOCKED;
    WHILE message_count < max_messages AND byte_count < max_bytes LOOP
        FETCH candidates INTO candidate;
        first_fetch_at := coalesce(first_fetch_at, versioned.get_time());
        EXIT WHEN NOT FOUND;
        IF candidate.fair_group <> '' THEN
            next_priority := candidate.priority;
            next_fair_group := candidate.fair_group;
            EXIT;
        END IF;
        IF batch_by_group AND candidate.ordered_groups IS NOT NULL THEN
            selected := versioned.select_heads_with_followers(
                target_queue_id, candidate, max_messages - message_count, max_bytes - byte_count, lease, max_per_group
            );
            changes := changes || selected.changes;
            batch_ids := batch_ids || selected.batch_ids;
            masks := masks || selected.masks;
            message_count := message_count + selected.message_count;
            byte_count := byte_count + selected.byte_count;
        ELSE
            leased_mask := versioned.limit_mask(candidate.mask, max_messages - message_count);
            changes := changes || versioned.build_lease_change(candidate, leased_mask, lease);
            batch_ids := batch_ids || candidate.batch_id;
            masks := masks || leased_mask;
            message_count := message_count + siding.count_mask_bits(leased_mask);
            byte_count := byte_count + versioned.get_leased_bytes(candidate, leased_mask);
        END IF;
    END LOOP;
    CLOSE candidates;
END $$;

-- Lists the fair groups with ready messages at `target_priority`, in round-robin order: those after `last_group`, and
-- then from `first_group` on. `capacity` is how many more messages each may have in flight, or null for no limit.
CREATE FUNCTION versioned.list_fair_groups(
    queue siding.queue, target_priority int2, last_group text, first_group text, min_batch_id int8
) RETURNS TABLE (name text, capacity int8) LANGUAGE sql STABLE AS $$
    -- UNION ends the recursion when a group occurs for the second time.
    WITH RECURSIVE visited (name, is_result) AS (
        SELECT last_group COLLATE "C", false
        UNION
        -- Each step is one index lookup of the next group in descending order. After the last, it wraps to `first_group`.
        SELECT coalesce((
            SELECT segment.fair_group FROM siding.part segment
            WHERE segment.queue_id = queue.id AND segment.state = siding.state_ready() AND segment.is_group_head
                AND segment.priority = target_priority AND segment.fair_group < visited.name AND segment.batch_id >= min_batch_id
            ORDER BY segment.fair_group DESC LIMIT 1
        ), first_group), true
        FROM visited
    )
    SELECT visited.name, CASE WHEN queue.max_in_flight_per_group IS NOT NULL AND visited.name <> '' THEN
        queue.max_in_flight_per_group - (
            SELECT coalesce(sum(siding.count_mask_bits(mask)), 0)::int8 FROM (
                SELECT mask FROM siding.part segment
                WHERE segment.queue_id = queue.id AND segment.state = siding.state_in_flight() AND segment.fair_group <> ''
                    -- BETWEEN, unlike `=`, keeps `fair_group` in the ORDER BY, which forces a scan of the partial index
                    -- of in-flight segments on (queue_id, fair_group).
                    AND segment.fair_group BETWEEN visited.name AND visited.name
                ORDER BY segment.fair_group
            ) in_flight
        )
    END
    -- `OFFSET 0` forces a separate subquery scan, so `capacity` is computed once per group and not for each use.
    FROM visited WHERE is_result OFFSET 0
$$;

-- One round-robin pass: selects up to `shares[i]` messages of each `group_names[i]`. Returns the group that was served
-- last. The shares add up to at most `max_messages`.
CREATE FUNCTION versioned.select_fair_shares(
    target_queue_id int8, target_priority int2, min_batch_id int8, group_names text[], shares int8[], max_messages int8,
    max_bytes int8, lease versioned.lease,
    OUT changes versioned.segment_change[], OUT batch_ids int8[], OUT masks int8[], OUT message_count int8, OUT byte_count int8,
    OUT last_group text
) LANGUAGE plpgsql AS $$
DECLARE
    final_group constant text := group_names[cardinality(group_names)];
    candidates refcursor;
    candidate versioned.candidate;
    has_candidate bool;
    current_index int8;
    remaining_share int8;
    leased_mask int8;
BEGIN
    message_count := 0;
    byte_count := 0;
    LOOP
        OPEN candidates FOR
        -- For each group in turn, lock its oldest ready segments. A segment has at least one message, so `share` of them
        -- are enough.
        SELECT segment.*, served.index
        FROM unnest(group_names, shares) WITH ORDINALITY served (name, share, index), LATERAL (
            SELECT ctid, batch_id, mask, size_bytes, message_sizes, delivery_count, failure_count, last_error,
                first_delivered_at, ordered_groups, group_position, state, priority, fair_group
            FROM siding.part
            WHERE queue_id = target_queue_id AND state = siding.state_ready() AND is_group_head AND priority = target_priority
                -- BETWEEN, unlike `=`, keeps `fair_group` in the ORDER BY, which forces a scan of the partial index of
                -- ready segments on (queue_id, priority, fair_group, batch_id, mask).
                AND fair_group BETWEEN served.name AND served.name AND batch_id >= min_batch_id
            ORDER BY fair_group DESC, batch_id, mask LIMIT served.share FOR UPDATE SKIP LOCKED
        ) segment;
        current_index := NULL;
        LOOP
            FETCH candidates INTO candidate;
            has_candidate := FOUND;
            EXIT WHEN NOT has_candidate;
            IF current_index IS DISTINCT FROM candidate.group_index THEN
                current_index := candidate.group_index;
                remaining_share := shares[current_index];
            END IF;
            -- The group's share took fewer segments than its LIMIT, and the cursor would lock the rest needlessly.
            EXIT WHEN remaining_share = 0;
            leased_mask := versioned.limit_mask(candidate.mask, remaining_share);
            changes := changes || versioned.build_lease_change(candidate, leased_mask, lease);
            batch_ids := batch_ids || candidate.batch_id;
            masks := masks || leased_mask;
            remaining_share := remaining_share - siding.count_mask_bits(leased_mask);
            message_count := message_count + siding.count_mask_bits(leased_mask);
            byte_count := byte_count + versioned.get_leased_bytes(candidate, leased_mask);
            IF message_count >= max_messages OR byte_count >= max_bytes THEN
                CLOSE candidates;
                last_group := candidate.fair_group;
                RETURN;
            END IF;
        END LOOP;
        CLOSE candidates;
        EXIT WHEN NOT has_candidate OR current_index = cardinality(group_names);
        group_names := group_names[current_index + 1:];
        shares := shares[current_index + 1:];
    END LOOP;
    last_group := final_group;
END $$;

-- Leases up to `max_messages`, and returns their `batch_ids` and `masks` in delivery order. `round_robin_state` maps
-- each priority to the fair group that was served last.
--
-- It alternates two passes. `select_ungrouped` reads in index order until it meets a fair group. `select_fair_shares`
-- then gives the groups of that priority equal shares of what remains, and the first pass starts again.
CREATE FUNCTION versioned.lease_segments(
    queue siding.queue, max_messages int8, max_bytes int8, lease versioned.lease, batch_by_group bool, min_batch_id int8,
    INOUT round_robin_state jsonb,
    OUT batch_ids int8[], OUT masks int8[], OUT message_count int8, OUT byte_count int8, OUT first_fetch_at int8
) LANGUAGE plpgsql AS $$
DECLARE
    -- Priorities are 0 to 255, so this exclusive upper bound includes all of them.
    priority_count constant int2 := 256;
    -- This priority and the higher ones have nothing more to deliver.
    end_priority int2 := priority_count;
    ungrouped record;
    grouped record;
    group_names text[];
    shares int8[];
    changes versioned.segment_change[];
BEGIN
    message_count := 0;
    byte_count := 0;
    WHILE message_count < max_messages AND byte_count < max_bytes LOOP
        ungrouped := versioned.select_ungrouped(
            queue.id, end_priority, min_batch_id, max_messages - message_count, max_bytes - byte_count, lease, batch_by_group,
            queue.max_in_flight_per_group
        );
        first_fetch_at := coalesce(first_fetch_at, ungrouped.first_fetch_at);
        changes := changes || ungrouped.changes;
        batch_ids := batch_ids || ungrouped.batch_ids;
        masks := masks || ungrouped.masks;
        message_count := message_count + ungrouped.message_count;
        byte_count := byte_count + ungrouped.byte_count;
        EXIT WHEN ungrouped.next_fair_group IS NULL;

        -- `eligible` is the next groups with capacity, at most one per remaining message, so that no share rounds down
        -- to 0. `counted` adds their number. Each share is an equal part of the remainder, limited by the group's capacity.
        SELECT array_agg(name), array_agg(least(capacity, (max_messages - message_count) / group_count)) INTO group_names, shares
        FROM (
            SELECT *, count(*) OVER () AS group_count FROM (
                SELECT * FROM versioned.list_fair_groups(
                    queue, ungrouped.next_priority, round_robin_state ->> ungrouped.next_priority::text,
                    ungrouped.next_fair_group, min_batch_id
                )
                WHERE coalesce(capacity > 0, true) LIMIT max_messages - message_count
            ) eligible
        ) counted;
        IF group_names IS NULL THEN
            end_priority := ungrouped.next_priority;
            CONTINUE;
        END IF;

        grouped := versioned.select_fair_shares(
            queue.id, ungrouped.next_priority, min_batch_id, group_names, shares, max_messages - message_count,
            max_bytes - byte_count, lease
        );
        round_robin_state := round_robin_state || jsonb_build_object(ungrouped.next_priority, grouped.last_group);
        changes := changes || grouped.changes;
        batch_ids := batch_ids || grouped.batch_ids;
        masks := masks || grouped.masks;
        message_count := message_count + grouped.message_count;
        byte_count := byte_count + grouped.byte_count;
        -- With no limit per group, passes continue over groups that other nodes have locked, until they reach
        -- `next_fair_group`, in which this transaction has locked a segment. With a limit, that group may be at it.
        IF grouped.message_count = 0 AND queue.max_in_flight_per_group IS NOT NULL THEN
            end_priority := ungrouped.next_priority;
        END IF;
        -- The next pass must not find these messages ready.
        IF changes IS NOT NULL THEN
            PERFORM versioned.apply_segment_changes(changes, may_have_keys => false);
            changes := NULL;
        END IF;
    END LOOP;
    IF changes IS NOT NULL THEN
        PERFORM versioned.apply_segment_changes(changes, may_have_keys => false);
    END IF;
END $$;
