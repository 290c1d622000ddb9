-- Every sequence number that has been issued is below `ceiling`.
CREATE TABLE sequence (ceiling INTEGER NOT NULL);
INSERT INTO sequence VALUES (128);

CREATE TABLE document (
    kind TEXT NOT NULL,
    app TEXT NOT NULL,
    name TEXT NOT NULL,
    version INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (kind, app, name)
);

-- The state of up to 128 messages with consecutive sequence numbers. The row is rewritten when any of them changes.
CREATE TABLE page (
    id INTEGER PRIMARY KEY,
    queue INTEGER NOT NULL,
    generation INTEGER NOT NULL,
    number INTEGER NOT NULL,
    slots BLOB NOT NULL
);

-- Bodies of one page that were committed together. `id` is 128 * `page.id` + the offset of the first body.
CREATE TABLE body (id INTEGER PRIMARY KEY, messages BLOB NOT NULL);

-- A queue's `page` and `dedupe` rows with an earlier generation were purged, and await deletion by the compactor.
CREATE TABLE purge (queue INTEGER PRIMARY KEY, generation INTEGER NOT NULL);

-- Dedupe keys that were committed together. `until` is the latest of their expiries.
CREATE TABLE dedupe (
    id INTEGER PRIMARY KEY,
    queue INTEGER NOT NULL,
    generation INTEGER NOT NULL,
    until INTEGER NOT NULL,
    keys BLOB NOT NULL
);
CREATE INDEX dedupe_until ON dedupe (until);
