-- Format 2: standard names, functions that are installed per version, and catalog leases.
--
-- Nodes of Siding 0.1.0 cannot run on it, so it waits until each has stopped or timed out. One that resumes later calls
-- functions that no longer exist, and changes nothing.

DO $exclude_old_nodes$
DECLARE
    heartbeat_timeout constant interval := '8 seconds';
    last_heartbeat_at constant timestamptz :=
        (SELECT max(seen_at) FROM siding.node WHERE seen_at < clock_timestamp() + heartbeat_timeout);
    -- A node that was killed a moment ago looks alive until its heartbeat times out.
    timeout_at constant timestamptz := last_heartbeat_at + heartbeat_timeout;
    is_locked bool := false;
    live_node_count int8;
BEGIN
    LOOP
        SELECT count(*) INTO live_node_count FROM siding.node
        WHERE seen_at > coalesce(last_heartbeat_at, '-infinity') AND seen_at < clock_timestamp() + heartbeat_timeout;
        IF live_node_count > 0 THEN
            RAISE SQLSTATE 'SD423' USING MESSAGE =
                'the schema @schema has format version 1 and is in use by a running node of Siding 0.1.0, which cannot '
                'run on format version 2; stop every 0.1.0 server and library process, and try again';
        END IF;
        EXIT WHEN is_locked;
        IF clock_timestamp() < timeout_at THEN
            PERFORM pg_sleep(0.1);
        ELSE
            -- Every push locks `queue` first. Waiting only for that lock, while holding no other that a push needs,
            -- cannot deadlock with a user's transaction. The next iteration finds a node that started meanwhile.
            LOCK TABLE siding.queue;
            LOCK TABLE siding.part, siding.key, siding.tally, siding.pace, siding.node, siding.document, siding.catalog,
                siding.siding_format NOWAIT;
            is_locked := true;
        END IF;
    END LOOP;
END $exclude_old_nodes$;

-- A new database has none of these objects.
SET LOCAL client_min_messages = warning;
DROP TRIGGER IF EXISTS tally_insert ON siding.part;
DROP TRIGGER IF EXISTS tally_update ON siding.part;
DROP TRIGGER IF EXISTS tally_delete ON siding.part;
DROP ROUTINE IF EXISTS
    siding.admit, siding.allow_switch_of_order, siding.apply, siding.arrivals, siding.browse, siding.bundles,
    siding.can_refuse, siding.catalog_changes, siding.claim, siding.clock, siding.commit, siding.counts, siding.cut,
    siding.edit_catalog, siding.enqueue, siding.enqueue_in_transaction, siding.expiring, siding.group_at,
    siding.has_gap, siding.heartbeat, siding.insist_on_sync, siding.key_name, siding.last_of, siding.leave,
    siding.limited, siding.list_overdue, siding.lowest, siding.must_exist, siding.named, siding.narrow, siding.next_due,
    siding.next_lanes, siding.once_committed, siding.overdue, siding.poll, siding.purge, siding.queues, siding.read,
    siding.reclaim, siding.removal, siding.screen, siding.settle_all, siding.take, siding.take_free_keys,
    siding.take_keys, siding.tally_delete, siding.tally_insert, siding.tally_update, siding.tidy, siding.totals,
    siding.untangle, siding.weigh;
DROP VIEW IF EXISTS siding.tallied;
DROP TYPE IF EXISTS siding.catalog_edit, siding.edit, siding.settle;

-- A user's call of format 1's `push` that is waiting for the lock above resumes after this migration, in its old body,
-- and calls this function by name. It forwards the message to the new `push`, so the user's transaction succeeds.
DO $forward_waiting_pushes$
BEGIN
    IF to_regtype('siding.bundle') IS NULL THEN
        RETURN;
    END IF;
    CREATE FUNCTION siding.enqueue_in_transaction(
        queue_ids int8[], batches siding.bundle[], message_sizes int4[], content_offsets int4[], contents bytea,
        manual_time int8, OUT sequences int8[], OUT refusals text[], OUT firsts int8[]
    ) LANGUAGE plpgsql AS $$
    DECLARE
        batch constant siding.bundle := batches[1];
        microsecond constant interval := '1 microsecond';
        metadata_length constant int4 := ('x' || encode(substr(contents, 1, 4), 'hex'))::bit(32)::int4;
        metadata constant jsonb := nullif(convert_from(substr(contents, 9, metadata_length), 'UTF8'), '');
        message_id uuid;
    BEGIN
        SELECT siding.push(
            queue => convert_from(stored.name, 'UTF8'),
            app => convert_from(stored.app, 'UTF8'),
            body => substr(contents, 9 + metadata_length),
            headers => metadata -> 'headers',
            priority => batch.priority,
            delay => batch.delay * microsecond,
            deliver_at => timestamptz 'epoch' + batch.deliver_at * microsecond,
            expire_after => batch.expire_after * microsecond,
            group_key => batch.grp,
            dedupe_key => metadata #>> '{key,dedupe}',
            unique_key => metadata #>> '{key,unique}'
        ) INTO message_id FROM siding.queue stored WHERE stored.id = queue_ids[1];
        sequences := ARRAY[('x' || right(replace(message_id::text, '-', ''), 16))::bit(64)::int8];
    END $$;
