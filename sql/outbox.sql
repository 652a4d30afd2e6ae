-- The outbox. Insert into it in the same transaction as the business change.
CREATE TABLE IF NOT EXISTS outbox_messages (
    outbox_id      uuid         PRIMARY KEY DEFAULT gen_random_uuid(),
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
    last_error     text
);
