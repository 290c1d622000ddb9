-- The deliveries of one commit that count towards a queue's rate until `expires_at`, in microseconds since the epoch.
CREATE TABLE rate_window (
    expires_at INTEGER NOT NULL,
    queue INTEGER NOT NULL,
    delivery_count INTEGER NOT NULL,
    PRIMARY KEY (expires_at, queue)
) WITHOUT ROWID;
