"""Starts the relays. Each is a black box: results are read from the broker, the database and /proc."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from database import EVENT_TYPE, Database
from process import Process
from results import DEBEZIUM, DEBEZIUM_TUNED, OUTBOX_CDC, POLLER
from servers import HOST, Link, Servers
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


def prepare(database: Database, contender: str) -> None:
    """Gives a contender what it needs to see the rows written from now on."""
    if contender == POLLER:
        database.execute(PENDING_INDEX)
    else:
        database.create_slot(slot_name(contender))


@dataclass
class Bench:
    """What every case is given."""

    servers: Servers
    binary: str
    relay_flags: Sequence[str]
    scale: float
    # One JVM for both Debezium profiles and one for the poller, kept so that their code stays compiled.
    warm_jvms: dict[bool, Process] = field(default_factory=dict)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def command(self, *arguments: str, link: Link = Link.PLAIN) -> Process:
        """Runs outbox-cdc on its slot."""
        urls = {"DATABASE_URL": self.servers.database_url(Database.name, link), "AMQP_URL": self.servers.amqp_url(link)}
        return self.servers.spawn([self.binary, *arguments, "--slot", slot_name(OUTBOX_CDC)], os.environ | urls)

    def relay(
        self, contender: str, route: Route = DIRECT, flags: Sequence[str] = (), fresh: bool = False
    ) -> AbstractContextManager[Process]:
        """Runs a relay for the length of a `with` block. `flags` are for outbox-cdc; `fresh` asks for a new JVM."""
        if contender == OUTBOX_CDC:
            key = ["--routing-key", "{event_type}.{aggregate_id}"] if route.key_per_aggregate else []
            return self.command(*key, *flags, *self.relay_flags, link=route.link)
        settings = {"amqp.exchange": EXCHANGE, "amqp.port": str(self.servers.amqp_ports[route.link])}
        if route.link is Link.TLS:
            settings["amqp.cacertfile"] = str(self.servers.authority)
        settings |= self._poller_settings(route) if contender == POLLER else self._debezium_settings(contender, route)
        return self.hosted(settings, None if fresh else self._warm_jvm(contender))

    def is_cold(self, contender: str) -> bool:
        jvm = self.warm_jvms.get(contender == POLLER)
        return contender in (*DEBEZIUM, POLLER) and not (jvm and jvm.alive())

    @contextmanager
    def hosted(self, settings: dict[str, str], jvm: Process | None = None) -> Iterator[Process]:
        """Runs a Java relay and stops it cleanly, in a JVM of its own unless given one."""
        if jvm is None:
            with self._new_jvm() as own, self.hosted(settings, own):
                yield own
            return
        file = self.servers.path("properties")
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        try:
            jvm.tell(str(file))
            yield jvm
            jvm.tell("stop")
            jvm.wait_for_output(f"stopped {file}")
        except BaseException:
            jvm.__exit__()
            raise

    def engine_settings(self, slot: str, link: Link = Link.PLAIN) -> dict[str, str]:
        """Debezium's connector and Event Router, with nothing said about the table."""
        return {
            "name": slot,
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "offset.storage": "org.apache.kafka.connect.storage.FileOffsetBackingStore",
            "offset.storage.file.filename": str(self.servers.path("offsets")),
            "offset.flush.interval.ms": "100",
            "database.hostname": HOST,
            "database.port": str(self.servers.postgres_port),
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

    def _new_jvm(self) -> Process:
        return self.servers.spawn(["java", "-cp", os.environ["PEER_CLASSPATH"], "RelayHost"])

    def _warm_jvm(self, contender: str) -> Process:
        if self.is_cold(contender):
            self.warm_jvms[contender == POLLER] = self.servers.cleanup.enter_context(self._new_jvm())
        return self.warm_jvms[contender == POLLER]
