-- Keeps message ids unique when the database is restored from a backup.
--
-- `batch_id_seq` follows the database clock, at ten ids per microsecond, which is far more than pushes use. So every id
-- that the original database issued after the backup is below the clock's value when the restored one takes a push.

CREATE FUNCTION versioned.get_clock_batch_id() RETURNS int8 LANGUAGE sql VOLATILE RETURN versioned.get_time() * 10;

-- Whether the sequence is more than 100 ms behind the clock. It consumes an id, because users may only call `nextval`.
CREATE FUNCTION versioned.is_batch_id_stale() RETURNS bool LANGUAGE sql VOLATILE
RETURN nextval('siding.batch_id_seq') < versioned.get_clock_batch_id() - 1000000;

-- Sets a stale sequence to the clock's value. It runs as the owner, because users may not call `setval`.
--
-- `setval` must never move the sequence backwards. The lock excludes other calls of `setval`, and each push that finds
-- the sequence stale waits for it. The statements that passed that check earlier need far fewer than the million ids
-- that are skipped.
CREATE FUNCTION versioned.advance_batch_id() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('siding.batch_id_seq', 0));
    IF versioned.is_batch_id_stale() THEN
        PERFORM setval('siding.batch_id_seq', versioned.get_clock_batch_id());
    END IF;
    RAISE SQLSTATE 'SD200';
EXCEPTION WHEN SQLSTATE 'SD200' THEN
    -- Rolling back this block releases the lock, which a user's open transaction must not keep. `setval` persists.
END $$;
