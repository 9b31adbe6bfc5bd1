"""A profile on the screen."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from numgap.render.text import columns, counted, facts, file_name, more_rows, plain, short_place
from numgap.results.profile import GROUPINGS, MethodProfile, Profile, ProfileRow, TimeChange, Timing

_TITLES = {"op": "operator", "module": "module", "line": "line", "unit": "compute unit (estimated)"}
_MOST_METHODS = 4


def profile(
    result: Profile, tables: Sequence[str], top: int | None, written: Sequence[Path] = ()
) -> RenderableType:
    parts: list[RenderableType] = []
    methods = sorted(result.methods, key=lambda method: -method.runs)
    for method in methods[: top and _MOST_METHODS]:
        parts += [_headline(method, result), ""]
        for table in _tables(method, tables, top, result.unit):
            parts += [*table, ""]
    rows = [
        ("loading", f"{row.name} {_time(row.time.p50, result.unit)} {result.unit}")
        for row in result.loading[:top]
    ]
    if top and len(methods) > _MOST_METHODS:
        rows.append(
            ("note", f"{len(methods) - _MOST_METHODS} more kinds of run; --top 0 shows all.")
        )
    if result.methods and not any(method.by_line for method in result.methods) and not result.notes:
        rows.append(("note", "With --etrecord, times are also given by module and source line."))
    rows += [*(("note", note) for note in result.notes), *(("written", str(p)) for p in written)]
    return Group(*parts, facts(rows))


def _headline(method: MethodProfile, result: Profile) -> Text:
    total, unit = method.total, result.unit
    spread = f" (p10 {_time(total.p10, unit)}, p90 {_time(total.p90, unit)})" * (method.runs > 1)
    text = f"   {_time(total.p50, unit)} {unit} a run{spread}, over {counted(method.runs, 'run')}"
    if method.changes:
        change = method.changes[0]
        text += f"; the baseline took {_time(change.before, unit)} ({_relative(change)})"
    return Text.assemble(plain(method.name or "PROFILE", "bold"), text)


def _tables(
    method: MethodProfile, names: Sequence[str], top: int | None, unit: str
) -> Iterator[list[RenderableType]]:
    for by in (by for by in GROUPINGS if by in names):
        if changes := [change for change in method.changes if change.by == by]:
            yield [_changes(changes[:top], by, unit), *more_rows(changes, top)]
        elif rows := method.rows(by):
            yield [_rows(rows[:top], by, unit), *more_rows(rows, top)]
    if method.by_compute_unit and "op" in names:
        yield [_rows(method.by_compute_unit, "unit", unit)]
    if "event" in names:
        yield [_events(method, unit)]


def _rows(rows: list[ProfileRow], by: str, unit: str) -> Table:
    table = columns(">share", f">p50 {unit}", ">p10", ">p90", ">calls", ">delegated", _TITLES[by])
    for row in rows:
        calls = f"{row.calls:.4g}" if row.calls else ""
        figures = f"{row.share:.1%}", *_percentiles(row.time, unit), calls, f"{row.delegated:.0%}"
        table.add_row(*figures, plain(_shown(row.name, by)))
    return table


def _changes(changes: list[TimeChange], by: str, unit: str) -> Table:
    table = columns(f">before {unit}", ">after", ">change", "", _TITLES[by])
    for change in changes:
        difference = change.after - change.before
        style = ("red" if difference > 0 else "green") if change.clear else "dim"
        sign = "+" if difference >= 0 else ""
        figures = (
            _time(change.before, unit),
            _time(change.after, unit),
            sign + _time(difference, unit),
        )
        table.add_row(*figures, Text(_relative(change), style), plain(_shown(change.name, by)))
    return table


def _events(method: MethodProfile, unit: str) -> Table:
    """Returns a table of all events, in execution order."""
    table = columns(">#", f">p50 {unit}", ">p10", ">p90", "event", "source")
    for event in method.events:
        name = f"{event.backend or ''} call".strip() if event.kind == "delegate" else event.name
        source = [event.module or "", *map(short_place, event.lines[: len(event.lines) == 1])]
        if event.estimated:
            source.append(f"(estimated, on {event.compute_unit or 'an unnamed unit'})")
        elif event.metadata is not None:
            source.append(json.dumps(event.metadata)[:200])
        table.add_row(
            "" if event.instruction is None or event.kind == "inner" else str(event.instruction),
            *_percentiles(event.time, unit),
            plain("  " * (event.kind == "inner") + name),
            plain(" ".join(filter(None, source))),
        )
    return table


def _shown(name: str, by: str) -> str:
    return file_name(name) if by == "line" else name


def _relative(change: TimeChange) -> str:
    if not change.before:
        return "new" if change.after else ""
    text = f"{change.after / change.before - 1:+.0%}"
    return text if change.clear else f"{text}, maybe noise"


def _percentiles(time: Timing, unit: str) -> list[str]:
    return [_time(value, unit) for value in (time.p50, time.p10, time.p90)]


def _time(value: float, unit: str) -> str:
    return f"{value:,.0f}" if unit == "cycles" else f"{value:.3f}"
