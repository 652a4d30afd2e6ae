"""Results as Markdown tables of medians."""

from collections.abc import Iterator, Sequence

from results import (
    BASELINE,
    BROKER_LIMIT,
    CONTENDERS,
    DEBEZIUM,
    ELSEWHERE,
    NO_RELAY,
    OUTBOX_CDC,
    PEAK,
    POLLER,
    POLLING,
    RATE,
    WALSENDER_LIMIT,
    Results,
)

CPU = "cpu_microseconds_per_message"
COLUMNS = (OUTBOX_CDC, POLLING, BASELINE, *DEBEZIUM, POLLER, BROKER_LIMIT, WALSENDER_LIMIT)
RIVALS = {"better Debezium": DEBEZIUM, BASELINE: (BASELINE,), POLLER: (POLLER,)}

# Each is a table of contenders: its title, the records that it shows, and a label for each figure.
COMPARISONS = [
    ("Backlog, messages a second", "backlog", {RATE: ""}),
    ("Relay CPU, µs a message", "backlog", {CPU: ""}),
    ("Latency, ms", "latency", {"p50_ms": "p50", "p99_ms": "p99"}),
    ("The next message after a bulk write elsewhere", "bulk", {"wait_ms": "ms", "spilled_megabytes": "MB spilled"}),
    ("Polling, messages a second", "polling", {RATE: ""}),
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
            "relay_microseconds": "Relay's µs each",
            "broker_microseconds": "RabbitMQ's µs each",
        },
    ),
    ("Backfill, replay, marks and scheduled messages", "paths", {RATE: "Messages a second", PEAK: "Peak MB"}),
    (
        "Held messages",
        "held",
        {
            RATE: "Messages a second",
            PEAK: "Peak MB",
            "state_megabytes": "MB in outbox_cdc",
            "times_the_outbox": "Times the outbox's size",
            "log_megabytes": "MB of log",
        },
    ),
    ("Many tables", "tenants", {RATE: "Messages a second", PEAK: "Peak MB", "seconds": "Seconds to start"}),
    (
        "Commands",
        "commands",
        {"seconds": "Seconds", "rows": "Rows", PEAK: "Peak MB", "temporary_megabytes": "MB of temporary files"},
    ),
    ("The relay's own WAL", "wal", {"wal_percent": "% of the outbox's", "wal_bytes": "Bytes a message"}),
    (
        "Receipts when rows are deleted at once",
        "receipts",
        {"receipt_bytes": "Most live bytes", "receipt_rows": "Most rows", "messages": "Messages so far"},
    ),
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


def against(results: Results, row: str, figure: str, rivals: Sequence[str]) -> str:
    """outbox-cdc's figure as a multiple of the best rival's, naming the rival's row if it is another."""
    subject = POLLING if POLLING in results.contenders(row) else OUTBOX_CDC
    if not (best := results.best(row, figure, rivals)):
        return ""
    value, source = best
    multiple = ratio(results.median(row, figure, subject), value)
    return f"{multiple} ({source})" if multiple and source != row else multiple


def comparison(results: Results, title: str, table: str, figures: dict[str, str]) -> Iterator[str]:
    rows = []
    for name in results.names(table):
        for figure, label in figures.items():
            medians = [results.median(name, figure, contender) for contender in COLUMNS]
            if any(median is not None for median in medians):
                ratios = [against(results, name, figure, rivals) for rivals in RIVALS.values()]
                peak = results.median(name, PEAK, OUTBOX_CDC) if figure == CPU else None
                rows.append([f"{name}, {label}" if label else name, *ratios, *map(number, medians), number(peak)])
    header = ["Case", *(f"outbox-cdc / {rival}" for rival in RIVALS), *COLUMNS, "outbox-cdc's peak MB"]
    yield from markdown(title, header, rows)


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
        for contender in results.contenders(name):
            # A reference that has no figure for this contender may be a run with no relay at all.
            base = results.median(reference, first, contender) or results.median(reference, first, NO_RELAY)
            multiple = ratio(results.median(name, first, contender), base) if reference != name else ""
            cells = [number(results.median(name, figure, contender)) for figure in figures]
            label = name if contender == OUTBOX_CDC or name.endswith(contender) else f"{name}, {contender}"
            rows.append([label, cells[0], multiple and f"{multiple} ({reference})", *cells[1:]])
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
        for name in results.rows
        if name != "takeover"
        for contender in CONTENDERS
        if (counts := results.values(name, "duplicates", contender))
    }
    if surplus:
        found = "; ".join(f"{where}: {count:,}" for where, count in surplus.items() if count)
        yield f"Duplicates in the worst run: {found or 'none'}."
    if rough := [name for name in results.rows if results.values(name, "rough")]:
        yield f"Over too soon to be timed well, so raise --scale: {'; '.join(rough)}."
    for record in results.records:
        if "error" in record:
            yield f"**Failed:** {record['case']}, run {record['run']}: {record['error'].splitlines()[0]}"
    yield from dict.fromkeys(record["setup"] for record in results.records if "setup" in record)


def render(results: Results) -> str:
    parts = [part for spec in COMPARISONS for part in comparison(results, *spec)]
    parts[1:1] = profile(results)
    parts += [part for spec in LISTINGS for part in listing(results, *spec)]
    return "\n\n".join([*parts, *takeover(results), *notes(results)])
