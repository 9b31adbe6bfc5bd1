"""Judges every run of a dump, and gives the result of the worst."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from numgap.devtools.etdump.recording import Recording
from numgap.errors import InputError
from numgap.pipeline.recorded.analysis import Paired, RecordedAnalysis, named_runs
from numgap.pipeline.recorded.logged_runs import runs_by_method
from numgap.results.comparison import Comparison
from numgap.results.verdict import add_unchecked, severity


def compare_recording(recording: Recording, samples: Sequence[Sequence[Any]] | None) -> Comparison:
    """`samples` are the flattened inputs of the runs of the first method, if the user knows them.

    Runs are analysed in windows, so that only the tensors of two windows are held at once.
    """
    unchecked: list[str] = []
    worst: tuple[Comparison, RecordedAnalysis, list[Paired]] | None = None
    windows = judged = 0
    faulty: dict[str, list[int]] = {}
    for analysis in _analyses(recording, samples, unchecked):
        for window in analysis.windows():
            result = analysis.compare(window, urgent_only=windows > 0)
            windows, judged = windows + 1, judged + len(window)
            unchecked += result.unchecked
            if result.verdict == "fault":
                faulty.setdefault(analysis.method, []).extend(run.number for run, _ in window)
            if worst is None or severity(result) < severity(worst[0]):
                worst = (result, analysis, window)
        unchecked += analysis.left_out()
    assert worst is not None
    result, analysis, window = worst
    if windows > 1:
        numbers = [run.number for run, _ in window]
        result = analysis.compare(window, by_run_number=True)
        result.samples = judged
        result.notes.append(
            f"{judged} different runs were judged. The figures are those of the worst, "
            f"{named_runs(numbers)} of {analysis.method}, counting from 0."
        )
        for method, own in faulty.items():
            if others := [n for n in own if method != analysis.method or n not in numbers]:
                result.notes.append(f"There is a fault among {named_runs(others)} of {method} too.")
    add_unchecked(result, unchecked)
    return result


def _analyses(
    recording: Recording, samples: Sequence[Sequence[Any]] | None, unchecked: list[str]
) -> Iterator[RecordedAnalysis]:
    """Yield one analysis for each method, and add what none covers to `unchecked`."""
    first, *others = methods = runs_by_method(recording)
    yield RecordedAnalysis(recording, samples, first)
    for runs in others:
        try:
            analysis = RecordedAnalysis(recording, None, runs)
        except InputError as error:
            unchecked.append(f"The runs of {runs[0].link.method.name} were not compared. {error}")
        else:
            yield analysis
    assert recording.record is not None
    # Runs that do not fit a method which the user chose are taken for those of the others.
    is_chosen = recording.method is not None and len(recording.record.methods) > 1
    blocks = recording.links if is_chosen else [b for b in recording.blocks if b.is_run]
    if left := sum(len(block.runs) for block in blocks) - sum(map(len, methods)):
        unchecked.append(
            f"{left} of the dump's runs were not compared: they logged no tensors, stopped early, "
            "or fit no method or several. Record again without them, or name one with --method."
        )
