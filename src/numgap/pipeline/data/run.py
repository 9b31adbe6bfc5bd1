"""Compares on a data set: adds up all samples in windows, then examines the few that matter."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from numgap.analysis.aggregate.accumulator import Accumulator
from numgap.analysis.aggregate.prefilter import Prefilter
from numgap.analysis.detect.dropped_pairs import find_dropped_pairs
from numgap.analysis.detect.export_faults import agree
from numgap.analysis.measurement import Measurement
from numgap.errors import NumgapError
from numgap.ir.graph import Role
from numgap.loading.model_spec import ModelSpec
from numgap.numerics.closeness import BandSums
from numgap.numerics.levels import MATCH_DB
from numgap.pipeline.assess.assessment import assess_worst
from numgap.pipeline.assess.scoring import output_error, output_totals
from numgap.pipeline.cache.target_key import target_key
from numgap.pipeline.capture import Capture
from numgap.pipeline.data.ranks import gathered, own_part
from numgap.pipeline.data.renumbering import Numbering
from numgap.pipeline.data.resume import Progress
from numgap.pipeline.options import Options
from numgap.pipeline.progress import with_progress
from numgap.pipeline.samples.values import constant_inputs
from numgap.pipeline.stages import Stages
from numgap.results import strict_json
from numgap.results.comparison import Comparison
from numgap.results.verdict import add_unchecked
from numgap.results.workload import DataSummary, WorstSample
from numgap.storage.garbage import collecting_rarely
from numgap.targets.base import Target

_LARGEST_WINDOW, _MOST_EXAMINED, _MOST_SUSPECTS = 16, 8, 32
_EXPORT = "(export)"


class DataRun:
    def __init__(self, spec: ModelSpec, options: Options, stages: Stages, target: Target) -> None:
        assert spec.data is not None
        self._spec, self._data, self._options = spec, spec.data, options
        self._stages, self._target = stages, target
        self._prefilter: Prefilter | None = None
        self._site_names: list[str] = []
        self._ranking: list[BandSums] = []
        """The first window's outputs. All windows must divide the error of the same output."""
        self._has_state, self._window = False, 1
        self._notes: list[str] = []

    @torch.no_grad()
    def compare(self) -> tuple[Comparison, list[Capture]]:
        numbers, totals = list(range(len(self._data))), None
        if len(numbers) > 1 and (window := self._window_size()) is not None:
            totals = self._accumulate_all(window)
            numbers = self._worth_examining(totals, min(window, _MOST_EXAMINED))
            totals = totals if len(numbers) < len(self._data) else None
        self._options.announce("Analysing")
        with self._run(numbers, is_final=True) as (runs, numbering):
            outputs = totals or Accumulator()
            for run in () if totals else runs:
                outputs.add(output_totals(run, numbering.places(run)))
            if totals is None and len(runs) > 1:
                totals = dataclasses.replace(outputs, is_uniform=False)
            result, runs = assess_worst(runs, self._options, totals)
        numbering.apply(result, runs[0])
        # The calls of one prompt may take several control-flow paths.
        result.samples = len(self._data) if self._data.unroll else outputs.samples
        result.task = result.task and outputs.task.damage(result.task.kind)
        result._scored_calls = outputs.task.calls
        worst = [WorstSample(n, self._data.names[n], snr_db) for snr_db, n in outputs.worst]
        examined = sorted({sample for sample, _ in numbering.places(runs[0])})
        result.data = DataSummary(worst, examined)
        result.notes += self._notes
        if (missing := len(self._data) - outputs.samples) > 0 and not self._has_state:
            left_out = f"The program cannot run {missing} samples, which are left out."
            add_unchecked(result, [left_out])
        add_unchecked(result, self._too_constant())
        return result, runs

    def _too_constant(self) -> list[str]:
        first = self._data.loaders[0]()
        if all(constant_inputs([first, load()])[1] for load in self._data.loaders):
            return ["The data is one number throughout, which hides most errors. Give real inputs."]
        return []

    @contextlib.contextmanager
    def _run(
        self, numbers: Sequence[int], *, is_final: bool = False
    ) -> Iterator[tuple[list[Capture], Numbering]]:
        calls = [self._data.calls(number) for number in numbers]
        places = [
            (n, step) for n, own in zip(numbers, calls, strict=True) for step in range(len(own))
        ]
        is_one_text = self._spec.task == "generate" and not self._data.unroll and self._has_state
        numbering = Numbering(
            [(0, n) for n in numbers] if is_one_text else places, self._data.names
        )
        try:
            yield self._stages.capture([call for own in calls for call in own], is_final), numbering
        except NumgapError as error:
            error.args = (numbering.renamed(str(error)),)
            raise

    def _window_size(self) -> int | None:
        """How many samples are run together. None if all of them are, and at once."""
        if self._data.unroll:
            return 1
        with self._run([0]) as ([run], _):
            graph = run.program.graph
        if graph.with_role(Role.STATE_WRITE):
            self._has_state = True
            self._notes.append("The model has state, so all samples were held, and run in order.")
            return None
        fitting = self._stages.memory.samples_at_once
        # The first sample and the worst are examined in any case.
        if len(self._data) <= max(min(fitting, _MOST_EXAMINED), 2):
            return None
        return min(fitting, _LARGEST_WINDOW)

    def _accumulate_all(self, size: int) -> Accumulator:
        count, self._window = len(self._data), size
        first, *others = (range(at, min(at + size, count)) for at in range(0, count, size))
        # Every rank runs the first window, which sets how the shares are found.
        totals = self._totals(first, None)
        windows, place = own_part(others, self._options.group)
        progress = Progress(self._identity(totals, size, place) if self._options.cache else None)
        if progress.windows:
            self._notes.append(
                f"It resumed after {progress.totals.samples + totals.samples} samples."
            )
        with progress, collecting_rarely():
            left, step = windows[progress.windows :], f"Running {count:,} samples"
            self._options.announce(step)
            for numbers in with_progress(left, len(left), step, self._options.announce):
                progress.add(self._totals(numbers, totals.points))
                # Only what this window made: a full collection walks all of torch's objects.
                gc.collect(0)
        for part in gathered(progress.totals, self._options.group):
            totals.add(part)
        progress.forget()
        return totals

    def _totals(self, numbers: Sequence[int], points: int | None) -> Accumulator:
        whole = Accumulator()
        with self._run(numbers) as (runs, numbering):
            for run in runs:
                whole.add(self._accumulate_run(run, numbering, points))
        ran = {s for run in runs if _has_samples(run) for s, _ in numbering.places(run)}
        for number in set(numbers) - ran:
            whole.suspect(_EXPORT, float("inf"), number)
        return whole

    def _accumulate_run(
        self, run: Capture, numbering: Numbering, points: int | None
    ) -> Accumulator:
        if not _has_samples(run):
            return Accumulator()
        places, graph = numbering.places(run), run.program.graph
        totals, flat = output_totals(run, places), [sample.flat for sample in run.samples]
        if self._prefilter is None or self._prefilter.graph is not graph:
            self._prefilter = Prefilter(graph, flat, run.trace, 2 if self._data.unroll else 1)
        names = [source.name for source in self._prefilter.sources]
        self._site_names = self._site_names or names
        totals.is_uniform = names == self._site_names
        measurement = Measurement(graph, flat, run.trace, trusted=self._prefilter.trusted)
        find_dropped_pairs(measurement)
        self._prefilter.add_sites(totals, measurement, [number for number, _ in places])
        for (number, _), sample, values in zip(
            places, run.samples, measurement.reference, strict=True
        ):
            is_doubtful = sample.fault or (sample.broken and run.unchecked)
            if is_doubtful or not agree(sample.reference, graph.outputs(values)):
                totals.suspect(_EXPORT, float("inf"), number)
        if points is None and totals.snr_db >= MATCH_DB:
            points = 0
        self._ranking = self._ranking or totals.outputs
        error = output_error(run, self._options.shares, self._ranking)
        first = numbering.calls[0][0]
        self._prefilter.add_shares(totals, measurement, error, points, first, self._window)
        return totals

    def _worth_examining(self, totals: Accumulator, most: int) -> list[int]:
        """Picks the samples with a fault, then the worst. Sample 0 set the prefilter, and leads."""
        self._prefilter, self._site_names = None, []
        ranked = sorted(
            totals.suspects.items(), key=lambda each: (-each[1][0], each[1][1], each[0])
        )
        suspects = list(dict.fromkeys(number for _, (_, number) in ranked))
        faulty, known = list[int](), set[str]()
        for rank, number in enumerate([0, *suspects] if suspects else ()):
            # Once there is a fault to report, the verdict no longer depends on the rest.
            if faulty and rank > _MOST_SUSPECTS:
                self._notes.append(f"{len(suspects) + 1 - rank} more samples may show faults.")
                break
            wrong = self._wrong_operators(number)
            if _EXPORT in totals.suspects and totals.suspects[_EXPORT][1] == number:
                wrong.add(_EXPORT)
            if wrong - known:
                faulty.append(number)
                known |= wrong
        worst = [number for _, number in totals.worst]
        if self._data.unroll:
            if faulty[1:]:
                self._notes.append(
                    f"The samples {faulty[1:]} show further faults. Give each alone."
                )
            return [*faulty, *worst][:1]
        if faulty[_MOST_EXAMINED:]:
            self._notes.append(f"The samples {faulty[_MOST_EXAMINED:]} show further faults.")
        needed = dict.fromkeys([0, *faulty[:_MOST_EXAMINED], *worst[:1], -totals.peak[1]])
        return sorted([*(needed | dict.fromkeys(worst))][: max(most, len(needed))])

    def _wrong_operators(self, number: int) -> set[str]:
        with self._run([number]) as (runs, _):
            return {name for run in filter(_has_samples, runs) for name in run.wrong_operators()}

    def _identity(
        self, first: Accumulator, size: int, place: tuple[int, int]
    ) -> list[object] | None:
        """The first window's totals change with the model, the build and the metric."""
        file = Path(self._spec.name)
        code = hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else None
        if (target := target_key(self._target)) is None:
            return None
        return [strict_json.dumps(first), code, target, self._data.fingerprint, size, place]


def _has_samples(run: Capture) -> bool:
    """False if the program could run none of the samples, and ran the example instead."""
    return run.check is None or run.samples[0].inputs is not run.check.example.inputs
