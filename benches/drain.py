"""Contenders empty one backlog, one after another, from the same WAL into a new sink."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import limits
import meter
from contenders import DIRECT, Bench, Route, prepare
from database import Backlog, Database
from results import BROKER_LIMIT, OUTBOX_CDC, POLLER, WALSENDER_LIMIT, Record
from sinks import open_sink


@dataclass(frozen=True)
class Drain:
    backlog: Backlog
    sink: str = "quorum"
    route: Route = DIRECT
    flags: Sequence[str] = ()
    fresh_jvm: bool = False

    def __call__(self, bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
        backlog = replace(self.backlog, messages=bench.scaled(self.backlog.messages))
        with Database(bench.servers) as database:
            for contender in contenders:
                if contender != BROKER_LIMIT:
                    prepare(database, contender)
            database.load(backlog)
            for contender in contenders:
                yield {"contender": contender, **self._measure(bench, database, backlog, contender)}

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
                figures = meter.throughput(sink, backlog.messages, relay)
                figures["duplicates"] = meter.duplicates(sink, backlog.messages)
                # A JVM that has served other cases still holds their heap.
                if contender == OUTBOX_CDC or self.fresh_jvm:
                    figures["peak_megabytes"] = relay.peak_megabytes()
                return figures
