"""A first start on a large table, and `verify` once its rows are delivered. One load serves both."""

from collections.abc import Iterator

import meter
from contenders import Bench
from database import Database
from results import BASELINE, MEGABYTE, PEAK, Record
from sinks import Queue, Stream

ROWS = 5_000_000
FLAGS = ["--start-from", "table"]
PATIENCE_SECONDS = 300


def large_table(bench: Bench, contender: str) -> Iterator[Record]:
    rows = bench.scaled(ROWS)
    with Database(bench.servers) as database:
        database.load_history(rows, sent=False)
        database.apply("indexes.sql")
        database.vacuum()
        database.execute("CHECKPOINT")
        database.reconnect()
        for run in range(1, bench.runs + 1):
            yield {"step": "first message", "run": run, "rows": rows, **first_message(bench, database, contender)}
            database.forget_relays()
        # A baseline may be from before `verify`.
        if contender == BASELINE:
            return

        yield {"step": "backfill into a stream", "rows": rows, **backfill(bench, database, contender, rows)}
        database.execute("ANALYZE")
        for run in range(1, bench.runs + 1):
            # Each run asks for another row, from a part of the table further on.
            position = rows * run // (bench.runs + 1)
            message_id = database.value(f"SELECT outbox_id::text FROM outbox_messages OFFSET {position} LIMIT 1")
            figures = bench.run(contender, "verify", "--id", message_id)
            yield {"step": "verify --id", "run": run, "rows": rows, **figures}
            yield {"step": "verify", "run": run, "rows": rows, **bench.run(contender, "verify")}


def temporary_megabytes(database: Database) -> float:
    """All that this database's sessions have written to temporary files so far."""
    database.disconnect_others()
    return float(
        database.value("SELECT temp_bytes FROM pg_stat_database WHERE datname = current_database()") / MEGABYTE
    )


def first_message(bench: Bench, database: Database, contender: str) -> Record:
    before = temporary_megabytes(database)
    with Queue(bench.servers) as queue, bench.start(contender, flags=FLAGS) as relay:
        seconds = meter.reach(queue, 1, relay, PATIENCE_SECONDS).time - relay.launched
        peak = relay.peak_megabytes()
    return {"seconds": seconds, PEAK: peak, "temporary_megabytes": temporary_megabytes(database) - before}


def backfill(bench: Bench, database: Database, contender: str, rows: int) -> Record:
    before = temporary_megabytes(database)
    with Stream(bench.servers) as stream:
        with bench.start(contender, flags=[*FLAGS, *stream.relay_flags, "--exit-when-drained"]) as relay:
            figures = {"seconds": relay.finish(), PEAK: relay.peak_megabytes()}
        meter.reach(stream, rows, None)
        figures["duplicates"] = meter.duplicates(stream, rows)
    return figures | {"temporary_megabytes": temporary_megabytes(database) - before}
