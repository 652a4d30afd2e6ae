"""Where messages arrive, and how many have. A sink is deleted at the end of its `with` block."""

from typing import Self

from servers import Servers
from stream_socket import StreamConnection

EXCHANGE = "outbox"
PARTITIONS = 3


class Queue:
    def __init__(
        self, servers: Servers, kind: str = "quorum", name: str = "sink", key: str = "#", exchange: str = EXCHANGE
    ) -> None:
        self.servers = servers
        self.name = name
        self.relay_flags: list[str] = []
        self.channel = servers.broker.channel()
        self.channel.exchange_declare(exchange, "topic", durable=True)
        self.channel.queue_declare(name, durable=True, arguments={"x-queue-type": kind})
        self.channel.queue_bind(name, exchange, key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.queue_delete(self.name)
        self.channel.close()

    def depth(self) -> int:
        return int(self.channel.queue_declare(self.name, passive=True).method.message_count)


class Stream:
    """A stream, or a super stream, which the relay creates."""

    def __init__(self, servers: Servers, partitioned: bool = False) -> None:
        self.servers = servers
        self.name = "events"
        self.channel = servers.broker.channel()
        self.connection = StreamConnection(servers.rabbitmq.stream_port)
        self.relay_flags = ["--stream-url", servers.rabbitmq.stream_url, "--stream", self.name]
        self.partitions = [self.name]
        if partitioned:
            self.relay_flags += ["--partitions", str(PARTITIONS)]
            self.partitions = [f"{self.name}-{index}" for index in range(PARTITIONS)]
        self.last_offsets: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        for partition in self.partitions:
            self.channel.queue_delete(partition)
        self.channel.exchange_delete(self.name)
        self.channel.close()

    def create(self) -> None:
        for partition in self.partitions:
            self.channel.queue_declare(partition, durable=True, arguments={"x-queue-type": "stream"})

    def depth(self) -> int:
        """Exact at rest. While the stream grows it leaves out the last chunk, which is dear to fetch."""
        offsets = [self.connection.last_chunk_offset(partition) for partition in self.partitions]
        at_rest, self.last_offsets = offsets == self.last_offsets, offsets
        return sum(
            self.connection.length(partition) if at_rest else offset
            for partition, offset in zip(self.partitions, offsets, strict=True)
            if offset >= 0
        )


Sink = Queue | Stream


def open_sink(servers: Servers, kind: str) -> Sink:
    if kind in ("stream", "super-stream"):
        return Stream(servers, partitioned=kind == "super-stream")
    return Queue(servers, kind)
