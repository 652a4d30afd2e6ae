"""Times messages into a sink."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harness.process import Failure
from metered import Metered
from results import ELSEWHERE, PEAK, RATE, Record
from sinks import Sink

STALL_SECONDS = 30
POLL_SECONDS = 0.04
SHORTEST_SPAN_SECONDS = 0.3


class Sample(NamedTuple):
    depth: int
    time: float
    cpu_seconds: float
    compiler_seconds: float
    postgres_seconds: float
    broker_seconds: float
    idle_seconds: float


def idle_seconds() -> float:
    """How long the cores have had nothing to do, or have waited for the disk."""
    idle, disk = Path("/proc/stat").read_text().split()[4:6]
    return (int(idle) + int(disk)) / os.sysconf("SC_CLK_TCK")


def wait_for_progress(
    read: Callable[[], int], goal: int, relay: Metered | None, unit: str, pause: float, patience: float = STALL_SECONDS
) -> int:
    """Returns the first reading at or past the goal. Gives up only when the readings stop rising."""
    highest = 0
    moved = time.monotonic()
    while (reading := read()) < goal:
        if reading > highest:
            highest = reading
            moved = time.monotonic()
        elif time.monotonic() - moved > patience:
            stalled = f"stalled at {reading} of {goal} {unit}"
            raise relay.failure(stalled) if relay else Failure(stalled)
        if relay:
            relay.sample()
        time.sleep(pause)
    return reading


def reach(sink: Sink, count: int, relay: Metered | None, patience: float = STALL_SECONDS) -> Sample:
    """Waits for `count` messages. The sample says how many there were by then, so slow polling costs no accuracy."""
    depth = wait_for_progress(sink.depth, count, relay, "messages", POLL_SECONDS, patience)
    now, servers = time.monotonic(), sink.servers
    cpu, compiler = (relay.cpu_seconds(), relay.compiler_seconds()) if relay else (0, 0)
    return Sample(depth, now, cpu, compiler, servers.postgres_seconds(), servers.broker_seconds(), idle_seconds())


def throughput(sink: Sink, total: int, relay: Metered | None) -> Record:
    """The rate and where the CPU time goes, from the first fifth of the messages to the last tenth.

    That leaves out start-up, and the time for which Debezium keeps its last batch in the hope of filling it.
    What a JVM still spends on compiling is given apart, and not charged to the messages.
    """
    origin = reach(sink, 0, relay)._replace(depth=0)
    start = reach(sink, max(1, total // 5), relay)
    end = reach(sink, total - total // 10, relay)
    reach(sink, total, relay)
    figures: Record = {}
    if end.time - start.time < SHORTEST_SPAN_SECONDS:
        figures["rough"] = True
    if end.depth <= start.depth:
        # The whole span went by between two looks, as it does at a small scale.
        start = origin
    count, seconds, cpu, compiler, *others = (after - before for before, after in zip(start, end, strict=True))
    figures[RATE] = count / seconds
    figures |= {figure: spent / count * 1e6 for figure, spent in zip(ELSEWHERE, others, strict=True)}
    if relay:
        figures["cpu_microseconds_per_message"] = (cpu - compiler) / count * 1e6
    if compiler:
        figures["jit_percent_of_a_core"] = compiler / seconds * 100
    return figures


def duplicates(sink: Sink, total: int) -> int:
    """The surplus once the sink is at rest."""
    depth, previous = sink.depth(), None
    while depth != previous:
        time.sleep(POLL_SECONDS)
        depth, previous = sink.depth(), depth
    return depth - total


def delivery(sink: Sink, total: int, relay: Metered) -> Record:
    """The throughput of a process of its own, with its peak memory and its duplicates."""
    figures = throughput(sink, total, relay)
    return figures | {PEAK: relay.peak_megabytes(), "duplicates": duplicates(sink, total)}
