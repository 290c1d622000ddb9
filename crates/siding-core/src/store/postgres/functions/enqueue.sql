-- Inserting messages. Every push, from a node or from a user's transaction, goes through `enqueue`.

-- Messages with equal attributes, for one queue. `PushBatch` in pushes.rs is its JSON form.
CREATE TYPE versioned.push_batch AS (
    -- An index into the call's queues.
    queue_index int4,
    -- Its range in the call's per-message arrays.
    first_index int4,
    last_index int4,
    size_bytes int8,
    priority int2,
    delay int8,
    deliver_at int8,
    expire_after int8,
    expire_at int8,
    message_group text,
    -- For an ordered queue, each message's own group in place of `message_group`.
    ordered_groups text[],
    keys text[],
    keys_are_unique bool,
    delivery_count int8,
    failure_count int8,
    last_error text,
    -- For forced messages: the settlement that each depends on, or 0 for none. They bypass limits, and are stored even
    -- if their keys are in use.
    settlement_numbers int4[]
);

CREATE FUNCTION versioned.decode_batches(batches_json text) RETURNS versioned.push_batch[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT batch FROM json_populate_recordset(NULL::versioned.push_batch, batches_json::json) batch);
END $$;

-- Identifies the queue and group of the message at `batch_offset`.
CREATE FUNCTION versioned.build_group_label(batch versioned.push_batch, batch_offset int4) RETURNS text LANGUAGE sql STABLE
RETURN concat(batch.queue_index, ' ', coalesce(batch.ordered_groups[batch_offset + 1], batch.message_group));

CREATE FUNCTION versioned.can_refuse_push(queue siding.queue) RETURNS bool LANGUAGE sql IMMUTABLE
RETURN queue.quota_bytes IS NOT NULL OR NOT queue.drops_oldest AND coalesce(queue.max_messages, queue.max_bytes) IS NOT NULL;

-- Returns the reason, if any, why each message must not be stored, and clears those messages' bits in `masks`.
-- `original_sequences` is the result of `acquire_keys` for `key_requests`.
--
-- It goes message by message, because each accepted message reduces the capacity for the next. A refused message gives
-- up the key that it acquired. The next accepted message with that key in the call is its successor: it takes the key,
-- and is the original of any later duplicate.
CREATE FUNCTION versioned.check_push_limits(
    queues siding.queue[], batches versioned.push_batch[], message_sizes int4[], applied_settlements bool[],
    key_requests versioned.key_request[], INOUT original_sequences int8[], INOUT masks int8[], OUT refusals text[]
) LANGUAGE plpgsql AS $$
DECLARE
    batch versioned.push_batch;
    batch_index int4 := 0;
    batch_offset int4;
    -- These are indexed by queue. Queues that share a quota use the first one's element of `quota_usage`.
    remaining_messages int8[];
    remaining_bytes int8[];
    quota_ids int8[];
    quota_limits int8[];
    quota_usage int8[];
    quota_index int4;
    refusal text;
    -- The ordered groups in which a push must be retried. Later pushes to them are retried too, to keep the order.
    blocked_groups text[];
    -- These have an element for each key that a refused message has given up.
    released_keys versioned.key_request[];
    released_sequences int8[];
    successor_sequences int8[];
    released_index int4;
    successor_keys versioned.key_request[];
