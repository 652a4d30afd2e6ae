"""Starts the relays. Each is a black box: results are read from the broker, the database and /proc."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from database import EVENT_TYPE, Database
from harness.network import HOST
from metered import Metered
from results import BASELINE, DEBEZIUM, DEBEZIUM_TUNED, OURS, POLLER, POLLING, Record
from servers import Link, Servers
from sinks import EXCHANGE

TUNED = {"poll.interval.ms": "1", "max.batch.size": "8192", "max.queue.size": "32768"}
STANDARD_TABLE = {
    "table.include.list": "public.outbox_messages",
    "transforms.outbox.table.field.event.id": "outbox_id",
    "transforms.outbox.table.field.event.key": "aggregate_id",
    "transforms.outbox.table.field.event.payload": "payload_json",
    "transforms.outbox.table.fields.additional.placement": ",".join(
        f"{column}:header"
        for column in ("aggregate_type", "aggregate_id", "event_type", "event_version", "headers_json")
    ),
}
PENDING_INDEX = "CREATE INDEX IF NOT EXISTS pending ON outbox_messages (created_at) WHERE status = 'pending'"


@dataclass(frozen=True)
class Route:
    """How messages get to the broker."""

    link: Link = Link.PLAIN
    key_per_aggregate: bool = False


DIRECT = Route()


def slot_name(contender: str) -> str:
    return contender.replace("-", "_")


@dataclass
class Bench:
    """What every case is given."""

    servers: Servers
    binary: str
    baseline: str
    relay_flags: Sequence[str]
    scale: float
    runs: int
    # One JVM for both Debezium profiles and one for the poller, kept so that their code stays compiled.
    warm_jvms: dict[bool, Metered] = field(default_factory=dict)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def prepare(self, database: Database, contender: str, route: Route = DIRECT, flags: Sequence[str] = ()) -> None:
        """Gives a contender what it needs to see the rows written from now on.

        For outbox-cdc that is a first start, which needs the sink, and the flags that later starts will have.
        """
        if contender == POLLER:
            database.execute(PENDING_INDEX)
        elif contender == POLLING:
            database.apply("poll_index.sql")
            self.run(contender, "init", "--source", "poll")
        elif contender in OURS:
            with self.start(contender, route, [*flags, "--exit-when-drained"]) as relay:
                relay.finish()
        else:
            database.create_slot(slot_name(contender))

    def command(self, contender: str, *arguments: str, link: Link = Link.PLAIN) -> Metered:
        """Starts a command of outbox-cdc on the contender's slot."""
        urls = {"DATABASE_URL": self.servers.database_url(Database.name, link), "AMQP_URL": self.servers.amqp_url(link)}
        binary = self.baseline if contender == BASELINE else self.binary
        return self.servers.spawn([binary, *arguments, "--slot", slot_name(contender)], urls)

    def run(self, contender: str, *arguments: str) -> Record:
        """Times a command of outbox-cdc, which must succeed."""
        with self.command(contender, *arguments) as command:
            return {"seconds": command.finish(), "peak_megabytes": command.peak_megabytes()}

    def start(self, contender: str, route: Route = DIRECT, flags: Sequence[str] = ()) -> Metered:
        """Starts outbox-cdc as a relay."""
        arguments = list(flags)
        if route.key_per_aggregate:
            arguments += ["--routing-key", "{event_type}.{aggregate_id}"]
        if contender == POLLING:
            arguments += ["--source", "poll"]
        if contender != BASELINE:
            arguments += self.relay_flags
        return self.command(contender, *arguments, link=route.link)

    def relay(
        self, contender: str, route: Route = DIRECT, flags: Sequence[str] = (), fresh: bool = False
    ) -> AbstractContextManager[Metered]:
        """Runs any relay for the length of a `with` block. `flags` are for outbox-cdc; `fresh` asks for a new JVM."""
        if contender in OURS:
            return self.start(contender, route, flags)
        settings = {"amqp.exchange": EXCHANGE, "amqp.port": str(self.servers.amqp_ports[route.link])}
        if route.link is Link.TLS:
            settings["amqp.cacertfile"] = str(self.servers.authority)
        settings |= self._poller_settings(route) if contender == POLLER else self._debezium_settings(contender, route)
        return self.hosted(settings, None if fresh else self._warm_jvm(contender))

    def is_cold(self, contender: str) -> bool:
        jvm = self.warm_jvms.get(contender == POLLER)
        return contender in (*DEBEZIUM, POLLER) and not (jvm and jvm.alive())

    @contextmanager
    def hosted(self, settings: dict[str, str], jvm: Metered | None = None) -> Iterator[Metered]:
        """Runs a Java relay and stops it cleanly, in a JVM of its own unless given one."""
        if jvm is None:
            with self._new_jvm() as own, self.hosted(settings, own):
                yield own
            return
        file = self.servers.workspace.path("properties")
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        try:
            jvm.tell(str(file))
            yield jvm
            jvm.tell("stop")
            jvm.wait_for_output(f"stopped {file}")
        except BaseException:
            jvm.kill()
            raise

    def engine_settings(self, slot: str, link: Link = Link.PLAIN) -> dict[str, str]:
        """Debezium's connector and Event Router, with nothing said about the table."""
        return {
            "name": slot,
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "offset.storage": "org.apache.kafka.connect.storage.FileOffsetBackingStore",
            "offset.storage.file.filename": str(self.servers.workspace.path("offsets")),
            "offset.flush.interval.ms": "100",
            "database.hostname": HOST,
            "database.port": str(self.servers.postgres.port),
            "database.user": "postgres",
            "database.password": "unused",
            "database.dbname": Database.name,
            **{f"database.{name}": value for name, value in self.servers.tls_parameters(link).items()},
            "slot.name": slot,
            "plugin.name": "pgoutput",
            "snapshot.mode": "no_data",
            "topic.prefix": "peer",
            **{f"{part}converter.schemas.enable": "false" for part in ("", "key.", "value.", "header.")},
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        }

    def _debezium_settings(self, contender: str, route: Route) -> dict[str, str]:
        slot = slot_name(contender)
        column, prefix = ("aggregate_id", f"{EVENT_TYPE}.") if route.key_per_aggregate else ("event_type", "")
        return {
            **self.engine_settings(slot, route.link),
            **STANDARD_TABLE,
            **(TUNED if contender == DEBEZIUM_TUNED else {}),
            "publication.name": slot,
            "publication.autocreate.mode": "disabled",
            "transforms.outbox.route.by.field": column,
            "transforms.outbox.route.topic.replacement": prefix + "${routedByValue}",
        }

    def _poller_settings(self, route: Route) -> dict[str, str]:
        address = self.servers.database_url(Database.name, route.link).partition("@")[2]
        return {
            "jdbc.url": f"jdbc:postgresql://{address}&user=postgres",
            "amqp.key.per.aggregate": str(route.key_per_aggregate),
        }

    def _new_jvm(self) -> Metered:
        return self.servers.spawn(["java", "-cp", os.environ["PEER_CLASSPATH"], "RelayHost"])

    def _warm_jvm(self, contender: str) -> Metered:
        if self.is_cold(contender):
            self.warm_jvms[contender == POLLER] = self.servers.workspace.cleanup.enter_context(self._new_jvm())
        return self.warm_jvms[contender == POLLER]


Measure = Callable[[Bench, Sequence[str]], Iterator[Record]]


def each(measure_one: Callable[[Bench, str], Iterator[Record]]) -> Measure:
    """Makes a case out of a measurement that gives each contender a database of its own."""

    def measure(bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
        for contender in contenders:
            for record in measure_one(bench, contender):
                yield {"contender": contender, **record}

    return measure
