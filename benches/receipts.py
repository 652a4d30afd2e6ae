"""What receipts cost in WAL, and whether they go when their rows do."""

import time
from collections.abc import Iterator

import meter
from contenders import Bench
from database import Backlog, Database, insert
from metered import Metered
from results import Record
from sinks import Queue

BACKLOG = 40_000
STEADY_MESSAGES = 1500
STEADY_RATE = 500
CHURN_RATE = 1000
CHURN_PERIODS = 4
PERIOD_SECONDS = 10
EVENT = insert(Backlog(1), ":n::int", ":n::int")
INSERT_THEN_DELETE = f"""BEGIN;
{EVENT} RETURNING outbox_id AS id \\gset
DELETE FROM outbox_messages WHERE outbox_id = :id;
COMMIT"""
RECEIPTS = "SELECT count(*), coalesce(sum(pg_column_size(r.*)), 0) FROM outbox_cdc.receipts r"


def wal_share(bench: Bench, contender: str) -> Iterator[Record]:
    """Counts all that the relay writes, so the share of receipts is no more than this."""

    def share(step: str, relay_bytes: int, outbox_bytes: int, messages: int) -> Record:
        return {"step": step, "wal_percent": relay_bytes / outbox_bytes * 100, "wal_bytes": relay_bytes / messages}

    messages = bench.scaled(BACKLOG)
    with Database(bench.servers) as database, Queue(bench.servers) as queue:
        bench.prepare(database, contender)
        outbox_bytes = database.load(Backlog(messages))
        start = database.wal_position()
        with bench.start(contender, flags=["--exit-when-drained"]) as relay:
            relay.finish()
        meter.reach(queue, messages, None)
        yield share("a backlog", database.wal_position() - start, outbox_bytes, messages)

    # A relay that keeps up has few messages to each checkpoint. The same writes without it give the outbox's part.
    messages = bench.scaled(STEADY_MESSAGES)
    with Database(bench.servers) as database:
        start = database.wal_position()
        with database.writer(EVENT, f"-t{messages}") as writer:
            writer.finish()
        outbox_bytes = database.wal_position() - start
    with Database(bench.servers) as database, Queue(bench.servers) as queue:
        bench.prepare(database, contender)
        with bench.start(contender) as relay:
            database.execute(insert(Backlog(1)))
            meter.reach(queue, 1, relay)
            start = database.wal_position()
            with database.writer(EVENT, f"-t{messages}", f"-R{STEADY_RATE}") as writer:
                writer.finish()
            meter.reach(queue, messages + 1, relay)
            relay.stop()
        yield share(f"{STEADY_RATE} msg/s", database.wal_position() - start - outbox_bytes, outbox_bytes, messages)


def largest(database: Database, relay: Metered, seconds: float) -> Record:
    """The most rows and live bytes that the receipts have within a period. Dead rows are autovacuum's concern."""
    deadline = time.monotonic() + seconds
    samples = database.connection.execute(RECEIPTS).fetchall()
    while time.monotonic() < deadline:
        time.sleep(min(seconds, 0.5))
        relay.check()
        samples += database.connection.execute(RECEIPTS).fetchall()
    return {"receipt_rows": max(rows for rows, _ in samples), "receipt_bytes": max(size for _, size in samples)}


def churn(bench: Bench, contender: str) -> Iterator[Record]:
    """Receipts are bounded if later periods have no more of them than earlier ones."""
    seconds = PERIOD_SECONDS * bench.scale
    with Database(bench.servers) as database, Queue(bench.servers) as queue:
        bench.prepare(database, contender)
        with (
            bench.start(contender) as relay,
            database.writer(INSERT_THEN_DELETE, "-c2", f"-R{CHURN_RATE}", "-T86400") as writer,
        ):
            meter.reach(queue, 1, relay)
            for period in range(1, CHURN_PERIODS + 1):
                figures = largest(database, relay, seconds)
                writer.check()
                yield {"step": f"until {period * seconds:g} s", "messages": queue.depth(), **figures}
