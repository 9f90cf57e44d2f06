-- Messages that have committed and that no broker has confirmed yet. A position is never used
-- again, or a stalled relay could delete a newer row.
CREATE TABLE onceward_outbox (
    position    INTEGER PRIMARY KEY AUTOINCREMENT,
    outbox      TEXT NOT NULL,
    lane        TEXT NOT NULL,
    destination TEXT NOT NULL,
    headers     TEXT NOT NULL,
    message_id  BLOB NOT NULL,
    message_key BLOB,
    body        BLOB
);
CREATE INDEX onceward_outbox_order ON onceward_outbox (outbox, position);

INSERT INTO onceward_migrations (version) VALUES (2);
