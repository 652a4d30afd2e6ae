"""Held messages: setting them aside, what they cost other traffic, and releasing them."""

import re
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import meter
from contenders import Bench, prepare
from database import EVENT_TYPE, Backlog, Database
from process import Process
from results import OUTBOX_CDC, RATE, Record
from servers import HOST, free_ports, listening
from sinks import Queue

HELD, HELD_AGGREGATES, OTHERS = 100_000, 10_000, 60_000
UNBOUND = "order.disputed"


def held_count(port: int) -> int:
    if not listening(port):
        return 0
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{HOST}:{port}/metrics", timeout=10) as response:
        values = re.findall(r"^outbox_cdc_held_messages(?:\{.*\})? (\S+)$", response.read().decode(), re.MULTILINE)
    return round(sum(map(float, values)))


def wait_until_held(relay: Process, port: int, total: int) -> None:
    count, moved = 0, time.monotonic()
    while count < total:
        time.sleep(0.1)
        relay.check()
        if (now := held_count(port)) > count:
            count, moved = now, time.monotonic()
        elif time.monotonic() - moved > meter.STALL_SECONDS:
            raise relay.failure(f"stalled with {count} of {total} messages held")


def held(bench: Bench, _: Sequence[str]) -> Iterator[Record]:
    for record in steps(bench):
        yield {"contender": OUTBOX_CDC, **record}


def steps(bench: Bench) -> Iterator[Record]:
    refused = Backlog(
        bench.scaled(HELD), aggregates=bench.scaled(HELD_AGGREGATES), event_type=UNBOUND, aggregate_prefix="disputed-"
    )
    others = Backlog(bench.scaled(OTHERS))
    [port] = free_ports(1)

    def start() -> AbstractContextManager[Process]:
        return bench.relay(OUTBOX_CDC, flags=["--on-failure", "hold-aggregate", "--listen", f"{HOST}:{port}"])

    def other_traffic(queue: Queue, relay: Process) -> Record:
        figures = meter.throughput(queue, others.messages, relay)
        return figures | {
            "peak_megabytes": relay.peak_megabytes(),
            "duplicates": meter.duplicates(queue, others.messages),
        }

    with Database(bench.servers) as database:
        prepare(database, OUTBOX_CDC)
        database.load(others)
        with Queue(bench.servers, key=EVENT_TYPE) as queue, start() as relay:
            yield {"step": "other traffic, none held", **other_traffic(queue, relay)}
            relay.stop()

        database.load(refused)
        with start() as relay:
            wait_until_held(relay, port, refused.messages)
            rate = refused.messages / (time.monotonic() - relay.launched)
            yield {"step": "holding, from launch", RATE: rate, "peak_megabytes": relay.peak_megabytes()}
            relay.stop()

        database.load(others)
        with Queue(bench.servers, key=EVENT_TYPE) as queue, start() as relay:
            reference = "held: other traffic, none held"
            yield {"step": "other traffic, all held", "reference": reference, **other_traffic(queue, relay)}
            with (
                Queue(bench.servers, name="released", key=UNBOUND) as released,
                bench.command("held", "retry", "--all", "--yes") as retry,
            ):
                retry.finish()
                rate = refused.messages / (meter.reach(released, refused.messages, relay).time - retry.launched)
                yield {
                    "step": "held retry, from the command",
                    RATE: rate,
                    "peak_megabytes": relay.peak_megabytes(),
                    "duplicates": meter.duplicates(released, refused.messages),
                }
