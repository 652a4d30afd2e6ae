"""The physical limits: the broker with no Postgres behind it, and a walsender with no broker in front."""

import contextlib
import select
import socket
import struct
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import amqp_socket
import stream_socket
from contenders import Route, slot_name
from database import Backlog, Database, filler
from harness.network import HOST
from harness.process import Failure, wait_for
from results import RATE, WALSENDER_LIMIT, Record
from servers import Link, Servers
from sinks import EXCHANGE, Sink, Stream

WRITE_BYTES = 256 * 1024
SMALL_BUFFER_BYTES = 48 * 1024


def properties(backlog: Backlog, number: int) -> dict[str, Any]:
    """What outbox-cdc sends with a row."""
    correlation_id = f"{number:c>32x}"
    return {
        "message_id": str(uuid.uuid4()),
        "type": backlog.event_type,
        "content_type": "application/json",
        "timestamp": int(time.time()),
        "correlation_id": correlation_id,
        "delivery_mode": 2,
        "headers": {
            "correlation_id": correlation_id,
            "event_type": backlog.event_type,
            "event_version": 1,
            "aggregate_type": "order",
            "aggregate_id": f"{backlog.aggregate_prefix}{number}",
            "outbox_position": f"{number:016X}-{0:010X}",
        },
    }


def batches(backlog: Backlog) -> list[range]:
    step = max(1, WRITE_BYTES // backlog.payload_bytes)
    return [range(start, min(start + step, backlog.messages)) for start in range(0, backlog.messages, step)]


def routing_keys(backlog: Backlog, route: Route) -> list[str]:
    if backlog.numbered_types:
        return [f"{backlog.event_type}.{number}" for number in range(backlog.messages)]
    if route.key_per_aggregate:
        aggregates = min(backlog.aggregates, backlog.messages)
        return [f"{backlog.event_type}.{backlog.aggregate_prefix}{number}" for number in range(aggregates)]
    return [backlog.event_type]


def amqp_writes(backlog: Backlog, route: Route) -> list[bytes]:
    body = filler(backlog.payload_bytes).encode()
    frames = [
        amqp_socket.encode_publish(EXCHANGE, key, properties(backlog, number), body)
        for number, key in enumerate(routing_keys(backlog, route))
    ]
    return [b"".join(frames[number % len(frames)] for number in batch) for batch in batches(backlog)]


def stream_writes(backlog: Backlog) -> list[bytes]:
    message = stream_socket.encode_message(properties(backlog, 0), filler(backlog.payload_bytes).encode())
    return [stream_socket.encode_publish(batch.start, [message] * len(batch)) for batch in batches(backlog)]


def pump(connection: socket.socket, writes: list[bytes]) -> None:
    """Writes as fast as the broker reads, and throws its confirms away."""
    with contextlib.suppress(OSError, ValueError):
        for data in writes:
            connection.sendall(data)
            while select.select([connection], [], [], 0)[0] and connection.recv(1 << 16):
                pass


@contextlib.contextmanager
def flood(servers: Servers, sink: Sink, backlog: Backlog, route: Route) -> Iterator[None]:
    """Publishes the backlog from frames encoded beforehand, with confirms on and no window."""
    if isinstance(sink, Stream):
        sink.create()
        stream = stream_socket.StreamConnection(servers.rabbitmq.stream_port)
        stream.declare_publisher(sink.name)
        stream.reader.close()
        connection, writes = stream.socket, stream_writes(backlog)
    else:
        writes = amqp_writes(backlog, route)
        authority = servers.authority if route.link is Link.TLS else None
        connection = amqp_socket.publisher(servers.amqp_ports[route.link], authority)
    with connection:
        threading.Thread(target=pump, args=(connection, writes), daemon=True).start()
        yield


def start_replication(database: Database, small_buffer: bool) -> socket.socket:
    slot = slot_name(WALSENDER_LIMIT)
    connection = socket.socket()
    if small_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SMALL_BUFFER_BYTES)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SMALL_BUFFER_BYTES // 3)
    connection.settimeout(0.1)
    connection.connect((HOST, database.servers.postgres.port))
    startup = f"user\0postgres\0database\0{database.name}\0replication\0database\0\0".encode()
    query = f"START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names '{slot}')\0".encode()
    connection.sendall(struct.pack(">IHH", len(startup) + 8, 3, 0) + startup)
    connection.sendall(struct.pack(">cI", b"Q", len(query) + 4) + query)
    return connection


def walsender(database: Database, backlog: Backlog) -> Record:
    """The best of a few passes, with and without a small receive buffer: a limit is the most that can be had."""
    rates: list[float] = []
    started = time.monotonic()
    while len(rates) < 4 or time.monotonic() - started < 2:
        rates.append(read_slot(database, backlog, small_buffer=len(rates) % 2 == 1))
        database.free_slots()
    return {RATE: max(rates)}


def read_slot(database: Database, backlog: Backlog, small_buffer: bool) -> float:
    """Reads the slot in the clear without parsing it. Bytes stand for messages, which are all one size."""
    sent = f"SELECT max(sent_lsn) >= '{database.value('SELECT pg_current_wal_flush_lsn()')}' FROM pg_stat_replication"
    buffer = bytearray(1 << 22)
    received, samples = 0, [(0, time.monotonic())]
    with start_replication(database, small_buffer) as connection:
        while True:
            try:
                count = connection.recv_into(buffer)
            except TimeoutError:
                if received > backlog.messages * backlog.payload_bytes and database.value(sent):
                    break
                count = None
            if count == 0 or time.monotonic() - samples[-1][1] > 30:
                raise Failure("the walsender stopped")
            if count:
                received += count
                samples.append((received, time.monotonic()))
                # A reader that is woken for every row slows the walsender down.
                if count < WRITE_BYTES:
                    time.sleep(0.0005)
    warm, done = (next(sample for sample in samples if sample[0] >= received * part) for part in (0.2, 0.9))
    if warm == done:
        # One read had the whole span, as it does at a small scale.
        warm = samples[0]
    return (done[0] - warm[0]) / received * backlog.messages / (done[1] - warm[1])


@contextlib.contextmanager
def discarding_reader(database: Database) -> Iterator[None]:
    """Follows a new slot and publishes nothing. No relay that reads the WAL as it comes costs the application less."""
    slot = slot_name(WALSENDER_LIMIT)
    database.create_slot(slot)
    options = ["--option=proto_version=1", f"--option=publication_names={slot}", "--fsync-interval=0"]
    command = ["pg_recvlogical", "--start", f"--slot={slot}", *options, "--file=/dev/null", f"--dbname={database.url}"]
    with database.servers.spawn(command) as reader:
        wait_for(lambda: database.value("SELECT active FROM pg_replication_slots"), "pg_recvlogical to connect")
        yield
        reader.check()