END $forward_waiting_pushes$;

-- Users' GRANTs name the tables `queue`, `key`, `tally` and `part`, so those keep their names. Times of type int8 are
-- microseconds since the Unix epoch.

ALTER TABLE siding.siding_format
    ADD min_reader_version int4 NOT NULL DEFAULT 1,
    ADD entry_point_version text;
COMMENT ON COLUMN siding.siding_format.min_reader_version IS 'The lowest format version of a node that can use this schema';
COMMENT ON COLUMN siding.siding_format.entry_point_version IS 'The function version that `push` calls';

CREATE TABLE siding.function_version (version text PRIMARY KEY, unused_since timestamptz);
COMMENT ON TABLE siding.function_version IS 'The installed function versions. Each is the name prefix of its functions and types.';

-- The next heartbeat reclaims the leases and documents of these nodes.
DELETE FROM siding.node;
ALTER TABLE siding.node RENAME seen_at TO last_heartbeat_at;
ALTER TABLE siding.node RENAME steady_since TO healthy_since;
ALTER TABLE siding.node ADD function_version text NOT NULL;

CREATE TABLE siding.catalog_lease (
    node_id int8 PRIMARY KEY,
    applied_revision int8 NOT NULL,
    expires_at timestamptz NOT NULL
);
COMMENT ON TABLE siding.catalog_lease IS 'Until `expires_at`, the node may use its catalog cache, which has at least `applied_revision`';

ALTER TABLE siding.catalog RENAME only_row TO is_singleton;
ALTER TABLE siding.document RENAME owner TO owner_node_id;
ALTER TABLE siding.document RENAME queue TO queue_id;
COMMENT ON TABLE siding.document IS 'The catalog. A removed document stays for a while with a null value, so that other nodes see the removal.';
COMMENT ON TABLE siding.queue IS 'The settings that claims and limits need, copied from each queue''s document';

ALTER SEQUENCE siding.run_number RENAME TO batch_id_seq;
ALTER TABLE siding.part RENAME run TO batch_id;
ALTER TABLE siding.part RENAME queue TO queue_id;
ALTER TABLE siding.part RENAME bytes TO size_bytes;
ALTER TABLE siding.part RENAME token TO lease_token;
ALTER TABLE siding.part RENAME node TO node_id;
ALTER TABLE siding.part RENAME place TO group_position;
ALTER TABLE siding.part RENAME deliveries TO delivery_count;
ALTER TABLE siding.part RENAME failures TO failure_count;
ALTER TABLE siding.part RENAME lease TO lease_kind;
ALTER TABLE siding.part RENAME head TO is_group_head;
ALTER TABLE siding.part RENAME lane TO fair_group;
ALTER TABLE siding.part RENAME doomed TO pending_dead_letter_reason;
ALTER TABLE siding.part RENAME groups TO ordered_groups;
ALTER TABLE siding.part RENAME sizes TO message_sizes;
ALTER TABLE siding.part RENAME starts TO content_offsets;
ALTER TABLE siding.part RENAME skipped TO contents_start;
COMMENT ON TABLE siding.part IS
    'Segments. A batch is up to 63 messages with equal attributes that were pushed together; a message''s sequence '
    'number is 64 * batch_id + its offset. A segment is the messages of one batch that are in the same state, so a '
    'batch is pushed, leased and deleted as one row, and is split only when the states of its messages diverge. The '
    'arrays are indexed by offset + 1, and only the elements that `mask` selects need be present.';
COMMENT ON COLUMN siding.part.mask IS 'A bit for the offset of each message in the segment';
COMMENT ON COLUMN siding.part.due_at IS 'The end of a delay or of a timed lease; 0 once the node of any other lease has died';
COMMENT ON COLUMN siding.part.group_position IS
    'In an ordered queue: null until a claim assigns it, so that a late commit joins the end of its group; 0 for '
    'messages whose groups were empty; otherwise increasing, and the segment has one message';
COMMENT ON COLUMN siding.part.is_group_head IS 'False while the segment waits behind another message of its ordered group';
COMMENT ON COLUMN siding.part.fair_group IS 'The group for round-robin delivery; empty for no group, and in an ordered queue';
COMMENT ON COLUMN siding.part.content_offsets IS 'Where each message starts, and the last one ends, in the bytes of its push';
COMMENT ON COLUMN siding.part.contents_start IS 'The offset of `contents` in the bytes of its push';
COMMENT ON COLUMN siding.part.contents IS 'For each message: the lengths of its metadata and body as int4, its JSON metadata, and its body';

