-- Indexes for prune and replay, on the plain or the partitioned table. Streaming needs none. Without
-- them the commands still work, and read the whole table.
--
-- Building an index blocks inserts. On a large table in use, write CREATE INDEX CONCURRENTLY, which
-- Postgres allows on a plain table and on each partition, but not on their parent.

-- prune and --retention; replay --since and --until, with or without --event-type; a first start on a
-- large table.
CREATE INDEX IF NOT EXISTS outbox_messages_created_at ON outbox_messages (created_at);

-- replay --aggregate-id. The primary key serves replay --id.
CREATE INDEX IF NOT EXISTS outbox_messages_aggregate_id ON outbox_messages (aggregate_id);
