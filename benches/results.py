"""Measurements as they are saved, one JSON object to a line, and their medians."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

OUTBOX_CDC = "outbox-cdc"
DEBEZIUM_DEFAULT = "debezium-default"
DEBEZIUM_TUNED = "debezium-tuned"
POLLER = "poller"
BROKER_LIMIT = "broker-limit"
WALSENDER_LIMIT = "walsender-limit"

DEBEZIUM = (DEBEZIUM_DEFAULT, DEBEZIUM_TUNED)
RELAYS = (OUTBOX_CDC, *DEBEZIUM, POLLER)
# In running order. The poller is last because it writes WAL that the others would have to read.
CONTENDERS = (OUTBOX_CDC, *DEBEZIUM, WALSENDER_LIMIT, BROKER_LIMIT, POLLER)

RATE = "messages_per_second"
# Where the cores' time goes that the relay does not take, for each message.
ELSEWHERE = {"postgres_microseconds": "Postgres", "broker_microseconds": "RabbitMQ", "idle_microseconds": "Idle"}

Record = dict[str, Any]
"""Figures, and: `contender`; `case`; `step`, if the case has several; `table`, where it is shown;
`reference`, the row that it is compared with, if not its own. Other lines hold a `setup` or an `error`."""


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

    def values(self, row: str, figure: str, contender: str | None = None) -> list[float]:
        records = self.rows.get(row, [])
        return [record[figure] for record in records if figure in record and contender in (None, record["contender"])]

    def median(self, row: str, figure: str, contender: str | None = None) -> float | None:
        values = self.values(row, figure, contender)
        return statistics.median(values) if values else None

    def lower_limit(self, row: str) -> float | None:
        rates = (self.median(row, RATE, limit) for limit in (BROKER_LIMIT, WALSENDER_LIMIT))
        return min(filter(None, rates), default=None)

    def better_debezium(self, row: str, figure: str) -> float | None:
        """The median of whichever profile does better on this figure, in this row or else in its reference."""
        for source in row, self.reference(row):
            medians = [value for profile in DEBEZIUM if (value := self.median(source, figure, profile)) is not None]
            if medians:
                return max(medians) if figure == RATE else min(medians)
        return None
