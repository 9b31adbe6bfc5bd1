"""Takes a model through the stages in order: export, quantize, build, run."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import platform
from collections.abc import Iterator
from pathlib import Path

from numgap.devtools.delegation.coverage import report
from numgap.errors import InputError, TargetError
from numgap.ir.graph import Role
from numgap.ir.inputs import Inputs
from numgap.ir.trace import Trace
from numgap.loading.data.dataset import Dataset
from numgap.loading.model_spec import ModelSpec
from numgap.passes.program import Program
from numgap.pipeline.assess.generated_samples import assess_with_generated
from numgap.pipeline.cache.builder import Builder
from numgap.pipeline.cache.target_key import target_key
from numgap.pipeline.capture import AnalysedRun, Capture
from numgap.pipeline.data.run import DataRun
from numgap.pipeline.delegation.timing import Timer
from numgap.pipeline.export.check import ExportCheck, Sample
from numgap.pipeline.memory import collector_paused
from numgap.pipeline.options import Options
from numgap.pipeline.samples.generated import GeneratedSamples
from numgap.pipeline.versions import versions_with
from numgap.results.comparison import Comparison
from numgap.results.delegation import Lowered
from numgap.results.recipe import LOWERING
from numgap.results.source.inherited_places import place_nodes
from numgap.results.verdict import add_unchecked
from numgap.storage.scratch import scratch_folder
from numgap.targets.base import Job, Target


class StagedRun:
    def __init__(self, spec: ModelSpec, target: Target, options: Options) -> None:
        self._spec, self._target, self._options = spec, target, options
        self.model_name = spec.name
        self._notes: list[str] = []
        self._scheme: str | None = None
        self._first_generated = math.inf
        """The number of the first sample that numgap added."""
        self._changes = options.recipe.changes if options.recipe else ()
        self._versions = versions_with(*target.packages)

    def lower(self, timer: Timer) -> Lowered:
        with self.built(None, compares=False) as (check, job, _):
            lowered = self._target.delegated(job)
            lowered.notes += self._notes
            if any("native_dropout" in node.op for node in lowered.nodes):
                lowered.notes.append("The model's dropout is active. Call eval() before exporting.")
            self._time(lowered, timer, job, check)
        return lowered

    def examine(self, folder: Path | None = None) -> AnalysedRun:
        with self.built(folder, compares=True) as (check, job, cached):

            def observe(inputs: list[Inputs], is_final: bool) -> list[Capture]:
                check.take(inputs, explains=is_final)
                kept = dataclasses.replace(job, stays_loaded=not is_final)
                return [self._finish(check, kept, cached)]

            own = self._generated_samples(check)
            if (data := self._spec.data) is None:
                given = len(check.samples)
                run = self._finish_with(own, check, job, cached)
                self._options.announce("Analysing")
                result, [run] = assess_with_generated([run], self._options, given, own)
            else:
                spec = dataclasses.replace(self._spec, data=_extended(data, own))
                result, [run] = DataRun(spec, self._options, observe, self._target).compare()
                add_unchecked(result, own.unchecked)
            if folder is None:
                self._add_delegation(result, job, check)
            return AnalysedRun(result, [run], job)

    def prepare(self, *, compares: bool) -> tuple[ExportCheck, Program]:
        """The stages before the build."""
        options = self._options
        options.announce("Exporting")
        with collector_paused():
            check = ExportCheck(
                self._spec,
                options.strict,
                options.recipe,
                runs_eager=compares,
                export=self._target.export,
            )
            if compares:
                check.require_repeatable()
            return check, self._quantize(check)

    def _add_delegation(self, result: Comparison, job: Job, check: ExportCheck) -> None:
        """For the report. Only a run that is stored is worth timing."""
        try:
            lowered = self._target.delegated(job)
        except InputError:
            return
        if self._options.out is not None:
            self._time(lowered, Timer(None, "ns", None), job, check)
        place_nodes(lowered.nodes)
        assert result._outline is not None
        result._outline.delegation = report(lowered, result.model, result.target, "time")
        result._outline.lowered_origins = lowered.origins

    def _time(self, lowered: Lowered, timer: Timer, job: Job, check: ExportCheck) -> None:
        timer.time(
            lowered, lambda: self._target.profile(job.folder, check.example.flat, job.timeout)
        )

    @contextlib.contextmanager
    def built(
        self, kept: Path | None, *, compares: bool
    ) -> Iterator[tuple[ExportCheck, Job, bool]]:
        announce = self._options.announce
        check, program = self.prepare(compares=compares)
        builder = Builder(self._identity(program, check), self._notes)
        lower = self._spec.lower if "lower" in self._target.takes else None
        if lower is not self._spec.lower:
            self._notes.append(f"lower() was not used: {self._target.name} is not ExecuTorch.")
        with scratch_folder() as folder, contextlib.closing(builder):
            timeout, settings = self._options.timeout, self._options.settings
            place = kept or folder
            job = Job(
                program,
                place,
                lower,
                timeout,
                settings,
                builder.variant,
                self._changes,
                self._options.memory,
            )
            announce(f"Building for {self._target.name}")
            cached = builder.build_into(job.folder, lambda _: self._target.build(job))
            announce(f"Running on {self._target.name}")
            yield check, job, cached

    def _quantize(self, check: ExportCheck) -> Program:
        scheme, own = self._options.quantize, self._spec.quantizer
        if scheme is not None and own is not None:
            self._notes.append(f"--quantize {scheme} was used in place of the model's quantizer.")
        if scheme == "none" or (scheme is None and own is None):
            if self._spec.calibration is not None:
                self._notes.append("The calibration data was not used, since nothing is quantized.")
            return check.programs.float_program
        if check.is_quantized:
            raise InputError("The model is already quantized. Leave out the quantizer.")
        self._options.announce("Quantizing")
        self._scheme = scheme or "custom"
        quantizer = self._target.quantizer(scheme) if scheme else own and own()
        recipe = self._options.recipe
        calibration, data = self._calibration(check), self._spec.data
        program = check.programs.quantized(
            quantizer,
            calibration,
            folds=self._target.folds_weights,
            changes=None if recipe is None else recipe.changes,
        )
        if not program.graph.with_role(Role.QDQ) and not program.layers:
            self._notes.append("The quantizer found nothing to quantize in this model.")
        is_part = data and not self._spec.calibration and len(calibration) < len(data)
        if is_part and program.is_calibrated:
            self._notes.append(
                f"The quantizer was calibrated on {len(calibration)} of the samples. Give others "
                "with --calibration."
            )
        return program

    def _calibration(self, check: ExportCheck) -> Dataset | list[Inputs]:
        spec, recipe = self._spec, self._options.recipe
        if spec.calibration is not None:
            return spec.calibration
        if (data := spec.data or spec.drawn_from) is None:
            seen = recipe.seen(check.samples) if recipe else check.samples
            return [s.inputs for s in seen if s.exported is not None] or [spec.example]
        numbers = recipe.seen(data.spread()) if recipe and not data.unroll else data.spread()
        return data.part(numbers)

    def _generated_samples(self, check: ExportCheck) -> GeneratedSamples:
        own, spec = GeneratedSamples(), self._spec
        # The calls that decode a prompt are numgap's own already.
        if not self._options.adds_samples or spec.unroll is not None:
            return own
        given, declared = [sample.inputs for sample in check.samples], spec.dynamic_shapes
        if spec.data is None and self._target.runs_any_sample:
            own.add_values(given, check.run_float, varies_masks=True)
            own.add_other_size(check, declared, check.run_float)
            if len(given) == 1 and check.has_state():
                own.add_calls(given, check.run_float)
        elif spec.data is None:
            own.require_varied(given)
        if spec.data is None:
            own.add_untied(check)
        own.add_branches(check, declared)
        return own

    def _finish_with(
        self, own: GeneratedSamples, check: ExportCheck, job: Job, cached: bool
    ) -> Capture:
        given = [sample.inputs for sample in check.samples]
        self._first_generated = len(given)
        if own.inputs:
            check.take([*given, *own.inputs])
        try:
            return self._finish(check, job, cached)
        except TargetError as error:
            if not own.inputs or (error.sample is not None and error.sample < len(given)):
                raise
            check.take(given)
            run = self._finish(check, job, cached)
            own.give_up(str(error).splitlines()[0])
            return run

    def _finish(self, check: ExportCheck, job: Job, cached: bool) -> Capture:
        notes: list[str] = []
        samples, trace = self._run(job, check, notes)
        return Capture(
            spec=self._spec,
            target=self._target.name,
            scheme=self._scheme,
            check=check,
            program=job.program,
            samples=samples,
            trace=trace,
            cached=cached,
            notes=[*check.notes, *job.program.notes, *self._notes, *notes, *trace.notes],
            versions=self._versions,
            unchecked=check.unchecked,
            earlier=self._target.earlier_runs(job, [sample.flat for sample in samples]),
        )

    def _identity(self, program: Program, check: ExportCheck) -> list[object] | None:
        # What the user's own code depends on cannot be known.
        is_lowered = self._spec.lower and "lower" in self._target.takes
        is_given = is_lowered or self._target.is_prebuilt
        if not self._options.cache or is_given or program.has_custom_operators:
            return None
        how = (target_key(self._target), self._options.strict, self._versions, platform.machine())
        marked = [(c.action, c.ops) for c in self._changes if c.action in LOWERING]
        return [program.fingerprint(), check.programs.shapes(), *how, *marked] if how[0] else None

    def _run(self, job: Job, check: ExportCheck, notes: list[str]) -> tuple[list[Sample], Trace]:
        """Samples that export is already blamed for are left out if nothing can run them."""
        most = math.inf if self._target.runs_any_sample else self._first_generated
        kept = [s for s in check.samples if s.exported is not None and s.number < most]
        while True:
            samples = kept if len(kept) == len(check.samples) else check.restrict(kept)
            try:
                trace = self._target.run(job, [sample.flat for sample in samples])
            except TargetError as error:
                if error.sample is None or not (kept and kept[error.sample].fault):
                    raise
                kept = [sample for sample in kept if sample is not kept[error.sample]]
                continue
            if left := sorted({s.number for s in check.samples} - {s.number for s in kept}):
                notes.append(
                    f"The program cannot run the samples {left}. The figures and the numbering of "
                    f"tensors cover {'the others' if kept else 'the example inputs'}."
                )
            return samples, trace


def _extended(data: Dataset, own: GeneratedSamples) -> Dataset:
    names = [*data.names, *(f"numgap's own, with {text}" for text in own.descriptions)]
    loaders = [*data.loaders, *(inputs.copy for inputs in own.inputs)]
    return dataclasses.replace(data, names=names, loaders=loaders)
