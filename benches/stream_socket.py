"""Just enough of RabbitMQ's stream protocol to count a stream's messages and to publish prepared ones."""

import socket
import struct
from enum import IntEnum
from typing import Any

from harness.network import HOST
from harness.process import Failure

OK = 1
RESPONSE = 0x8000
OFFSET_LAST = 2


class Command(IntEnum):
    DECLARE_PUBLISHER = 1
    PUBLISH = 2
    SUBSCRIBE = 7
    DELIVER = 8
    UNSUBSCRIBE = 12
    PEER_PROPERTIES = 17
    SASL_HANDSHAKE = 18
    SASL_AUTHENTICATE = 19
    TUNE = 20
    OPEN = 21
    STREAM_STATS = 28


def string(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()


def sized(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data


def encode_frame(command: Command, content: bytes) -> bytes:
    return sized(struct.pack(">HH", command, 1) + content)


def encode_publish(first_id: int, messages: list[bytes]) -> bytes:
    entries = (struct.pack(">Q", number) + sized(message) for number, message in enumerate(messages, first_id))
    return encode_frame(Command.PUBLISH, struct.pack(">BI", 0, len(messages)) + b"".join(entries))


def encode_message(properties: dict[str, Any], body: bytes) -> bytes:
    """An AMQP 1.0 message: the properties, application-properties and data sections."""

    def value(item: str | int | None) -> bytes:
        if isinstance(item, str):
            return bytes([0xA1, len(item)]) + item.encode()
        return b"\x40" if item is None else struct.pack(">Bi", 0x71, item)

    def compound(code: int, items: list[bytes]) -> bytes:
        return bytes([code]) + sized(struct.pack(">I", len(items)) + b"".join(items))

    fields = [
        value(properties.get(name)) for name in ("message_id", "user_id", "to", "type", "reply_to", "correlation_id")
    ]
    symbol = b"\xa3" + value(properties["content_type"])[1:]
    created = struct.pack(">Bq", 0x83, properties["timestamp"] * 1000)
    sections = {
        0x73: compound(0xD0, [*fields, symbol, value(None), value(None), created]),
        0x74: compound(0xD1, [value(item) for header in properties["headers"].items() for item in header]),
        0x75: b"\xb0" + sized(body),
    }
    return b"".join(bytes([0x00, 0x53, code]) + section for code, section in sections.items())


class StreamConnection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection((HOST, port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")
        self._require(Command.PEER_PROPERTIES, struct.pack(">I", 0))
        self._require(Command.SASL_HANDSHAKE, b"")
        self._require(Command.SASL_AUTHENTICATE, string("PLAIN") + sized(b"\0guest\0guest"))
        frame_max = self._read(Command.TUNE)[:4]
        self.socket.sendall(encode_frame(Command.TUNE, frame_max + struct.pack(">I", 0)))
        self._require(Command.OPEN, string("/"))

    def close(self) -> None:
        self.reader.close()
        self.socket.close()

    def declare_publisher(self, stream: str) -> None:
        """A named publisher, so that the broker deduplicates as it does for the relay."""
        self._require(Command.DECLARE_PUBLISHER, b"\0" + string("limit") + string(stream))

    def last_chunk_offset(self, stream: str) -> int:
        """Where the newest committed chunk starts, or -1 if the stream is empty or missing."""
        statistics = self._call(Command.STREAM_STATS, string(stream))
        if statistics is None:
            return -1
        return int.from_bytes(statistics.split(b"committed_chunk_id")[1][:8], signed=True)

    def length(self, stream: str) -> int:
        """The number of messages in a stream that has some. This fetches its last chunk."""
        self._require(Command.SUBSCRIBE, b"\0" + string(stream) + struct.pack(">HHI", OFFSET_LAST, 1, 0))
        records, first_offset = struct.unpack_from(">5xI16xQ", self._read(Command.DELIVER))
        self._require(Command.UNSUBSCRIBE, b"\0")
        return int(first_offset + records)

    def _read(self, key: int) -> bytes:
        while data := self.reader.read(int.from_bytes(self.reader.read(4))):
            if int.from_bytes(data[:2]) == key:
                return data[4:]
        raise Failure("the broker closed the stream connection")

    def _call(self, command: Command, content: bytes) -> bytes | None:
        self.socket.sendall(encode_frame(command, struct.pack(">I", 0) + content))
        response = self._read(command | RESPONSE)
        return response[6:] if int.from_bytes(response[4:6]) == OK else None

    def _require(self, command: Command, content: bytes) -> None:
        if self._call(command, content) is None:
            raise Failure(f"the broker refused {command.name}")
