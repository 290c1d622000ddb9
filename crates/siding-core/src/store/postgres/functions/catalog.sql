-- The catalog of documents, its change feed, and the nodes' leases on their caches of it.

-- `CatalogEdit` in catalog.rs is its JSON form.
CREATE TYPE versioned.catalog_edit AS (
    key text,
    -- Null for any version, or 0 for no document.
    expected_version int8,
    -- Null removes the document.
    value text,
    owner_node_id int8,
    -- For a queue's document, its row of the table `queue`.
    queue_row json
);

-- A removed document's row stays for this many revisions. A reader that is further behind gets the whole catalog.
CREATE FUNCTION versioned.tombstone_revision_count() RETURNS int8 LANGUAGE sql IMMUTABLE RETURN 10000;

-- Segments have a different layout in an ordered queue, so the setting can change only while there are none, not even
-- uncommitted ones. Every node's commit shares the first lock, and every user's transaction that has pushed to this
-- queue shares the second.
CREATE FUNCTION versioned.check_ordered_can_change(target_queue_id int8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('siding.order'), 0);
    IF pg_try_advisory_xact_lock(hashtext('siding.order'), hashint8(target_queue_id)) THEN
        PERFORM FROM siding.part WHERE queue_id = target_queue_id ORDER BY state, batch_id LIMIT 1;
        IF NOT FOUND THEN
            RETURN;
        END IF;
    END IF;
    RAISE SQLSTATE 'SD422' USING MESSAGE =
        '`ordered` can only be changed while the queue is empty and no open transaction has pushed to it';
END $$;

-- It names its columns, so that a column that a later migration adds gets its default, and keeps its value.
CREATE FUNCTION versioned.upsert_queue(new_queue siding.queue) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM versioned.check_ordered_can_change(id) FROM siding.queue WHERE id = new_queue.id AND ordered <> new_queue.ordered;
    INSERT INTO siding.queue (
        id, app, name, paused, ordered, delay, retention, expire_in_flight, dedupe_window, dedupe_per_group,
        max_message_bytes, max_messages, max_bytes, limits_count_in_flight, drops_oldest, quota, quota_bytes,
        max_in_flight, max_in_flight_per_group, rate, rate_period
    )
    SELECT id, app, name, paused, ordered, delay, retention, expire_in_flight, dedupe_window, dedupe_per_group,
        max_message_bytes, max_messages, max_bytes, limits_count_in_flight, drops_oldest, quota, quota_bytes,
        max_in_flight, max_in_flight_per_group, rate, rate_period
    FROM (SELECT new_queue.*) new_row
    ON CONFLICT (id) DO UPDATE SET
        paused = excluded.paused,
        ordered = excluded.ordered,
        delay = excluded.delay,
        retention = excluded.retention,
        expire_in_flight = excluded.expire_in_flight,
        dedupe_window = excluded.dedupe_window,
        dedupe_per_group = excluded.dedupe_per_group,
        max_message_bytes = excluded.max_message_bytes,
        max_messages = excluded.max_messages,
        max_bytes = excluded.max_bytes,
        limits_count_in_flight = excluded.limits_count_in_flight,
        drops_oldest = excluded.drops_oldest,
        quota = excluded.quota,
        quota_bytes = excluded.quota_bytes,
        max_in_flight = excluded.max_in_flight,
        max_in_flight_per_group = excluded.max_in_flight_per_group,
        rate = excluded.rate,
        rate_period = excluded.rate_period;
END $$;

-- Applies all of the edits and returns the new revision, or raises SD409 if any `expected_version` does not match.
CREATE FUNCTION versioned.edit_catalog(edits_json text) RETURNS int8 LANGUAGE plpgsql @planner_settings AS $$
DECLARE
    edits constant versioned.catalog_edit[] :=
        ARRAY(SELECT decoded FROM json_populate_recordset(NULL::versioned.catalog_edit, edits_json::json) decoded);
    edit versioned.catalog_edit;
    edit_digest bytea;
    new_revision int8;
    old_queue_id int8;
    new_queue siding.queue;
