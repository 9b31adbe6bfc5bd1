"""A repair on one screen."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from numgap.render.text import columns, counted, facts, in_decibels, place, plain, short_place
from numgap.results.recipe import FITTING
from numgap.results.repair import AppliedChange, Repair, TaskScore, Unresolved

_MOST_CHANGES, _MOST_TRADE_OFFS = 20, 12


def repair(result: Repair, out: Path = Path()) -> RenderableType:
    parts: list[RenderableType] = [_headline(result)]
    parts += [*([plain(result.limit, "red")] if result.limit else []), "", _figures(result)]
    listed = [change for change in result.changes if change.action not in FITTING]
    if fitted := [change for change in result.changes if change.action in FITTING]:
        parts += ["", _fitted(fitted)]
    if listed:
        parts += ["", _changes(listed[:_MOST_CHANGES])]
    if (hidden := len(listed) - _MOST_CHANGES) > 0:
        parts.append(Text(f"and {hidden} more, listed in the recipe", "dim"))
    for left in result.unresolved:
        parts += ["", *_unresolved(left)]
    if len(result.trade_offs) > 2:
        parts += ["", _trade_offs(result)]
    return Group(*parts, "", facts(_facts(result, out)))


def _headline(result: Repair) -> Text:
    label, style = "NOT REPAIRED", "bold red"
    if result.repaired:
        label, style = "REPAIRED" if result.changes else "NOTHING TO REPAIR", "bold green"
    text = f"   {result.summary}{' (simulated)' * result.simulated}"
    return Text.assemble((label, style), plain(text))


def _figures(result: Repair) -> Table:
    table = columns(f"on {result.target}{' (simulated)' * result.simulated}", ">before", ">after")
    table.add_row("verdict", result.before_verdict, result.after_verdict)
    rows: list[tuple[str, Callable[[float], str], float | None, float | None]] = [
        ("SNR", in_decibels, result.before_snr_db, result.after_snr_db),
        ("size", _bytes, result.before_bytes, result.after_bytes),
        ("latency", "{:.3g} ms".format, result.before_latency_ms, result.after_latency_ms),
    ]
    if result.before_metric is not None:
        rows.insert(1, ("metric", "{:.6g}".format, result.before_metric, result.after_metric))
    for label, written, *pair in rows:
        table.add_row(label, *("not measured" if x is None else written(x) for x in pair))
    if (before := result.before_task) and (after := result.after_task):
        table.add_row("top-1", _top1(before), _top1(after))
        table.add_row("KL", _divergence(before), _divergence(after))
    return table


def _top1(score: TaskScore) -> str:
    low, high = score.top1_interval
    return f"{score.top1_agreement:.1%} ({low:.0%} to {high:.0%})"


def _divergence(score: TaskScore) -> str:
    low, high = score.kl_interval
    return f"{score.kl_divergence:.3g} ({low:.2g} to {high:.2g})"


def _fitted(changes: list[AppliedChange]) -> Table:
    """There is one for nearly every layer, so they are counted."""
    table = columns("within the scheme", ">operators", "in")
    for action in dict.fromkeys(change.action for change in changes):
        own = [change.module or "(root)" for change in changes if change.action == action]
        modules = list(dict.fromkeys(own))
        more = f" and {len(modules) - 1} more" * (len(modules) > 1)
        table.add_row(action, str(len(own)), plain(modules[0] + more))
    return table


def _changes(changes: list[AppliedChange]) -> Table:
    table = columns("module", "action", "operators", "line")
    for change in changes:
        ops = ", ".join(change.ops)
        ops += f": {change.tensor}, percentile {change.percentile:g}" if change.tensor else ""
        line = short_place(change.lines[0]) if change.lines else ""
        table.add_row(
            plain(change.module or "(root)", "bold"), change.action, plain(ops), plain(line)
        )
    return table


def _unresolved(left: Unresolved) -> Iterator[RenderableType]:
    yield plain(left.module or "(root)", "bold")
    body = [plain(left.explanation)]
    body += [Text(f"Tried in vain: {', '.join(left.tried)}.", "dim")] if left.tried else []
    body += [plain(left.advice), *(plain(place(line), "cyan") for line in left.lines[:4])]
    yield Padding(Group(*body), (0, 0, 0, 3), expand=False)


def _trade_offs(result: Repair) -> Table:
    metric = () if result.before_metric is None else (">metric",)
    steps = result.trade_offs
    task = (">KL",) if all(step.kl_divergence is not None for step in steps) else ()
    table = columns("on the way", ">changes", ">SNR", *metric, *task, ">size")
    stride = math.ceil(sum(not step.built for step in steps) / _MOST_TRADE_OFFS) or 1
    for step in (s for index, s in enumerate(steps) if s.built or index % stride == 0):
        score: tuple[str, ...] = () if step.metric is None else (f"{step.metric:.6g}",)
        score += (f"{step.kl_divergence:.3g}",) if task else ()
        size = "" if step.added_bytes is None else _bytes(step.added_bytes, "+")
        label = "built" if step.built else "simulated"
        cells = (label, str(step.changes), in_decibels(step.snr_db), *score, size)
        table.add_row(*cells, style=None if step.built else "dim")
    return table


def _facts(result: Repair, out: Path) -> Iterator[tuple[str, str]]:
    samples = counted(result.samples, "sample")
    if result.held_out:
        yield (
            "judged",
            f"on {len(result.held_out)} of {samples}, held out from search and calibration",
        )
    else:
        yield "judged", f"on the {samples} that the search saw"
    if task := result.after_task:
        unseen = counted(task.predictions, "prediction")
        yield "task", f"on {unseen} that the search did not see, with 95% intervals"
    simulated = f", {counted(result.evaluations, 'simulated evaluation')}"
    yield "search", counted(result.builds, "build") + simulated * bool(result.evaluations)
    yield from (("note", note) for note in result.notes)
    if result.files:
        yield "written", ", ".join(str(out / name) for name in result.files)


def _bytes(count: float, sign: str = "") -> str:
    unit, scale = ("MB", 1e6) if abs(count) >= 1e6 else ("kB", 1e3)
    return f"{count / scale:{sign}.{1 + (unit == 'MB')}f} {unit}"
