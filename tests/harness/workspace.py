"""A scratch directory, with the ports and processes that belong to it."""

import itertools
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from harness.network import HOST
from harness.process import Process, Variables

ROOT = Path(__file__).resolve().parents[2]


class Workspace:
    """Its processes end, and its files go, when `cleanup` closes."""

    def __init__(self, cleanup: ExitStack, name: str, parent: str | None = None) -> None:
        self.cleanup = cleanup
        self.directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=f"outbox-{name}-", dir=parent)))
        # Started by root, Postgres runs as nobody.
        self.directory.chmod(0o711)
        self._serial = itertools.count()

    def port(self) -> int:
        """Reserves a port: while this socket is bound, only a server that names the port can have it."""
        reservation = self.cleanup.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        return int(reservation.getsockname()[1])

    def path(self, suffix: str) -> Path:
        """A new file name."""
        return self.directory / f"{next(self._serial)}.{suffix}"

    def write(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def start(self, *command: str | Path, variables: Variables | None = None) -> Process:
        return self.cleanup.enter_context(Process(command, self.path("log"), variables))
