"""The time from just before an INSERT to a consumer of a quorum queue, under a steady writer."""

import bisect
import itertools
import re
import socket
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import amqp_socket
import meter
from contenders import Bench
from database import Backlog, Database, insert
from harness.process import Failure
from results import POLLING, Record
from servers import Link
from sinks import Queue

WARM_UP_SECONDS = 1
WRITERS = 4
# Debezium sends the payload as a JSON string, with its quotes escaped.
WRITTEN_AT = re.compile(rb'at\\?": (\d+\.\d+),')


def receive_delays(consumer: socket.socket, total: int) -> list[tuple[float, float]]:
    """Each message's time of writing and its delay. Nothing is parsed until the last has arrived."""
    chunks, times, count, tail = [], [], 0, b""
    marker = b'"note'
    while count < total:
        if not (chunk := consumer.recv(1 << 16)):
            raise Failure("the broker closed the consumer's connection")
        times.append(time.time())
        chunks.append(chunk)
        joined = tail + chunk
        count += joined.count(marker)
        tail = joined[1 - len(marker) :]
    ends = list(itertools.accumulate(map(len, chunks)))
    return [
        (float(match[1]), times[bisect.bisect_left(ends, match.end())] - float(match[1]))
        for match in WRITTEN_AT.finditer(b"".join(chunks))
    ]


@dataclass(frozen=True)
class Latency:
    rate: int
    seconds: int
    rows_per_transaction: int = 1

    def __call__(self, bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
        for contender in contenders:
            with Database(bench.servers) as database, Queue(bench.servers) as queue:
                bench.prepare(database, contender)
                if contender == POLLING:
                    database.apply("notify.sql")
                with bench.relay(contender) as relay:
                    database.execute(insert(Backlog(1)))
                    meter.reach(queue, 1, relay)
                    queue.channel.queue_purge(queue.name)
                    try:
                        figures = self._measure(bench, database, queue)
                    except TimeoutError:
                        raise relay.failure("stalled") from None
            yield {"contender": contender, **figures}

    def _measure(self, bench: Bench, database: Database, queue: Queue) -> Record:
        rows = self.rows_per_transaction
        warm_up = self.rate * WARM_UP_SECONDS
        each = (warm_up + max(100, bench.scaled(self.rate * self.seconds))) // (rows * WRITERS)
        statement = insert(Backlog(rows), ":n::int", f":n::int + {rows - 1}")
        with (
            amqp_socket.consumer(bench.servers.amqp_ports[Link.PLAIN], queue.name) as consumer,
            database.writer(statement, f"-c{WRITERS}", f"-R{self.rate / rows}", f"-t{each}"),
        ):
            written, delays = zip(*sorted(receive_delays(consumer, each * rows * WRITERS))[warm_up:], strict=True)
        cuts = statistics.quantiles(delays, n=100, method="inclusive")
        return {
            "p50_ms": cuts[49] * 1e3,
            "p99_ms": cuts[98] * 1e3,
            "samples": len(delays),
            "written_per_second": len(written) / (written[-1] - written[0]),
        }
