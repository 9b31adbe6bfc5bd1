"""A training log, its events and the diff of two logs, each on one screen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from numgap.render.text import columns, counted, facts, offscreen, place, plain
from numgap.results.training.log import LogSummary, Trend, histogram_of
from numgap.results.training.log_diff import Difference, DiffSide, LogDiff
from numgap.results.training.rows import LOSS, VALUE_NAMES, FirstNan, Row, TrainingEvent, role_of

_MOST_HISTORY_STEPS, _MOST_HISTORY_STATS = 6, 6
_MOST_LISTED = 3
_MOST_EVENTS = 10
# These rows hold the loss, the learning rate and the batch's split, which are not statistics.
_NOT_STATISTICS = ("value", "passes", "replicas")
_MEANINGS = {
    "cur_amax": "a tensor's largest magnitude",
    "ratio": "the norm of an update over its weight's",
    "activation": "a layer's input",
    "gradient": "the gradient of a layer's output",
    "dgrad": "the gradient of a layer's input",
    "wgrad": "a weight's gradient from one backward pass",
    "grad": "a parameter's .grad as the optimizer gets it",
}
_HEADLINES = {
    "nonfinite": "NAN",
    "spike": "SPIKE",
    "lost_updates": "LOST UPDATES",
    "replicas_differ": "REPLICAS DIFFER",
}


def first_nan_text(report: FirstNan, simulated: Sequence[str] = (), is_first: bool = True) -> str:
    return offscreen(*_first_nan(report, simulated, is_first))


def event_text(event: TrainingEvent, simulated: Sequence[str] = ()) -> str:
    return offscreen(*_event(event, simulated))


def summary(log: LogSummary) -> RenderableType:
    """Leads with the first NaN, or else with the first event. The other events follow."""
    parts: list[RenderableType] = []
    mark = _mark(log.simulated)
    if log.first_nan is not None:
        parts += [*_first_nan(log.first_nan, log.simulated), ""]
    elif log.events:
        parts += [*_event(log.events[0], log.simulated), ""]
    if len(log.events) > 1:
        parts += [Text("Events" + mark, "bold"), *_events(log.events), ""]
    parts.append(facts((label, text) for label, text in _log_facts(log) if text))
    for title, trends in (("Largest", log.largest), ("Grown most", log.growing)):
        if trends:
            parts += ["", Text(title + mark, "bold"), _trends(trends)]
    if legend := _legend(log):
        parts += ["", Text(legend, "dim")]
    return Group(*parts)


def difference(diff: LogDiff) -> RenderableType:
    mark = _mark(diff.first.simulated + diff.second.simulated)
    if (at := diff.parting) is None:
        label = "IDENTICAL" if diff.first_inexact is None else "AGREE"
        reach = f"   up to step {diff.last_agreeing_step}{mark}"
        parts: list[RenderableType] = [Text.assemble((label, "bold green"), reach)]
    else:
        where = plain(f"   at step {at.step}, in {_place(at)}{mark}")
        parts = [Text.assemble(("PARTED", "bold red"), where)]
    parts += [plain(diff.explanation), *(plain(note, "yellow") for note in diff.notes)]
    if at is not None:
        parts += ["", _differences([at, *diff.following])]
    compared = f"{counted(diff.compared_rows, 'value')} at {counted(diff.compared_steps, 'step')}"
    known = [*_side_facts("first", diff.first), *_side_facts("second", diff.second)]
    known.append(("compared", f"{compared}, with a tolerance of {diff.rtol:g}"))
    if (bit := diff.first_inexact) is not None:
        values = f"{bit.first!r} against {bit.second!r}"
        known.append(("bits", f"first differ at step {bit.step}, in {_place(bit)}: {values}"))
    return Group(*parts, "", facts(known))


def _log_facts(log: LogSummary) -> Iterator[tuple[str, str]]:
    yield "log", log.path
    span = f"{log.first_step} to {log.last_step}, {log.logged_steps:,} logged"
    yield "steps", span if log.rows else "none logged"
    nonfinite = f"; {log.nonfinite_rows:,} not finite" if log.nonfinite_rows else ""
    yield "rows", f"{log.rows:,} of {counted(log.layers, 'layer')}{nonfinite}"
    yield "statistics", _listed([stat for stat in log.stats if stat not in _NOT_STATISTICS], 12)
    yield "simulated", ", ".join(log.simulated)
    yield "coverage", log.coverage or ""
    yield "first NaN", "" if log.first_nan else "none reported"
    if steps := _listed(log.superseded_nan_steps):
        yield "superseded", f"a NaN at step {steps}, which a later start went over again"
    yield "other groups", _listed(log.other_groups)
    yield "earlier runs", _listed(log.earlier_runs[::-1])


def _event(event: TrainingEvent, simulated: Sequence[str]) -> Iterator[RenderableType]:
    of_layer = "" if event.tensor == LOSS else f" of {_layer(event.layer)}"
    where = f"   at step {event.step}, in the {_one_line(event.tensor)}{of_layer}{_mark(simulated)}"
    yield Text.assemble((_HEADLINES[event.kind], "bold red"), plain(where))
    yield plain(event.explanation)


def _events(events: list[TrainingEvent]) -> Iterator[RenderableType]:
    # How a run ended matters as much as how its trouble began.
    half = _MOST_EVENTS // 2
    shown = events if len(events) <= _MOST_EVENTS else [*events[:half], *events[-half:]]
    table = columns(">step", "kind", "layer", "tensor", "what happened")
    for event in shown:
        cells = event.kind, _layer(event.layer), _one_line(event.tensor), event.explanation
        table.add_row(str(event.step), *map(plain, cells))
    yield table
    if hidden := len(events) - len(shown):
        yield Text(f"and {hidden:,} more between these; --json has them all", "dim")


def _trends(trends: list[Trend]) -> Table:
    table = columns("layer", "tensor", "stat", ">first", ">last", ">growth", ">peak", ">at step")
    for trend in trends:
        names = (_layer(trend.layer), _one_line(trend.tensor), trend.stat)
        growth = "" if trend.growth is None else f"{trend.growth:.3g}x"
        figures = (f"{trend.first:.4g}", f"{trend.last:.4g}", growth, f"{trend.peak:.4g}")
        table.add_row(*map(plain, names), *figures, str(trend.peak_step))
    return table


def _legend(log: LogSummary) -> str:
    shown = {*log.stats, *(role_of(trend.tensor) for trend in (*log.largest, *log.growing))}
    return " ".join(f"{name} is {meaning}." for name, meaning in _MEANINGS.items() if name in shown)


def _differences(found: list[Difference]) -> Table:
    table = columns(">step", "layer", "tensor", "stat", ">first", ">second", ">gap")
    for at in found:
        names = (_layer(at.layer), _one_line(at.tensor), _stat(at))
        # Enough digits to tell the two apart.
        digits = next((n for n in range(6, 17) if f"{at.first:.{n}g}" != f"{at.second:.{n}g}"), 17)
        values = (f"{at.first:.{digits}g}", f"{at.second:.{digits}g}")
        table.add_row(str(at.step), *map(plain, names), *values, f"{at.gap:.2g}")
    return table


def _side_facts(label: str, side: DiffSide) -> Iterator[tuple[str, str]]:
    yield label, side.path
    if side.simulated:
        yield "", f"simulated: {', '.join(side.simulated)}"
    if side.first_nan_step is not None:
        yield "", f"first NaN at step {side.first_nan_step}"
    if side.unmatched_rows:
        yield "", f"{counted(side.unmatched_rows, 'row')} not in the other log, so not compared"
    if side.unmatched_steps:
        yield "", f"unmatched steps: {_listed(side.unmatched_steps)}"
    if side.unmatched_series:
        yield "", f"unmatched series: {_listed(side.unmatched_series)}"


def _place(at: Difference) -> str:
    return " ".join(filter(None, (_layer(at.layer), _one_line(at.tensor), _stat(at))))


def _stat(at: Difference) -> str:
    return _one_line(at.stat) + ("" if at.rank is None else f" (rank {at.rank})")


def _listed(items: Sequence[object], most: int = _MOST_LISTED) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return _one_line(", ".join(map(str, items[:most]))) + more


def _first_nan(
    report: FirstNan, simulated: Sequence[str], is_first: bool = True
) -> Iterator[RenderableType]:
    rank = "" if report.rank is None else f" on rank {report.rank}"
    phase = "update" if report.direction == "update" else f"{report.direction} pass"
    where = f"   at step {report.step}{rank}, in the {phase}{_mark(simulated)}"
    yield Text.assemble(("FIRST NAN" if is_first else "ANOTHER NAN", "bold red"), where)
    yield plain(report.explanation)
    known = [
        ("layer", _layer(report.layer)),
        ("tensor", f"{_one_line(report.tensor)} ({report.dtype})"),
        ("value", VALUE_NAMES[report.value]),
        ("op", report.op or ""),
        ("line", place(report.source) if report.source else ""),
    ]
    yield facts((label, text) for label, text in known if text)
    if history := [row for row in report.history if not histogram_of(row.stat)]:
        yield ""
        yield _history(history, report)


def _history(rows: list[Row], report: FirstNan) -> Table:
    steps = sorted({row.step for row in rows})[-_MOST_HISTORY_STEPS:]
    own = [row for row in rows if (row.layer, row.tensor) == (report.layer, report.tensor)]
    # The other tensors are context, and must not push the report off the screen.
    recent = steps[-2:] if own else steps
    rows = [row for row in own if row.step in steps] + [row for row in rows if row.step in recent]
    logged = dict.fromkeys(row.stat for row in rows)
    stats = sorted(logged, key=lambda stat: stat != "cur_amax")[:_MOST_HISTORY_STATS]
    lines: dict[tuple[str, int], dict[str, float]] = {}
    for row in rows:
        layer = "" if row.layer == report.layer else f"{_layer(row.layer)} "
        if row.stat in stats:
            lines.setdefault((layer + row.tensor, row.step), {})[row.stat] = row.value
    table = columns("tensor", ">step", *[">"] * len(stats))
    for column, stat in zip(table.columns[2:], stats, strict=True):
        column.header = plain(_one_line(stat))
    # The tensor at fault comes last, where the eye ends.
    for tensor, step in sorted(lines, key=lambda key: (key[0] == report.tensor, key)):
        values = lines[tensor, step]
        figures = (f"{values[stat]:.4g}" if stat in values else "" for stat in stats)
        table.add_row(plain(_one_line(tensor)), str(step), *figures)
    return table


def _mark(simulated: Sequence[str]) -> str:
    return " (simulated)" if simulated else ""


def _layer(name: str) -> str:
    return _one_line(name) or "(model)"


def _one_line(name: str) -> str:
    return name.replace("\n", "\\n")
