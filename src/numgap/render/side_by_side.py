"""Several targets' results in one table."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from numgap.render.baseline import since_baseline
from numgap.render.terminal import VERDICT_STYLES, reasons_to_fail
from numgap.render.text import columns, facts, plain, short_place
from numgap.results.comparison import Comparison, Finding
from numgap.results.side_by_side import SideBySide
from numgap.results.verdict import Objection, objections

_LOSSES_EACH = _MOST_EXPLAINED = 3

_ModuleLine = tuple[str, str]


def side_by_side(
    results: SideBySide,
    min_snr: float | None = None,
    *,
    with_baselines: bool = True,
) -> RenderableType:
    done = results.comparisons
    table = columns("", "")
    for name in [r.target for r in done] + [failure.target for failure in results.failures]:
        table.add_column(plain(name, "bold not dim"), justify="right", overflow="fold")
    failed = [Text("failed", "bold red") for _ in results.failures]
    table.add_row("verdict", "", *map(_verdict, done), *failed)
    table.add_row("SNR (dB)", "", *(_snr(result, min_snr) for result in done))
    table.add_row("sites", "", *(str(len(result.sites)) for result in done))
    table.add_row("faithful", "", *("yes" if result.faithful else "NO" for result in done))
    ranked = sorted(
        (finding for result in done for finding in _leading(result)),
        key=lambda finding: (not finding.is_urgent, -abs(finding.share)),
    )
    if ranked:
        table.add_row()
    for place in dict.fromkeys(map(_place, ranked)):
        shares = (_share(result, place) for result in done)
        table.add_row(plain(place[0], "bold"), plain(place[1]), *shares)
    remarks = list(_remarks(results, min_snr))
    parts: list[RenderableType] = [table, "", facts(remarks)] if remarks else [table]
    for result in done if with_baselines else ():
        parts += ["", since_baseline(result, result.baseline)] if result.baseline else []
    return Group(*parts)


def _verdict(result: Comparison) -> Text:
    return Text(result.verdict + " (simulated)" * result.simulated, VERDICT_STYLES[result.verdict])


def _snr(result: Comparison, min_snr: float | None) -> Text:
    is_low = not {Objection.BELOW_BAR, Objection.RUINED}.isdisjoint(objections(result, min_snr))
    return Text("exact" if result.snr_db == math.inf else f"{result.snr_db:.1f}", "red" * is_low)


def _leading(result: Comparison) -> list[Finding]:
    urgent = [finding for finding in result.findings if finding.is_urgent]
    return result.findings[: max(len(urgent), _LOSSES_EACH)]


def _place(finding: Finding) -> _ModuleLine:
    return finding.module or "(root)", short_place(finding.lines[0]) if finding.lines else ""


def _share(result: Comparison, place: _ModuleLine) -> Text:
    own = [finding for finding in result.findings if _place(finding) == place]
    if not own:
        return Text("-", "dim")
    share = round(sum(finding.share for finding in own) * 100)
    direction = "backward " * (own[0].direction == "backward")
    return Text(f"{direction}{own[0].cause.replace('_', ' ')} {share}%", "red" * own[0].is_urgent)


def _remarks(results: SideBySide, min_snr: float | None) -> Iterator[tuple[str, str]]:
    for result in results.comparisons:
        urgent = [finding for finding in result.findings if finding.is_urgent]
        for finding in urgent[:_MOST_EXPLAINED]:
            yield result.target, f"{_place(finding)[0]}: {finding.explanation}"
        if rest := urgent[_MOST_EXPLAINED:]:
            yield result.target, f"{len(rest)} more are explained by --json."
        yield from ((result.target, reason) for reason in reasons_to_fail(result, min_snr))
        yield from ((result.target, note) for note in result.notes)
    yield from ((failure.target, failure.message) for failure in results.failures)
