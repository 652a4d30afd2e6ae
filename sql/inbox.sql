-- The consumer's inbox, in the consumer's database. In the transaction that has the message's effect:
--
--     INSERT INTO processed_messages (consumer, message_id) VALUES ($1, $2) ON CONFLICT DO NOTHING
--
-- If that inserts no row, the message is a copy: leave out the effect. Acknowledge after the commit.
CREATE TABLE IF NOT EXISTS processed_messages (
    consumer     text        NOT NULL,
    -- Not uuid: an outbox's ids may also be integers or text.
    message_id   text        NOT NULL,
    processed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, message_id)
);
CREATE INDEX IF NOT EXISTS processed_messages_processed_at ON processed_messages (processed_at);

-- CALL forget_processed_messages() daily, outside a transaction, since it commits each batch.
--
-- A copy can arrive for as long as its row is in the outbox, where a replay finds it, and then for as
-- long as it waits in a queue. `keep` must exceed the two together. The default suits --retention 7d.
CREATE OR REPLACE PROCEDURE forget_processed_messages(keep interval DEFAULT '30 days') LANGUAGE plpgsql AS $$
DECLARE
    cutoff constant timestamptz := now() - keep;
BEGIN
    IF keep IS NULL OR keep <= interval '0' THEN
        RAISE 'keep must be a positive interval' USING HINT = 'Make it longer than the outbox keeps its rows.';
    END IF;
    LOOP
        DELETE FROM processed_messages WHERE processed_at < cutoff AND ctid = ANY(ARRAY(
            SELECT ctid FROM processed_messages WHERE processed_at < cutoff ORDER BY processed_at LIMIT 5000));
        EXIT WHEN NOT FOUND;
        COMMIT;
    END LOOP;
END $$;
