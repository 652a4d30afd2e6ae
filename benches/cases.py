"""Every case, with its size at --scale 1."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

import footprint
import receipts
from bulk import bulk_elsewhere
from commits import commit_cost
from contenders import Measure, Route, each
from database import Backlog
from drain import Drain
from held import Held
from large_table import large_table
from latency import Latency
from marks import mark_partitions
from operating import Operating
from polling import Polling
from results import (
    BASELINE,
    BROKER_LIMIT,
    CONTENDERS,
    DEBEZIUM,
    DEBEZIUM_DEFAULT,
    DEBEZIUM_TUNED,
    OUTBOX_CDC,
    POLLER,
    POLLING,
    RELAYS,
    RELEASES,
    WALSENDER_LIMIT,
)
from scheduled import scheduled
from servers import Link
from takeover import takeover
from tenants import tenants
from upkeep import Upkeep, backfill_and_replay

ALONE = (OUTBOX_CDC,)
POLLERS = (POLLING, POLLER)
DRAINERS = (*RELAYS, BROKER_LIMIT, WALSENDER_LIMIT)
STANDARD = Backlog(80_000)
HOT = replace(STANDARD, aggregates=1)
THREE = Backlog(81_000, rows_per_transaction=3, events_per_aggregate=3)
LONG = Backlog(300_000)
# Run once for each JVM and not reported. Compiled code is thrown away when a new engine or shape first appears.
WARM_UP = [
    Drain(Backlog(120_000)),
    Drain(Backlog(50_000, rows_per_transaction=1), route=Route(Link.TLS)),
    Drain(STANDARD),
]


@dataclass(frozen=True)
class Case:
    name: str
    summary: str
    table: str
    measure: Measure
    usual: Sequence[str] = ALONE
    # Those that --contenders may add.
    optional: Sequence[str] = ()
    # Those without whom the case is left out.
    required: Sequence[str] = ()
    # The case whose figures this one is compared with.
    reference: str | None = None
    # False where setting up is most of the cost. Such a case repeats its quick steps by itself.
    repeated: bool = True
    uses_warm_jvm: bool = True

    def contenders(self, chosen: Set[str], excluded: Set[str]) -> list[str]:
        wanted = {*self.usual, *self.optional} & chosen if chosen else set(self.usual)
        wanted -= excluded
        if not wanted.issuperset(self.required):
            return []
        return [contender for contender in CONTENDERS if contender in wanted]


def race(name: str, summary: str, drain: Drain, *also: str) -> Case:
    """A backlog that Debezium drains too, beside the broker's limit."""
    return Case(name, summary, "backlog", drain, (OUTBOX_CDC, *DEBEZIUM, BROKER_LIMIT, *also), DRAINERS)


def variant(name: str, summary: str, drain: Drain, *also: str, reference: str = "payload-500b") -> Case:
    """A setting of outbox-cdc's, compared with Debezium's figure for such rows into a quorum queue."""
    return Case(name, summary, "backlog", drain, (OUTBOX_CDC, *also), RELEASES, reference=reference)


def policy(backlog: Backlog, name: str) -> Drain:
    return Drain(backlog, flags=("--on-failure", name))


def remedies(name: str, backlog: Backlog, sample: int) -> list[Case]:
    """Each way out of waiting for a round trip whenever an aggregate repeats. `sample` sizes hold-aggregate."""
    pipelined = Drain(backlog, flags=("--max-in-flight-per-aggregate", "2048"))
    holding = policy(replace(backlog, messages=sample), "hold-aggregate")
    streamed = Drain(replace(backlog, messages=LONG.messages), sink="stream")
    return [
        Case(
            f"{name}-pipelined",
            "the same with --max-in-flight-per-aggregate 2048",
            "backlog",
            pipelined,
            reference=name,
        ),
        variant(f"{name}-hold", "the same with --on-failure hold-aggregate", holding, reference=name),
        variant(f"{name}-stream", "the same into a stream", streamed, reference=name),
    ]


def latency(rate: int, seconds: int, rows: int, *also: str) -> Case:
    summary = f"insert to consumer at {rate:,} msg/s, in transactions of {rows}"
    usual = (*RELEASES, DEBEZIUM_TUNED, *also)
    return Case(f"latency-{rate}", summary, "latency", Latency(rate, seconds, rows), usual, RELAYS)


