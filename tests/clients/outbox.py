"""One test's share of the private servers."""

import os
import shlex
import shutil
from pathlib import Path
from typing import Any

import pika
import psycopg
from psycopg import sql
from psycopg.types.json import Jsonb

from harness.process import Process, attempt, run
from harness.servers import Postgres, RabbitMQ
from harness.workspace import ROOT, Workspace

HERE = Path(__file__).resolve().parent
RELAY = os.environ["OUTBOX_CDC"]
ORDERS = os.environ["ORDERS_EXAMPLE"]
NODE = os.environ["NODE"]


class Outbox:
    """An empty database and the exchange `outbox`. The database, the slot and any stream share one name."""

    def __init__(self, workspace: Workspace, postgres: Postgres, rabbitmq: RabbitMQ, name: str) -> None:
        self.workspace = workspace
        self.rabbitmq = rabbitmq
        self.name = name
        self.variables = {"DATABASE_URL": postgres.url(name), "AMQP_URL": rabbitmq.amqp_url, "OUTBOX_CDC_SLOT": name}
        with psycopg.connect(postgres.url("postgres"), autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        cleanup = workspace.cleanup
        self.database = cleanup.enter_context(psycopg.connect(postgres.url(name), autocommit=True))
        broker = cleanup.enter_context(pika.BlockingConnection(pika.URLParameters(rabbitmq.amqp_url)))
        self.channel = broker.channel()
        self.channel.exchange_declare("outbox", "topic", durable=True)
        cleanup.callback(self.channel.exchange_delete, "outbox")

    def run(self, *command: str | Path) -> str:
        return run(*command, variables=self.variables)

    def refusal(self, *command: str | Path) -> str:
        """Returns the stderr of a command that must fail."""
        done = attempt(*command, variables=self.variables)
        assert done.returncode != 0, done.stdout + done.stderr
        return done.stderr

    def start(self, *command: str | Path) -> Process:
        process = self.workspace.start(*command, variables=self.variables)
        # pytest shows this when a test fails.
        self.workspace.cleanup.callback(lambda: print(*command, "\n", process.output()))
        return process

    def rabbitmq_streams(self, *arguments: str) -> None:
        """Runs run-rabbitmq's wrapper for rabbitmqctl around this program, which may not be on PATH."""
        server = shutil.which("rabbitmq-server")
        assert server
        program = shlex.quote(str(Path(server).resolve().with_name("rabbitmq-streams")))
        script = (self.rabbitmq.home / "ctl").read_text().replace(" rabbitmqctl ", f" {program} ")
        self.run("bash", "-c", script, "rabbitmq-streams", *arguments)

    def psql(self, *files: str) -> None:
        for file in files:
            self.run("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", ROOT / "sql" / file, self.variables["DATABASE_URL"])

    def execute(self, statements: str) -> None:
        self.database.execute(statements)

    def column(self, query: str) -> list[Any]:
        return [row[0] for row in self.database.execute(query)]

    def insert(self, **columns: object) -> str:
        """Returns the row's id."""
        row: dict[str, object] = {
            "aggregate_type": "order",
            "aggregate_id": "7",
            "event_type": "order.paid",
            "payload_json": Jsonb({}),
        }
        row |= columns
        statement = sql.SQL("INSERT INTO outbox_messages ({}) VALUES ({}) RETURNING outbox_id::text").format(
            sql.SQL(", ").join(map(sql.Identifier, row)), sql.SQL(", ").join(map(sql.Literal, row.values()))
        )
        [(message_id,)] = self.database.execute(statement)
        return str(message_id)

    def drain(self, *flags: str) -> None:
        """Delivers what is committed. The first call makes the slot, so later rows come from the WAL.

        Give every call of a test the same flags: a relay refuses to start with ones that shape messages differently.
        """
        self.run(RELAY, "--exit-when-drained", *flags)

    def stream_flags(self) -> list[str]:
        return ["--stream-url", self.rabbitmq.stream_url, "--stream", self.name]

    def queue(self, binding: str = "#") -> str:
        name: str = self.channel.queue_declare(f"{self.name}.{binding}", durable=True).method.queue
        self.channel.queue_bind(name, "outbox", binding)
        return name

    def take(self, queue: str) -> list[tuple[Any, bytes]]:
        """Empties the queue, as pairs of properties and body."""
        messages = []
        while (delivery := self.channel.basic_get(queue, auto_ack=True))[0]:
            messages.append(delivery[1:])
        return messages

    def depth(self, queue: str) -> int:
        return int(self.channel.queue_declare(queue, passive=True).method.message_count)
