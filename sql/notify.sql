-- Wakes a relay that runs with --source poll as soon as a row is committed. It needs a direct connection to hear
-- this; through a pooler it polls at its interval as before.
--
-- Postgres commits transactions that have called NOTIFY one at a time, so measure this on a very busy table.
CREATE OR REPLACE FUNCTION outbox_notify() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NOTIFY outbox_cdc;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER outbox_notify AFTER INSERT ON outbox_messages
    FOR EACH STATEMENT EXECUTE FUNCTION outbox_notify();
