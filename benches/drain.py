"""Contenders empty one backlog, one after another, from the same WAL into a new sink."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import limits
import meter
from contenders import DIRECT, Bench, Route, slot_name
from database import Backlog, Database
from results import BROKER_LIMIT, OURS, OUTBOX_CDC, POLLER, WALSENDER_LIMIT, Record
from sinks import open_sink


@dataclass(frozen=True)
class Drain:
    backlog: Backlog
    sink: str = "quorum"
    route: Route = DIRECT
    flags: Sequence[str] = ()
    fresh_jvm: bool = False
    # Where outbox-cdc waits for a round trip by design, it is timed on only so many messages.
    slow_sample: int | None = None

    def __call__(self, bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
        backlog = replace(self.backlog, messages=bench.scaled(self.backlog.messages))
        with Database(bench.servers) as database:
            for contender in contenders:
                if contender != BROKER_LIMIT:
                    self._prepare(bench, database, contender)
            database.load(backlog)
            for contender in contenders:
                with database.own_state(slot_name(contender)):
                    figures = self._measure(bench, database, backlog, contender)
                yield {"contender": contender, **figures}

    def _prepare(self, bench: Bench, database: Database, contender: str) -> None:
        if contender in OURS:
            # A relay does not make a second slot for a table by itself.
            database.create_slot(slot_name(contender))
        with database.own_state(slot_name(contender)), open_sink(bench.servers, self.sink) as sink:
            bench.prepare(database, contender, self.route, [*self.flags, *sink.relay_flags])

    def _measure(self, bench: Bench, database: Database, backlog: Backlog, contender: str) -> Record:
        if contender == WALSENDER_LIMIT:
            return limits.walsender(database, backlog)
        if contender == POLLER:
            database.vacuum()
        with open_sink(bench.servers, self.sink) as sink:
            if contender == BROKER_LIMIT:
                with limits.flood(bench.servers, sink, backlog, self.route):
                    return meter.throughput(sink, backlog.messages, None)
            with bench.relay(contender, self.route, [*self.flags, *sink.relay_flags], self.fresh_jvm) as relay:
                if self.slow_sample and contender == OUTBOX_CDC:
                    figures = meter.throughput(sink, bench.scaled(self.slow_sample), relay)
                else:
                    figures = meter.throughput(sink, backlog.messages, relay)
                    figures["duplicates"] = meter.duplicates(sink, backlog.messages)
                # A JVM that has served other cases still holds their heap.
                if contender in OURS or self.fresh_jvm:
                    figures["peak_megabytes"] = relay.peak_megabytes()
                return figures
