"""What the outbox costs an application that commits as fast as it can, with one event to an order."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import limits
import meter
from contenders import Bench
from database import EVENT_TYPE, Backlog, Database, headers, insert, payload
from results import NO_RELAY, OURS, WALSENDER_LIMIT, Record
from sinks import Queue

SECONDS = 2
WRITERS = 4
CONTENT = f"{payload(500, ':n::int')}::json, {headers(':n::int')}::json"
EVENTS = {
    "table": insert(Backlog(1), ":n::int", ":n::int"),
    "tableless": f"SELECT outbox_emit('order', 'o-' || :n::int % 1000, '{EVENT_TYPE}', {CONTENT})",
}


def commit_cost(bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
    for kind in EVENTS:
        for contender in (NO_RELAY, *contenders):
            if kind == "table" or contender in (NO_RELAY, *OURS):
                figures = measure(bench, kind, contender)
                reference = f"table, {NO_RELAY}"
                yield {"step": f"{kind}, {contender}", "contender": contender, "reference_step": reference, **figures}


def measure(bench: Bench, kind: str, contender: str) -> Record:
    with Database(bench.servers) as database, Queue(bench.servers) as queue, ExitStack() as running:
        flags = []
        if kind == "tableless":
            database.apply("emit.sql")
            flags = ["--message-prefix", "outbox"]
        relay = None
        if contender == WALSENDER_LIMIT:
            running.enter_context(limits.discarding_reader(database))
        elif contender != NO_RELAY:
            bench.prepare(database, contender, flags=flags)
            relay = running.enter_context(bench.relay(contender, flags=flags))
            database.execute(EVENTS[kind].replace(":n::int", "1"))
            meter.reach(queue, 1, relay)

        start = database.wal_position()
        broker_before = bench.servers.broker_seconds()
        relay_before = relay.cpu_seconds() if relay else 0
        transaction = f"BEGIN;\nINSERT INTO orders (note) VALUES ('confirmed');\n{EVENTS[kind]};\nCOMMIT"
        with database.writer(transaction, f"-c{WRITERS}", f"-T{bench.scaled(SECONDS)}") as writer:
            writer.finish()
        commits = database.value("SELECT count(*) FROM orders")
        figures = {"commits_per_second": float(re.findall(r"tps = ([\d.]+)", writer.output())[0])}
        if relay:
            # A relay that falls behind leaves the application more of the machine.
            figures["delivered_percent"] = (queue.depth() - 1) / commits * 100
            figures["relay_microseconds"] = (relay.cpu_seconds() - relay_before) / commits * 1e6
            figures["broker_microseconds"] = (bench.servers.broker_seconds() - broker_before) / commits * 1e6
            meter.reach(queue, commits + 1, relay)
        return figures | {"wal_bytes_per_commit": (database.wal_position() - start) / commits}
