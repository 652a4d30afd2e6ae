-- Version 2 of the relay's own schema. It only adds tables, so a role that does not own those of version 1 can apply
-- it, and a relay of release 0.1.0 can go on beside it. Each slot moves over when its own relay is upgraded. The
-- tables backfill, doubted and held are empty from then on.

-- The tables that each slot reads.
CREATE TABLE outbox_cdc.tables (
    slot         text    NOT NULL,
    -- Schema-qualified and quoted. Receipts go by this name, so they cover rows that are copied to a new table.
    name         text    NOT NULL,
    relation     oid     NOT NULL,
    -- The catalog rows that put it into the publication. While one of them lasts, it has not been left out.
    carriers     text[]  NOT NULL,
    -- The files of its partitions, when the relay last looked for rows that did not pass through the slot.
    files        oid[]   NOT NULL,
    -- Whether a lone status column is known to mean what it does in the standard table.
    trusts_marks boolean NOT NULL,
    -- When a table that a pattern matches was first found complete. Its earlier rows may have other columns in the WAL.
    complete_at  pg_lsn  NOT NULL DEFAULT '0/0',
    -- The last receipt that was compared with the table, and the table's count of deletions at that time.
    swept_seq    bigint  NOT NULL DEFAULT 0,
    deletions    text    NOT NULL DEFAULT '',
    PRIMARY KEY (slot, name)
);

-- Evidence that rows were dealt with. One receipt packs the ids of one table and outcome since the last checkpoint.
CREATE TABLE outbox_cdc.receipts (
    seq          bigint      GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- NULL for what release 0.1.0 delivered.
    at           timestamptz DEFAULT now(),
    -- The latest creation time among the rows, in the column that suits its type. A younger row is another row.
    newest       timestamptz,
    newest_local timestamp,
    slot         text        NOT NULL,
    table_name   text        NOT NULL,
    -- All but 'skipped' settle a row. 'left_out' is for --skip-when.
    outcome      text        NOT NULL
        CHECK (outcome IN ('delivered', 'unrouted', 'left_out', 'discarded', 'marked_sent', 'skipped')),
    uuids        uuid[],
    numbers      bigint[],
    texts        text[],
    -- Of the payloads, in the order of the ids, where an id may be used again.
    checksums    integer[],
    CHECK (num_nonnulls(uuids, numbers, texts) = 1)
);
CREATE INDEX receipts_by_table ON outbox_cdc.receipts (table_name, seq);
-- Random bytes do not compress.
ALTER TABLE outbox_cdc.receipts ALTER uuids SET STORAGE EXTERNAL, ALTER checksums SET STORAGE EXTERNAL;

-- The rows that a backfill or a replay is to send, in order. A row's number is first plus its offset in the arrays.
CREATE TABLE outbox_cdc.row_lists (
    -- A slot's name for its backfill, or 'replay' and a number.
    list       text        NOT NULL,
    first      bigint      NOT NULL,
    listed_at  timestamptz NOT NULL DEFAULT now(),
    table_name text        NOT NULL,
    ids        text[]      NOT NULL,
    -- Where the rows were when they were listed, which finds them without an index.
    places     tid[],
    oldest     timestamptz,
    newest     timestamptz,
    PRIMARY KEY (list, first)
);
-- A list is soon gone, and trying to compress it would take longer than sorting it.
ALTER TABLE outbox_cdc.row_lists ALTER ids SET STORAGE EXTERNAL, ALTER places SET STORAGE EXTERNAL;

-- What a held message says. Postgres copies a whole row and all its index entries for each update, so this is kept apart
-- from the message's state, and only an operator's correction changes it.
CREATE TABLE outbox_cdc.held_contents (
    seq            bigint  GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- The size of a body that is in held_parts.
    parted_size    bigint,
    -- This and row_created are for the row's receipt.
    row_checksum   integer,
    -- The same when the WAL is read again, so that a crash holds nothing twice. It starts with a hash of the message's
    -- id, so its index also finds a message by id.
    fingerprint    bytea   NOT NULL UNIQUE,
    event_type     text,
    aggregate_type text,
    aggregate_id   text,
    row_created    text,
    -- The refusal for which it was held.
    first_error    text,
    -- Destination, properties and headers, as JSON in UTF-8 whatever the database's encoding is. It leaves out what
    -- the columns above have.
    envelope       bytea   NOT NULL,
    body           bytea   NOT NULL
);

