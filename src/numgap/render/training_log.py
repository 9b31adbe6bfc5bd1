"""A training log, its first-NaN report and the diff of two logs, each on one screen."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from numgap.render.text import as_text, columns, facts, place, plain
from numgap.results.training_rows import FirstNan, Row

_MOST_HISTORY_STEPS, _MOST_HISTORY_STATS = 6, 6
_VALUE_NAMES = {"nan": "NaN", "inf": "infinity", "-inf": "negative infinity"}


def first_nan_text(report: FirstNan, simulated: Sequence[str] = ()) -> str:
    console = Console(
        file=io.StringIO(), highlight=False, force_terminal=False, force_jupyter=False
    )
    return as_text(console, *_first_nan(report, simulated), has_paths=True)


def _first_nan(report: FirstNan, simulated: Sequence[str]) -> Iterator[RenderableType]:
    rank = "" if report.rank is None else f" on rank {report.rank}"
    where = f"   at step {report.step}{rank}, in the {report.direction} pass{_mark(simulated)}"
    yield Text.assemble(("FIRST NAN", "bold red"), where)
    yield plain(report.explanation)
    known = [
        ("layer", _layer(report.layer)),
        ("tensor", f"{_one_line(report.tensor)} ({report.dtype})"),
        ("value", _VALUE_NAMES[report.value]),
        ("op", report.op or ""),
        ("line", place(report.source) if report.source else ""),
    ]
    yield facts((label, text) for label, text in known if text)
    if history := [row for row in report.history if not row.stat.endswith("]")]:
        yield ""
        yield _history(history, report)


def _history(rows: list[Row], report: FirstNan) -> Table:
    """The tensor at fault comes last, where the eye ends."""
    steps = sorted({row.step for row in rows})[-_MOST_HISTORY_STEPS:]
    rows = [row for row in rows if row.step in steps]
    stats = list(dict.fromkeys(row.stat for row in rows))[:_MOST_HISTORY_STATS]
    lines: dict[tuple[str, int], dict[str, float]] = {}
    for row in rows:
        layer = "" if row.layer == report.layer else f"{_layer(row.layer)} "
        if row.stat in stats:
            lines.setdefault((layer + row.tensor, row.step), {})[row.stat] = row.value
    table = columns("tensor", ">step", *[">"] * len(stats))
    for column, stat in zip(table.columns[2:], stats, strict=True):
        column.header = plain(_one_line(stat))
    for (tensor, step), values in sorted(lines.items()):
        figures = (f"{values[stat]:.4g}" if stat in values else "" for stat in stats)
        table.add_row(plain(_one_line(tensor)), str(step), *figures)
    return table


def _mark(simulated: Sequence[str]) -> str:
    return " (simulated)" if simulated else ""


def _layer(name: str) -> str:
    return _one_line(name) or "(model)"


def _one_line(name: str) -> str:
    return name.replace("\n", "\\n")
