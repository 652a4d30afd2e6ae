-- The least that the relay needs. Give a new role its password with psql's \password.
DO $$ BEGIN
    CREATE ROLE outbox_relay LOGIN;
EXCEPTION WHEN duplicate_object THEN NULL;
END $$;
ALTER ROLE outbox_relay REPLICATION;
GRANT SELECT ON outbox_messages TO outbox_relay;

-- The relay's own schema. Without it the relay streams from an existing slot, and does nothing else.
CREATE SCHEMA IF NOT EXISTS outbox_cdc;
GRANT USAGE, CREATE ON SCHEMA outbox_cdc TO outbox_relay;
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA outbox_cdc TO outbox_relay;
ALTER DEFAULT PRIVILEGES IN SCHEMA outbox_cdc GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO outbox_relay;

-- Add UPDATE (status, published_at) on the table for --mark-published, and DELETE for prune and
-- --retention. Dropping or detaching partitions takes the table's owner.
