"""Every case, with its size at --scale 1."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import footprint
from commits import commit_cost
from contenders import Bench, Route
from database import Backlog
from drain import Drain
from held import held
from latency import Latency
from results import (
    BROKER_LIMIT,
    CONTENDERS,
    DEBEZIUM,
    DEBEZIUM_TUNED,
    OUTBOX_CDC,
    POLLER,
    RELAYS,
    WALSENDER_LIMIT,
    Record,
)
from servers import Link
from takeover import takeover
from upkeep import Upkeep, backfill_and_replay

ALONE = (OUTBOX_CDC,)
STANDARD = Backlog(80_000)
HOT = replace(STANDARD, aggregates=1)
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
    measure: Callable[[Bench, Sequence[str]], Iterator[Record]]
    usual: Sequence[str] = ALONE
    # Those that --contenders may add.
    optional: Sequence[str] = ()
    # The case whose figures this one is compared with.
    reference: str | None = None
    repeated: bool = True
    uses_warm_jvm: bool = True

    def contenders(self, chosen: Sequence[str] | None) -> list[str]:
        wanted = set(chosen) & {*self.usual, *self.optional} if chosen else self.usual
        return [contender for contender in CONTENDERS if contender in wanted]


def race(name: str, summary: str, drain: Drain, *also: str) -> Case:
    """A backlog that Debezium drains too, beside the broker's limit."""
    return Case(name, summary, "backlog", drain, (OUTBOX_CDC, *DEBEZIUM, BROKER_LIMIT, *also), CONTENDERS)


def variant(name: str, summary: str, drain: Drain, *also: str, reference: str = "payload-500b") -> Case:
    """A setting of outbox-cdc's, compared with Debezium's figure for such rows into a quorum queue."""
    return Case(name, summary, "backlog", drain, (OUTBOX_CDC, *also), reference=reference)


def policy(backlog: Backlog, name: str) -> Drain:
    return Drain(backlog, flags=("--on-failure", name))


def latency(rate: int, seconds: int, rows: int, *also: str) -> Case:
    summary = f"insert to consumer at {rate:,} msg/s, in transactions of {rows}"
    usual = (OUTBOX_CDC, DEBEZIUM_TUNED, *also)
    return Case(f"latency-{rate}", summary, "latency", Latency(rate, seconds, rows), usual, RELAYS)


CASES = [
    race(
        "payload-500b",
        "the standard backlog: 500 B, 10 rows a transaction, 1,000 aggregates, a quorum queue, --on-failure wait",
        Drain(STANDARD),
        *CONTENDERS,
    ),
    race("payload-100b", "100 B payloads", Drain(replace(STANDARD, payload_bytes=100))),
    # A quorum queue rewrites its log every 512 MB. These two time that much, so that each contender pays for it once.
    race("payload-16kb", "16 kB payloads", Drain(Backlog(47_000, payload_bytes=16_000)), *CONTENDERS),
    race("payload-1mb", "1 MB payloads", Drain(Backlog(770, 1_000_000, 1)), *CONTENDERS),
    race("transaction-1", "a row a transaction", Drain(Backlog(70_000, rows_per_transaction=1))),
    race("transaction-100k", "100,000 rows a transaction", Drain(Backlog(200_000, rows_per_transaction=100_000))),
    race("hot-aggregate", "one aggregate", Drain(HOT)),
    race(
        "key-per-aggregate",
        "a routing key for each of 10,000 aggregates",
        Drain(Backlog(50_000, aggregates=10_000), route=Route(key_per_aggregate=True)),
    ),
    race("classic-queue", "a classic queue", Drain(STANDARD, sink="classic")),
    race("tls", "TLS on both links", Drain(STANDARD, route=Route(Link.TLS))),
    race("distant-broker", "a 2 ms round trip to the broker", Drain(STANDARD, route=Route(Link.DISTANT_BROKER))),
    race(
        "other-tables",
        "ten rows of another table for each message",
        Drain(Backlog(60_000, other_rows_per_message=10)),
        WALSENDER_LIMIT,
    ),
    variant("hold-message", "--on-failure hold-message", policy(STANDARD, "hold-message")),
    variant("hold-aggregate", "--on-failure hold-aggregate", policy(STANDARD, "hold-aggregate")),
    variant(
        "hold-aggregate-hot",
        "--on-failure hold-aggregate with one aggregate, so one message in flight",
        policy(replace(HOT, messages=2_000), "hold-aggregate"),
        reference="hot-aggregate",
    ),
    variant("stream", "a stream", Drain(LONG, sink="stream"), BROKER_LIMIT, WALSENDER_LIMIT),
    variant("super-stream", "a super stream of three partitions", Drain(LONG, sink="super-stream")),
    latency(100, 6, 1),
    latency(500, 3, 1, *RELAYS),
    latency(5000, 3, 5),
    Case("launch", "launch to first message", "footprint", footprint.launch, RELAYS, uses_warm_jvm=False),
    Case("memory", "a new process's peak memory", "footprint", footprint.memory, RELAYS, uses_warm_jvm=False),
    Case("idle", "CPU with nothing to relay", "footprint", footprint.idle, RELAYS),
    Case(
        "commits",
        "the application's commit rate and WAL, table and tableless",
        "commits",
        commit_cost,
        (*ALONE, POLLER),
    ),
    Case("from-table", "the same rows from the WAL, by backfill and by replay", "paths", backfill_and_replay),
    Case("held", "100,000 messages of 10,000 aggregates: holding, other traffic, held retry", "paths", held),
    Case("upkeep-200k", "status, replay and prune with 200,000 rows", "commands", Upkeep(200_000)),
    Case("upkeep-2m", "the same with 2,000,000", "commands", Upkeep(2_000_000, reference="upkeep-200k")),
    Case("takeover", "outbox-cdc takes over Debezium's slot; a check, run once", "takeover", takeover, repeated=False),
]
