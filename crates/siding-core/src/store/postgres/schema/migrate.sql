-- Brings the schema @schema to format version @format_version, and installs function version @function_version.
-- It is one statement, so it takes effect completely or not at all, and it can be run again at any time.
DO $migrate$
DECLARE
    deadline constant timestamptz := clock_timestamp() + interval '20 seconds';
    lock_timeout_ms int4 := 50;
    stored_version int4 := 0;
    min_reader_version int4 := 0;
    owner_name name;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('install @schema', 0));
    SELECT tableowner INTO owner_name FROM pg_tables WHERE schemaname = '@schema' AND tablename = 'siding_format';
    IF FOUND THEN
        -- Format 1 has no `min_reader_version` column.
        SELECT stored.version, coalesce((to_jsonb(stored) ->> 'min_reader_version')::int4, stored.version)
        INTO stored_version, min_reader_version FROM siding.siding_format stored;
    END IF;
    IF min_reader_version > @format_version THEN
        RAISE SQLSTATE 'SD426' USING MESSAGE = format(
            'the schema @schema has format version %s and needs a Siding that supports version %s or later, but this '
            'Siding supports version @format_version; upgrade Siding', stored_version, min_reader_version
        );
    END IF;
    -- New objects get the owner of the existing ones, even if an administrator runs this.
    IF owner_name <> current_user THEN
        PERFORM set_config('role', owner_name, true);
    END IF;
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '@schema') THEN
        CREATE SCHEMA "@schema";
    END IF;

    -- Other sessions queue behind a pending table lock, so each attempt waits briefly and then releases its locks.
    LOOP
        BEGIN
            PERFORM set_config('lock_timeout', lock_timeout_ms::text, true);
@migrations
            IF NOT EXISTS (SELECT FROM siding.function_version WHERE version = '@function_version') THEN
                EXECUTE $functions$
@functions
                $functions$;
                INSERT INTO siding.function_version (version) VALUES ('@function_version');
            END IF;
            -- A release that is older than the schema leaves the entry points with the newer functions.
            IF stored_version <= @format_version
                AND (SELECT entry_point_version FROM siding.siding_format) IS DISTINCT FROM '@function_version'
            THEN
                EXECUTE $entry_points$
@entry_points
                $entry_points$;
                UPDATE siding.siding_format SET entry_point_version = '@function_version';
            END IF;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() > deadline THEN
                RAISE SQLSTATE 'SD408' USING MESSAGE = format(
                    'the schema @schema was not migrated, because open transactions kept its tables locked for 20 '
                    'seconds (backend process ids: %s); try again when they have ended',
                    (
                        SELECT string_agg(DISTINCT held.pid::text, ', ')
                        FROM pg_locks held JOIN pg_class locked ON locked.oid = held.relation
                        WHERE locked.relnamespace = '"@schema"'::regnamespace AND held.pid <> pg_backend_pid()
                    )
                );
            END IF;
            lock_timeout_ms := least(lock_timeout_ms * 2, 2000);
            PERFORM pg_sleep(0.2);
        END;
    END LOOP;
    PERFORM versioned.drop_unused_function_versions();
END $migrate$;
