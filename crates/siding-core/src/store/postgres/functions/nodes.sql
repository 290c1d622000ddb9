-- Heartbeats, and cleaning up after nodes that have stopped.

-- Expires the leases, and removes the documents, of nodes that are not registered.
CREATE FUNCTION versioned.reclaim_orphans() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    orphan_tids tid[];
    edits_json text;
BEGIN
    orphan_tids := ARRAY(
        SELECT orphan.ctid FROM versioned.list_queues_with_counts() queue, LATERAL (
            SELECT segment.ctid FROM siding.part segment
            WHERE queue_id = queue.id AND state BETWEEN siding.state_in_flight() AND siding.state_in_flight() AND due_at IS NULL
                AND (SELECT true FROM siding.node registered WHERE registered.id = segment.node_id) IS NULL
            ORDER BY state, batch_id FOR UPDATE SKIP LOCKED
        ) orphan
    );
    UPDATE siding.part SET due_at = 0 WHERE ctid = ANY (orphan_tids);

    SELECT json_agg(json_build_object('key', key, 'expected_version', version)) INTO edits_json FROM siding.document
    WHERE owner_node_id IS NOT NULL AND (SELECT true FROM siding.node registered WHERE registered.id = owner_node_id) IS NULL;
    IF edits_json IS NULL THEN
        RETURN;
    END IF;
    BEGIN
        PERFORM versioned.edit_catalog(edits_json);
    EXCEPTION WHEN SQLSTATE 'SD409' THEN
        -- Another node removed some of them first. A later call removes any that remain.
    END;
END $$;

-- Registers a node, and deregisters those with no heartbeat for `timeout`. The `in_doubt_*` arrays identify claims whose
-- results were lost with a connection, so that no consumer has their messages.
CREATE FUNCTION versioned.record_heartbeat(
    calling_node_id int8, timeout interval, force_reclaim bool, in_doubt_queue_ids int8[], in_doubt_tokens int8[],
    OUT now int8, OUT peer_count int8, OUT has_reclaimed bool, OUT is_vacuum_blocked bool
) LANGUAGE plpgsql @planner_settings AS $$
DECLARE
    heartbeat_at constant timestamptz := clock_timestamp();
    -- Since when some node's heartbeats have been arriving. A database outage may explain any missed before then.
    cluster_healthy_since constant timestamptz := greatest(
        pg_postmaster_start_time(),
        coalesce(
            (SELECT min(healthy_since) FROM siding.node WHERE last_heartbeat_at BETWEEN heartbeat_at - timeout * 3 / 8 AND heartbeat_at),
            heartbeat_at
        )
    );
    in_doubt_tids tid[];
BEGIN
    INSERT INTO siding.node (id, last_heartbeat_at, healthy_since, function_version)
    VALUES (calling_node_id, heartbeat_at, cluster_healthy_since, '@function_version')
    ON CONFLICT (id) DO UPDATE SET last_heartbeat_at = heartbeat_at, healthy_since = cluster_healthy_since;
    -- A heartbeat in the future means that the clock was set back. A live node overwrites it within `timeout`.
    DELETE FROM siding.node WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM siding.node
        WHERE cluster_healthy_since <= heartbeat_at - timeout
            AND last_heartbeat_at NOT BETWEEN heartbeat_at - timeout AND heartbeat_at + timeout
        FOR UPDATE SKIP LOCKED
    ));
    has_reclaimed := FOUND OR force_reclaim OR cardinality(in_doubt_tokens) > 0;
    IF has_reclaimed THEN
        in_doubt_tids := ARRAY(
            SELECT segment.ctid FROM unnest(in_doubt_queue_ids, in_doubt_tokens) claim (queue_id, lease_token), LATERAL (
                SELECT stored.ctid FROM siding.part stored
                WHERE stored.queue_id = claim.queue_id AND stored.lease_token = claim.lease_token
                    AND stored.state BETWEEN siding.state_in_flight() AND siding.state_in_flight()
                ORDER BY stored.state, stored.batch_id FOR UPDATE SKIP LOCKED
            ) segment
        );
        -- The expiry of a relay lease counts no failure.
        UPDATE siding.part SET due_at = 0, lease_kind = siding.lease_kind_relay() WHERE ctid = ANY (in_doubt_tids);
        PERFORM versioned.reclaim_orphans();
    END IF;
    SELECT versioned.get_time(), count(*) - 1 INTO now, peer_count FROM siding.node;
    -- Any role may read these columns of any session. The age is in transactions.
    is_vacuum_blocked := coalesce(greatest(
        (
            SELECT max(greatest(age(backend_xmin), age(backend_xid))) FROM pg_stat_activity
            WHERE datname = current_database() OR datname IS NULL
        ),
        (SELECT max(age(xmin)) FROM pg_replication_slots),
        (SELECT max(age(transaction)) FROM pg_prepared_xacts)
    ) > 10000, false);
END $$;

CREATE FUNCTION versioned.deregister_node(calling_node_id int8) RETURNS void LANGUAGE plpgsql @planner_settings AS $$
BEGIN
    DELETE FROM siding.catalog_lease WHERE node_id = calling_node_id;
    DELETE FROM siding.node WHERE id = calling_node_id;
    PERFORM versioned.reclaim_orphans();
END $$;

-- Drops the function versions that neither a node nor the entry points have used for a minute, if this role owns them.
-- The delay protects calls that are still running, and a node between its schema check and its first heartbeat.
CREATE FUNCTION versioned.drop_unused_function_versions() RETURNS void LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
DECLARE
    schema_oid constant oid := '"@schema"'::regnamespace;
    used_versions text[];
    unused_version text;
BEGIN
    -- A migration holds this lock.
    IF NOT pg_try_advisory_xact_lock(hashtextextended('install @schema', 0)) THEN
        RETURN;
    END IF;
    used_versions := ARRAY(
        SELECT function_version FROM siding.node
        UNION SELECT entry_point_version FROM siding.siding_format
        UNION SELECT '@function_version'
    );
    UPDATE siding.function_version SET unused_since = NULL WHERE unused_since IS NOT NULL AND version = ANY (used_versions);
    UPDATE siding.function_version SET unused_since = clock_timestamp() WHERE unused_since IS NULL AND version <> ALL (used_versions);
    IF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = 'siding.siding_format'::regclass), 'USAGE') THEN
        RETURN;
    END IF;
    FOR unused_version IN
        DELETE FROM siding.function_version WHERE unused_since < clock_timestamp() - interval '1 minute' RETURNING version
    LOOP
        EXECUTE (
            SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc
            WHERE pronamespace = schema_oid AND starts_with(proname, unused_version || '_')
        );
        EXECUTE (
            SELECT 'DROP TYPE ' || string_agg(oid::regtype::text, ', ') FROM pg_type
            WHERE typnamespace = schema_oid AND typtype = 'c' AND starts_with(typname, unused_version || '_')
        );
    END LOOP;
END $$;
