"""How long the next message waits after one large transaction on another table."""

import time
from collections.abc import Iterator

import amqp_socket
import meter
from contenders import Bench
from database import Backlog, Database, filler, insert
from results import MEGABYTE, Record
from servers import Link
from sinks import Queue

ROWS = 3_000_000
NOTE_BYTES = 200
PATIENCE_SECONDS = 120


def bulk_elsewhere(bench: Bench, contender: str) -> Iterator[Record]:
    event = insert(Backlog(1))
    with Database(bench.servers) as database, Queue(bench.servers) as queue:
        bench.prepare(database, contender)
        with bench.relay(contender) as relay:
            database.execute(event)
            meter.reach(queue, 1, relay)
            queue.channel.queue_purge(queue.name)
            with amqp_socket.consumer(bench.servers.amqp_ports[Link.PLAIN], queue.name) as consumer:
                consumer.settimeout(PATIENCE_SECONDS)
                rows = f"generate_series(1, {bench.scaled(ROWS)})"
                database.execute(f"INSERT INTO orders (note) SELECT '{filler(NOTE_BYTES)}' FROM {rows}")
                started = time.monotonic()
                database.execute(event)
                try:
                    consumer.recv(1)
                except TimeoutError:
                    raise relay.failure("did not deliver the next message") from None
                waited = time.monotonic() - started
        database.free_slots()
        spilled = database.value("SELECT sum(spill_bytes)::bigint FROM pg_stat_replication_slots")
    yield {"wait_ms": waited * 1e3, "spilled_megabytes": spilled / MEGABYTE}
