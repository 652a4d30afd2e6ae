"""AMQP 0-9-1 on a bare socket, where a client library's cost per message would distort the figure."""

import socket
import ssl
from pathlib import Path
from typing import Any

from pika import frame, spec

from harness.network import HOST
from harness.process import Failure

CHANNEL = 1
FRAME_MAX = 131_072
FRAME_OVERHEAD = 8


def call(connection: socket.socket, channel: int, method: Any) -> None:
    connection.sendall(frame.Method(channel, method).marshal())
    read_reply(connection)


def read_reply(connection: socket.socket) -> None:
    """Reads one frame and no further."""
    received = b""
    while (reply := frame.decode_frame(received)[1]) is None:
        if not (byte := connection.recv(1)):
            raise Failure("the broker closed the connection")
        received += byte
    if isinstance(reply.method, spec.Connection.Close | spec.Channel.Close):
        raise Failure(f"the broker refused: {reply.method.reply_text}")


def open_channel(port: int, authority: Path | None = None) -> socket.socket:
    connection = socket.create_connection((HOST, port), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if authority:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(authority)
        connection = context.wrap_socket(connection, server_hostname=HOST)
    connection.sendall(frame.ProtocolHeader().marshal())
    read_reply(connection)
    call(connection, 0, spec.Connection.StartOk({}, "PLAIN", "\0guest\0guest"))
    connection.sendall(frame.Method(0, spec.Connection.TuneOk(CHANNEL, FRAME_MAX, 0)).marshal())
    call(connection, 0, spec.Connection.Open("/"))
    call(connection, CHANNEL, spec.Channel.Open())
    return connection


def publisher(port: int, authority: Path | None) -> socket.socket:
    connection = open_channel(port, authority)
    call(connection, CHANNEL, spec.Confirm.Select())
    return connection


def consumer(port: int, queue: str) -> socket.socket:
    """A connection on which nothing but the queue's messages will arrive."""
    connection = open_channel(port)
    call(connection, CHANNEL, spec.Basic.Consume(queue=queue, no_ack=True))
    return connection


def encode_publish(exchange: str, key: str, properties: dict[str, Any], body: bytes) -> bytes:
    step = FRAME_MAX - FRAME_OVERHEAD
    frames = [
        frame.Method(CHANNEL, spec.Basic.Publish(exchange=exchange, routing_key=key, mandatory=True)),
        frame.Header(CHANNEL, len(body), spec.BasicProperties(**properties)),
        *(frame.Body(CHANNEL, body[start : start + step]) for start in range(0, len(body), step)),
    ]
    return b"".join(part.marshal() for part in frames)
