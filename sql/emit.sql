-- An outbox with no table, for a relay started with --message-prefix outbox.
--
-- Any role may call pg_logical_emit_message by default, and so could publish as your service.
-- The relay refuses this mode until that is revoked. Run this file as a superuser. Managed Postgres lets
-- nobody revoke it; there the file warns, and --allow-public-emit accepts the risk.
DO $$ DECLARE emit regprocedure; BEGIN
    FOR emit IN SELECT oid FROM pg_proc WHERE proname = 'pg_logical_emit_message' AND pronamespace = 'pg_catalog'::regnamespace LOOP
        EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', emit);
    END LOOP;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'this role cannot revoke pg_logical_emit_message from PUBLIC';
END $$;

-- The payload is json, not jsonb, so that its bytes reach the consumer as they were written.
CREATE OR REPLACE FUNCTION outbox_emit(
    aggregate_type text, aggregate_id text, event_type text, payload_json json,
    headers_json json DEFAULT NULL, event_version integer DEFAULT 1, outbox_id uuid DEFAULT gen_random_uuid()
) RETURNS uuid LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_logical_emit_message(true, 'outbox', convert_to(json_build_object(
        'outbox_id', outbox_id, 'aggregate_type', aggregate_type, 'aggregate_id', aggregate_id,
        'event_type', event_type, 'event_version', event_version,
        'payload_json', payload_json, 'headers_json', headers_json)::text, 'UTF8'));
    RETURN outbox_id;
END $$;

-- Then: GRANT EXECUTE ON FUNCTION outbox_emit TO the application's role.
REVOKE EXECUTE ON FUNCTION outbox_emit FROM PUBLIC;
