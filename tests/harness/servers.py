"""A private Postgres and RabbitMQ on loopback. Start both before waiting for either: RabbitMQ is slow."""

import re
import signal

from harness.network import HOST, listening
from harness.process import wait_for
from harness.workspace import ROOT, Workspace


class Postgres:
    """Keeps its files in the workspace's `postgres` directory, which the server's user comes to own."""

    def __init__(self, workspace: Workspace, *settings: str) -> None:
        self.home = workspace.directory / "postgres"
        self.port = workspace.port()
        self.process = workspace.start(ROOT / "scripts/run-postgres", self.home, str(self.port), *settings)
        # Backends leave the process group, so the postmaster has to end them.
        workspace.cleanup.callback(self.process.stop, signal.SIGQUIT)

    def wait_until_ready(self) -> None:
        self.process.wait_for_output("ready to accept connections")

    def url(self, database: str) -> str:
        return f"postgres://postgres@{HOST}:{self.port}/{database}"


class RabbitMQ:
    """Keeps its files in the workspace's `rabbitmq` directory. `settings` are lines of rabbitmq.conf."""

    def __init__(self, workspace: Workspace, settings: str = "") -> None:
        self.home = workspace.write("rabbitmq/extra.conf", settings).parent
        self.amqp_port = workspace.port()
        self.stream_port = workspace.port()
        self.amqp_url = f"amqp://guest:guest@{HOST}:{self.amqp_port}"
        self.stream_url = f"rabbitmq-stream://guest:guest@{HOST}:{self.stream_port}"
        distribution_port = workspace.port()
        ports = (self.amqp_port, self.stream_port, distribution_port, workspace.port())
        # The node is a grandchild, and may still be writing files when its parent has been reaped.
        workspace.cleanup.callback(wait_for, lambda: not listening(distribution_port), "RabbitMQ to end")
        self.process = workspace.start(ROOT / "scripts/run-rabbitmq", self.home, "private", *map(str, ports))

    def wait_until_ready(self) -> None:
        self.process.wait_for_output("completed with", seconds=120)
        wait_for(lambda: listening(self.amqp_port) and listening(self.stream_port), "RabbitMQ to listen")

    def version(self) -> tuple[int, ...]:
        """From the banner, so the server must be ready."""
        return tuple(map(int, re.findall(r"RabbitMQ (\d+)\.(\d+)\.(\d+)", self.process.output())[0]))
