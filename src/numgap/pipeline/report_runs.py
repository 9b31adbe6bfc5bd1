"""Gathers what a report needs of a result: its pictures, its source and its summary."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from numgap.analysis.log_grid import grid_of
from numgap.errors import InputError
from numgap.results.comparison import Comparison
from numgap.results.delegation import Delegation
from numgap.results.log_diff import LogDiff
from numgap.results.outline import Outline
from numgap.results.profile import Profile
from numgap.results.redaction import Redaction
from numgap.results.repair import Repair
from numgap.results.report_contents import Contents, Run
from numgap.results.report_lines import comparison_lines, lines_in
from numgap.results.side_by_side import SideBySide
from numgap.results.source_files import modified_at, read_sources
from numgap.results.stored_results import Result
from numgap.results.training_log import TrainingLog, summary_of

# With more, the page would outgrow what can be attached to a bug.
_MOST_PICTURES = 8000

R = TypeVar("R", bound=Result)


def contents_of(result: Result, stored_at: float = math.inf, *, source: bool = True) -> Contents:
    """A run that was stored without its source has none, whatever `source` says."""
    shown = result if source else without_source(result)
    runs, has_source = list(_runs(shown)), False
    for run, whole in zip(runs, runs if shown is result else _runs(result), strict=True):
        outline = (run.comparison and run.comparison._outline) or Outline()
        if source and outline.has_source:
            has_source = True
            run.sources = read_sources(lines_in(run), stored_at, outline.sources)
        # Even a page without pictures takes the noise floors from them.
        if whole.comparison and whole.comparison._tensors:
            from numgap.analysis.picturing import pictures_of

            run.pictures = pictures_of(whole.comparison, _MOST_PICTURES // len(runs))
    failures = shown.failures if isinstance(shown, SideBySide) else []
    return Contents(runs, failures, has_source=has_source)


def without_source(result: R, data_names: Iterable[str] = ()) -> R:
    """A copy without source text, folders' names, the data's file names and tensors."""
    if isinstance(result, TrainingLog):
        # It reads its files by their paths. The page withholds those.
        return result
    return Redaction(_runs(result), source=False, data_names=data_names).of(result)


def keep_sources(result: Comparison) -> Outline:
    """As they are now, since the user will edit them before the run is shown again."""
    assert result._outline is not None
    # A stored graph has the line numbers of the day that it was exported.
    model = Path(result.model)
    since = modified_at(model) if model.suffix not in ("", ".py") else math.inf
    result._outline.sources = read_sources(comparison_lines(result), since)
    return result._outline


def joined(first: Contents, second: Contents, labels: tuple[str, str]) -> Contents:
    """Two comparisons or two training logs."""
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
        from numgap.analysis.regressions import against_baseline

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


def _runs(result: Result) -> Iterator[Run]:
    label = label_of(result)
    if isinstance(result, SideBySide):
        yield from (run for each in result.comparisons for run in _runs(each))
    elif isinstance(result, Comparison):
        yield Run(label, result, (result._outline or Outline()).delegation)
    elif isinstance(result, Profile):
        yield Run(label, result.comparison, profile=result)
    elif isinstance(result, Delegation):
        yield Run(label, delegation=result)
    elif isinstance(result, Repair):
        yield Run(label, repair=result)
    elif isinstance(result, LogDiff):
        yield Run("two training logs", log_diff=result)
    else:
        summary = summary_of(result)
        yield Run(label, log=summary, grid=grid_of(result, summary))
