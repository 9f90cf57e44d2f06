-- Every expires_at is in milliseconds since 1970.

CREATE TABLE onceward_migrations (
    version    INTEGER PRIMARY KEY,
    applied_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);

-- One row for each message that has had its effect. It commits with the handler's writes.
CREATE TABLE onceward_inbox (
    dedup_key   TEXT NOT NULL PRIMARY KEY,
    fingerprint TEXT,
    expires_at  INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX onceward_inbox_expiry ON onceward_inbox (expires_at);

-- Attempts, leases and parked messages, as JSON. It is written outside the handler's transaction.
CREATE TABLE onceward_claims (
    dedup_key  TEXT NOT NULL PRIMARY KEY,
    record     TEXT,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX onceward_claims_expiry ON onceward_claims (expires_at);

INSERT INTO onceward_migrations (version) VALUES (1);
