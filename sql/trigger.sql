-- Writes an outbox row for a changed row, for code that cannot be made to write its own:
--
--     CREATE TRIGGER order_confirmed AFTER UPDATE ON orders FOR EACH ROW
--         WHEN (NEW.status = 'confirmed' AND OLD.status <> 'confirmed')
--         EXECUTE FUNCTION outbox_write('order', 'order.confirmed', 'id', 'total_cents');
--
-- The arguments are the aggregate type, the event type, the column with the aggregate's id, and any
-- further columns for the payload. Only named columns are published, so one that is added to the table
-- later does not reach consumers by accident. A DELETE publishes the old values.
--
-- The function runs as the role that changed the row, which needs INSERT on the outbox.
CREATE OR REPLACE FUNCTION outbox_write() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    changed constant jsonb := CASE TG_OP WHEN 'DELETE' THEN to_jsonb(OLD) ELSE to_jsonb(NEW) END;
    payload jsonb := '{}';
    field text;
BEGIN
    -- A BEFORE trigger would announce rows that ON CONFLICT or another trigger then leaves out.
    IF TG_WHEN <> 'AFTER' OR TG_LEVEL <> 'ROW' OR TG_NARGS < 3 THEN
        RAISE 'trigger % on % calls outbox_write wrongly', TG_NAME, TG_TABLE_NAME USING HINT =
            'Use AFTER ... FOR EACH ROW EXECUTE FUNCTION outbox_write(aggregate type, event type, id column, ...).';
    END IF;
    FOREACH field IN ARRAY TG_ARGV[2:] LOOP
        IF NOT changed ? field THEN
            RAISE 'trigger % names the column %, which % does not have', TG_NAME, field, TG_TABLE_NAME;
        END IF;
        payload := payload || jsonb_build_object(field, changed -> field);
    END LOOP;
    INSERT INTO outbox_messages (outbox_id, aggregate_type, aggregate_id, event_type, event_version, payload_json)
    VALUES (gen_random_uuid(), TG_ARGV[0], changed ->> TG_ARGV[2], TG_ARGV[1], 1, payload);
    RETURN NULL;
END $$;