BEGIN
    SELECT array_agg(queue.max_messages - usage.message_count), array_agg(queue.max_bytes - usage.size_bytes),
        array_agg(queue.quota), array_agg(queue.quota_bytes),
        array_agg((
            SELECT sum(counts.bytes) FROM siding.queue member, versioned.sum_count_deltas(member.id) counts
            WHERE queue.quota_bytes IS NOT NULL AND member.quota = queue.quota
        ))
    INTO remaining_messages, remaining_bytes, quota_ids, quota_limits, quota_usage
    FROM unnest(queues) queue LEFT JOIN LATERAL (
        SELECT * FROM versioned.get_limit_usage(queue) WHERE versioned.can_refuse_push(queue) AND NOT queue.drops_oldest OFFSET 0
    ) usage ON true;

    refusals := array_fill(NULL::text, ARRAY[cardinality(message_sizes)]);
    FOREACH batch IN ARRAY batches LOOP
        batch_index := batch_index + 1;
        quota_index := array_position(quota_ids, quota_ids[batch.queue_index]);
        FOR message_index IN batch.first_index..batch.last_index LOOP
            batch_offset := message_index - batch.first_index;
            released_index := array_position(released_sequences, original_sequences[message_index]);
            IF released_index IS NOT NULL THEN
                original_sequences[message_index] := successor_sequences[released_index];
            END IF;
            refusal := CASE
                WHEN original_sequences[message_index] = versioned.locked_key_marker() THEN 'key_locked'
                WHEN batch.settlement_numbers IS NOT NULL THEN
                    CASE WHEN NOT applied_settlements[batch.settlement_numbers[batch_offset + 1]] THEN 'settlement_failed' END
                WHEN original_sequences[message_index] IS NOT NULL THEN 'duplicate'
                WHEN blocked_groups IS NOT NULL AND versioned.build_group_label(batch, batch_offset) = ANY (blocked_groups)
                    THEN 'key_locked'
                WHEN remaining_messages[batch.queue_index] < 1 THEN 'messages'
                WHEN remaining_bytes[batch.queue_index] < message_sizes[message_index] THEN 'bytes'
                WHEN quota_usage[quota_index] + message_sizes[message_index] > quota_limits[batch.queue_index] THEN 'quota'
            END;
            IF refusal IS NOT NULL THEN
                refusals[message_index] := refusal;
                masks[batch_index] := masks[batch_index] # (1::int8 << batch_offset);
                IF original_sequences[message_index] = versioned.locked_key_marker() AND (queues[batch.queue_index]).ordered THEN
                    blocked_groups := blocked_groups || versioned.build_group_label(batch, batch_offset);
                END IF;
                CONTINUE WHEN key_requests[message_index] IS NULL OR original_sequences[message_index] IS NOT NULL
                    OR released_index IS NOT NULL;
                released_keys := released_keys || key_requests[message_index];
                released_sequences := released_sequences || (key_requests[message_index]).sequence;
                -- A message that will be retried keeps its precedence, so its duplicates are retried too.
                successor_sequences := successor_sequences || CASE WHEN refusal = 'key_locked' THEN versioned.locked_key_marker() END;
                CONTINUE;
            END IF;
            IF released_index IS NOT NULL AND original_sequences[message_index] IS NULL THEN
                successor_sequences[released_index] := (key_requests[message_index]).sequence;
                successor_keys := successor_keys || key_requests[message_index];
            END IF;
            IF batch.settlement_numbers IS NULL THEN
                remaining_messages[batch.queue_index] := remaining_messages[batch.queue_index] - 1;
                remaining_bytes[batch.queue_index] := remaining_bytes[batch.queue_index] - message_sizes[message_index];
                quota_usage[quota_index] := quota_usage[quota_index] + message_sizes[message_index];
            END IF;
        END LOOP;
    END LOOP;

    IF released_keys IS NOT NULL THEN
        DELETE FROM siding.key WHERE ctid = ANY (ARRAY(
            SELECT (SELECT stored.ctid FROM siding.key stored WHERE stored.queue_id = released.queue_id AND stored.name = released.name)
            FROM unnest(released_keys) released
        ));
        INSERT INTO siding.key (queue_id, name, sequence, expires_at) SELECT * FROM unnest(successor_keys);
    END IF;
END $$;

-- Inserts a segment for each batch. Returns each batch's first sequence number, or null if its queue does not exist. If
-- any message was not stored, it also returns, per message, the reason and the sequence number of a duplicate's original.
CREATE FUNCTION versioned.enqueue(
    queues siding.queue[], batches versioned.push_batch[], message_sizes int4[], content_offsets int4[], contents bytea,
    applied_settlements bool[], lock_wait_policy text, now int8,
    OUT sequences int8[], OUT refusals text[], OUT original_sequences int8[]
) LANGUAGE plpgsql AS $$
DECLARE
    masks int8[];
    has_keys bool;
    may_refuse bool;
    has_stale_layout bool;
    key_requests versioned.key_request[];
