"""Where a recorded run spent its time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from numgap.results.base import Displayed, Document
from numgap.results.comparison import Comparison
from numgap.results.source.provenance import SourceLine
from numgap.results.stored import profile_files

FORMAT = 1

Grouping = Literal["op", "module", "line"]
GROUPINGS: tuple[Grouping, ...] = ("op", "module", "line")
EventKind = Literal["operator", "delegate", "inner", "other"]


@dataclass(frozen=True)
class Timing:
    """Statistics, over the runs, of the time that one run spent."""

    p10: float
    p50: float
    p90: float
    p99: float
    mean: float
    min: float
    max: float


@dataclass
class ProfileRow:
    name: str
    calls: float
    """The number of calls in an average run."""
    share: float
    delegated: float
    """The part of its time that was spent inside delegates."""
    time: Timing


@dataclass
class ProfileEvent:
    name: str
    kind: EventKind
    instruction: int | None
    backend: str | None
    ops: list[str]
    """Empty for an event inside a delegate that could not be matched to its operator."""
    module: str | None
    """The innermost module that holds all of it; None without a record."""
    lines: list[SourceLine]
    calls: float
    time: Timing
    metadata: Any = None
    estimated: bool = False
    """The delegate worked its time out from a cost model, and did not measure it."""
    compute_unit: str | None = None


@dataclass
class TimeChange:
    by: Literal[Grouping, "total"]
    name: str
    before: float
    after: float
    """The medians."""
    clear: bool
    """Each side has several runs, and their ranges from p10 to p90 do not overlap."""


@dataclass
class MethodProfile:
    name: str | None
    """None where no record tells."""
    runs: int
    total: Timing
    by_op: list[ProfileRow]
    by_module: list[ProfileRow]
    by_line: list[ProfileRow]
    events: list[ProfileEvent]
    changes: list[TimeChange] = field(default_factory=list)
    """The changes from the baseline, largest first."""
    by_compute_unit: list[ProfileRow] = field(default_factory=list)
    """The estimated time inside Core ML."""

    def rows(self, by: Grouping) -> list[ProfileRow]:
        return {"op": self.by_op, "module": self.by_module, "line": self.by_line}[by]


@dataclass
class Profile(Document, Displayed):
    format: int
    etdump: str
    baseline: str | None
    unit: Literal["ms", "cycles"]
    loading: list[ProfileRow]
    methods: list[MethodProfile]
    comparison: Comparison | None
    notes: list[str]
    _spans: Callable[[], Iterable[profile_files.TimeSpan]] = field(
        default=tuple, init=False, repr=False, compare=False
    )

    def __repr__(self) -> str:
        runs = sum(method.runs for method in self.methods)
        return f"<Profile of {self.etdump}: {runs} runs of {len(self.methods)} methods>"

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes every row and event into one table."""
        rows = (
            row | {"method": method.name or f"#{number}", "unit": self.unit}
            for number, method in enumerate(self.methods, start=1)
            for row in _csv_rows(method)
        )
        profile_files.save_csv(rows, path)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes every event of every run, for ui.perfetto.dev."""
        profile_files.save_trace(self._spans(), self.unit, path)


def _csv_rows(method: MethodProfile) -> Iterator[dict[str, Any]]:
    before = {(change.by, change.name): change.before for change in method.changes}
    total = {"by": "total", "name": "total", "baseline_p50": before.pop(("total", "total"), None)}
    yield total | asdict(method.total)
    for by in ("op", "module", "line"):
        for row in method.rows(by):
            figures = {"calls": row.calls, "share": row.share} | asdict(row.time)
            yield {
                "by": by,
                "name": row.name,
                "baseline_p50": before.pop((by, row.name), None),
            } | figures
    for (grouping, name), time in before.items():
        yield {"by": grouping, "name": name, "calls": 0, "baseline_p50": time}
    for row in method.by_compute_unit:
        figures = {"calls": row.calls, "share": row.share} | asdict(row.time)
        yield {"by": "compute_unit", "name": row.name, "estimated": True} | figures
    for event in method.events:
        yield {
            "by": "event",
            "name": event.name,
            "instruction": event.instruction,
            "backend": event.backend,
            "ops": " ".join(event.ops),
            "module": event.module,
            "lines": " ".join(f"{line.file}:{line.line}" for line in event.lines),
            "calls": event.calls,
            "estimated": event.estimated or None,
            "compute_unit": event.compute_unit,
        } | asdict(event.time)
