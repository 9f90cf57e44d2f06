-- The service needs SELECT on onceward_migrations, and SELECT, INSERT, UPDATE and DELETE on the rest.

CREATE TABLE onceward_migrations (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- One row for each message that has had its effect. It commits with the handler's writes.
CREATE TABLE onceward_inbox (
    dedup_key   text COLLATE "C" PRIMARY KEY,
    fingerprint text,
    expires_at  timestamptz NOT NULL
);
CREATE INDEX onceward_inbox_expiry ON onceward_inbox (expires_at);

-- Attempts, leases and parked messages, as JSON. It is written outside the handler's transaction.
CREATE TABLE onceward_claims (
    dedup_key  text COLLATE "C" PRIMARY KEY,
    record     text,
    expires_at timestamptz NOT NULL
);
CREATE INDEX onceward_claims_expiry ON onceward_claims (expires_at);

INSERT INTO onceward_migrations (version) VALUES (1);
