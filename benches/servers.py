"""The benchmark's Postgres and RabbitMQ, each reachable in the clear and over TLS."""

import shutil
import subprocess
import sys
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

import pika
import psycopg

from harness.network import HOST
from harness.process import Command, Variables
from harness.servers import Postgres, RabbitMQ
from harness.workspace import ROOT, Workspace
from metered import Metered, cpu_clock

ROUND_TRIP_SECONDS = 0.002

# No checkpoint or vacuum starts in the middle of a measurement. Durability is as it ships.
POSTGRES_SETTINGS = ["shared_buffers=512MB", "max_wal_size=16GB", "checkpoint_timeout=1h", "autovacuum=off"]


class Link(Enum):
    """How a relay reaches the servers."""

    PLAIN = auto()
    TLS = auto()
    DISTANT_BROKER = auto()


class Servers:
    """Starts both. They end with the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.authority = workspace.directory / "ca.pem"
        self._make_certificates()
        self.amqp_ports = {link: workspace.port() for link in (Link.TLS, Link.DISTANT_BROKER)}
        self.rabbitmq = self._start_broker()
        self.amqp_ports[Link.PLAIN] = self.rabbitmq.amqp_port
        self.postgres = self._start_postgres()
        delay = (self.amqp_ports[Link.DISTANT_BROKER], self.amqp_ports[Link.PLAIN], ROUND_TRIP_SECONDS / 2)
        workspace.start(sys.executable, ROOT / "benches/delay_proxy.py", *map(str, delay))

        self.postgres.wait_until_ready()
        self.rabbitmq.wait_until_ready()
        self.admin = workspace.cleanup.enter_context(psycopg.connect(self.database_url("postgres"), autocommit=True))
        self.broker = pika.BlockingConnection(pika.URLParameters(f"{self.amqp_url()}?heartbeat=0"))

    def spawn(self, command: Command, variables: Variables | None = None) -> Metered:
        """The caller ends it, with a `with` block."""
        return Metered(command, self.workspace.path("log"), variables)

    def broker_seconds(self) -> float:
        return cpu_clock(int((self.rabbitmq.home / "pid").read_text()))

    def postgres_seconds(self) -> float:
        """The CPU time of the postmaster's living children."""
        postmaster = (self.postgres.home / "data/postmaster.pid").read_text().split()[0]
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
        return f"{self.postgres.url(database)}?{query}"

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
            subprocess.run(
                f"{request} {arguments}".split(), cwd=self.workspace.directory, check=True, capture_output=True
            )

    def _start_postgres(self) -> Postgres:
        directory = self.workspace.directory
        home = directory / "postgres"
        home.mkdir()
        # The server's user must own its key, and comes to own what is in this directory.
        certificate = shutil.copy(directory / "server.pem", home)
        key = shutil.copy(directory / "server.key", home)
        tls = ("ssl=on", f"ssl_cert_file={certificate}", f"ssl_key_file={key}")
        return Postgres(self.workspace, *POSTGRES_SETTINGS, *tls)

    def _start_broker(self) -> RabbitMQ:
        return RabbitMQ(
            self.workspace,
            f"listeners.ssl.1 = {HOST}:{self.amqp_ports[Link.TLS]}\n"
            f"ssl_options.cacertfile = {self.authority}\n"
            f"ssl_options.certfile = {self.workspace.directory}/server.pem\n"
            f"ssl_options.keyfile = {self.workspace.directory}/server.key\n"
            "ssl_options.verify = verify_none\n",
        )
