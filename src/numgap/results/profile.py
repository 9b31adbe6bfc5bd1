"""Where a recorded run spent its time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from numgap.results import strict_json
from numgap.results.comparison import Comparison
from numgap.results.notebook import Displayed
from numgap.results.source.provenance import SourceLine
from numgap.results.stored import profile_files

FORMAT = 1

Grouping = Literal["op", "module", "line"]
GROUPINGS: tuple[Grouping, ...] = ("op", "module", "line")
EventKind = Literal["operator", "delegate", "inner", "other"]


@dataclass(frozen=True)
class Timing:
    """Over the runs, of the time that one run spent."""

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
    """In an average run."""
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
    """Empty for an event inside a delegate that could not be tied to its operator."""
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
    """From the baseline, largest first."""
    by_compute_unit: list[ProfileRow] = field(default_factory=list)
    """The estimated time inside Core ML."""

    def rows(self, by: Grouping) -> list[ProfileRow]:
        return {"op": self.by_op, "module": self.by_module, "line": self.by_line}[by]


@dataclass
class Profile(Displayed):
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

    def to_json(self) -> str:
        return strict_json.dumps(self)

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        """Every row and event, in one table."""
        profile_files.save_csv(self, path)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Every event of every run, for ui.perfetto.dev."""
        profile_files.save_trace(self._spans(), self.unit, path)