BEGIN
    PERFORM versioned.force_synchronous_commit();
    -- This row lock serializes edits, so a reader at any revision has seen every earlier one.
    UPDATE siding.catalog SET revision = revision + 1 RETURNING revision INTO new_revision;
    PERFORM FROM unnest(edits) checked WHERE checked.expected_version <> coalesce((
        SELECT stored.version FROM siding.document stored
        WHERE stored.key_digest = sha256(convert_to(checked.key, 'UTF8')) AND stored.value IS NOT NULL
    ), 0);
    IF FOUND THEN
        RAISE SQLSTATE 'SD409' USING MESSAGE = 'catalog version conflict: a document was modified concurrently';
    END IF;

    FOREACH edit IN ARRAY edits LOOP
        edit_digest := sha256(convert_to(edit.key, 'UTF8'));
        new_queue := json_populate_record(NULL::siding.queue, edit.queue_row);
        SELECT queue_id INTO old_queue_id FROM siding.document WHERE key_digest = edit_digest;
        IF old_queue_id IS DISTINCT FROM new_queue.id THEN
            DELETE FROM siding.queue WHERE id = old_queue_id;
        END IF;
        IF new_queue.id IS NOT NULL THEN
            PERFORM versioned.upsert_queue(new_queue);
        END IF;
        INSERT INTO siding.document AS stored (key_digest, key, version, value, owner_node_id, queue_id)
        VALUES (edit_digest, edit.key, new_revision, edit.value, edit.owner_node_id, new_queue.id)
        ON CONFLICT (key_digest) DO UPDATE SET
            version = new_revision,
            value = edit.value,
            queue_id = new_queue.id,
            -- Only the edit that creates a document sets its owner.
            owner_node_id = CASE
                WHEN edit.value IS NULL THEN NULL
                WHEN stored.value IS NULL THEN edit.owner_node_id
                ELSE stored.owner_node_id
            END;
    END LOOP;
    DELETE FROM siding.document WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM siding.document WHERE value IS NULL AND version <= new_revision - versioned.tombstone_revision_count()
        ORDER BY version LIMIT 100
    ));
    RETURN new_revision;
END $$;

-- Returns at least one row, so that the reader always learns the revision.
CREATE FUNCTION versioned.list_catalog_changes(since_revision int8)
RETURNS TABLE (revision int8, is_complete bool, key text, version int8, value text, has_owner bool)
LANGUAGE plpgsql STABLE @planner_settings AS $$
BEGIN
    RETURN QUERY
    SELECT catalog.revision, feed.is_complete, changed.key, changed.version, changed.value, changed.owner_node_id IS NOT NULL
    FROM siding.catalog catalog
    CROSS JOIN LATERAL (
        SELECT since_revision = 0 OR since_revision < catalog.revision - versioned.tombstone_revision_count() AS is_complete
    ) feed
    LEFT JOIN siding.document changed
        ON changed.version > CASE WHEN feed.is_complete THEN 0 ELSE since_revision END
        AND (changed.value IS NOT NULL OR NOT feed.is_complete);
END $$;

-- Extends a node's catalog lease, and returns the revision that its cache needs in order to use the lease.
--
-- The revision is read after the commit. So for any edit, either this call returns its revision, or the edit's node
-- sees this lease and waits for it.
CREATE PROCEDURE versioned.renew_catalog_lease(
    renewing_node_id int8, cached_revision int8, lease_duration interval, INOUT required_revision int8 DEFAULT NULL
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM versioned.force_synchronous_commit();
    INSERT INTO siding.catalog_lease (node_id, applied_revision, expires_at)
    VALUES (renewing_node_id, cached_revision, clock_timestamp() + lease_duration)
    ON CONFLICT (node_id) DO UPDATE SET applied_revision = excluded.applied_revision, expires_at = excluded.expires_at;
    COMMIT;
    SELECT revision INTO required_revision FROM siding.catalog;
END $$;

-- The highest revision that every other node has applied, or must apply before it next uses its cache.
CREATE FUNCTION versioned.get_propagated_revision(calling_node_id int8) RETURNS int8 LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(
        (SELECT revision FROM siding.catalog),
        (SELECT min(applied_revision) FROM siding.catalog_lease WHERE node_id <> calling_node_id AND expires_at > clock_timestamp())
    );
END $$;
