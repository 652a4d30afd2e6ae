"""A database that lasts for one measurement, and the application's writes to it."""

import random
from base64 import b64encode
from dataclasses import dataclass
from typing import Any, Self

import psycopg

from process import Process, wait_for
from servers import ROOT, Servers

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
    return (
        "INSERT INTO outbox_messages (aggregate_type, aggregate_id, event_type, payload_json, headers_json) "
        f"SELECT 'order', '{backlog.aggregate_prefix}' || i % {backlog.aggregates}, '{backlog.event_type}', "
        f"{payload(backlog.payload_bytes, 'i')}, {headers('i')} "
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

    def value(self, query: str) -> Any:
        row = self.connection.execute(query).fetchone()
        return row and row[0]

    def wal_position(self) -> int:
        return int(self.value("SELECT pg_current_wal_lsn() - '0/0'"))

    def create_slot(self, name: str) -> None:
        """A publication and then a slot, both called `name`, as an administrator would make them."""
        self.execute(
            f"CREATE PUBLICATION {name} FOR TABLE outbox_messages "
            "WITH (publish = 'insert', publish_via_partition_root = true)"
        )
        self.execute(f"SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')")

    def load(self, backlog: Backlog) -> None:
        """Commits the backlog, and leaves Postgres with nothing to write."""
        step = backlog.rows_per_transaction
        statements = insert(backlog, "t", f"least(t + {step - 1}, {backlog.messages})")
        if others := backlog.other_rows_per_message * step:
            statements += f"; INSERT INTO orders (note) SELECT '{filler(500)}' FROM generate_series(1, {others})"
        self.execute("SET synchronous_commit = off")
        self.execute(
            f"DO $$ BEGIN FOR t IN 1..{backlog.messages} BY {step} LOOP {statements}; COMMIT; END LOOP; END $$"
        )
        self.execute("RESET synchronous_commit")
        self.execute("CHECKPOINT")

    def vacuum(self) -> None:
        """What autovacuum would have done before anyone reads the table."""
        self.execute("VACUUM ANALYZE outbox_messages")

    def writer(self, statements: str, *options: str) -> Process:
        """pgbench, repeating the statements. They may use `:n`, a random number."""
        script = self.servers.path("sql")
        script.write_text(f"\\set n random(1, 1000000)\n{statements};\n")
        return self.servers.spawn(["pgbench", "-n", "-Mprepared", f"-f{script}", *options, self.url])
