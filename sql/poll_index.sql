-- The rows that are not marked as sent, for --source poll on the standard table. Without it each poll reads the whole
-- table. For another table or other marks, `outbox-cdc doctor` prints the statement.
CREATE INDEX IF NOT EXISTS outbox_messages_unsent ON outbox_messages (created_at)
    WHERE NOT ((lower(btrim(status::text)) = lower('published')) IS TRUE AND published_at IS NOT NULL);
