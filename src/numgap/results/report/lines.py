"""The source lines that results name."""

from __future__ import annotations

from collections.abc import Iterator

from numgap.results.comparison import Comparison
from numgap.results.report.contents import ReportRun
from numgap.results.source.provenance import SourceLine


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
    yield from (line for site in result.sites for line in site.lines)
    for node in result._outline.nodes if result._outline else ():
        yield from node.stack
