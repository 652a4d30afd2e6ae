"""A database that lasts for one measurement, and the application's writes to it."""

import random
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import psycopg

from harness.process import run, wait_for
from harness.workspace import ROOT
from metered import Metered
from servers import Servers

EVENT_TYPE = "order.confirmed"
ORDERS = "CREATE TABLE orders (id bigserial PRIMARY KEY, note text)"
# What the keys, the number and the time take of a payload.
PAYLOAD_OVERHEAD = 49


@dataclass(frozen=True)
class Backlog:
    messages: int
    payload_bytes: int = 500
    rows_per_transaction: int = 10
    aggregates: int = 1000
    other_rows_per_message: int = 0
    event_type: str = EVENT_TYPE
    aggregate_prefix: str = "o-"
    # Ends each event type, and so each routing key, with the event's number. Unlike an id, that could be bound apart.
    numbered_types: bool = False
    # How many events in a row belong to one aggregate.
    events_per_aggregate: int = 1
    # Transactions go to the schemas tenant_0, tenant_1 and so on in turn. With none they go to public.
    tenants: int = 0
    # SQL expressions, which may use the event's number, `i`.
    created_at: str = "now()"
    available_at: str = "now()"


def filler(size: int) -> str:
    return b64encode(random.Random(size).randbytes(size)).decode()[:size]


def payload(size: int, number: str) -> str:
    """An expression for about `size` bytes of incompressible JSON that holds the time of its making."""
    note = filler(size - PAYLOAD_OVERHEAD)
    return f"jsonb_build_object('n', {number}, 'at', extract(epoch FROM clock_timestamp()), 'note', '{note}')"


def headers(number: str) -> str:
    return f"jsonb_build_object('correlation_id', lpad(to_hex({number}), 32, 'c'))"


def insert(backlog: Backlog, first: str = "1", last: str = "1") -> str:
    """An INSERT of the events numbered from `first` to `last`."""
    aggregate = f"'{backlog.aggregate_prefix}' || (i - 1) / {backlog.events_per_aggregate} % {backlog.aggregates}"
    event_type = f"'{backlog.event_type}.' || i" if backlog.numbered_types else f"'{backlog.event_type}'"
    return (
        "INSERT INTO outbox_messages "
        "(aggregate_type, aggregate_id, event_type, payload_json, headers_json, created_at, available_at) "
        f"SELECT 'order', {aggregate}, {event_type}, {payload(backlog.payload_bytes, 'i')}, "
        f"{headers('i')}, {backlog.created_at}, {backlog.available_at} "
        f"FROM generate_series({first}, {last}) i"
    )


