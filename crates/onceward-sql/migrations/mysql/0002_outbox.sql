-- Messages that have committed and that no broker has confirmed yet.
CREATE TABLE IF NOT EXISTS onceward_outbox (
    position    BIGINT AUTO_INCREMENT PRIMARY KEY,
    outbox      VARBINARY(100) NOT NULL,
    lane        VARBINARY(32) NOT NULL,
    destination VARBINARY(255) NOT NULL,
    headers     LONGTEXT CHARACTER SET ascii NOT NULL,
    message_id  LONGBLOB NOT NULL,
    message_key LONGBLOB,
    body        LONGBLOB,
    INDEX onceward_outbox_order (outbox, position)
) ENGINE = InnoDB;

INSERT IGNORE INTO onceward_migrations (version) VALUES (2);
