"""Several runs side by side, as the page reads them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from numgap.render import training_log
from numgap.render.baseline import since_baseline
from numgap.render.page.blocks import blocks_of
from numgap.render.page.lines import Lines
from numgap.render.page.links import Links, line_links, no_links, side_by_side_links
from numgap.render.side_by_side import side_by_side
from numgap.render.text import file_name, plain
from numgap.results.report.contents import Contents, lines_in
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.report.pictures import layer_label, series_label
from numgap.results.side_by_side import FORMAT, SideBySide

Part = tuple[RenderableType, Links]


def together_parts(contents: Contents) -> Iterator[Part]:
    """Yields the screen of several runs, which begins with the headline. One run has none."""
    if contents.log_diff:
        yield training_log.difference(contents.log_diff), no_links
        return
    done = {index: run.comparison for index, run in enumerate(contents.runs) if run.comparison}
    if len(done) + len(contents.failures) < 2:
        return
    named = {i: dataclasses.replace(done[i], target=contents.runs[i].label) for i in done}
    lines = {index: Lines(lines_in(contents.runs[index])) for index in done}
    models = ", ".join(dict.fromkeys(file_name(result.model) for result in done.values()))
    yield Text.assemble(("SIDE BY SIDE", "bold"), "   ", plain(models)), no_links

    first = next(iter(done.values()))
    min_snr = (first._outline or GraphSummary()).min_snr
    results = SideBySide(FORMAT, first.model, list(named.values()), contents.failures)
    links = side_by_side_links({index: result.findings for index, result in done.items()}, lines)
    yield side_by_side(results, min_snr, with_baselines=False), links

    own = {index: result.baseline for index, result in done.items() if result.baseline}
    for index, baseline in ({1: contents.change} if contents.change else own).items():
        links = line_links(lines[index], baseline.worse, index)
        yield since_baseline(named[index], baseline), links
    yield from ((plain(note), no_links) for note in contents.notes)


def together_data(contents: Contents, parts: list[Part]) -> dict[str, Any]:
    headline, *blocks = (block for part, links in parts for block in blocks_of(part, links))
    at = contents.log_diff and contents.log_diff.parting
    return {
        "headline": headline["spans"],
        "blocks": blocks,
        "parting": at and [layer_label(at.layer, at.rank), series_label(at.tensor, at.stat)],
    }