ALTER INDEX siding.part_in_line RENAME TO part_by_delivery_order;
ALTER INDEX siding.part_arriving RENAME TO part_unsequenced;
ALTER INDEX siding.part_by_place RENAME TO part_by_group_position;
ALTER INDEX siding.part_in_flight_by_lane RENAME TO part_in_flight_by_fair_group;
COMMENT ON INDEX siding.part_by_state IS 'Its predicate keeps it from queries that name only a batch, which would read all of it';

ALTER TABLE siding.tally RENAME queue TO queue_id;
COMMENT ON TABLE siding.tally IS 'Count deltas of each queue. Writers only insert, so they never wait for each other; maintenance merges the rows.';

ALTER TABLE siding.key RENAME queue TO queue_id;
ALTER TABLE siding.key RENAME until TO expires_at;
ALTER INDEX siding.key_until_idx RENAME TO key_by_expiry;
COMMENT ON TABLE siding.key IS
    'Dedupe keys until `expires_at`. With no `expires_at`: unique keys while their message exists, and ordered groups '
    'while they have a head.';

ALTER TABLE siding.pace RENAME TO rate_window;
ALTER INDEX siding.pace_pkey RENAME TO rate_window_pkey;
ALTER TABLE siding.rate_window RENAME queue TO queue_id;
ALTER TABLE siding.rate_window RENAME until TO expires_at;
ALTER TABLE siding.rate_window RENAME total TO cumulative_count;
ALTER TABLE siding.rate_window RENAME count TO delivery_count;
COMMENT ON TABLE siding.rate_window IS 'Claims on queues with a rate limit. The deliveries in any period are a difference of two `cumulative_count` values.';

-- These functions define the stored format, or are used by its indexes and triggers, so they have no version.

ALTER FUNCTION siding.members RENAME TO count_mask_bits;
ALTER FUNCTION siding.first_of RENAME TO get_first_index;
COMMENT ON FUNCTION siding.get_first_index IS 'The array index of the lowest message that `mask` selects';

-- The values of `part.state` and `part.lease_kind`. The planner folds these calls, so partial indexes still match.
CREATE FUNCTION siding.state_ready() RETURNS int4 LANGUAGE sql IMMUTABLE RETURN 0;
CREATE FUNCTION siding.state_delayed() RETURNS int4 LANGUAGE sql IMMUTABLE RETURN 1;
CREATE FUNCTION siding.state_in_flight() RETURNS int4 LANGUAGE sql IMMUTABLE RETURN 2;
CREATE FUNCTION siding.lease_kind_timed() RETURNS int4 LANGUAGE sql IMMUTABLE RETURN 0;
CREATE FUNCTION siding.lease_kind_worker() RETURNS int4 LANGUAGE sql IMMUTABLE RETURN 1;
CREATE FUNCTION siding.lease_kind_relay() RETURNS int4 LANGUAGE sql IMMUTABLE RETURN 2;

-- Each statement that changes segments inserts one count delta per queue.
DO $create_triggers$
DECLARE
    added_rows constant text := 'SELECT queue_id, state, siding.count_mask_bits(mask) AS message_count, size_bytes FROM added';
    removed_rows constant text :=
        'SELECT queue_id, state, -siding.count_mask_bits(mask) AS message_count, -size_bytes AS size_bytes FROM removed';
    event text;
    transition_tables text;
    changed_rows text;
BEGIN
    FOR event, transition_tables, changed_rows IN VALUES
        ('insert', 'NEW TABLE AS added', added_rows),
        ('delete', 'OLD TABLE AS removed', removed_rows),
        ('update', 'NEW TABLE AS added OLD TABLE AS removed', added_rows || ' UNION ALL ' || removed_rows)
    LOOP
        EXECUTE format($create$
            CREATE FUNCTION siding.record_count_deltas_on_%1$s() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN
                INSERT INTO siding.tally (queue_id, ready, delayed, in_flight, bytes, in_flight_bytes)
                SELECT * FROM (
                    SELECT queue_id,
                        sum(message_count * (state = siding.state_ready())::int4) AS ready,
                        sum(message_count * (state = siding.state_delayed())::int4) AS delayed,
                        sum(message_count * (state = siding.state_in_flight())::int4) AS in_flight,
                        sum(size_bytes) AS bytes,
                        sum(size_bytes * (state = siding.state_in_flight())::int4) AS in_flight_bytes
                    FROM (%3$s) changed GROUP BY queue_id
                ) delta
                WHERE (ready, delayed, in_flight, in_flight_bytes) <> (0, 0, 0, 0);
                RETURN NULL;
            END $$;
            CREATE TRIGGER record_count_deltas_on_%1$s AFTER %1$s ON siding.part REFERENCING %2$s
            FOR EACH STATEMENT EXECUTE FUNCTION siding.record_count_deltas_on_%1$s()
        $create$, event, transition_tables, changed_rows);
    END LOOP;
END $create_triggers$;
