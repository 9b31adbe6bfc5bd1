"""All that one report shows, and the source lines that it names."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from numgap.results.baseline import Baseline
from numgap.results.comparison import Comparison
from numgap.results.delegation import Delegation
from numgap.results.profile import Profile
from numgap.results.repair import Repair
from numgap.results.report.graph_summary import SourceFile
from numgap.results.report.pictures import LogGrid, Picture
from numgap.results.side_by_side import Failure
from numgap.results.source.provenance import SourceLine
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
    """How the second comparison stands against the first."""
    log_diff: LogDiff | None = None
    notes: list[str] = field(default_factory=list)
    has_source: bool = True
    """If false, source text, folders and tensors' values are left out."""


def lines_in(run: ReportRun) -> Iterator[SourceLine]:
    if run.comparison:
        yield from comparison_lines(run.comparison)
    if run.delegation:
        yield from (line for node in run.delegation.nodes for line in node.lines)
    for method in run.profile.methods if run.profile else ():
        yield from (line for event in method.events for line in event.lines)
    if run.repair:
        yield from (line for change in run.repair.changes for line in change.lines)
        yield from (line for left in run.repair.unresolved for line in left.lines)
    if run.log and run.log.first_nan and run.log.first_nan.source:
        yield run.log.first_nan.source


def comparison_lines(result: Comparison) -> Iterator[SourceLine]:
    yield from (line for finding in result.findings for line in finding.lines)
    yield from (line for f in result.findings if f.other for line in f.other.lines)
    yield from (line for site in result.sites for line in site.lines)
    for node in result._outline.nodes if result._outline else ():
        yield from node.stack
