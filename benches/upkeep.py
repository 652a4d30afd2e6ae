"""The paths of outbox-cdc that read the table: backfill, replay, verify and prune; and status."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import meter
from contenders import Bench
from database import Backlog, Database
from harness.process import Failure
from metered import Metered
from results import BASELINE, PEAK, Record
from sinks import Queue, Stream

REPLAY = ("replay", "--since", "2000-01-01", "--yes")
ROWS = 100_000


def backfill_and_replay(bench: Bench, contender: str) -> Iterator[Record]:
    """The same rows by each path, into a quorum queue."""
    rows = bench.scaled(ROWS)

    def timed(step: str, queue: Queue, command: Metered) -> Record:
        with command:
            figures = meter.delivery(queue, rows, command)
            command.finish()
        return {"step": step, "reference_step": "WAL", **figures}

    with Database(bench.servers) as database:
        with Queue(bench.servers) as queue:
            bench.prepare(database, contender)
            database.load(Backlog(rows))
            database.vacuum()
            yield timed("WAL", queue, bench.start(contender, flags=["--exit-when-drained"]))
        database.forget_relays()
        with Queue(bench.servers) as queue:
            yield timed("backfill", queue, bench.start(contender, flags=["--exit-when-drained", "--start-from=table"]))
        with Queue(bench.servers) as queue:
            yield timed("replay", queue, bench.command(contender, *REPLAY))


def status(bench: Bench, contender: str) -> Record:
    """The median of as many calls as start within half a second."""
    times: list[float] = []
    while sum(times) < 0.5:
        times.append(bench.run(contender, "status", "--json")["seconds"])
    return {"seconds": statistics.median(times)}


@dataclass(frozen=True)
class Upkeep:
    """Whole commands on one table, whose rows go to a stream so that the broker does not hide their cost."""

    rows: int
    reference: str | None = None

    def __call__(self, bench: Bench, contender: str) -> Iterator[Record]:
        for step, figures in self._steps(bench, contender):
            reference = {"reference": f"{self.reference}: {step}"} if self.reference else {}
            yield {"step": step, "rows": bench.scaled(self.rows), **reference, **figures}

    def _steps(self, bench: Bench, contender: str) -> Iterator[tuple[str, Record]]:
        rows = bench.scaled(self.rows)
        with Database(bench.servers) as database, Stream(bench.servers) as stream:
            bench.prepare(database, contender, flags=stream.relay_flags)
            yield "status, no backlog", {"rows": 0, **status(bench, contender)}
            database.load(Backlog(rows, payload_bytes=100, rows_per_transaction=1000))
            database.vacuum()
            yield "status, all undelivered", status(bench, contender)

            with bench.start(contender, flags=["--exit-when-drained", *stream.relay_flags]) as relay:
                figures = {"seconds": relay.finish(), PEAK: relay.peak_megabytes()}
            meter.reach(stream, rows, None)
            yield "relay", figures

            figures = bench.run(contender, *REPLAY, *stream.relay_flags)
            meter.reach(stream, rows * 2, None)
            yield "replay", figures

            # A baseline may be from before this command.
            if contender != BASELINE:
                yield "verify", bench.run(contender, "verify")

            figures = bench.run(contender, "prune", "--older-than", "0s", "--yes")
            if left := database.value("SELECT count(*) FROM outbox_messages"):
                raise Failure(f"prune left {left} of {rows} delivered rows")
            yield "prune", figures
