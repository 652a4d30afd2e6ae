"""Results as Markdown tables of medians."""

from collections.abc import Iterator, Sequence

from results import BROKER_LIMIT, CONTENDERS, ELSEWHERE, OUTBOX_CDC, RATE, RELAYS, WALSENDER_LIMIT, Results

CPU = "cpu_microseconds_per_message"
PEAK = "peak_megabytes"

# Each is a table of contenders: its title, the records that it shows, and a label for each figure.
COMPARISONS = [
    ("Backlog, messages a second", "backlog", {RATE: ""}),
    ("Relay CPU, µs a message", "backlog", {CPU: ""}),
    ("Latency, ms", "latency", {"p50_ms": "p50", "p99_ms": "p99"}),
    ("Footprint", "footprint", {"launch_ms": "ms", PEAK: "MB", "idle_cpu_percent": "% of a core"}),
]
# Each is a table of figures. The first figure is also given as a ratio to the row's reference.
LISTINGS = [
    (
        "The application's commits",
        "commits",
        {
            "commits_per_second": "Commits a second",
            "wal_bytes_per_commit": "WAL bytes each",
            "delivered_percent": "% delivered meanwhile",
        },
    ),
    ("Backfill, replay and held messages", "paths", {RATE: "Messages a second", PEAK: "Peak MB"}),
    ("Commands", "commands", {"seconds": "Seconds", "rows": "Rows", PEAK: "Peak MB"}),
]


def number(value: float | None) -> str:
    """Three significant digits."""
    if value is None:
        return ""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def ratio(value: float | None, base: float | None) -> str:
    if value is None or not base:
        return ""
    return f"{value / base:.2f}x" if value / base >= 0.1 else f"{value / base:.2g}x"


def markdown(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], align: str = "--:") -> Iterator[str]:
    """A table without its empty columns, or nothing if it has no rows."""
    if rows:
        kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
        lines = [header, ["---", *[align] * len(header)], *rows]
        yield f"### {title}\n\n" + "\n".join(f"| {' | '.join(line[index] for index in kept)} |" for line in lines)


def comparison(results: Results, title: str, table: str, figures: dict[str, str]) -> Iterator[str]:
    columns = (*RELAYS, BROKER_LIMIT, WALSENDER_LIMIT)
    rows = []
    for name in results.names(table):
        for figure, label in figures.items():
            medians = [results.median(name, figure, contender) for contender in columns]
            if any(median is not None for median in medians):
                against = ratio(medians[0], results.better_debezium(name, figure))
                if against and results.reference(name) != name:
                    against += f" ({results.reference(name)})"
                peak = results.median(name, PEAK, OUTBOX_CDC) if figure == CPU else None
                rows.append([f"{name}, {label}" if label else name, against, *map(number, medians), number(peak)])
    yield from markdown(title, ["Case", "outbox-cdc / better Debezium", *columns, "outbox-cdc's peak MB"], rows)


def profile(results: Results) -> Iterator[str]:
    """How near outbox-cdc is to the lower of the two limits, and who has the cores meanwhile."""
    rows = []
    for name in results.names("backlog"):
        spent = [results.median(name, figure, OUTBOX_CDC) or 0 for figure in (CPU, *ELSEWHERE)]
        if (limit := results.lower_limit(name)) and all(spent):
            reached = ratio(results.median(name, RATE, OUTBOX_CDC), limit)
            possible = ratio(limit, results.better_debezium(name, RATE))
            rows.append([name, possible, reached, *(f"{part / sum(spent):.0%}" for part in spent)])
    header = ["Case", "Limit / better Debezium", "outbox-cdc / limit", "outbox-cdc", *ELSEWHERE.values()]
    yield from markdown("Backlog, the limit and each one's share of the cores", header, rows)


def listing(results: Results, title: str, table: str, figures: dict[str, str]) -> Iterator[str]:
    first = next(iter(figures))
    rows = []
    for name in results.names(table):
        reference = results.reference(name)
        base = results.median(reference, first, OUTBOX_CDC) or results.median(reference, first)
        against = ratio(results.median(name, first), base) if reference != name else ""
        cells = [number(results.median(name, figure)) for figure in figures]
        rows.append([name, cells[0], against and f"{against} ({reference})", *cells[1:]])
    headings = list(figures.values())
    yield from markdown(title, ["Case", headings[0], "Ratio", *headings[1:]], rows)


def takeover(results: Results) -> Iterator[str]:
    for record in results.rows.get("takeover", [])[-1:]:
        rows = [[part, *(value and f"`{value}`" for value in values)] for part, *values in record["differences"]]
        yield from markdown("Taking over from Debezium", ["Differs", "Debezium", "outbox-cdc"], rows, "---")
        yield (
            "Of {written:,} events Debezium delivered {by_debezium:,} and outbox-cdc {by_outbox_cdc:,}: "
            "{missing:,} missing, {duplicates:,} twice."
        ).format(**record)


def notes(results: Results) -> Iterator[str]:
    surplus = {
        f"{name}, {contender}": max(counts)
        for name in results.names("backlog") + results.names("paths")
        for contender in CONTENDERS
        if (counts := results.values(name, "duplicates", contender))
    }
    if surplus:
        found = "; ".join(f"{where}: {count:,}" for where, count in surplus.items() if count)
        yield f"Duplicates in the worst run: {found or 'none'}."
    for record in results.records:
        if "error" in record:
            yield f"**Failed:** {record['case']}, run {record['run']}: {record['error'].splitlines()[0]}"
    yield from dict.fromkeys(record["setup"] for record in results.records if "setup" in record)


def render(results: Results) -> str:
    parts = [part for spec in COMPARISONS for part in comparison(results, *spec)]
    parts[1:1] = profile(results)
    parts += [part for spec in LISTINGS for part in listing(results, *spec)]
    return "\n\n".join([*parts, *takeover(results), *notes(results)])
