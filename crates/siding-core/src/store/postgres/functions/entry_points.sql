-- The functions that users call, from any language or a trigger. Their names and parameters never change. They are
-- replaced and never dropped, so users' privileges and dependent objects stay valid.

CREATE OR REPLACE FUNCTION siding.push(
    queue text, body bytea, headers jsonb DEFAULT NULL, priority int4 DEFAULT 0, delay interval DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, expire_after interval DEFAULT NULL, group_key text DEFAULT NULL,
    dedupe_key text DEFAULT NULL, unique_key text DEFAULT NULL, app text DEFAULT 'default'
) RETURNS uuid LANGUAGE plpgsql AS $$
BEGIN
    RETURN versioned.push_message(
        queue, body, headers, priority, delay, deliver_at, expire_after, group_key, dedupe_key, unique_key, app
    );
END $$;

DO $create_overloads$
DECLARE
    body_type text;
BEGIN
    FOREACH body_type IN ARRAY ARRAY['text', 'jsonb'] LOOP
        EXECUTE format($create$
            CREATE OR REPLACE FUNCTION siding.push(
                queue text, body %s, headers jsonb DEFAULT NULL, priority int4 DEFAULT 0, delay interval DEFAULT NULL,
                deliver_at timestamptz DEFAULT NULL, expire_after interval DEFAULT NULL, group_key text DEFAULT NULL,
                dedupe_key text DEFAULT NULL, unique_key text DEFAULT NULL, app text DEFAULT 'default'
            ) RETURNS uuid LANGUAGE sql VOLATILE RETURN siding.push(
                queue, convert_to(body::text, 'UTF8'), headers, priority, delay, deliver_at, expire_after, group_key,
                dedupe_key, unique_key, app
            )
        $create$, body_type);
    END LOOP;
END $create_overloads$;
