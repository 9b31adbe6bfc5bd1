"""One run, as the page reads it. `assets/data.d.ts` describes the same from the other side."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from numgap.render import delegation_screen, profile_screen, terminal, training_log
from numgap.render.baseline import since_baseline
from numgap.render.page.blocks import PageBlock, blocks_of
from numgap.render.page.graph import graph_data, main_method
from numgap.render.page.lines import Lines
from numgap.render.page.links import Links, line_links
from numgap.render.page.numbers import decibels, short
from numgap.render.page.sites import findings_data, picture_data, sites_data
from numgap.render.repair import repair
from numgap.render.run_facts import run_facts
from numgap.render.text import counted, facts, file_name
from numgap.results.comparison import IN_FLOAT32, RECORDED, Comparison
from numgap.results.profile import GROUPINGS
from numgap.results.report.contents import ReportRun, lines_in
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.report.pictures import LogGrid
from numgap.results.report.redaction import Redaction
from numgap.results.training.rows import TrainingEvent

_MOST_FINE_CELLS = 200_000


def screen_of(run: ReportRun) -> RenderableType:
    """Returns what the command printed."""
    if run.comparison:
        return terminal.comparison(
            run.comparison, (run.comparison._outline or GraphSummary()).min_snr
        )
    if run.repair:
        return repair(run.repair)
    if run.log:
        return training_log.summary(run.log)
    if run.log_diff:
        return training_log.difference(run.log_diff)
    return next(screen for *_, screen in _sections(run))


def run_data(run: ReportRun, redaction: Redaction) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns what the page needs at once, and its bulky numbers."""
    lines, result = Lines(lines_in(run)), run.comparison
    links = line_links(lines, result.baseline.worse if result and result.baseline else ())
    headline, *summary = _summary(run, links)
    sections = list(_sections(run)) if result else []
    commands = result._outline.next_commands if result and result._outline else []
    data = {
        "label": run.label,
        "title": title_of(run),
        "headline": headline["spans"],
        "summary": summary,
        "findings": findings_data(result, lines) if result else [],
        "facts": blocks_of(_facts(result), links) if result else [],
        "sites": sites_data(result, run.pictures, lines) if result else [],
        "sides": _sides(result),
        "isSimulated": bool((result and result.simulated) or (run.log and run.log.simulated)),
        "margins": [margin for margin in _margins(run, lines) if margin["line"] is not None],
        "sections": [_section_data(*section, links) for section in sections],
        "tradeOffs": [
            [step.changes, decibels(step.snr_db), step.added_bytes, step.built]
            for step in (run.repair.trade_offs if run.repair else ())
        ],
    }
    shown = run.pictures if redaction.has_source else {}
    bulk = {
        "pictures": [[name, picture_data(picture)] for name, picture in shown.items()],
        "grid": _grid_data(run.grid, run.log.events if run.log else []) if run.grid else None,
    }
    # Source text stays as it is written.
    rest = lines.data(run.sources, redaction.path) | {"next": [*map(redaction.command, commands)]}
    return redaction.of(data | graph_data(run, lines)) | rest, bulk


def title_of(run: ReportRun) -> str:
    if result := run.comparison or run.repair or run.delegation:
        scheme = getattr(result, "quantize", None)
        where = f" on {result.target}" if result.target else ""
        where = ", as recorded" if result.target == RECORDED else where
        if run.comparison and run.comparison.against:
            where = f" against {file_name(run.comparison.against)}"
        return f"{file_name(result.model)}{where}{f', {scheme} quantization' if scheme else ''}"
    return f"the training log in {run.label}" if run.log else run.label


def _sides(result: Comparison | None) -> tuple[str, str]:
    """Returns what the charts call the two things that were compared."""
    if result and result.against:
        return "reference", "other side"
    if result and result.prequantized:
        return "given model", "target"
    return "float64 model" if result and result.target == IN_FLOAT32 else "float model", "target"