class Database:
    """Has the standard outbox unless given another schema. It goes, with its slots, at the end of the `with` block."""

    name = "bench"

    def __init__(self, servers: Servers, schema: str | None = None) -> None:
        self.servers = servers
        servers.admin.execute(f"CREATE DATABASE {self.name}")
        self.url = servers.database_url(self.name)
        self.connection = psycopg.connect(self.url, autocommit=True)
        if schema is None:
            self.execute((ROOT / "sql/outbox.sql").read_text())
            # Postgres would store these payloads uncompressed anyway, but only after a slow attempt.
            self.execute("ALTER TABLE outbox_messages ALTER payload_json SET STORAGE EXTERNAL")
        self.execute(schema or ORDERS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        self.free_slots()
        self.servers.admin.execute(f"DROP DATABASE {self.name} WITH (FORCE)")

    def free_slots(self) -> None:
        walsenders = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE active"
        wait_for(lambda: not self.servers.admin.execute(walsenders).fetchall(), "the slots to be free")

    def execute(self, statements: str) -> None:
        self.connection.execute(statements)

    def apply(self, file: str) -> None:
        """Runs a file of sql/ as its users do."""
        run("psql", "--no-psqlrc", "--set", "ON_ERROR_STOP=1", "--file", ROOT / "sql" / file, self.url)

    def value(self, query: str) -> Any:
        row = self.connection.execute(query).fetchone()
        return row and row[0]

    def wal_position(self) -> int:
        return int(self.value("SELECT pg_current_wal_lsn() - '0/0'"))

    def disconnect_others(self) -> None:
        """Ends what a killed client left running. A backend reports its statistics as it ends."""
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        wait_for(lambda: not self.value(f"SELECT count(pg_terminate_backend(pid)) {others}"), "other sessions to end")

    def reconnect(self) -> None:
        """Has this session's own statistics reported now, and not in the middle of a measurement."""
        self.connection.close()
        self.connection = psycopg.connect(self.url, autocommit=True)

    def forget_relays(self) -> None:
        """Leaves the tables as they are, and makes the next start a first one."""
        self.disconnect_others()
        self.free_slots()
        self.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
        for (publication,) in self.connection.execute("SELECT pubname FROM pg_publication").fetchall():
            self.execute(f"DROP PUBLICATION {publication}")
        self.execute("DROP SCHEMA IF EXISTS outbox_cdc CASCADE")

    @contextmanager
    def own_state(self, slot: str) -> Iterator[None]:
        """Gives a slot an outbox_cdc schema to itself, so that two releases can read the same WAL in turn."""
        if self.value(f"SELECT to_regnamespace('state_of_{slot}')"):
            self.execute(f"ALTER SCHEMA state_of_{slot} RENAME TO outbox_cdc")
        yield
        if self.value("SELECT to_regnamespace('outbox_cdc')"):
            self.disconnect_others()
            self.execute(f"ALTER SCHEMA outbox_cdc RENAME TO state_of_{slot}")

    def create_slot(self, name: str) -> None:
        """A publication and then a slot, both called `name`, as an administrator would make them."""
        self.execute(
            f"CREATE PUBLICATION {name} FOR TABLE outbox_messages "
            "WITH (publish = 'insert', publish_via_partition_root = true)"
        )
        self.execute(f"SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')")

    def load(self, backlog: Backlog) -> int:
        """Commits the backlog, leaves Postgres with nothing to write, and returns the bytes of WAL that it took."""
        step = backlog.rows_per_transaction
        statements = insert(backlog, "t", f"least(t + {step - 1}, {backlog.messages})")
        if others := backlog.other_rows_per_message * step:
            statements += f"; INSERT INTO orders (note) SELECT '{filler(500)}' FROM generate_series(1, {others})"
        if backlog.tenants:
            schema = f"'tenant_' || t / {step} % {backlog.tenants}"
            statements = f"PERFORM set_config('search_path', {schema}, true); {statements}"
        start = self.wal_position()
        self.execute("SET synchronous_commit = off")
        self.execute(
            f"DO $$ BEGIN FOR t IN 1..{backlog.messages} BY {step} LOOP {statements}; COMMIT; END LOOP; END $$"
        )
        self.execute("RESET synchronous_commit")
        self.execute("CHECKPOINT")
        return self.wal_position() - start

    def load_history(self, rows: int, sent: bool) -> None:
        """Adds small rows, a millisecond apart and all in the past, in the quickest way."""
        created = f"now() - interval '1 hour' - ({rows} - i) * interval '1 ms'"
        marks = f"'published', {created}" if sent else "'pending', NULL"
        self.execute("ALTER TABLE outbox_messages DROP CONSTRAINT outbox_messages_pkey")
        self.execute(
            "INSERT INTO outbox_messages "
            "(aggregate_type, aggregate_id, event_type, payload_json, created_at, available_at, status, published_at) "
            f"SELECT 'order', 'o-' || i % 100000, '{EVENT_TYPE}', '{{\"total\": 12.50}}', {created}, {created}, "
            f"{marks} FROM generate_series(1, {rows}) i"
        )
        self.execute("ALTER TABLE outbox_messages ADD PRIMARY KEY (outbox_id)")

    def vacuum(self) -> None:
        """What autovacuum would have done before anyone reads the table."""
        self.execute("VACUUM ANALYZE outbox_messages")

    def writer(self, statements: str, *options: str) -> Metered:
        """pgbench, repeating the statements. They may use `:n`, a random number."""
        script = self.servers.workspace.path("sql")
        script.write_text(f"\\set n random(1, 1000000)\n{statements};\n")
        return self.servers.spawn(["pgbench", "-n", "-Mprepared", f"-f{script}", *options, self.url])
