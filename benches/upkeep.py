"""The paths of outbox-cdc that read the table: backfill, replay and prune; and status."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import meter
from contenders import Bench
from database import Backlog, Database
from process import Failure
from results import OUTBOX_CDC, Record
from sinks import Queue, Stream

REPLAY = ("replay", "--since", "2000-01-01", "--yes")
ROWS = 100_000


def run(bench: Bench, *arguments: str) -> Record:
    with bench.command(*arguments) as command:
        return {"seconds": command.finish(), "peak_megabytes": command.peak_megabytes()}


def backfill_and_replay(bench: Bench, _: Sequence[str]) -> Iterator[Record]:
    """The same rows by each path, into a quorum queue."""
    rows, deliver = bench.scaled(ROWS), ("--exit-when-drained", *bench.relay_flags)

    def timed(step: str, arguments: Sequence[str]) -> Record:
        with Queue(bench.servers) as queue, bench.command(*arguments) as command:
            figures = meter.throughput(queue, rows, command)
            command.finish()
            figures |= {"peak_megabytes": command.peak_megabytes(), "duplicates": meter.duplicates(queue, rows)}
        return {"step": step, "contender": OUTBOX_CDC, "reference": "from-table: WAL", **figures}

    with Database(bench.servers) as database:
        run(bench, *deliver)
        database.load(Backlog(rows))
        database.vacuum()
        yield timed("WAL", deliver)
        run(bench, "slot", "reset", "--from", "2000-01-01", "--yes")
        yield timed("backfill", deliver)
        yield timed("replay", REPLAY)


def status(bench: Bench) -> Record:
    """The median of as many calls as start within half a second."""
    times: list[float] = []
    while sum(times) < 0.5:
        times.append(run(bench, "status", "--json")["seconds"])
    return {"seconds": statistics.median(times)}


@dataclass(frozen=True)
class Upkeep:
    """Whole commands on one table, whose rows go to a stream so that the broker does not hide their cost."""

    rows: int
    reference: str | None = None

    def __call__(self, bench: Bench, _: Sequence[str]) -> Iterator[Record]:
        for step, figures in self._steps(bench):
            reference = {"reference": f"{self.reference}: {step}"} if self.reference else {}
            yield {"step": step, "contender": OUTBOX_CDC, **reference, **figures}

    def _steps(self, bench: Bench) -> Iterator[tuple[str, Record]]:
        rows = bench.scaled(self.rows)
        with Database(bench.servers) as database, Stream(bench.servers) as stream:
            deliver = ("--exit-when-drained", *stream.relay_flags, *bench.relay_flags)
            run(bench, *deliver)
            yield "status, no backlog", {"rows": 0, **status(bench)}
            database.load(Backlog(rows, payload_bytes=100, rows_per_transaction=1000))
            database.vacuum()
            yield "status, all undelivered", {"rows": rows, **status(bench)}
            for copies, (step, arguments) in enumerate(
                [("relay", deliver), ("replay", (*REPLAY, *stream.relay_flags))], 1
            ):
                figures = run(bench, *arguments)
                meter.reach(stream, rows * copies, None)
                yield step, {"rows": rows, **figures}
            figures = run(bench, "prune", "--older-than", "0s", "--yes")
            if left := database.value("SELECT count(*) FROM outbox_messages"):
                raise Failure(f"prune left {left} of {rows} delivered rows")
            yield "prune", {"rows": rows, **figures}
