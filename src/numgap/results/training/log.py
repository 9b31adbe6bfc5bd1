"""A training log as it stands: what each start of the run left that no later one went over."""

from __future__ import annotations

import codecs
import difflib
import functools
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from numgap.errors import InputError, require
from numgap.results.base import Displayed, Document
from numgap.results.training.log_folder import (
    EARLIER_RUNS,
    EVENTS,
    FORMAT,
    MANIFEST,
    REPORTS,
    STATS,
    Events,
    LogManifest,
    Reports,
    Start,
    file_of,
    files_by_rank,
    is_torn,
    parse_row,
    read_document,
)
from numgap.results.training.rows import (
    LOSS,
    LOSS_SCALE,
    RATE,
    STATES,
    UPDATE,
    Direction,
    FirstNan,
    Row,
    TrainingEvent,
    role_of,
)
from numgap.results.training.spikes import spikes_in
from numgap.storage.limits import LONGEST_ROW

_COLUMNS = ("step", "layer", "tensor", "stat", "value")
# What stands for a tensor's size, best first.
_MAGNITUDES = ("cur_amax", "rms", "l2_norm", "std", "l1_norm", "max")
_MOST_TRENDS = 5

_ByStep = dict[int, float]


@dataclass
class Trend:
    """How a tensor's size went, over its finite values."""

    layer: str
    tensor: str
    stat: str
    first: float
    last: float
    peak: float
    peak_step: int
    growth: float | None
    """The last value over the first that is not zero."""


@dataclass
class LogSummary(Document):
    format: int
    path: str
    first_step: int | None
    last_step: int | None
    logged_steps: int
    layers: int
    rows: int
    nonfinite_rows: int
    stats: list[str]
    simulated: list[str]
    other_groups: list[str]
    first_nan: FirstNan | None
    superseded_nan_steps: list[int]
    largest: list[Trend]
    growing: list[Trend]
    events: list[TrainingEvent]
    coverage: str | None
    earlier_runs: list[str]


@dataclass(repr=False)
class TrainingLog(Displayed):
    path: Path
    """The statistics file."""
    rows: list[Row]
    first_nan: FirstNan | None = None
    simulated: list[str] = field(default_factory=list)
    superseded_nans: list[FirstNan] = field(default_factory=list)
    """Reports from steps that a resumed run went over again."""
    other_groups: list[Path] = field(default_factory=list)
    """Other reduction groups' statistics files. Their rows are not among these."""
    format: int = FORMAT
    events: list[TrainingEvent] = field(default_factory=list)
    """By step."""
    dtype: str | None = None
    """The least precise format that the model computed in."""
    coverage: str | None = None
    """Which of the model's products were simulated."""
    earlier_runs: list[Path] = field(default_factory=list)
    """The logs of the runs that this one started again from the beginning, oldest first."""

    def __repr__(self) -> str:
        simulated = ", simulated" if self.simulated else ""
        return f"<TrainingLog of {self.path}: {len(self.rows):,} rows{simulated}>"

    def series(self, layer: str, tensor: str, stat: str, rank: int | None = None) -> _ByStep:
        """Returns the values by step.

        `rank` chooses among values that each rank logged by itself.
        """
        tensors = _named(self._series, layer, "layer", f"{self.path}")
        stats = _named(tensors, tensor, "tensor", f"The layer {layer!r}")
        ranks = _named(stats, stat, "statistic", f"The {tensor} of {layer!r}")
        for choice in (rank, None):
            if choice in ranks:
                return dict(ranks[choice])
        if rank is None and len(ranks) == 1:
            return dict(*ranks.values())
        raise InputError(
            f"Each rank logged {stat!r} by itself. Choose one with rank=, from {sorted(ranks)}."
        )

    def to_dataframe(self) -> Any:
        """Returns a pandas table of the rows, with a column `rank` if any row has one."""
        require("pandas", extra="pandas", purpose="to_dataframe")
        import pandas

        table = pandas.DataFrame(
            {name: [getattr(row, name) for row in self.rows] for name in _COLUMNS}
        )
        if any(row.rank is not None for row in self.rows):
            table["rank"] = pandas.array([row.rank for row in self.rows], dtype="Int64")
        return table

    @functools.cached_property
    def _series(self) -> dict[str, dict[str, dict[str, dict[int | None, _ByStep]]]]:
        layers: dict[str, Any] = {}
        for row in self.rows:
            stats = layers.setdefault(row.layer, {}).setdefault(row.tensor, {})
            stats.setdefault(row.stat, {}).setdefault(row.rank, {})[row.step] = row.value
        return layers