def _summary(run: ReportRun, links: Links) -> list[PageBlock]:
    """Returns the summary, which begins with the headline."""
    if result := run.comparison:
        min_snr = (result._outline or GraphSummary()).min_snr
        since = [since_baseline(result, result.baseline)] if result.baseline else []
        return blocks_of([*terminal.headlines(result, min_snr), *since], links)
    blocks = blocks_of(screen_of(run), links)
    if blocks and blocks[0]["kind"] == "text":
        return blocks
    headline = Text.assemble(("PROFILE", "bold"), "   the dump holds no run")
    if run.log:
        steps = counted(run.log.logged_steps, "logged step")
        mark = " (simulated)" * bool(run.log.simulated)
        headline = Text.assemble(("NO NAN REPORTED", "bold"), f"   in {steps}{mark}")
    return [*blocks_of(headline, links), *blocks]


def _facts(result: Comparison) -> list[RenderableType]:
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    rows = [*run_facts(result, lists_unmatched=True), ("versions", versions)]
    return [facts(rows)]


def _sections(run: ReportRun) -> Iterator[tuple[str, str, RenderableType]]:
    if run.delegation:
        yield "delegation", "Delegation", delegation_screen.summary(run.delegation, None, [])
    if run.profile:
        yield "profile", "Profile", profile_screen.profile(run.profile, (*GROUPINGS, "event"), None)
    if run.comparison and len(run.comparison.steps) > 1:
        yield "steps", "Steps", terminal.steps(run.comparison, None)
    if run.comparison and run.comparison.gradients:
        yield "gradients", "Gradients", terminal.gradients(run.comparison)
    if run.comparison and run.comparison.statistics:
        yield "statistics", "Statistics", terminal.statistics(run.comparison)


def _section_data(name: str, title: str, screen: RenderableType, links: Links) -> dict[str, Any]:
    blocks = blocks_of(screen, links)
    # The steps have a column of SNRs for each layer, which neither title nor cells call so.
    for column in blocks[0]["columns"] if name == "steps" else ():
        column["isLowFirst"] = column["title"] != "KL"
    return {"id": name, "title": title, "blocks": blocks}


def _margins(run: ReportRun, lines: Lines) -> Iterator[dict[str, Any]]:
    """Yields what stands beside a line, apart from its sites. The most important come first."""
    for left in run.delegation.lines if run.delegation else ():
        reasons = " ".join(dict.fromkeys(reason.reason for reason in left.reasons))
        line = left.source and lines[left.source]
        yield {"line": line, "time": short(left.time_ms), "note": f"Not delegated: {reasons}"}
    method = main_method(run)
    for row in method.by_line if method else ():
        yield {"line": lines.named(row.name), "time": short(row.time.p50), "note": None}
    for problem in run.repair.unresolved if run.repair else ():
        for source in problem.lines[:1]:
            yield {"line": lines[source], "time": None, "note": problem.advice}
    for change in run.repair.changes if run.repair else ():
        note = f"{change.action} in {change.module or '(root)'}. {change.reason}"
        for source in change.lines[:1]:
            yield {"line": lines[source], "time": None, "note": note}
    if run.log and (nan := run.log.first_nan) and nan.source:
        yield {"line": lines[nan.source], "time": None, "note": f"First NaN, at step {nan.step}."}


def _grid_data(grid: LogGrid, events: list[TrainingEvent]) -> dict[str, Any]:
    # Weights move by little, and would be drawn as stairs. A large log cannot afford the digits.
    cells = len(grid.spans) * sum(map(len, grid.series.values()))
    digits = 6 if cells <= _MOST_FINE_CELLS else 4
    series = [
        [
            name,
            [[layer, [short(value, digits) for value in values]] for layer, values in own.items()],
        ]
        for name, own in grid.series.items()
    ]
    return {
        "spans": grid.spans,
        "layers": grid.layers,
        "series": series,
        "firstNan": grid.first_nan,
        "leading": grid.leading,
        "events": [[event.step, event.kind, event.layer, event.tensor] for event in events],
    }
