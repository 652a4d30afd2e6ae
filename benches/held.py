"""Held messages: setting them aside, what they cost other traffic, and releasing them."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import meter
from contenders import Bench
from database import EVENT_TYPE, Backlog, Database
from harness.network import HOST, get, listening
from metered import Metered
from results import MEGABYTE, PEAK, RATE, Record
from sinks import Queue

OTHERS = 60_000
UNBOUND = "order.disputed"
UNHINDERED = "other traffic, none held"
STATE_BYTES = """
SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
WHERE relnamespace = 'outbox_cdc'::regnamespace AND relkind = 'r'"""
OUTBOX_BYTES = "SELECT pg_total_relation_size('outbox_messages')"


def held_count(port: int) -> int:
    if not listening(port):
        return 0
    metrics = get(f"http://{HOST}:{port}/metrics")
    values = re.findall(r"^outbox_cdc_held_messages(?:\{.*\})? (\S+)$", metrics, re.MULTILINE)
    return round(sum(map(float, values)))


@dataclass(frozen=True)
class Held:
    backlog: Backlog

    def __call__(self, bench: Bench, contender: str) -> Iterator[Record]:
        total = bench.scaled(self.backlog.messages)
        aggregates = bench.scaled(self.backlog.aggregates)
        refused = replace(
            self.backlog, messages=total, aggregates=aggregates, event_type=UNBOUND, aggregate_prefix="disputed-"
        )
        others = Backlog(bench.scaled(OTHERS), self.backlog.payload_bytes)
        port = bench.servers.workspace.port()
        flags = ["--on-failure", "hold-aggregate", "--listen", f"{HOST}:{port}"]

        with Database(bench.servers) as database:

            def cost(relay: Metered) -> Record:
                state = database.value(STATE_BYTES)
                return {
                    PEAK: relay.peak_megabytes(),
                    "state_megabytes": state / MEGABYTE,
                    "times_the_outbox": state / refused_bytes,
                    "log_megabytes": relay.log.stat().st_size / MEGABYTE,
                }

            with Queue(bench.servers, key=EVENT_TYPE) as queue:
                bench.prepare(database, contender, flags=flags)
                database.load(others)
                with bench.start(contender, flags=flags) as relay:
                    yield {"step": UNHINDERED, **meter.delivery(queue, others.messages, relay)}
                    relay.stop()

            earlier_bytes = database.value(OUTBOX_BYTES)
            database.load(refused)
            refused_bytes = max(1, database.value(OUTBOX_BYTES) - earlier_bytes)
            with bench.start(contender, flags=flags) as relay:
                meter.wait_for_progress(lambda: held_count(port), total, relay, "messages held", 0.1)
                yield {"step": "holding, from launch", RATE: total / (time.monotonic() - relay.launched), **cost(relay)}
                relay.stop()

            database.load(others)
            with Queue(bench.servers, key=EVENT_TYPE) as queue, bench.start(contender, flags=flags) as relay:
                figures = meter.delivery(queue, others.messages, relay)
                yield {"step": "other traffic, all held", "reference_step": UNHINDERED, **figures}
                with (
                    Queue(bench.servers, name="released", key=UNBOUND) as released,
                    bench.command(contender, "held", "retry", "--all", "--yes") as retry,
                ):
                    retry.finish()
                    seconds = meter.reach(released, total, relay).time - retry.launched
                    yield {
                        "step": "held retry, from the command",
                        "reference_step": UNHINDERED,
                        RATE: total / seconds,
                        "duplicates": meter.duplicates(released, total),
                        **cost(relay),
                    }
