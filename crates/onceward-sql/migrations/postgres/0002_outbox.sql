-- Messages that have committed and that no broker has confirmed yet.
CREATE TABLE onceward_outbox (
    position    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    outbox      text NOT NULL,
    lane        text NOT NULL,
    destination text NOT NULL,
    headers     text NOT NULL,
    message_id  bytea NOT NULL,
    message_key bytea,
    body        bytea
);
CREATE INDEX onceward_outbox_order ON onceward_outbox (outbox, position);

INSERT INTO onceward_migrations (version) VALUES (2);
