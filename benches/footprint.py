"""What a relay costs apart from its throughput: the time to start, memory, and CPU at rest."""

import time
from collections.abc import Iterator, Sequence

import amqp_socket
import meter
from contenders import Bench, slot_name
from database import Backlog, Database, insert
from drain import Drain
from results import OURS, POLLER, Record
from servers import Link
from sinks import Queue


def launch(bench: Bench, contender: str) -> Iterator[Record]:
    """From the first start of a process, with one row waiting in its slot, until a consumer has that row."""
    with Database(bench.servers) as database, Queue(bench.servers) as queue:
        if contender == POLLER:
            bench.prepare(database, contender)
        else:
            database.create_slot(slot_name(contender))
        database.execute(insert(Backlog(1)))
        with (
            amqp_socket.consumer(bench.servers.amqp_ports[Link.PLAIN], queue.name) as consumer,
            bench.relay(contender, flags=["--start-from", "table"], fresh=True) as relay,
        ):
            try:
                consumer.recv(1)
            except TimeoutError:
                raise relay.failure("delivered nothing") from None
            elapsed = time.monotonic() - relay.launched
    yield {"launch_ms": elapsed * 1e3}


def memory(bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
    """A new process empties a backlog. Its rate is left out, since a new JVM spends it compiling."""
    for record in Drain(Backlog(40_000), fresh_jvm=True)(bench, contenders):
        yield {name: record[name] for name in ("contender", "peak_megabytes")}


def idle(bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
    for contender in contenders:
        # The longest timer in outbox-cdc comes round every five seconds; the others poll far more often.
        seconds = (5 if contender in OURS else 2) * bench.scale
        with Database(bench.servers) as database, Queue(bench.servers) as queue:
            bench.prepare(database, contender)
            database.execute(insert(Backlog(1)))
            with bench.relay(contender) as relay:
                meter.reach(queue, 1, relay)
                time.sleep(1)
                before = relay.cpu_seconds()
                time.sleep(seconds)
                used = relay.cpu_seconds() - before
                relay.check()
        yield {"contender": contender, "idle_cpu_percent": used / seconds * 100}
