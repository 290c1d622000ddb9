-- Time, durability and queue lookups.
--
-- Each query on `part` asks for an order that only one index provides, and sorting is disabled, so no statistics can
-- change its plan. That is why some equalities are written as BETWEEN. `OFFSET 0` keeps a subquery from being flattened.

-- Microseconds since the Unix epoch. Tests pass `manual_time`.
CREATE FUNCTION versioned.get_time(manual_time int8 DEFAULT NULL) RETURNS int8 LANGUAGE sql VOLATILE
RETURN coalesce(manual_time, (extract(epoch FROM clock_timestamp()) * 1000000)::int8);

CREATE FUNCTION versioned.max_int8() RETURNS int8 LANGUAGE sql IMMUTABLE RETURN 9223372036854775807;

-- An acknowledged change must be on disk, whatever the server's default.
CREATE FUNCTION versioned.force_synchronous_commit() RETURNS text LANGUAGE sql VOLATILE
RETURN CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END;

-- Postgres sends a function's result before it commits, so a result that overflowed the socket buffer of a frozen node
-- would keep its locks. A result that passes through this procedure is sent after the commit.
CREATE PROCEDURE versioned.return_after_commit(INOUT records bytea[]) LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
END $$;

CREATE FUNCTION versioned.require_queue(target_queue_id int8) RETURNS siding.queue LANGUAGE plpgsql STABLE AS $$
DECLARE
    queue siding.queue;
BEGIN
    SELECT * INTO queue FROM siding.queue stored WHERE stored.id = target_queue_id;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'SD404' USING MESSAGE = format('the queue with id %s does not exist', target_queue_id);
    END IF;
    RETURN queue;
END $$;

-- Returns an element for each of `queue_ids`, which is null if that queue does not exist.
CREATE FUNCTION versioned.get_queues(queue_ids int8[]) RETURNS siding.queue[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF queue_ids = '{}' THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT (SELECT stored FROM siding.queue stored WHERE stored.id = queue_id) FROM unnest(queue_ids) queue_id);
END $$;

CREATE FUNCTION versioned.sum_count_deltas(target_queue_id int8)
RETURNS TABLE (ready int8, delayed int8, in_flight int8, bytes int8, in_flight_bytes int8) LANGUAGE sql STABLE AS $$
    SELECT coalesce(sum(delta.ready), 0)::int8, coalesce(sum(delta.delayed), 0)::int8,
        coalesce(sum(delta.in_flight), 0)::int8, coalesce(sum(delta.bytes), 0)::int8,
        coalesce(sum(delta.in_flight_bytes), 0)::int8
    FROM siding.tally delta WHERE delta.queue_id = target_queue_id
$$;

-- What counts towards `queue.max_messages` and `queue.max_bytes`.
CREATE FUNCTION versioned.get_limit_usage(queue siding.queue)
RETURNS TABLE (message_count int8, size_bytes int8) LANGUAGE sql STABLE AS $$
    SELECT counts.ready + counts.delayed + CASE WHEN queue.limits_count_in_flight THEN counts.in_flight ELSE 0 END,
        counts.bytes - CASE WHEN queue.limits_count_in_flight THEN 0 ELSE counts.in_flight_bytes END
    FROM versioned.sum_count_deltas(queue.id) counts
$$;

-- The queues that may hold messages. It takes one index lookup per queue, however many count deltas each has.
CREATE FUNCTION versioned.list_queues_with_counts() RETURNS TABLE (id int8) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE visited (id) AS (
        (SELECT queue_id FROM siding.tally ORDER BY queue_id LIMIT 1)
        UNION ALL
        SELECT (SELECT queue_id FROM siding.tally WHERE queue_id > visited.id ORDER BY queue_id LIMIT 1)
        FROM visited WHERE visited.id IS NOT NULL
    )
    SELECT visited.id FROM visited WHERE visited.id IS NOT NULL
$$;
