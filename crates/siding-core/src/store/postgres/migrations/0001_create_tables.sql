-- Format 1, as Siding 0.1.0 created it. Migration 2 renames much of it, and documents the columns.

CREATE TABLE siding.siding_format (version int4 PRIMARY KEY);
INSERT INTO siding.siding_format VALUES (1);

CREATE TABLE siding.catalog (only_row bool PRIMARY KEY DEFAULT true CHECK (only_row), revision int8 NOT NULL);
INSERT INTO siding.catalog (revision) VALUES (1);

CREATE TABLE siding.document (
    key_digest bytea PRIMARY KEY,
    key text NOT NULL,
    version int8 NOT NULL,
    value text,
    owner int8,
    queue int8
);
CREATE INDEX ON siding.document (version);
CREATE INDEX ON siding.document (version) WHERE value IS NULL;
CREATE INDEX ON siding.document (owner) WHERE owner IS NOT NULL;

CREATE TABLE siding.queue (
    id int8 PRIMARY KEY,
    app bytea NOT NULL,
    name bytea NOT NULL,
    paused bool NOT NULL,
    ordered bool NOT NULL,
    delay int8 NOT NULL,
    retention int8,
    expire_in_flight bool NOT NULL,
    dedupe_window int8 NOT NULL,
    dedupe_per_group bool NOT NULL,
    max_message_bytes int8 NOT NULL,
    max_messages int8,
    max_bytes int8,
    limits_count_in_flight bool NOT NULL,
    drops_oldest bool NOT NULL,
    quota int8,
    quota_bytes int8,
    max_in_flight int8,
    max_in_flight_per_group int8,
    rate int8,
    rate_period int8
);
CREATE UNIQUE INDEX ON siding.queue (name, app);
CREATE INDEX ON siding.queue (quota) WHERE quota IS NOT NULL;

CREATE TABLE siding.node (id int8 PRIMARY KEY, seen_at timestamptz NOT NULL, steady_since timestamptz NOT NULL);

CREATE SEQUENCE siding.run_number;
CREATE TABLE siding.part (
    run int8 NOT NULL,
    mask int8 NOT NULL,
    queue int8 NOT NULL,
    bytes int8 NOT NULL,
    enqueued_at int8 NOT NULL,
    ready_at int8 NOT NULL,
    due_at int8,
    expires_at int8,
    first_delivered_at int8,
    token int8 NOT NULL DEFAULT 0,
    node int8,
    place int8,
    deliveries int8 NOT NULL,
    failures int8 NOT NULL,
    state int2 NOT NULL,
    lease int2,
    priority int2 NOT NULL,
    head bool NOT NULL,
    lane text COLLATE "C" NOT NULL,
    last_error text,
    doomed text,
    unique_keys text[],
    groups text[] COLLATE "C",
    sizes int4[] NOT NULL,
    starts int4[] NOT NULL,
    skipped int4 NOT NULL,
    contents bytea NOT NULL,
    PRIMARY KEY (run, mask)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);
ALTER TABLE siding.part ALTER contents SET STORAGE EXTERNAL, ALTER sizes SET STORAGE PLAIN, ALTER starts SET STORAGE PLAIN;

CREATE FUNCTION siding.members(mask int8) RETURNS int8 LANGUAGE sql IMMUTABLE RETURN bit_count(mask::bit(64));

CREATE FUNCTION siding.first_of(mask int8) RETURNS int4 LANGUAGE sql IMMUTABLE RETURN siding.members(mask # (mask - 1));

CREATE INDEX part_in_line ON siding.part (queue, priority DESC, lane DESC, run, mask) WHERE state = 0 AND head;
CREATE INDEX part_by_state ON siding.part (queue, state, run) WHERE queue IS NOT NULL;
CREATE INDEX part_by_due ON siding.part (queue, state, due_at, run) WHERE due_at IS NOT NULL;
CREATE INDEX part_by_expiry ON siding.part (queue, expires_at, run) WHERE expires_at IS NOT NULL;
CREATE INDEX part_arriving ON siding.part (queue, run) WHERE NOT head AND place IS NULL;
CREATE INDEX part_by_place ON siding.part (queue, (groups[siding.first_of(mask)]), place, run, mask) WHERE place > 0;
CREATE INDEX part_in_flight_by_lane ON siding.part (queue, lane) WHERE state = 2 AND lane <> '';

CREATE TABLE siding.tally (
    queue int8 NOT NULL,
    id int8 GENERATED ALWAYS AS IDENTITY (CACHE 100),
    ready int8 NOT NULL,
    delayed int8 NOT NULL,
    in_flight int8 NOT NULL,
    bytes int8 NOT NULL,
    in_flight_bytes int8 NOT NULL,
    PRIMARY KEY (queue, id)
);

CREATE TABLE siding.key (
    queue int8 NOT NULL,
    name text COLLATE "C" NOT NULL,
    sequence int8 NOT NULL,
    until int8,
    PRIMARY KEY (queue, name)
);
CREATE INDEX ON siding.key (until) WHERE until IS NOT NULL;

CREATE TABLE siding.pace (
    queue int8 NOT NULL,
    until int8 NOT NULL,
    total int8 NOT NULL,
    count int8 NOT NULL,
    PRIMARY KEY (queue, until, total)
);