def load_log(folder: str | os.PathLike[str]) -> TrainingLog:
    """Open what `numgap.watch(log_dir=...)` wrote, or one statistics file. It may still be open."""
    named = Path(folder).expanduser()
    try:
        return _load(named)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or named}: {error.strerror}. Name a folder that "
            "numgap.watch(log_dir=...) wrote."
        ) from error


def summary_of(log: TrainingLog) -> LogSummary:
    steps = {row.step for row in log.rows}
    trends = [
        trend
        for layer, tensors in log._series.items()
        for tensor, stats in tensors.items()
        if role_of(tensor) not in (UPDATE, *STATES) and (trend := _trend(layer, tensor, stats))
    ]
    growing = [trend for trend in trends if (trend.growth or 0) > 1]
    return LogSummary(
        format=log.format,
        path=str(log.path),
        first_step=min(steps, default=None),
        last_step=max(steps, default=None),
        logged_steps=len(logged_steps(log)),
        layers=len(log._series),
        rows=len(log.rows),
        nonfinite_rows=sum(not math.isfinite(row.value) for row in log.rows),
        stats=list(dict.fromkeys(histogram_of(row.stat) or row.stat for row in log.rows)),
        simulated=log.simulated,
        other_groups=[str(path) for path in log.other_groups],
        first_nan=log.first_nan,
        superseded_nan_steps=[report.step for report in log.superseded_nans],
        largest=sorted(trends, key=lambda trend: -trend.peak)[:_MOST_TRENDS],
        growing=sorted(growing, key=lambda trend: -(trend.growth or 0))[:_MOST_TRENDS],
        events=log.events,
        coverage=log.coverage,
        earlier_runs=[str(path) for path in log.earlier_runs],
    )


def logged_steps(log: TrainingLog) -> set[int]:
    """Returns the steps that have more than their loss and learning rate, if any has."""
    every_step = (LOSS, LOSS_SCALE, RATE)
    steps = {r.step for r in log.rows if r.stat != "value" or role_of(r.tensor) not in every_step}
    return steps or {row.step for row in log.rows}


def histogram_of(stat: str) -> str | None:
    """Returns the histogram that this statistic is a bin of."""
    return stat.partition("[")[0] if stat.endswith("]") and "[" in stat else None


def _load(named: Path) -> TrainingLog:
    folder = named if named.is_dir() else named.parent
    groups = files_by_rank(folder, STATS)
    path = next(iter(groups.values()), folder / STATS) if named.is_dir() else named
    rank = next((rank for rank, group in groups.items() if group == path), None)
    if rank is None:
        # A renamed copy, of which the files beside it say nothing.
        rows = _standing_rows(path, [])
        return TrainingLog(path, rows, events=spikes_in(rows))
    starts = read_document(file_of(folder, MANIFEST, rank), LogManifest).starts
    stored = [
        entry
        for reports in files_by_rank(folder, REPORTS).values()
        for entry in read_document(reports, Reports).reports
    ]
    current = [entry.report for entry in stored if not entry.superseded]
    current.sort(key=lambda report: (report.step, get_args(Direction).index(report.direction)))
    rows, standing = _standing_rows(path, starts), _standing_starts(starts)
    events = [
        entry.event
        for file in files_by_rank(folder, EVENTS).values()
        for entry in read_document(file, Events).entries
        if not entry.superseded
    ]
    scanned_from = min((start.step for start in standing if start.finds_events), default=math.inf)
    events += spikes_in(row for row in rows if row.step < scanned_from)
    earlier = (run for run in (folder / EARLIER_RUNS).glob("*") if run.name.isdecimal())
    return TrainingLog(
        path,
        rows,
        next(iter(current), None),
        list(dict.fromkeys(what for start in standing for what in start.simulated)),
        [entry.report for entry in stored if entry.superseded],
        [group for group in groups.values() if group != path],
        events=sorted([*events, *(r.as_event() for r in current)], key=lambda event: event.step),
        dtype=next((start.dtype for start in reversed(standing) if start.dtype), None),
        coverage=next((start.coverage for start in reversed(standing) if start.coverage), None),
        earlier_runs=sorted(earlier, key=lambda run: int(run.name)),
    )


