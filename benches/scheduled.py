"""Messages for tomorrow: storing them, and what they cost other traffic."""

import time
from collections.abc import Iterator

import meter
from contenders import Bench
from database import Backlog, Database, insert
from harness.process import require
from results import PEAK, RATE, Record
from sinks import Queue

SCHEDULED = 1_000_000
OTHERS = 60_000
UNHINDERED = "other traffic, none scheduled"
CONFIRMED = "SELECT (confirmed_flush_lsn - '0/0')::bigint FROM pg_replication_slots"


def scheduled(bench: Bench, contender: str) -> Iterator[Record]:
    with Database(bench.servers) as database:
        with Queue(bench.servers):
            bench.prepare(database, contender)
        for run in range(1, bench.runs + 1):
            yield {"step": UNHINDERED, "run": run, **other_traffic(bench, database, contender)}
        yield {"step": "storing, from launch", **store(bench, database, contender)}
        for run in range(1, bench.runs + 1):
            figures = other_traffic(bench, database, contender)
            yield {"step": "other traffic, all scheduled", "run": run, "reference_step": UNHINDERED, **figures}


def other_traffic(bench: Bench, database: Database, contender: str) -> Record:
    backlog = Backlog(bench.scaled(OTHERS))
    database.load(backlog)
    with Queue(bench.servers) as queue, bench.start(contender) as relay:
        figures = meter.delivery(queue, backlog.messages, relay)
        relay.stop()
    return figures


def store(bench: Bench, database: Database, contender: str) -> Record:
    total = bench.scaled(SCHEDULED)
    database.load(Backlog(total, payload_bytes=100, rows_per_transaction=100, available_at="now() + interval '1 day'"))
    end = database.wal_position()
    # The slot need not confirm idle WAL. It does confirm this message, once all before it are stored.
    database.execute(insert(Backlog(1)))
    with Queue(bench.servers) as queue, bench.start(contender) as relay:
        meter.wait_for_progress(lambda: int(database.value(CONFIRMED)), end, relay, "bytes of WAL confirmed", 0.1)
        figures = {RATE: total / (time.monotonic() - relay.launched), PEAK: relay.peak_megabytes()}
        meter.reach(queue, 1, relay)
        relay.stop()
        early = meter.duplicates(queue, 1)
    require(not early, f"{early} of {total} scheduled messages were sent early")
    return figures
