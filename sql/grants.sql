-- For the administrator: the relay's role and its own schema. Give a new role its password with psql's \password.
-- What is in place already is left alone, so the table's owner can run this whole file afterwards.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = 'outbox_relay') THEN
        CREATE ROLE outbox_relay LOGIN;
    END IF;
    IF to_regnamespace('outbox_cdc') IS NULL THEN
        CREATE SCHEMA outbox_cdc;
    END IF;
    IF NOT has_schema_privilege('outbox_relay', 'outbox_cdc', 'CREATE') THEN
        GRANT USAGE, CREATE ON SCHEMA outbox_cdc TO outbox_relay;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA outbox_cdc TO outbox_relay;
        ALTER DEFAULT PRIVILEGES IN SCHEMA outbox_cdc GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO outbox_relay;
    END IF;
END $$;

-- For the administrator: the right to read the WAL. On Amazon RDS a role stands in for the attribute.
DO $$ BEGIN
    IF to_regrole('rds_replication') IS NOT NULL THEN
        IF NOT pg_has_role('outbox_relay', 'rds_replication', 'MEMBER') THEN
            GRANT rds_replication TO outbox_relay;
        END IF;
    ELSIF NOT (SELECT rolreplication FROM pg_roles WHERE rolname = 'outbox_relay') THEN
        ALTER ROLE outbox_relay REPLICATION;
    END IF;
END $$;

-- For the table's owner. Add UPDATE on the columns that --mark-published writes, and DELETE for prune and
-- --retention. Dropping or detaching partitions takes the owner.
GRANT SELECT ON outbox_messages TO outbox_relay;