def _standing_starts(starts: list[Start]) -> list[Start]:
    standing: list[Start] = []
    for start in starts:
        standing = [*(earlier for earlier in standing if earlier.step < start.step), start]
    return standing


def _standing_rows(path: Path, starts: list[Start]) -> list[Row]:
    rows, counts = _read_rows(path, {start.offset for start in starts})
    if not starts or any(start.offset not in counts for start in starts):
        return _without_repeats(rows)
    edges = [*(counts[start.offset] for start in starts), len(rows)]
    standing = _without_repeats(rows[: edges[0]])
    for start, begin, end in zip(starts, edges, edges[1:], strict=False):
        standing = [row for row in standing if row.step < start.step] + rows[begin:end]
    return standing


def _read_rows(path: Path, offsets: set[int]) -> tuple[list[Row], dict[int, int]]:
    """Returns the rows, and the number of rows before each offset at which a line begins."""
    rows: list[Row] = []
    counts = {0: 0}
    # As it was written, whatever a copy has made of the line ends.
    offset = 0
    with path.open("rb") as file:
        lines = iter(functools.partial(file.readline, LONGEST_ROW), b"")
        for number, read in enumerate(lines, start=1):
            line = read.removeprefix(codecs.BOM_UTF8)
            if row := parse_row(line):
                rows.append(row)
            elif line.strip() and not is_torn(line):
                advice = "Mend or delete it" if rows else "Name a log that numgap.watch wrote"
                raise InputError(
                    f"Line {number} of {path} is not a row of {', '.join(_COLUMNS)}. {advice}."
                )
            offset += len(line) - line.endswith(b"\r\n")
            if offset in offsets:
                counts[offset] = len(rows)
    return rows, counts


def _without_repeats(rows: Iterable[Row]) -> list[Row]:
    """Drops the rows that a later start replaced.

    Without a manifest, a later start shows only as a step or a row that comes again.
    """
    steps: dict[int, dict[tuple[object, ...], Row]] = {}
    for row in rows:
        if steps and row.step < next(reversed(steps)):
            steps = {step: kept for step, kept in steps.items() if step < row.step}
        latest = steps.setdefault(row.step, {})
        key = row.layer, row.tensor, row.stat, row.rank
        latest.pop(key, None)
        latest[key] = row
    return [row for kept in steps.values() for row in kept.values()]


def _named(known: dict[str, Any], name: str, kind: str, owner: str) -> Any:
    if name in known:
        return known[name]
    close = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
    advice = f"The nearest is {close[0]!r}." if close else "It has no rows."
    raise InputError(f"{owner} has no {kind} {name!r}. {advice}")


def _trend(layer: str, tensor: str, stats: dict[str, dict[int | None, _ByStep]]) -> Trend | None:
    stat = next((name for name in _MAGNITUDES if None in stats.get(name, ())), None)
    if stat is None:
        return None
    sizes = {step: abs(v) for step, v in sorted(stats[stat][None].items()) if math.isfinite(v)}
    if not sizes:
        return None
    values = list(sizes.values())
    peak_step = max(sizes, key=sizes.__getitem__)
    first = next((value for value in values if value), 0.0)
    growth = values[-1] / first if first and values[1:] else None
    return Trend(layer, tensor, stat, first, values[-1], sizes[peak_step], peak_step, growth)
