"""A check, not a race: outbox-cdc takes over Debezium's slot under a steady writer, and nothing is missing."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import meter
from contenders import Bench, slot_name
from database import ORDERS, Database
from harness.process import Failure, wait_for
from results import OUTBOX_CDC, Record
from servers import Link
from sinks import Queue

SCHEMA = f"""
{ORDERS};
CREATE TABLE outbox (
    id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
    type varchar(255) NOT NULL, payload jsonb
);
CREATE TABLE written (id uuid)"""
# Debezium's publication carries all of this, and only the insert on the outbox is an event.
TRANSACTION = """BEGIN;
INSERT INTO orders (note) VALUES ('new');
UPDATE orders SET note = 'confirmed' WHERE id = lastval();
WITH event AS (
    INSERT INTO outbox VALUES (gen_random_uuid(), 'order', 'o-7', 'OrderConfirmed', '{"total": 12.50}') RETURNING id
) INSERT INTO written SELECT id FROM event;
DELETE FROM outbox WHERE id = (SELECT id FROM outbox WHERE :n::int % 2 = 0 LIMIT 1);
COMMIT"""
FLAGS = [
    *("--table", "outbox", "--publication", "dbz_publication", "--exchange", "outbox.event.{aggregatetype}"),
    *("--routing-key", "", "--header-column", "id"),
]
EACH = 500

Message = dict[str, Any]


def take_all(queue: Queue) -> Iterator[Message]:
    """Each message's parts, by name."""
    for _ in range(queue.depth()):
        method, properties, body = queue.channel.basic_get(queue.name, auto_ack=True)
        parts = {name: value for name, value in vars(properties).items() if value is not None}
        headers = {f"header {name}": value for name, value in parts.pop("headers", {}).items()}
        yield {
            "exchange": method.exchange,
            "routing key": method.routing_key,
            **parts,
            **headers,
            "body": body.decode(),
        }


def event_id(message: Message) -> str:
    return str(message["header id"]).strip('"')


def differences(theirs: Message, ours: Message) -> list[list[str]]:
    """Each part that differs between two events that differ only in their ids."""

    def show(message: Message, part: str) -> str:
        return str(message[part]).replace(event_id(message), "<id>") if part in message else ""

    rows = [[part, show(theirs, part), show(ours, part)] for part in theirs | ours]
    return [row for row in rows if row[1] != row[2]]


def takeover(bench: Bench, _: Sequence[str]) -> Iterator[Record]:
    slot = slot_name(OUTBOX_CDC)
    servers = bench.servers
    # Debezium makes its own slot and publication, and routes by its defaults.
    settings = bench.engine_settings(slot) | {
        "table.include.list": "public.outbox",
        "amqp.port": str(servers.amqp_ports[Link.PLAIN]),
    }
    streaming = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'"
    with (
        Database(servers, SCHEMA) as database,
        Queue(servers, "classic", exchange="outbox.event.order") as queue,
        ExitStack() as writing,
    ):
        with bench.hosted(settings) as debezium:
            wait_for(lambda: database.value(streaming) or not debezium.alive(), "Debezium to make its slot")
            writer = writing.enter_context(database.writer(TRANSACTION, "-R500", "-T600"))
            meter.reach(queue, EACH, debezium)
        time.sleep(0.5)
        theirs = list(take_all(queue))
        with bench.relay(OUTBOX_CDC, flags=FLAGS) as relay:
            meter.reach(queue, database.value("SELECT count(*) FROM written") - len(theirs) + EACH, relay)
            writer.check()
            writer.stop()
            writing_now = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'"
            wait_for(lambda: not database.value(writing_now), "the writer's last commit")
            written = set(database.value("SELECT array_agg(id::text) FROM written"))
            ours: list[Message] = []

            def all_arrived() -> bool:
                ours.extend(take_all(queue))
                return written <= {event_id(message) for message in theirs + ours}

            # What is missing is counted, and reported, below.
            with suppress(Failure):
                wait_for(all_arrived, "every event", meter.STALL_SECONDS)
            meter.duplicates(queue, 0)
        ours.extend(take_all(queue))

    arrived = {event_id(message) for message in theirs + ours}
    yield {
        "contender": OUTBOX_CDC,
        "written": len(written),
        "by_debezium": len(theirs),
        "by_outbox_cdc": len(ours),
        "missing": len(written - arrived),
        "duplicates": len(theirs) + len(ours) - len(arrived),
        "differences": differences(theirs[0], ours[-1]),
    }
    if arrived != written:
        raise Failure(f"{len(written - arrived)} events are missing and {len(arrived - written)} were never written")
