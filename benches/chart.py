"""The backlog results as an SVG bar chart, with each rate as a multiple of Debezium's."""

import math
from html import escape
from typing import NamedTuple

from results import OUTBOX_CDC, RATE, Results
from tables import number, ratio

WIDTH, LEFT, RIGHT, TOP, ROW = 900, 190, 650, 92, 28
OURS, THEIRS, INK, FAINT, GRID = "#1f6feb", "#afb8c1", "#1f2328", "#59636e", "#e6eaef"


class Bar(NamedTuple):
    name: str
    ours: float
    theirs: float
    limit: float | None


def bars(results: Results) -> list[Bar]:
    found = []
    for name in results.names("backlog"):
        ours, theirs = results.median(name, RATE, OUTBOX_CDC), results.better_debezium(name, RATE)
        if ours and theirs:
            label = name if results.reference(name) == name else f"{name}*"
            found.append(Bar(label, ours, theirs, results.lower_limit(name)))
    return found


def text(x: float, y: float, content: str, anchor: str = "start", fill: str = INK, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{fill}"{style}>{escape(content)}</text>'


def box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def render(rows: list[Bar]) -> str:
    span = math.ceil(max(max(bar.ours, bar.theirs, bar.limit or 0) / bar.theirs for bar in rows))
    unit = (RIGHT - LEFT) / span
    bottom = TOP + ROW * len(rows)
    height = bottom + 60
    bold = ' font-weight="600"'
    columns = RIGHT + 66, RIGHT + 150, RIGHT + 230

    title = "Draining a backlog, as a multiple of Debezium's rate"
    parts = [
        f"<title>{title}</title>",
        box(0, 0, WIDTH, height, "#fff"),
        text(20, 32, title, style=f'{bold} font-size="17"'),
    ]
    for x, width, fill, label in (
        (20, 14, OURS, "outbox-cdc"),
        (130, 14, THEIRS, "Debezium, better profile"),
        (325, 2, INK, "the lowest physical limit measured"),
    ):
        parts += [box(x, 48, width, 12, fill), text(x + width + 6, 58, label, fill=FAINT)]
    parts.append(text(columns[2], TOP - 24, "messages a second", "end", FAINT))
    parts += [
        text(x, TOP - 6, label, "end", FAINT) for x, label in zip(columns[1:], ("outbox-cdc", "Debezium"), strict=True)
    ]
    for multiple in range(0, span + 1, math.ceil(span / 12)):
        line = LEFT + multiple * unit
        parts += [box(line, TOP, 1, bottom - TOP, GRID), text(line, bottom + 18, f"{multiple}x", "middle", FAINT)]
    for index, bar in enumerate(rows):
        y = TOP + index * ROW
        parts += [
            text(LEFT - 10, y + 18, bar.name, "end"),
            box(LEFT, y + 4, bar.ours / bar.theirs * unit, 12, OURS),
            box(LEFT, y + 17, unit, 6, THEIRS),
            text(columns[0], y + 18, ratio(bar.ours, bar.theirs), "end", style=bold),
            text(columns[1], y + 18, number(bar.ours), "end"),
            text(columns[2], y + 18, number(bar.theirs), "end", FAINT),
        ]
        if bar.limit:
            parts.append(box(LEFT + bar.limit / bar.theirs * unit - 1, y + 2, 2, 16, INK))
    if any(bar.name.endswith("*") for bar in rows):
        note = "* Debezium's rate is for rows of the same shape into a quorum queue."
        parts.append(text(20, bottom + 44, note, fill=FAINT))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        'role="img" font-family="Helvetica, Arial, sans-serif" font-size="13">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
