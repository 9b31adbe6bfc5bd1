"""What got worse since a baseline."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from numgap.render.text import columns, counted, facts, in_decibels, plain, short_place
from numgap.results.baseline import Baseline, SiteChange
from numgap.results.comparison import Comparison

_REASONS = {
    "fault": "new fault",
    "overflow": "new overflow",
    "error": "more error",
    "new": "new site",
}
_MOST_ROWS, _MOST_NAMED = 20, 4


def since_baseline(result: Comparison, baseline: Baseline) -> RenderableType:
    verdict = Text("NO WORSE", "bold green") if baseline.holds else Text("WORSE", "bold red")
    mark = " (simulated)" * result.simulated
    before, after = in_decibels(baseline.snr_db), in_decibels(result.snr_db)
    output = f"the output {'fell' if baseline.output_worse else 'went'} from {before} to {after}"
    if baseline.worse_outputs:
        output = "; ".join(
            f"output {o.index} fell from {in_decibels(o.before_snr_db)} "
            f"to {in_decibels(o.after_snr_db)}"
            for o in baseline.worse_outputs[:_MOST_NAMED]
        )
    sites = f"; {counted(len(baseline.worse), 'site')} got worse" if baseline.worse else ""
    parts: list[RenderableType] = [
        Text.assemble(verdict, plain(f"   on {result.target}, {output}{sites}{mark}"))
    ]
    if baseline.worse:
        table = columns("module", "operators", "change", ">was", ">is", "line")
        for change in baseline.worse[:_MOST_ROWS]:
            figures = map(in_decibels, (change.before_snr_db, change.after_snr_db))
            line = short_place(change.lines[0]) if change.lines else ""
            cells = (_operators(change), _REASONS[change.reason or "error"], *figures, line)
            table.add_row(plain(change.module or "(root)", "bold"), *map(plain, cells))
        parts += ["", table]
    if hidden := baseline.worse[_MOST_ROWS:]:
        parts.append(Text(f"and {len(hidden)} more, listed by --json", "dim"))
    return Group(*parts, "", facts(_facts(baseline)))


def _facts(baseline: Baseline) -> Iterator[tuple[str, str]]:
    yield "baseline", f"{baseline.folder}, {counted(baseline.matched, 'site')} matched"
    for where, sites in (("this run", baseline.added), ("the baseline", baseline.removed)):
        names = [f"{s.module or '(root)'} ({_operators(s)})" for s in sites[:_MOST_NAMED]]
        if rest := sites[_MOST_NAMED:]:
            names.append(f"and {len(rest)} more, listed by --json")
        if names:
            yield "unmatched", f"only in {where}: {'; '.join(names)}"
    yield from (("note", note) for note in baseline.notes)


def _operators(change: SiteChange) -> str:
    ops = ", ".join(dict.fromkeys(op.removeprefix("aten.") for op in change.ops))
    if ops in ("", change.kind):
        return change.kind
    return ops if change.kind == "kernel" else f"{change.kind} of {ops}"
