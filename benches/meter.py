"""Times messages into a sink."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from process import Failure, Process
from results import ELSEWHERE, RATE, Record
from sinks import Sink

STALL_SECONDS = 30
POLL_SECONDS = 0.04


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


def reach(sink: Sink, count: int, relay: Process | None) -> Sample:
    """Waits for `count` messages. The sample says how many there were by then, so slow polling costs no accuracy."""
    highest, moved = 0, time.monotonic()
    while (depth := sink.depth()) < count:
        if depth > highest:
            highest, moved = depth, time.monotonic()
        elif time.monotonic() - moved > STALL_SECONDS:
            stalled = f"stalled at {depth} of {count} messages"
            raise relay.failure(stalled) if relay else Failure(stalled)
        if relay:
            relay.sample()
        time.sleep(POLL_SECONDS)
    now, servers = time.monotonic(), sink.servers
    cpu, compiler = (relay.cpu_seconds(), relay.compiler_seconds()) if relay else (0, 0)
    return Sample(depth, now, cpu, compiler, servers.postgres_seconds(), servers.broker_seconds(), idle_seconds())


def throughput(sink: Sink, total: int, relay: Process | None) -> Record:
    """The rate and where the CPU time goes, from the first fifth of the messages to the last tenth.

    That leaves out start-up, and the time for which Debezium keeps its last batch in the hope of filling it.
    What a JVM still spends on compiling is given apart, and not charged to the messages.
    """
    start, end = reach(sink, max(1, total // 5), relay), reach(sink, total - total // 10, relay)
    reach(sink, total, relay)
    count, seconds, cpu, compiler, *others = (after - before for before, after in zip(start, end, strict=True))
    if count <= 0:
        raise Failure("the backlog was too small to time: raise --scale")
    figures = {RATE: count / seconds}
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
