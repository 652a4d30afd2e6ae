-- The outbox with a partition for each day, instead of outbox.sql. Pruning then drops whole days and
-- leaves nothing to vacuum.
CREATE TABLE IF NOT EXISTS outbox_messages (
    outbox_id      uuid         NOT NULL DEFAULT gen_random_uuid(),
    aggregate_type varchar(100) NOT NULL,
    aggregate_id   varchar(100) NOT NULL,
    event_type     varchar(150) NOT NULL,
    event_version  integer      NOT NULL DEFAULT 1,
    payload_json   jsonb        NOT NULL,
    headers_json   jsonb        DEFAULT '{}',
    created_at     timestamp    NOT NULL DEFAULT now(),
    -- A polling relay's bookkeeping. outbox-cdc needs none of it.
    status         varchar(30)  NOT NULL DEFAULT 'pending',
    attempt_count  integer      NOT NULL DEFAULT 0,
    available_at   timestamp    NOT NULL DEFAULT now(),
    published_at   timestamp,
    last_error     text,
    -- A key must include the partition column, so Postgres no longer rejects an id that is used twice.
    PRIMARY KEY (outbox_id, created_at)
) PARTITION BY RANGE (created_at);

-- Takes the rows of a day that has no partition, so that a missed job fails no business transaction.
CREATE TABLE IF NOT EXISTS outbox_messages_default PARTITION OF outbox_messages DEFAULT;

-- Makes the missing partitions and returns their names. Call it daily, as the table's owner. Inserts
-- queue behind its request for the table's lock, so it fails rather than wait long; call it again then.
CREATE OR REPLACE FUNCTION outbox_make_partitions(
    first_day date DEFAULT current_date, last_day date DEFAULT current_date + 7
) RETURNS SETOF text LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '500ms' AS $$
DECLARE
    day date;
    partition text;
BEGIN
    FOR day IN SELECT first_day + n FROM generate_series(0, last_day - first_day) n LOOP
        partition := 'outbox_messages_' || to_char(day, 'YYYYMMDD');
        CONTINUE WHEN to_regclass(partition) IS NOT NULL;
        BEGIN
            EXECUTE format('CREATE TABLE %I PARTITION OF outbox_messages FOR VALUES FROM (%L) TO (%L)', partition, day, day + 1);
            RETURN NEXT partition;
        EXCEPTION WHEN check_violation THEN
            -- Moving the rows would insert them again, and each insert is published.
            RAISE WARNING '% gets no partition, because outbox_messages_default already has rows of that day', day;
        END;
    END LOOP;
END $$;

SELECT outbox_make_partitions();
