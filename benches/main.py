"""Measures outbox-cdc beside Debezium, a polling relay and the physical limits, on private servers.

Each measurement is printed as a line of JSON; tables of the medians follow. The Java relays run in
JVMs that are warmed up first and then kept, except where launch time or memory is the figure.
"""

import argparse
import json
import os
import re
import shlex
import shutil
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
from harness.process import Failure, exit_on_signals, run
from harness.workspace import ROOT, Workspace
from results import BASELINE, CONTENDERS, DEBEZIUM, OUTBOX_CDC, Record, Results
from servers import Servers

GROUPS = {name: (name,) for name in CONTENDERS} | {"debezium": DEBEZIUM}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="names from --list, or their beginnings (default: all)")
    add("--skip", nargs="+", default=[], metavar="CASE", help="leave these cases out")
    add("--list", action="store_true", help="measure nothing: show the cases and who would run in each")
    add("--runs", type=int, default=3, metavar="N", help="paired runs of each case (default: 3)")
    add("--contenders", nargs="+", choices=GROUPS, metavar="NAME", help=f"only these, from {', '.join(GROUPS)}")
    add("--without", nargs="+", default=[], choices=GROUPS, metavar="NAME", help="leave these contenders out")
    add("--scale", type=float, default=1.0, metavar="F", help="multiplies every size, and the JVM's warm-up")
    add("--out", type=Path, metavar="FILE", help="append the JSON lines to this file")
    add("--relay-flags", type=shlex.split, default=[], metavar="FLAGS", help="as in --relay-flags='--max-in-flight 64'")
    add("--report", nargs="+", type=Path, metavar="FILE", help="measure nothing: make the tables and chart from files")
    add("--chart", type=Path, default=ROOT / "docs/performance.svg", metavar="FILE", help="where --report draws")
    options = parser.parse_args()
    if options.runs < 1 or options.scale <= 0:
        parser.error("--runs and --scale must be positive")
    options.baseline = os.environ.get("OUTBOX_CDC_BASELINE", "")
    if options.baseline and not shutil.which(options.baseline):
        parser.error(f"OUTBOX_CDC_BASELINE names {options.baseline}, which is not a program")
    if not options.baseline:
        if BASELINE in (options.contenders or ()):
            parser.error("set OUTBOX_CDC_BASELINE to the binary that is to run as the baseline")
        options.without.append(BASELINE)
    return options


def named(names: list[str]) -> set[str]:
    """The cases with these names or, where a name is no case's, with that beginning."""
    known = [case.name for case in CASES]
    found: set[str] = set()
    for name in names:
        matches = [name] if name in known else [case for case in known if case.startswith(name)]
        if not matches:
            raise SystemExit(f"bench: there is no case '{name}'; see --list")
        found.update(matches)
    return found


def plan(options: argparse.Namespace) -> list[tuple[Case, list[str]]]:
    """The cases to run, each with its contenders."""
    chosen = {contender for name in options.contenders or () for contender in GROUPS[name]}
    excluded = {contender for name in options.without for contender in GROUPS[name]}
    names = named(options.cases) if options.cases else {case.name for case in CASES}
    if (chosen or set(CONTENDERS)) & (set(DEBEZIUM) - excluded):
        # These hold the Debezium figures that the named cases are compared with.
        names |= {case.reference for case in CASES if case.reference and case.name in names}
    names -= named(options.skip)
    planned = [(case, case.contenders(chosen, excluded)) for case in CASES if case.name in names]
    return [(case, contenders) for case, contenders in planned if contenders]


def in_order(contenders: list[str], run: int) -> list[str]:
    """The two releases take turns at going first, so that neither always has the warmer caches."""
    if run % 2 == 0 and contenders[:2] == [OUTBOX_CDC, BASELINE]:
        return [BASELINE, OUTBOX_CDC, *contenders[2:]]
    return contenders


def describe_setup(bench: Bench) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    java = run("java", "--version").split()[1]
    engine = next(Path(os.environ["PEER_CLASSPATH"].split(":")[1]).parent.glob("debezium-embedded-*.jar"))
    postgres = bench.servers.admin.info.parameter_status("server_version")
    rabbitmq = ".".join(map(str, bench.servers.rabbitmq.version()))
    baseline = f" The baseline is {run(bench.baseline, '--version').strip()}." if bench.baseline else ""
    flags = f", outbox-cdc with `{shlex.join(bench.relay_flags)}`" if bench.relay_flags else ""
    return (
        f"Runs: {bench.runs}, at scale {bench.scale:g}{flags}. All on {len(os.sched_getaffinity(0))} cores "
        f"({processor[1] if processor else os.uname().machine}): Postgres {postgres}, RabbitMQ {rabbitmq}, "
        f"Debezium {engine.stem.rpartition('-')[2]} on Java {java}.{baseline}"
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
            if other_step := record.pop("reference_step", None):
                record["reference"] = f"{case.name}: {other_step}"
            yield labels | record | figures | reference | {"table": case.table}
        print(f"{case.name}, run {run}: {time.monotonic() - started:.1f} s", file=sys.stderr)
    except (Failure, OSError, AMQPError, psycopg.Error) as error:
        print(f"{case.name}, run {run} failed: {error}", file=sys.stderr)
        yield labels | {"error": str(error) or repr(error)}


def run_all(options: argparse.Namespace) -> Generator[Record, None, None]:
    cases = plan(options)
    if not cases:
        raise SystemExit("bench: none of these contenders runs in these cases; see --list")
    with ExitStack() as cleanup:
        servers = Servers(Workspace(cleanup, "bench"))
        bench = Bench(
            servers, os.environ["OUTBOX_CDC"], options.baseline, options.relay_flags, options.scale, options.runs
        )
        yield {"setup": describe_setup(bench)}
        for number in range(1, options.runs + 1):
            for case, contenders in cases:
                if case.repeated or number == 1:
                    yield from measure(bench, case, number, in_order(contenders, number))


def report(files: list[Path], chart_file: Path) -> None:
    saved = Results(results.load(files))
    print(tables.render(saved))
    if bars := chart.bars(saved):
        chart_file.write_text(chart.render(bars))
    else:
        print(f"{chart_file} is unchanged: no backlog has figures for both outbox-cdc and Debezium.", file=sys.stderr)


def main() -> int:
    options = parse_options()
    if options.list:
        for case, contenders in plan(options):
            print(f"{case.name:25}{case.summary}\n{'':27}{', '.join(contenders)}")
        return 0
    if options.report:
        report(options.report, options.chart)
        return 0

    exit_on_signals()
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
