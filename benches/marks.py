"""--mark-published on a table with a partition for each of many days."""

from collections.abc import Iterator
from dataclasses import replace

import meter
from contenders import Bench
from database import ORDERS, Backlog, Database
from harness.process import require
from results import PEAK, RATE, Record
from sinks import Queue

DAYS = 1200
# Each partition takes several locks, and a transaction may hold only some thousands.
DAYS_AT_ONCE = 100
EARLIER_ROWS = 600_000
MESSAGES = 36_000
FLAGS = ["--mark-published"]


def spread(backlog: Backlog, days: int) -> Backlog:
    """Gives each day an equal share of the rows, oldest first."""
    age = f"({backlog.messages} - i)::bigint * {days} / {backlog.messages}"
    return replace(backlog, created_at=f"now() - {age} * interval '1 day'")


def mark_partitions(bench: Bench, contender: str) -> Iterator[Record]:
    """Each partition has earlier rows and a share of the backlog. The rate runs from launch until all are marked."""
    days = bench.scaled(DAYS)
    messages = bench.scaled(MESSAGES)
    with Database(bench.servers, ORDERS) as database, Queue(bench.servers) as queue:
        database.apply("outbox_partitioned.sql")
        for newest in range(0, days, DAYS_AT_ONCE):
            oldest = min(newest + DAYS_AT_ONCE, days) - 1
            database.execute(f"SELECT outbox_make_partitions(current_date - {oldest}, current_date - {newest})")
        database.load(spread(Backlog(bench.scaled(EARLIER_ROWS), payload_bytes=50, rows_per_transaction=10_000), days))
        bench.prepare(database, contender, flags=[*FLAGS, "--start-from", "now"])
        database.load(spread(Backlog(messages), days))
        database.vacuum()
        with bench.start(contender, flags=[*FLAGS, "--exit-when-drained"]) as relay:
            seconds = relay.finish()
        marked = database.value("SELECT count(*) FROM outbox_messages WHERE status = 'published'")
        require(marked == messages, f"{marked} rows were marked, not {messages}")
        meter.reach(queue, messages, None)
        yield {RATE: messages / seconds, PEAK: relay.peak_megabytes(), "duplicates": meter.duplicates(queue, messages)}
