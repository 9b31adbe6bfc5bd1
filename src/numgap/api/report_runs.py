"""Gathers what a report needs of a result: its pictures, its source and its summary."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from numgap.errors import InputError
from numgap.loading.choices import Workload
from numgap.results import strict_json
from numgap.results.comparison import Comparison
from numgap.results.delegation import Delegation
from numgap.results.profile import Profile
from numgap.results.repair import Repair
from numgap.results.report.contents import Contents, ReportRun, comparison_lines, lines_in
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.report.redaction import Redaction
from numgap.results.side_by_side import SideBySide
from numgap.results.source.source_files import modified_at, read_sources
from numgap.results.stored.any_folder import Result
from numgap.results.training.log import TrainingLog, summary_of
from numgap.results.training.log_diff import LogDiff
from numgap.training.logs.grid import grid_of

# With more, the page would outgrow what can be attached to a bug.
_MOST_PICTURES = 8000

R = TypeVar("R", bound=Result)
# Names of folders that tell nothing, and that are also words or numbers in numgap's sentences.
_COMMON = re.compile(r"data|samples?|images|texts|sounds|tensors|inputs?|calibration|[.\d]*|\w")


def contents_of(result: Result, stored_at: float = math.inf, *, source: bool = True) -> Contents:
    """Returns what a report shows.

    A run stored without its source has none, whatever `source` says.
    """
    shown = result if source else without_source(result)
    runs, has_source = list(_runs(shown)), False
    for run, whole in zip(runs, runs if shown is result else _runs(result), strict=True):
        outline = (run.comparison and run.comparison._outline) or GraphSummary()
        if source and outline.has_source:
            has_source = True
            run.sources = read_sources(lines_in(run), stored_at, outline.sources)
        # Even a page without pictures takes the noise floors from them.
        if whole.comparison and whole.comparison._tensors:
            from numgap.analysis.histograms import pictures_of

            run.pictures = pictures_of(whole.comparison, _MOST_PICTURES // len(runs))
    failures = shown.failures if isinstance(shown, SideBySide) else []
    return Contents(runs, failures, has_source=has_source)


def without_source(result: R, data_names: Iterable[str] = ()) -> R:
    """Returns a copy without source text, folders' names, the data's file names and tensors."""
    if isinstance(result, TrainingLog):
        # It reads its files by their paths. The page withholds those.
        return result
    return Redaction(_runs(result), source=False, data_names=data_names).of(result)


def data_names_in(parts: object, workload: Workload) -> list[str]:
    """Returns those names of the data's files and folders that the texts in `parts` mention."""
    given = [p for p in (workload.data, workload.calibration) if isinstance(p, str | os.PathLike)]
    text = strict_json.dumps(parts, indent=None) if given else ""
    names = dict.fromkeys(name for path in given for name in _names(os.fspath(path)))
    return [name for name in names if strict_json.dumps(name)[1:-1] in text]


def _names(given: str) -> Iterator[str]:
    from numgap.loading.data.folders import files_in

    path = Path(given).expanduser()
    yield from (n for n in (given, str(path.absolute()), path.name) if not _COMMON.fullmatch(n))
    for file in files_in(path) if path.is_dir() else ():
        yield from (file.relative_to(path).as_posix(), file.name) if file.suffix else ()


def keep_sources(result: Comparison) -> GraphSummary:
    """Stores the source in the result now, since the user will edit it before the run is shown
    again.
    """
    assert result._outline is not None
    # A stored graph has the line numbers of the day that it was exported.
    model = Path(result.model)
    since = modified_at(model) if model.suffix not in ("", ".py") else math.inf
    result._outline.sources = read_sources(comparison_lines(result), since)
    return result._outline


def joined(first: Contents, second: Contents, labels: tuple[str, str]) -> Contents:
    """Puts two comparisons, or two training logs, side by side."""
    runs = [*first.runs, *second.runs]
    if len(runs) > 2 or not (all(r.comparison for r in runs) or all(r.log for r in runs)):
        raise InputError(
            "Only two comparisons on one target each, or two training logs, can stand side by "
            "side. Make a report of each."
        )
    both = Contents(runs, has_source=first.has_source or second.has_source)
    before, after = runs
    before.label, after.label = labels if labels[0] != labels[1] else ("first", "second")
    if before.comparison and after.comparison:
        from numgap.analysis.aggregate.regressions import against_baseline

        try:
            both.change = against_baseline(after.comparison, before.comparison, before.label)
        except InputError:
            both.notes.append("The runs are of different models, so their sites were not matched.")
    return both


def label_of(result: Result) -> str:
    if isinstance(result, TrainingLog):
        return result.path.absolute().parent.name
    if isinstance(result, Profile):
        return Path(result.etdump).name
    return getattr(result, "target", None) or "run"


def _runs(result: Result) -> Iterator[ReportRun]:
    label = label_of(result)
    if isinstance(result, SideBySide):
        yield from (run for each in result.comparisons for run in _runs(each))
    elif isinstance(result, Comparison):
        yield ReportRun(label, result, (result._outline or GraphSummary()).delegation)
    elif isinstance(result, Profile):
        yield ReportRun(label, result.comparison, profile=result)
    elif isinstance(result, Delegation):
        yield ReportRun(label, delegation=result)
    elif isinstance(result, Repair):
        yield ReportRun(label, repair=result)
    elif isinstance(result, LogDiff):
        yield ReportRun("two training logs", log_diff=result)
    else:
        summary = summary_of(result)
        yield ReportRun(label, log=summary, grid=grid_of(result, summary))
