"""All that one report shows."""

from __future__ import annotations

from dataclasses import dataclass, field

from numgap.results.baseline import Baseline
from numgap.results.comparison import Comparison
from numgap.results.delegation import Delegation
from numgap.results.profile import Profile
from numgap.results.repair import Repair
from numgap.results.report.graph_summary import SourceFile
from numgap.results.report.pictures import LogGrid, Picture
from numgap.results.side_by_side import Failure
from numgap.results.training.log import LogSummary
from numgap.results.training.log_diff import LogDiff


@dataclass
class ReportRun:
    """One command's results. A dump has a profile, and may have a comparison too."""

    label: str
    comparison: Comparison | None = None
    delegation: Delegation | None = None
    profile: Profile | None = None
    repair: Repair | None = None
    log: LogSummary | None = None
    grid: LogGrid | None = None
    log_diff: LogDiff | None = None
    pictures: dict[str, Picture] = field(default_factory=dict)
    sources: dict[str, SourceFile] = field(default_factory=dict)


@dataclass
class Contents:
    runs: list[ReportRun]
    failures: list[Failure] = field(default_factory=list)
    change: Baseline | None = None
    """Of the second comparison against the first."""
    log_diff: LogDiff | None = None
    notes: list[str] = field(default_factory=list)
    has_source: bool = True
    """Else source text, folders and tensors' values are left out."""
