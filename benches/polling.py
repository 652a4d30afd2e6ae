"""The pollers take turns on one table. Each needs a backlog of its own, since it marks what it sends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import meter
from contenders import Bench
from database import Backlog, Database
from harness.process import wait_for
from results import POLLING, Record
from sinks import Queue

ANY_PENDING = "SELECT created_at FROM outbox_messages WHERE status = 'pending' ORDER BY created_at LIMIT 1"


@dataclass(frozen=True)
class Polling:
    backlog: Backlog
    sent_rows: int = 0

    def __call__(self, bench: Bench, contenders: Sequence[str]) -> Iterator[Record]:
        backlog = replace(self.backlog, messages=bench.scaled(self.backlog.messages))
        with Database(bench.servers) as database:
            with Queue(bench.servers):
                for contender in contenders:
                    bench.prepare(database, contender)
            if self.sent_rows:
                database.load_history(bench.scaled(self.sent_rows), sent=True)
            for run in range(1, bench.runs + 1):
                for contender in contenders:
                    database.load(backlog)
                    database.vacuum()
                    yield {"contender": contender, "run": run, **drain(bench, database, contender, backlog.messages)}


def drain(bench: Bench, database: Database, contender: str, messages: int) -> Record:
    with Queue(bench.servers) as queue, bench.relay(contender) as relay:
        figures = meter.throughput(queue, messages, relay)
        wait_for(lambda: not database.value(ANY_PENDING), f"{contender} to mark its last rows")
        if contender == POLLING:
            # After a kill, its next start would wait for the lease to expire.
            relay.stop()
        return figures | {"duplicates": meter.duplicates(queue, messages)}
