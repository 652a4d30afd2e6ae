"""A private Postgres and RabbitMQ on loopback, each reachable in the clear and over TLS."""

import itertools
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from pathlib import Path

import pika
import psycopg

from process import Process, cpu_clock, wait_for

ROOT = Path(__file__).resolve().parent.parent
HOST = "127.0.0.1"
ROUND_TRIP_SECONDS = 0.002

# No checkpoint or vacuum starts in the middle of a measurement. Durability is as it ships.
POSTGRES_SETTINGS = ["shared_buffers=512MB", "max_wal_size=16GB", "checkpoint_timeout=1h", "autovacuum=off"]


class Link(Enum):
    """How a relay reaches the servers."""

    PLAIN = auto()
    TLS = auto()
    DISTANT_BROKER = auto()


def free_ports(count: int) -> list[int]:
    with ExitStack() as probes:
        return [probes.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Servers:
    """Starts both. They end, and their files go, when `cleanup` closes."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        self.dir = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="outbox-bench-")))
        self.dir.chmod(0o755)
        self.serial = itertools.count()
        self.postgres_port, self.stream_port, dist_port, epmd_port, *amqp_ports = free_ports(4 + len(Link))
        self.amqp_ports = dict(zip(Link, amqp_ports, strict=True))
        self.authority = self.dir / "ca.pem"
        self._make_certificates()
        self.broker_process = self._start_broker(dist_port, epmd_port)
        postgres = self._start_postgres()
        delay = (self.amqp_ports[Link.DISTANT_BROKER], self.amqp_ports[Link.PLAIN], ROUND_TRIP_SECONDS / 2)
        cleanup.enter_context(self.spawn([sys.executable, ROOT / "benches/delay_proxy.py", *map(str, delay)]))

        for server, ready in (postgres, "ready to accept connections"), (self.broker_process, "completed with"):
            server.wait_for_output(ready, 90)
        self.admin = cleanup.enter_context(psycopg.connect(self.database_url("postgres"), autocommit=True))
        self.broker = pika.BlockingConnection(pika.URLParameters(f"{self.amqp_url()}?heartbeat=0"))

    def path(self, suffix: str) -> Path:
        """A new file name."""
        return self.dir / f"{next(self.serial)}.{suffix}"

    def spawn(self, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Process:
        return Process(command, self.path("log"), env)

    def broker_seconds(self) -> float:
        return cpu_clock(int((self.dir / "rabbitmq/pid").read_text()))

    def postgres_seconds(self) -> float:
        """The CPU time of the postmaster's living children."""
        postmaster = (self.dir / "postgres/data/postmaster.pid").read_text().split()[0]
        seconds = 0.0
        for child in Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split():
            with suppress(OSError):
                seconds += cpu_clock(int(child))
        return seconds

    def tls_parameters(self, link: Link) -> dict[str, str]:
        if link is Link.TLS:
            return {"sslmode": "verify-full", "sslrootcert": str(self.authority)}
        return {"sslmode": "disable"}

    def database_url(self, database: str, link: Link = Link.PLAIN) -> str:
        query = "&".join(f"{name}={value}" for name, value in self.tls_parameters(link).items())
        return f"postgres://postgres@{HOST}:{self.postgres_port}/{database}?{query}"

    def amqp_url(self, link: Link = Link.PLAIN) -> str:
        address = f"guest:guest@{HOST}:{self.amqp_ports[link]}/%2f"
        return f"amqps://{address}?cacertfile={self.authority}" if link is Link.TLS else f"amqp://{address}"

    def _make_certificates(self) -> None:
        request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2"
        for arguments in (
            "-subj /CN=authority -keyout ca.key -out ca.pem",
            f"-subj /CN={HOST} -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
            f"-addext subjectAltName=IP:{HOST} -addext basicConstraints=CA:FALSE",
        ):
            subprocess.run(f"{request} {arguments}".split(), cwd=self.dir, check=True, capture_output=True)

    def _start_postgres(self) -> Process:
        home = self.dir / "postgres"
        home.mkdir()
        certificate, key = (shutil.copy(self.dir / name, home) for name in ("server.pem", "server.key"))
        settings = [*POSTGRES_SETTINGS, "ssl=on", f"ssl_cert_file={certificate}", f"ssl_key_file={key}"]
        server = self.spawn([ROOT / "scripts/run-postgres", home, str(self.postgres_port), *settings])
        self.cleanup.enter_context(server)
        # Backends leave the process group, so the postmaster has to end them.
        self.cleanup.callback(server.stop, signal.SIGQUIT)
        return server

    def _start_broker(self, dist_port: int, epmd_port: int) -> Process:
        home = self.dir / "rabbitmq"
        home.mkdir()
        (home / "extra.conf").write_text(
            f"listeners.ssl.1 = {HOST}:{self.amqp_ports[Link.TLS]}\n"
            f"ssl_options.cacertfile = {self.authority}\n"
            f"ssl_options.certfile = {self.dir}/server.pem\n"
            f"ssl_options.keyfile = {self.dir}/server.key\n"
            "ssl_options.verify = verify_none\n"
        )
        ports = (self.amqp_ports[Link.PLAIN], self.stream_port, dist_port, epmd_port)
        self.cleanup.callback(wait_for, lambda: not listening(dist_port), "RabbitMQ to end")
        return self.cleanup.enter_context(self.spawn([ROOT / "scripts/run-rabbitmq", home, "bench", *map(str, ports)]))
