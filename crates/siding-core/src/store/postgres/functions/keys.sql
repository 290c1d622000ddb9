-- Dedupe keys and unique keys.

CREATE TYPE versioned.key_request AS (queue_id int8, name text COLLATE "C", sequence int8, expires_at int8);

CREATE FUNCTION versioned.new_key_request(queue_id int8, name text, sequence int8, expires_at int8)
RETURNS versioned.key_request LANGUAGE sql IMMUTABLE
RETURN ROW(queue_id, name, sequence, expires_at)::versioned.key_request;

-- The first letter is the namespace: `u` unique, `g` dedupe within a group, `d` dedupe. Ordered groups use `o`.
CREATE FUNCTION versioned.build_key_name(queue siding.queue, message_group text, key text, is_unique bool)
RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN is_unique THEN 'u' || key
    WHEN queue.dedupe_per_group AND message_group IS NOT NULL THEN 'g' || length(message_group)::text || ' ' || message_group || key
    ELSE 'd' || key
END;

-- Inserts the requested keys that are free, and skips null elements. Returns null if it inserted all; otherwise, for
-- each request, the sequence number of the message that already has the key, or null. A duplicate takes no lock.
--
-- It loops because a conflicting key may have expired, or may be deleted between the insert and the lookup.
CREATE FUNCTION versioned.insert_free_keys(requests versioned.key_request[], now int8) RETURNS int8[] LANGUAGE plpgsql AS $$
DECLARE
    original_sequences int8[];
    expired_tids tid[];
    is_resolved bool;
    inserted_count int4;
BEGIN
    LOOP
        INSERT INTO siding.key (queue_id, name, sequence, expires_at)
        SELECT * FROM unnest(requests) request WHERE request.queue_id IS NOT NULL ON CONFLICT DO NOTHING;
        GET DIAGNOSTICS inserted_count = ROW_COUNT;
        IF inserted_count = (SELECT count(queue_id) FROM unnest(requests)) THEN
            RETURN NULL;
        END IF;
        SELECT array_agg(nullif(existing.sequence, request.sequence)),
            array_agg(existing.ctid) FILTER (WHERE existing.is_expired),
            bool_and(request.queue_id IS NULL OR coalesce(NOT existing.is_expired, false))
        INTO original_sequences, expired_tids, is_resolved
        FROM unnest(requests) request LEFT JOIN LATERAL (
            SELECT stored.ctid, stored.sequence, coalesce(stored.expires_at <= now, false) AS is_expired
            FROM siding.key stored WHERE stored.queue_id = request.queue_id AND stored.name = request.name OFFSET 0
        ) existing ON true;
        IF is_resolved THEN
            RETURN original_sequences;
        END IF;
        DELETE FROM siding.key WHERE ctid = ANY (expired_tids);
    END LOOP;
END $$;

-- Stands in `original_sequences` for a key that an open transaction has locked.
CREATE FUNCTION versioned.locked_key_marker() RETURNS int8 LANGUAGE sql IMMUTABLE RETURN 0;

-- As `insert_free_keys`. If an open transaction has locked a key, `lock_wait_policy` applies: 'wait' for it; 'fail' the
-- statement after 10 ms; or 'skip' that key, which costs a subtransaction per key. After 10 locked keys, 'skip' reports
-- the rest as locked without trying them.
CREATE FUNCTION versioned.acquire_keys(requests versioned.key_request[], lock_wait_policy text, now int8)
RETURNS int8[] LANGUAGE plpgsql AS $$
DECLARE
    session_lock_timeout constant text := current_setting('lock_timeout');
    remaining_timeouts int4 := 10;
    original_sequences int8[];
BEGIN
    PERFORM set_config(
        'lock_timeout', CASE lock_wait_policy WHEN 'fail' THEN '10ms' WHEN 'skip' THEN '2ms' ELSE session_lock_timeout END, true
    );
    IF lock_wait_policy <> 'skip' THEN
        original_sequences := versioned.insert_free_keys(requests, now);
    ELSE
        original_sequences := array_fill(NULL::int8, ARRAY[cardinality(requests)]);
        FOR request_index IN 1..cardinality(requests) LOOP
            CONTINUE WHEN requests[request_index] IS NULL;
            original_sequences[request_index] := versioned.locked_key_marker();
            CONTINUE WHEN remaining_timeouts = 0;
            BEGIN
                original_sequences[request_index] := (versioned.insert_free_keys(ARRAY[requests[request_index]], now))[1];
            EXCEPTION WHEN lock_not_available THEN
                remaining_timeouts := remaining_timeouts - 1;
            END;
        END LOOP;
    END IF;
    PERFORM set_config('lock_timeout', session_lock_timeout, true);
    RETURN original_sequences;
END $$;
