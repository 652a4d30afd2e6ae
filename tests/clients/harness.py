"""The private servers, and one test's share of them."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pika
import psycopg
from psycopg import sql
from psycopg.types.json import Jsonb

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
RELAY = os.environ["OUTBOX_CDC"]
ORDERS = os.environ["ORDERS_EXAMPLE"]
NODE = os.environ["NODE"]
PATIENCE_SECONDS = 30
# The caller's own database, broker and relay settings must stay out of reach.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not re.match("OUTBOX_CDC|PG|RABBITMQ_|DATABASE_URL|AMQP_URL", name)
}


def wait_for(condition, seconds=PATIENCE_SECONDS):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} seconds"
        time.sleep(0.02)
    return value


class Process:
    """A program in a process group of its own, with its output in a file."""

    def __init__(self, log, command, environment):
        self.log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for_output(self, text, seconds=PATIENCE_SECONDS):
        wait_for(lambda: self.popen.poll() is not None or text in self.output(), seconds)
        assert text in self.output()

    def kill(self, how=signal.SIGKILL):
        if self.popen.returncode is None:
            os.killpg(self.popen.pid, how)
            self.popen.wait(PATIENCE_SECONDS)


class Servers:
    def __init__(self, directory, cleanup):
        def port():
            # While this socket is bound, only a server that names the port can have it.
            reservation = cleanup.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            return str(reservation.getsockname()[1])

        def start(name, stop_signal, *arguments):
            command = [ROOT / f"scripts/run-{name}", directory / name, *arguments]
            process = Process(directory / f"{name}.log", command, ENVIRONMENT)
            cleanup.callback(process.kill, stop_signal)
            return process

        self.postgres_port, self.amqp_port, self.stream_port = port(), port(), port()
        self.amqp_url = f"amqp://guest:guest@127.0.0.1:{self.amqp_port}"
        self.directory = directory
        # Postgres's children leave its process group, so it has to end them itself.
        postgres = start("postgres", signal.SIGQUIT, self.postgres_port, "fsync=off", "max_replication_slots=100")
        rabbitmq = start("rabbitmq", signal.SIGKILL, "clients", self.amqp_port, self.stream_port, port(), port())
        postgres.wait_for_output("ready to accept connections")
        rabbitmq.wait_for_output("completed with", seconds=90)

        def connect():
            with contextlib.suppress(pika.exceptions.AMQPConnectionError):
                return self.connect_to_broker()

        with wait_for(connect) as connection:
            version = connection._impl.server_properties["version"]
        self.rabbitmq_version = tuple(int(part) for part in version.split(".")[:2])

    def connect_to_broker(self):
        return pika.BlockingConnection(pika.URLParameters(self.amqp_url))

    def rabbitmq_streams(self, *arguments):
        """The command: run-rabbitmq's wrapper for rabbitmqctl, around a program that may not be on PATH."""
        program = Path(shutil.which("rabbitmq-server")).resolve().with_name("rabbitmq-streams")
        script = (
            (self.directory / "rabbitmq/ctl").read_text().replace(" rabbitmqctl ", f" {shlex.quote(str(program))} ")
        )
        return ["bash", "-c", script, "rabbitmq-streams", *arguments]

    def database_url(self, name):
        return f"postgres://postgres@127.0.0.1:{self.postgres_port}/{name}"


class Outbox:
    """An empty database and the exchange `outbox`. The database, the slot and any stream share one name."""

    def __init__(self, servers, name, directory, cleanup):
        self.servers, self.name, self.directory, self.cleanup = servers, name, directory, cleanup
        self.processes = []
        self.environment = ENVIRONMENT | {
            "DATABASE_URL": servers.database_url(name),
            "AMQP_URL": servers.amqp_url,
            "OUTBOX_CDC_SLOT": name,
        }
        with psycopg.connect(servers.database_url("postgres"), autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        self.database = cleanup.enter_context(psycopg.connect(servers.database_url(name), autocommit=True))
        self.channel = cleanup.enter_context(servers.connect_to_broker()).channel()
        self.channel.exchange_declare("outbox", "topic", durable=True)
        cleanup.callback(self.channel.exchange_delete, "outbox")

    def run(self, *command, succeeds=True):
        """Returns stdout, or stderr for a command that must fail."""
        try:
            done = subprocess.run(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=PATIENCE_SECONDS,
            )
        except subprocess.TimeoutExpired as timeout:
            raise AssertionError(f"{timeout}\n{(timeout.stderr or b'').decode()}") from None
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done.stdout if succeeds else done.stderr

    def start(self, *command):
        process = Process(self.directory / f"{len(self.processes)}.log", command, self.environment)
        self.processes.append(process)
        # pytest shows this when a test fails.
        self.cleanup.callback(lambda: print(*command, "\n", process.output()))
        self.cleanup.callback(process.kill)
        return process

    def psql(self, *files):
        for file in files:
            self.run("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", ROOT / "sql" / file, self.environment["DATABASE_URL"])

    def execute(self, statements):
        self.database.execute(statements)

    def column(self, query):
        return [row[0] for row in self.database.execute(query)]

    def insert(self, **columns):
        """Returns the row's id."""
        row = {"aggregate_type": "order", "aggregate_id": "7", "event_type": "order.paid", "payload_json": Jsonb({})}
        row |= columns
        statement = sql.SQL("INSERT INTO outbox_messages ({}) VALUES ({}) RETURNING outbox_id::text").format(
            sql.SQL(", ").join(map(sql.Identifier, row)), sql.SQL(", ").join(map(sql.Literal, row.values()))
        )
        return self.database.execute(statement).fetchone()[0]

    def drain(self, *flags):
        """Delivers what is committed. The first call makes the slot, so later rows come from the WAL."""
        self.run(RELAY, "--exit-when-drained", *flags)

    def stream_flags(self):
        url = f"rabbitmq-stream://guest:guest@127.0.0.1:{self.servers.stream_port}"
        return ["--stream-url", url, "--stream", self.name]

    def queue(self, binding="#"):
        name = self.channel.queue_declare(f"{self.name}.{binding}", durable=True).method.queue
        self.channel.queue_bind(name, "outbox", binding)
        return name

    def take(self, queue):
        """Empties the queue, as pairs of properties and body."""
        messages = []
        while (delivery := self.channel.basic_get(queue, auto_ack=True))[0]:
            messages.append(delivery[1:])
        return messages

    def depth(self, queue):
        return self.channel.queue_declare(queue, passive=True).method.message_count
