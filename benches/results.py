"""Measurements as they are saved, one JSON object to a line, and their medians."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

OUTBOX_CDC = "outbox-cdc"
# Another release of outbox-cdc, which OUTBOX_CDC_BASELINE names.
BASELINE = "baseline"
# outbox-cdc with --source poll.
POLLING = "outbox-cdc-poll"
DEBEZIUM_DEFAULT = "debezium-default"
DEBEZIUM_TUNED = "debezium-tuned"
POLLER = "poller"
BROKER_LIMIT = "broker-limit"
WALSENDER_LIMIT = "walsender-limit"
NO_RELAY = "no relay"

DEBEZIUM = (DEBEZIUM_DEFAULT, DEBEZIUM_TUNED)
RELEASES = (OUTBOX_CDC, BASELINE)
OURS = (*RELEASES, POLLING)
RELAYS = (*RELEASES, *DEBEZIUM, POLLER)
# In running order. The pollers are last because they write WAL that the others would have to read.
CONTENDERS = (*RELEASES, *DEBEZIUM, WALSENDER_LIMIT, BROKER_LIMIT, POLLING, POLLER)

MEGABYTE = 1 << 20
RATE = "messages_per_second"
PEAK = "peak_megabytes"
# Where the cores' time goes that the relay does not take, for each message.
ELSEWHERE = {"postgres_microseconds": "Postgres", "broker_microseconds": "RabbitMQ", "idle_microseconds": "Idle"}

Record = dict[str, Any]
"""Figures, and: `contender`; `case`; `step`, if the case has several; `table`, where it is shown;
`reference`, the row that it is compared with, if not its own. A case may give a `reference_step` of its own
instead, which is saved as a `reference`. Other lines hold a `setup` or an `error`."""


def load(files: Iterable[Path]) -> list[Record]:
    return [json.loads(line) for file in files for line in file.read_text().splitlines() if line.startswith("{")]


def row_name(record: Record) -> str:
    return ": ".join(record[part] for part in ("case", "step") if part in record)


class Results:
    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.rows: dict[str, list[Record]] = {}
        for record in records:
            if "table" in record:
                self.rows.setdefault(row_name(record), []).append(record)

    def names(self, table: str) -> list[str]:
        return [name for name, records in self.rows.items() if records[0]["table"] == table]

    def reference(self, row: str) -> str:
        return str(self.rows[row][0].get("reference", row))

    def contenders(self, row: str) -> list[str]:
        return list(dict.fromkeys(record["contender"] for record in self.rows[row]))

    def values(self, row: str, figure: str, contender: str | None = None) -> list[float]:
        records = self.rows.get(row, [])
        return [record[figure] for record in records if figure in record and contender in (None, record["contender"])]

    def median(self, row: str, figure: str, contender: str | None = None) -> float | None:
        values = self.values(row, figure, contender)
        return statistics.median(values) if values else None

    def lower_limit(self, row: str) -> float | None:
        rates = (self.median(row, RATE, limit) for limit in (BROKER_LIMIT, WALSENDER_LIMIT))
        return min(filter(None, rates), default=None)

    def best(self, row: str, figure: str, contenders: Sequence[str]) -> tuple[float, str] | None:
        """The best of these contenders' medians, and the row that has it: this one, or else its reference."""
        for source in row, self.reference(row):
            medians = [value for name in contenders if (value := self.median(source, figure, name)) is not None]
            if medians:
                return max(medians) if figure == RATE else min(medians), source
        return None

    def better_debezium(self, row: str, figure: str) -> float | None:
        best = self.best(row, figure, DEBEZIUM)
        return best[0] if best else None
