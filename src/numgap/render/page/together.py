"""Several runs side by side, as the page reads them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from numgap.render import training_log
from numgap.render.baseline import since_baseline
from numgap.render.page.blocks import blocks_of
from numgap.render.page.lines import Lines
from numgap.render.side_by_side import side_by_side
from numgap.render.text import file_name, plain
from numgap.results.report.contents import Contents, ReportRun
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.report.lines import lines_in
from numgap.results.report.pictures import layer_label, series_label
from numgap.results.side_by_side import FORMAT, SideBySide
from numgap.results.source.provenance import SourceLine


def together_screen(contents: Contents) -> RenderableType | None:
    """It begins with the headline."""
    if contents.log_diff:
        return training_log.difference(contents.log_diff)
    done = [(run.label, run.comparison) for run in contents.runs if run.comparison]
    if len(done) + len(contents.failures) < 2:
        return None
    named = [dataclasses.replace(result, target=label) for label, result in done]
    min_snr = (done[0][1]._outline or GraphSummary()).min_snr
    results = SideBySide(FORMAT, named[0].model, named, contents.failures)
    table = side_by_side(results, min_snr, with_baselines=not contents.change)
    since = [since_baseline(named[1], contents.change)] if contents.change else []
    models = ", ".join(dict.fromkeys(file_name(result.model) for result in named))
    headline = Text.assemble(("SIDE BY SIDE", "bold"), "   ", plain(models))
    return Group(headline, table, *since, *map(plain, contents.notes))


def together_data(contents: Contents, screen: RenderableType) -> dict[str, Any]:
    owners = _owners(contents.runs)
    headline, *blocks = blocks_of(screen, Lines(owners))
    at = contents.log_diff and contents.log_diff.parting
    return {
        "headline": headline["spans"],
        "blocks": blocks,
        "lines": list(owners.values()),
        "parting": at and [layer_label(at.layer, at.rank), series_label(at.tensor, at.stat)],
    }


def _owners(runs: list[ReportRun]) -> dict[SourceLine, tuple[int, int]]:
    """The first run that has each line, and the line's number there.

    If the file was edited between the runs, a name may mean two lines, and then leads to neither.
    """
    owners: dict[SourceLine, tuple[int, int]] = {}
    texts: dict[SourceLine, set[str]] = defaultdict(set)
    for index, run in enumerate(runs):
        for number, line in enumerate(dict.fromkeys(lines_in(run))):
            owners.setdefault(line, (index, number))
            if source := run.sources.get(line.file):
                texts[line].update(filter(None, source.lines[line.line - 1 : line.line]))
    return {line: owner for line, owner in owners.items() if len(texts[line]) < 2}
