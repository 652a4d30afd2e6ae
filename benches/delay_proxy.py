"""delay_proxy.py PORT TARGET_PORT SECONDS: forwards loopback connections, delaying each direction."""

import contextlib
import select
import socket
import sys
import threading
import time
from collections import deque

HOST = "127.0.0.1"
# Reads are at least this far apart, so that a client that writes each message alone costs no more to carry.
GATHER_SECONDS = 0.0002


def forward(source: socket.socket, target: socket.socket, delay: float) -> None:
    travelling: deque[tuple[float, bytes]] = deque()
    buffer = memoryview(bytearray(1 << 20))
    with contextlib.suppress(OSError):
        while True:
            timeout = max(0, travelling[0][0] - time.monotonic()) if travelling else None
            if select.select([source], [], [], timeout)[0]:
                data = bytes(buffer[: source.recv_into(buffer)])
                travelling.append((time.monotonic() + delay, data))
                time.sleep(GATHER_SECONDS)
            while travelling and travelling[0][0] <= time.monotonic():
                if not (data := travelling.popleft()[1]):
                    raise ConnectionResetError
                target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def main(port: int, target_port: int, delay: float) -> None:
    listener = socket.create_server((HOST, port))
    while True:
        ends = listener.accept()[0], socket.create_connection((HOST, target_port))
        for source, target in ends, ends[::-1]:
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=forward, args=(source, target, delay), daemon=True).start()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