BEGIN
    IF versioned.is_batch_id_stale() THEN
        PERFORM versioned.advance_batch_id();
    END IF;
    SELECT array_agg(CASE WHEN (queues[queue_index]).id IS NOT NULL THEN nextval('siding.batch_id_seq') << 6 END),
        array_agg(~(-1::int8 << (last_index - first_index + 1))),
        bool_or(keys IS NOT NULL),
        bool_or(settlement_numbers IS NOT NULL) OR (SELECT bool_or(versioned.can_refuse_push(queue)) FROM unnest(queues) queue),
        bool_or(
            (last_index > first_index OR ordered_groups IS NOT NULL) AND (queues[queue_index]).ordered <> (ordered_groups IS NOT NULL)
        )
    INTO sequences, masks, has_keys, may_refuse, has_stale_layout FROM unnest(batches);
    IF has_stale_layout THEN
        RAISE SQLSTATE 'SD409' USING MESSAGE = 'the batches were built for a different value of the queue setting `ordered`';
    END IF;

    IF has_keys THEN
        key_requests := ARRAY(
            SELECT CASE WHEN queue.id IS NOT NULL AND message.key IS NOT NULL AND (batch.keys_are_unique OR queue.dedupe_window > 0)
                THEN versioned.new_key_request(
                    queue_id => queue.id,
                    name => versioned.build_key_name(
                        queue, coalesce(message.ordered_group, batch.message_group), message.key, batch.keys_are_unique
                    ),
                    sequence => sequences[batch.ordinality] + message.batch_offset,
                    expires_at => CASE WHEN NOT batch.keys_are_unique THEN now + queue.dedupe_window END
                )
            END
            FROM unnest(batches) WITH ORDINALITY batch, unnest(ARRAY[queues[batch.queue_index]]) queue,
                ROWS FROM (
                    generate_series(0, batch.last_index - batch.first_index), unnest(batch.keys), unnest(batch.ordered_groups)
                ) message (batch_offset, key, ordered_group)
        );
        original_sequences := versioned.acquire_keys(key_requests, lock_wait_policy, now);
    END IF;
    IF may_refuse OR original_sequences IS NOT NULL THEN
        SELECT * INTO original_sequences, masks, refusals FROM versioned.check_push_limits(
            queues, batches, message_sizes, applied_settlements, key_requests, original_sequences, masks
        );
    END IF;

    INSERT INTO siding.part (
        batch_id, mask, queue_id, size_bytes, enqueued_at, ready_at, due_at, expires_at, delivery_count, failure_count,
        last_error, state, priority, is_group_head, fair_group, unique_keys, ordered_groups, message_sizes,
        content_offsets, contents_start, contents
    )
    SELECT batch.sequence >> 6 AS batch_id,
        batch.mask,
        batch.queue_id,
        CASE
            WHEN refusals IS NULL THEN batch.size_bytes
            ELSE versioned.sum_message_sizes(message_sizes[first_index:last_index], batch.mask)
        END AS size_bytes,
        now AS enqueued_at,
        batch.ready_at,
        nullif(batch.ready_at, now) AS due_at,
        coalesce(batch.expire_at, now + batch.expire_after) AS expires_at,
        coalesce(batch.delivery_count, 0),
        coalesce(batch.failure_count, 0),
        batch.last_error,
        CASE WHEN batch.ready_at > now THEN siding.state_delayed() ELSE siding.state_ready() END AS state,
        coalesce(batch.priority, 0),
        NOT batch.is_ordered AS is_group_head,
        CASE WHEN batch.is_ordered THEN '' ELSE coalesce(batch.message_group, '') END AS fair_group,
        CASE WHEN batch.keys_are_unique THEN batch.keys END AS unique_keys,
        CASE WHEN batch.is_ordered THEN array_replace(coalesce(batch.ordered_groups, ARRAY[batch.message_group]), NULL, '') END,
        message_sizes[first_index:last_index],
        content_offsets[first_index:last_index + 1],
        content_offsets[first_index] AS contents_start,
        substr(contents, content_offsets[first_index] + 1, content_offsets[last_index + 1] - content_offsets[first_index])
    FROM (
        SELECT pushed.*, sequences[pushed.ordinality] AS sequence, masks[pushed.ordinality] AS mask,
            (queues[pushed.queue_index]).id AS queue_id, (queues[pushed.queue_index]).ordered AS is_ordered,
            greatest(now, coalesce(pushed.deliver_at, now + coalesce(pushed.delay, (queues[pushed.queue_index]).delay))) AS ready_at
        FROM unnest(batches) WITH ORDINALITY pushed OFFSET 0
    ) batch
    WHERE batch.sequence IS NOT NULL AND batch.mask <> 0;
END $$;

-- Pushes to one queue inside the caller's transaction. It takes no lock that an unrelated push or claim could wait for.
CREATE FUNCTION versioned.enqueue_in_transaction(
    queue_ids int8[], batches versioned.push_batch[], message_sizes int4[], content_offsets int4[], contents bytea,
    manual_time int8, OUT sequences int8[], OUT refusals text[], OUT original_sequences int8[], OUT now int8
) LANGUAGE plpgsql @planner_settings AS $$
BEGIN
    -- See `check_ordered_can_change`.
    PERFORM pg_advisory_xact_lock_shared(hashtext('siding.order'), hashint8(queue_ids[1]));
    now := versioned.get_time(manual_time);
    SELECT * INTO sequences, refusals, original_sequences FROM versioned.enqueue(
        versioned.get_queues(queue_ids), batches, message_sizes, content_offsets, contents,
        applied_settlements => NULL, lock_wait_policy => 'wait', now => now
    );
    -- A transaction that notifies takes a server-wide lock to commit, so only one per queue notifies at a time. Polling
    -- finds the others' messages.
    IF pg_try_advisory_xact_lock(~queue_ids[1]) THEN
        PERFORM pg_notify('siding.wake', queue_ids[1]::text);
    END IF;
END $$;