CASES = [
    race(
        "payload-500b",
        "the standard backlog: 500 B, 10 rows a transaction, 1,000 aggregates, a quorum queue, --on-failure wait",
        Drain(STANDARD),
        *DRAINERS,
    ),
    race("payload-100b", "100 B payloads", Drain(replace(STANDARD, payload_bytes=100))),
    # A quorum queue rewrites its log every 512 MB. These two time that much, so that each contender pays for it once.
    race("payload-16kb", "16 kB payloads", Drain(Backlog(47_000, payload_bytes=16_000)), POLLER, WALSENDER_LIMIT),
    race("payload-1mb", "1 MB payloads", Drain(Backlog(770, 1_000_000, 1)), POLLER, WALSENDER_LIMIT),
    race("transaction-1", "a row a transaction", Drain(Backlog(70_000, rows_per_transaction=1))),
    race("transaction-100k", "100,000 rows a transaction", Drain(Backlog(200_000, rows_per_transaction=100_000))),
    race("hot-aggregate", "one aggregate", Drain(HOT, slow_sample=4_000), BASELINE),
    *remedies("hot-aggregate", HOT, 4_000),
    race(
        "three-events", "three events of one aggregate in each transaction", Drain(THREE, slow_sample=6_000), BASELINE
    ),
    *remedies("three-events", THREE, THREE.messages),
    race(
        "key-per-aggregate",
        "a routing key for each of 10,000 aggregates",
        Drain(Backlog(50_000, aggregates=10_000), route=Route(key_per_aggregate=True)),
    ),
    race(
        "key-per-message",
        "a routing key that differs for every message",
        Drain(Backlog(40_000, numbered_types=True)),
    ),
    race("classic-queue", "a classic queue", Drain(STANDARD, sink="classic")),
    race("tls", "TLS on both links", Drain(STANDARD, route=Route(Link.TLS))),
    race("distant-broker", "a 2 ms round trip to the broker", Drain(STANDARD, route=Route(Link.DISTANT_BROKER))),
    race(
        "other-tables",
        "ten rows of another table for each message",
        Drain(Backlog(60_000, other_rows_per_message=10)),
        WALSENDER_LIMIT,
        POLLER,
    ),
    variant("hold-message", "--on-failure hold-message", policy(STANDARD, "hold-message")),
    variant("hold-aggregate", "--on-failure hold-aggregate", policy(STANDARD, "hold-aggregate")),
    variant("stream", "a stream", Drain(LONG, sink="stream"), BROKER_LIMIT, WALSENDER_LIMIT),
    variant("super-stream", "a super stream of three partitions", Drain(LONG, sink="super-stream")),
    latency(100, 6, 1),
    latency(500, 3, 1, *RELAYS),
    latency(5000, 3, 5),
    Case("launch", "launch to first message", "footprint", each(footprint.launch), RELAYS, uses_warm_jvm=False),
    Case("memory", "a new process's peak memory", "footprint", footprint.memory, RELAYS, uses_warm_jvm=False),
    Case("idle", "CPU with nothing to relay", "footprint", footprint.idle, RELAYS),
    Case(
        "commits",
        "the application's commit rate and WAL, table and tableless",
        "commits",
        commit_cost,
        (*ALONE, DEBEZIUM_TUNED, WALSENDER_LIMIT, POLLER),
        RELEASES,
    ),
    Case(
        "bulk-elsewhere",
        "the next message after 3,000,000 rows go into another table, and what the slot spills",
        "bulk",
        each(bulk_elsewhere),
        (OUTBOX_CDC, DEBEZIUM_TUNED),
        (BASELINE, DEBEZIUM_DEFAULT),
    ),
    Case(
        "poll-backlog", "--source poll on the standard backlog", "polling", Polling(STANDARD), POLLERS, repeated=False
    ),
    Case(
        "poll-10m",
        "the same with 10,000,000 sent rows in the table",
        "polling",
        Polling(STANDARD, sent_rows=10_000_000),
        POLLERS,
        repeated=False,
    ),
    Case("poll-latency", "--source poll with the trigger, at 500 msg/s", "latency", Latency(500, 3), POLLERS),
    Case("receipts-wal", "the relay's own WAL as a share of the outbox's", "wal", each(receipts.wal_share), RELEASES),
    Case(
        "receipts-churn",
        "the receipts' size under insert-then-delete",
        "receipts",
        each(receipts.churn),
        repeated=False,
    ),
    Case("tenants", "1,000 tenant schemas on one slot, beside one table", "tenants", each(tenants)),
    Case("scheduled", "1,000,000 messages for tomorrow, and other traffic", "paths", each(scheduled), repeated=False),
    Case("mark-partitions", "--mark-published on 1,200 partitions", "paths", each(mark_partitions), optional=RELEASES),
    Case(
        "from-table",
        "the same rows from the WAL, by backfill and by replay",
        "paths",
        each(backfill_and_replay),
        optional=RELEASES,
    ),
    Case(
        "large-table",
        "5,000,000 rows: a backfill's first message, all of it, verify --id and verify",
        "commands",
        each(large_table),
        optional=RELEASES,
        repeated=False,
    ),
    Case(
        "held-100k",
        "100,000 messages of 10,000 aggregates: holding, other traffic, held retry",
        "held",
        each(Held(Backlog(100_000, aggregates=10_000))),
        optional=RELEASES,
    ),
    Case(
        "held-500k",
        "the same with 500,000 small messages, each of its own aggregate",
        "held",
        each(Held(Backlog(500_000, payload_bytes=50, rows_per_transaction=100, aggregates=500_000))),
        optional=RELEASES,
        repeated=False,
    ),
    Case(
        "upkeep-200k",
        "status, replay, verify and prune with 200,000 rows",
        "commands",
        each(Upkeep(200_000)),
        optional=RELEASES,
    ),
    Case(
        "upkeep-2m",
        "the same with 2,000,000",
        "commands",
        each(Upkeep(2_000_000, reference="upkeep-200k")),
        optional=RELEASES,
    ),
    Case(
        "operating-20k",
        "an operator's commands on another kind of table, with 20,000 rows at each stage",
        "commands",
        each(Operating(20_000)),
        repeated=False,
    ),
    Case(
        "operating-200k",
        "the same with 200,000",
        "commands",
        each(Operating(200_000, reference="operating-20k")),
        repeated=False,
    ),
    Case(
        "takeover",
        "outbox-cdc takes over Debezium's slot; a check, run once",
        "takeover",
        takeover,
        (OUTBOX_CDC, DEBEZIUM_DEFAULT),
        required=(OUTBOX_CDC, DEBEZIUM_DEFAULT),
        repeated=False,
        uses_warm_jvm=False,
    ),
]
