"""An operator's commands, on a table that is not the standard one and has no index but its key."""

from collections.abc import Iterator
from dataclasses import dataclass

import meter
from contenders import Bench, slot_name
from database import Database
from results import Record
from sinks import Queue

TABLE = """
CREATE TABLE outbox_messages (
    id bigserial PRIMARY KEY, aggregate_type varchar(64), aggregate_id uuid, event_type varchar(64), payload text,
    created_at timestamp NOT NULL DEFAULT clock_timestamp(), available_at timestamptz)"""
ROWS_PER_TRANSACTION = 250
EVENT_TYPE = "invoice.issued"
DRAIN = "--exit-when-drained"


def write(database: Database, rows: int, available_at: str = "NULL") -> None:
    """Payloads are up to 1 kB, and an aggregate comes round again after 5,000 rows."""
    insert = (
        "INSERT INTO outbox_messages (aggregate_type, aggregate_id, event_type, payload, available_at) "
        f"SELECT 'invoice', md5((i % 5000)::text)::uuid, '{EVENT_TYPE}', repeat(md5(i::text), 1 + i % 32), "
        f"{available_at} FROM generate_series(t, least(t + {ROWS_PER_TRANSACTION - 1}, {rows})) i"
    )
    database.execute(
        f"DO $$ BEGIN FOR t IN 1..{rows} BY {ROWS_PER_TRANSACTION} LOOP {insert}; COMMIT; END LOOP; END $$"
    )


@dataclass(frozen=True)
class Operating:
    """Each stage writes so many rows, and deals with them in another way. The table ends with five times as many."""

    rows: int
    reference: str | None = None

    def __call__(self, bench: Bench, contender: str) -> Iterator[Record]:
        rows = bench.scaled(self.rows)

        def timed(step: str, *command: str) -> Record:
            reference = {"reference": f"{self.reference}: {step}"} if self.reference else {}
            return {"step": step, "rows": rows, **reference, **bench.run(contender, *command)}

        with Database(bench.servers, TABLE) as database, Queue(bench.servers) as queue:
            write(database, rows)
            yield timed("first start", DRAIN)
            meter.reach(queue, rows, None)

            bench.run(contender, "held", "add", "--event-type", EVENT_TYPE)
            write(database, rows)
            yield timed("doctor", "doctor")
            yield timed("slot peek", "slot", "peek")
            yield timed("verify, with a backlog", "verify")
            yield timed("set a type aside", DRAIN)
            yield timed("held list", "held", "list")
            yield timed("held retry", "held", "retry", "--event-type", EVENT_TYPE, "--yes")
            yield timed("release", DRAIN)
            meter.reach(queue, 2 * rows, None)

            write(database, rows, "now() + interval '1 day'")
            yield timed("store scheduled", DRAIN)
            yield timed("held discard", "held", "discard", "--scheduled", "--yes")

            write(database, rows)
            end = database.value("SELECT pg_current_wal_flush_lsn()::text")
            yield timed("slot advance", "slot", "advance", "--to", end, "--yes")

            database.free_slots()
            database.execute(f"SELECT pg_drop_replication_slot('{slot_name(contender)}')")
            write(database, rows)
            yield timed("slot reset", "slot", "reset", "--yes")
            yield timed("send what was missed", DRAIN)
            meter.reach(queue, 4 * rows, None)
            yield timed("prune", "prune", "--older-than", "0s", "--yes")
            yield timed("slot drop", "slot", "drop", "--yes")
