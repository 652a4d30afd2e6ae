-- Inserts only, so that the application may update and delete rows, with or without a primary key.
-- The relay creates the slot itself, after this, and then sends the rows that are already waiting.
CREATE PUBLICATION orders_outbox FOR TABLE outbox_messages
    WITH (publish = 'insert', publish_via_partition_root = true);
