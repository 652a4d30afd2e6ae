"""What a relay costs apart from its throughput: the time to start, memory, and CPU at rest."""

import time
from collections.abc import Iterator, Sequence

import amqp_socket
import meter
from contenders import Bench, prepare
from database import Backlog, Database, insert
from drain import Drain
from results import OUTBOX_CDC, Record
from servers import Link
from sinks import Queue


def launch(bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
    """From starting a process, with one row waiting, until a consumer has that row."""
    with Database(bench.servers) as database:
        for contender in contenders:
            prepare(database, contender)
        database.execute(insert(Backlog(1)))
        for contender in contenders:
            with (
                Queue(bench.servers) as queue,
                amqp_socket.consumer(bench.servers.amqp_ports[Link.PLAIN], queue.name) as consumer,
                bench.relay(contender, fresh=True) as relay,
            ):
                try:
                    consumer.recv(1)
                except TimeoutError:
                    raise relay.failure("delivered nothing") from None
                elapsed = time.monotonic() - relay.launched
            yield {"contender": contender, "launch_ms": elapsed * 1e3}


def memory(bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
    """A new process empties a backlog. Its rate is left out, since a new JVM spends it compiling."""
    for record in Drain(Backlog(40_000), fresh_jvm=True)(bench, contenders):
        yield {name: record[name] for name in ("contender", "peak_megabytes")}


def idle(bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
    for contender in contenders:
        # The longest timer in outbox-cdc comes round every five seconds; the others poll far more often.
        seconds = (5 if contender == OUTBOX_CDC else 2) * bench.scale
        with Database(bench.servers) as database, Queue(bench.servers) as queue:
            prepare(database, contender)
            database.execute(insert(Backlog(1)))
            with bench.relay(contender) as relay:
                meter.reach(queue, 1, relay)
                time.sleep(1)
                before = relay.cpu_seconds()
                time.sleep(seconds)
                used = relay.cpu_seconds() - before
                relay.check()
        yield {"contender": contender, "idle_cpu_percent": used / seconds * 100}
