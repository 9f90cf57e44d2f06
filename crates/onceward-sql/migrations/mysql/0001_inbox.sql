-- The service needs SELECT on onceward_migrations, and SELECT, INSERT, UPDATE and DELETE on the rest.
-- MySQL cannot roll a schema change back, so each statement is safe to repeat.
-- Keys are binary, since text collations take "ab" and "AB" for one. Every expires_at is in
-- milliseconds since 1970.

CREATE TABLE IF NOT EXISTS onceward_migrations (
    version    INT PRIMARY KEY,
    applied_at DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP
) ENGINE = InnoDB;

-- One row for each message that has had its effect. It commits with the handler's writes.
CREATE TABLE IF NOT EXISTS onceward_inbox (
    dedup_key   VARBINARY(1400) PRIMARY KEY,
    fingerprint VARCHAR(64) CHARACTER SET ascii,
    -- Random for each transaction, which has no other way to learn which rows it inserted.
    writer      BIGINT UNSIGNED,
    expires_at  BIGINT NOT NULL,
    INDEX onceward_inbox_expiry (expires_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- Attempts, leases and parked messages, as JSON. It is written outside the handler's transaction.
CREATE TABLE IF NOT EXISTS onceward_claims (
    dedup_key  VARBINARY(1400) PRIMARY KEY,
    record     TEXT CHARACTER SET utf8mb4,
    expires_at BIGINT NOT NULL,
    INDEX onceward_claims_expiry (expires_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

INSERT IGNORE INTO onceward_migrations (version) VALUES (1);
