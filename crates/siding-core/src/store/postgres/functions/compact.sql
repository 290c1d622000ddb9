-- Keeping the tables small.

-- Merges count deltas, deletes some expired keys and some messages of deleted queues, and sequences large backlogs that
-- no claim has reached. Returns whether work remains. One node runs it at a time.
CREATE FUNCTION versioned.compact_tables(manual_time int8) RETURNS bool LANGUAGE plpgsql @planner_settings AS $$
DECLARE
    max_deleted_keys constant int4 := 5000;
    -- One claim sequences this many messages itself.
    max_unsequenced constant int4 := 1000;
    target_queue_id int8;
    is_deleted bool;
    delta_count int8;
    waiting_count int8;
    deleted_key_count int8;
    has_more bool := false;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtextextended('siding.compact', 0)) THEN
        RETURN false;
    END IF;
    FOR target_queue_id, is_deleted, delta_count, waiting_count IN
        SELECT delta.queue_id, (SELECT true FROM siding.queue stored WHERE stored.id = delta.queue_id) IS NULL, count(*),
            sum(delta.ready + delta.delayed)
        FROM siding.tally delta GROUP BY delta.queue_id
    LOOP
        IF is_deleted THEN
            has_more := has_more OR NOT (versioned.purge_segments(target_queue_id, versioned.max_int8(), true)).is_done;
            DELETE FROM siding.rate_window WHERE queue_id = target_queue_id;
        ELSIF NOT has_more AND waiting_count > max_unsequenced THEN
            PERFORM FROM (SELECT * FROM versioned.list_unsequenced_batches(target_queue_id) LIMIT max_unsequenced + 1) batch
            HAVING sum(batch.message_count) > max_unsequenced;
            IF FOUND AND pg_try_advisory_xact_lock(target_queue_id) THEN
                has_more := versioned.assign_group_positions(target_queue_id);
            END IF;
        END IF;
        CONTINUE WHEN delta_count = 1 AND NOT is_deleted;
        WITH merged AS (DELETE FROM siding.tally WHERE queue_id = target_queue_id RETURNING *)
        INSERT INTO siding.tally (queue_id, ready, delayed, in_flight, bytes, in_flight_bytes)
        SELECT target_queue_id, sum(ready), sum(delayed), sum(in_flight), sum(bytes), sum(in_flight_bytes) FROM merged
        HAVING sum(ready + delayed + in_flight) > 0;
    END LOOP;

    DELETE FROM siding.catalog_lease WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM siding.catalog_lease WHERE expires_at < clock_timestamp() - interval '1 minute' FOR UPDATE SKIP LOCKED
    ));
    DELETE FROM siding.key WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM siding.key WHERE expires_at <= (SELECT versioned.get_time(manual_time))
        ORDER BY expires_at LIMIT max_deleted_keys FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS deleted_key_count = ROW_COUNT;
    RETURN has_more OR deleted_key_count = max_deleted_keys;
END $$;
