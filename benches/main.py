"""Measures outbox-cdc beside Debezium, a polling relay and the physical limits, on private servers.

Each measurement is printed as a line of JSON; tables of the medians follow. The Java relays run in
JVMs that are warmed up first and then kept, except where launch time or memory is the figure.
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
from pika.exceptions import AMQPError

import chart
import results
import tables
from cases import CASES, WARM_UP, Case
from contenders import Bench
from process import Failure
from results import CONTENDERS, DEBEZIUM, Record, Results
from servers import ROOT, Servers


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="names from --list, or their beginnings (default: all)")
    add("--list", action="store_true", help="show the cases and who runs in each")
    add("--runs", type=int, default=3, metavar="N", help="paired runs of each case (default: 3)")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"from {', '.join(CONTENDERS)}")
    add("--scale", type=float, default=1.0, metavar="F", help="multiplies every size, and the JVM's warm-up")
    add("--out", type=Path, metavar="FILE", help="append the JSON lines to this file")
    add("--relay-flags", type=shlex.split, default=[], metavar="FLAGS", help="as in --relay-flags='--max-in-flight 64'")
    add("--report", nargs="+", type=Path, metavar="FILE", help="measure nothing: make the tables and chart from files")
    add("--chart", type=Path, default=ROOT / "docs/performance.svg", metavar="FILE", help="where --report draws")
    options = parser.parse_args()
    if options.runs < 1 or options.scale <= 0:
        parser.error("--runs and --scale must be positive")
    return options


def select(names: list[str], contenders: list[str] | None) -> list[Case]:
    """The named cases, and those that hold the Debezium figures that they are compared with."""
    chosen: list[Case] = [] if names else CASES
    for name in names:
        exact = [case for case in CASES if case.name == name]
        if not (matches := exact or [case for case in CASES if case.name.startswith(name)]):
            raise SystemExit(f"bench: there is no case '{name}'; see --list")
        chosen += matches
    if not contenders or set(contenders) & set(DEBEZIUM):
        references = {case.reference for case in chosen}
        chosen = chosen + [case for case in CASES if case.name in references]
    return [case for case in CASES if case in chosen and case.contenders(contenders)]


def describe_setup(bench: Bench, runs: int) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    java = subprocess.run(["java", "--version"], capture_output=True, text=True, check=True).stdout.split()[1]
    engine = next(Path(os.environ["PEER_CLASSPATH"].split(":")[1]).parent.glob("debezium-embedded-*.jar"))
    postgres = bench.servers.admin.info.parameter_status("server_version")
    rabbitmq = re.findall(r"RabbitMQ (\d\S+)", bench.servers.broker_process.output())[0]
    flags = f", outbox-cdc with `{shlex.join(bench.relay_flags)}`" if bench.relay_flags else ""
    return (
        f"Runs: {runs}, at scale {bench.scale:g}{flags}. All on {len(os.sched_getaffinity(0))} cores "
        f"({processor[1] if processor else os.uname().machine}): Postgres {postgres}, RabbitMQ {rabbitmq}, "
        f"Debezium {engine.stem.rpartition('-')[2]} on Java {java}."
    )


def warm_up(bench: Bench, contenders: list[str]) -> None:
    if cold := [contender for contender in contenders if bench.is_cold(contender)]:
        print(f"Warming up {', '.join(cold)}", file=sys.stderr)
        peers = [contender for contender in cold if contender in DEBEZIUM]
        # The poller is little code, and one round compiles it.
        for drain, warming in zip(WARM_UP, (peers, peers, cold), strict=True):
            for record in drain(bench, warming) if warming else ():
                print(f"  {record['contender']}: {record[results.RATE]:,.0f} msg/s", file=sys.stderr)


def measure(bench: Bench, case: Case, run: int, contenders: list[str]) -> Iterator[Record]:
    labels = {"case": case.name, "run": run}
    try:
        if case.uses_warm_jvm:
            warm_up(bench, contenders)
        started = time.monotonic()
        reference = {"reference": case.reference} if case.reference else {}
        for record in case.measure(bench, contenders):
            figures = {name: float(f"{value:.5g}") for name, value in record.items() if isinstance(value, float)}
            yield labels | record | figures | reference | {"table": case.table}
        print(f"{case.name}, run {run}: {time.monotonic() - started:.1f} s", file=sys.stderr)
    except (Failure, OSError, AMQPError, psycopg.Error) as error:
        print(f"{case.name}, run {run} failed: {error}", file=sys.stderr)
        yield labels | {"error": str(error) or repr(error)}


def run_all(options: argparse.Namespace) -> Generator[Record, None, None]:
    cases = select(options.cases, options.contenders)
    with ExitStack() as cleanup:
        bench = Bench(Servers(cleanup), os.environ["OUTBOX_CDC"], options.relay_flags, options.scale)
        yield {"setup": describe_setup(bench, options.runs)}
        for run in range(1, options.runs + 1):
            for case in cases:
                if case.repeated or run == 1:
                    yield from measure(bench, case, run, case.contenders(options.contenders))


def main() -> int:
    options = parse_options()
    if options.list:
        print("\n".join(f"{case.name:20}{case.summary}\n{'':22}{', '.join(case.contenders(None))}" for case in CASES))
        return 0
    if options.report:
        saved = Results(results.load(options.report))
        print(tables.render(saved))
        options.chart.write_text(chart.render(saved))
        return 0

    for ending in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    records = []
    with open(options.out or os.devnull, "a") as out, closing(run_all(options)) as measurements:
        for record in measurements:
            records.append(record)
            for file in out, sys.stdout:
                print(json.dumps(record), file=file, flush=True)
    print(f"\n{tables.render(Results(records))}")
    return any("error" in record for record in records)


if __name__ == "__main__":
    sys.exit(main())