CREATE TABLE outbox_cdc.held_messages (
    -- That of its contents, which are written and deleted in the same transaction. A foreign key would cost a query
    -- for each message.
    seq             bigint      PRIMARY KEY,
    -- A hash of the aggregate. Held messages with one key are released in order.
    ordering_key    bigint,
    held_at         timestamptz NOT NULL DEFAULT now(),
    next_attempt_at timestamptz,
    closed_at       timestamptz,
    attempts        integer     NOT NULL,
    -- Counts an operator's changes, so that the verdict on an older version is not recorded.
    revision        integer     NOT NULL DEFAULT 0,
    -- The table that a parked message waits for, whatever it is renamed to.
    parked_for      regclass,
    -- Whether new messages of the aggregate queue behind this one.
    blocking        boolean     NOT NULL,
    slot            text        NOT NULL,
    state           text        NOT NULL
        CHECK (state IN ('queued', 'waiting', 'failed', 'paused', 'parked', 'scheduled', 'released', 'discarded')),
    id              text        NOT NULL,
    -- The row that it was made from. row_id is NULL where it equals id, and table_name for a tableless message.
    table_name      text,
    row_id          text,
    -- The last refusal since it was held.
    later_error     text
);
-- This table can grow a thousandfold between two of Postgres's statistics. So no two of these conditions are spelled
-- alike, and a statement chooses its index by the one that it repeats.
CREATE INDEX held_messages_by_key ON outbox_cdc.held_messages (ordering_key, seq)
    WHERE state NOT IN ('released', 'discarded') AND ordering_key IS NOT NULL;
CREATE INDEX held_messages_waiting ON outbox_cdc.held_messages (slot, next_attempt_at, seq) WHERE state = 'waiting';
CREATE INDEX held_messages_scheduled ON outbox_cdc.held_messages (slot, next_attempt_at, seq) WHERE state = 'scheduled';
CREATE INDEX held_messages_open ON outbox_cdc.held_messages (slot, blocking, state) WHERE closed_at IS NULL;
CREATE INDEX held_messages_closed ON outbox_cdc.held_messages (closed_at) WHERE closed_at IS NOT NULL;

-- The large bodies of held messages.
CREATE TABLE outbox_cdc.held_parts (
    seq   bigint  NOT NULL REFERENCES outbox_cdc.held_contents ON UPDATE CASCADE ON DELETE CASCADE,
    part  integer NOT NULL,
    bytes bytea   NOT NULL,
    PRIMARY KEY (seq, part)
);

-- Event types whose messages are set aside, by `held add --event-type`.
CREATE TABLE outbox_cdc.paused_types (
    slot       text NOT NULL,
    event_type text NOT NULL,
    PRIMARY KEY (slot, event_type)
);

-- Delivered rows that could not be marked as sent yet, because another session has them locked.
CREATE TABLE outbox_cdc.unmarked (
    seq        bigint    GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot       text      NOT NULL,
    table_name text      NOT NULL,
    ids        text[]    NOT NULL,
    -- In the order of the ids. They tell each row from a later one with its id.
    created    text[]    NOT NULL,
    checksums  integer[] NOT NULL
);

-- Which process is active under --source poll, where a pooler may make a session's lock useless.
CREATE TABLE outbox_cdc.leases (
    slot       text        PRIMARY KEY,
    holder     text        NOT NULL,
    address    text,
    expires_at timestamptz NOT NULL
);

-- Whoever may write the tables of version 1 may write these.
DO $$ DECLARE writer text; added text; BEGIN
    FOR writer IN
        SELECT DISTINCT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'outbox_cdc.slots'::regclass AND privilege_type = 'UPDATE'
    LOOP
        FOREACH added IN ARRAY
            '{tables, receipts, row_lists, held_contents, held_messages, held_parts, paused_types, unmarked, leases}'::text[]
        LOOP
            EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON outbox_cdc.%I TO %s', added, writer);
        END LOOP;
    END LOOP;
END $$;
