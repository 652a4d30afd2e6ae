-- Version 1 of the relay's own schema. The relay applies it; a later version is a new file.
-- Every table has a key, or a FOR ALL TABLES publication would make its updates fail.
CREATE TABLE outbox_cdc.version (version integer PRIMARY KEY);
INSERT INTO outbox_cdc.version VALUES (0);

CREATE TABLE outbox_cdc.slots (
    slot          text    PRIMARY KEY,
    -- Counts owners. A relay that lost its lock while frozen cannot write over its successor.
    generation    bigint  NOT NULL,
    definition    jsonb   NOT NULL,
    identity      jsonb   NOT NULL,
    phase         jsonb   NOT NULL,
    horizon       jsonb   NOT NULL,
    -- The relay starts at the later of this and the slot, which a crash can move back.
    resume_lsn    pg_lsn  NOT NULL,
    -- Messages numbered up to resume_lsn, and the stream producer whose ids they are.
    resume_count  bigint  NOT NULL,
    producer      text    NOT NULL,
    -- Publishing ids that the stream may have passed without storing them.
    holes         jsonb   NOT NULL,
    -- No relay has confirmed more than this. A slot beyond it was moved by something else.
    ceiling_lsn   pg_lsn  NOT NULL,
    -- Messages that the cursor has passed, for the rate in `status --watch`.
    delivered     bigint  NOT NULL,
    blocker       jsonb,
    hold_request  text
);

-- The rows that a backfill owes, in order. An id's place is first plus its offset in the array.
CREATE TABLE outbox_cdc.backfill (
    slot  text   NOT NULL REFERENCES outbox_cdc.slots ON DELETE CASCADE,
    first bigint NOT NULL,
    ids   text[] NOT NULL,
    PRIMARY KEY (slot, first)
);

-- Rows that the slot may never have carried, whatever the horizon says.
CREATE TABLE outbox_cdc.doubted (
    slot text NOT NULL REFERENCES outbox_cdc.slots ON DELETE CASCADE,
    id   text NOT NULL,
    PRIMARY KEY (slot, id)
);

CREATE TABLE outbox_cdc.held (
    seq             bigint      GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot            text        NOT NULL,
    -- The same when the WAL is read again, so that a crash holds nothing twice.
    fingerprint     bytea       NOT NULL,
    id              text        NOT NULL,
    aggregate_type  text,
    aggregate_id    text,
    -- A hash of the aggregate. Held messages of one lane are released in order.
    lane            bigint,
    -- Whether new messages of the lane queue behind this one.
    blocking        boolean     NOT NULL,
    -- Destination, properties and headers, as JSON in UTF-8 whatever the database's encoding is.
    envelope        bytea       NOT NULL,
    body            bytea       NOT NULL,
    state           text        NOT NULL CHECK (state IN ('queued', 'waiting', 'failed', 'released', 'discarded')),
    attempts        integer     NOT NULL,
    last_error      text,
    -- Counts an operator's changes, so that the verdict on an older version is not recorded.
    revision        integer     NOT NULL DEFAULT 0,
    held_at         timestamptz NOT NULL DEFAULT now(),
    next_attempt_at timestamptz,
    closed_at       timestamptz,
    UNIQUE (slot, fingerprint)
);
CREATE INDEX held_lanes ON outbox_cdc.held (slot, lane, seq) WHERE closed_at IS NULL;
CREATE INDEX held_due ON outbox_cdc.held (slot, next_attempt_at, seq) WHERE state = 'waiting';
CREATE INDEX held_ids ON outbox_cdc.held USING hash (id);
CREATE INDEX held_closed ON outbox_cdc.held (closed_at) WHERE closed_at IS NOT NULL;

CREATE TABLE outbox_cdc.actions (
    seq           bigint      GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at            timestamptz NOT NULL DEFAULT now(),
    slot          text        NOT NULL,
    database_user text        NOT NULL DEFAULT session_user,
    os_user       text        NOT NULL,
    action        text        NOT NULL,
    detail        jsonb       NOT NULL
);
