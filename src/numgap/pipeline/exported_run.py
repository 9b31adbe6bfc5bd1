"""The stages of a target that builds: export, quantize, build and run."""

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
from numgap.pipeline.cache.builder import Builder
from numgap.pipeline.cache.target_key import target_key
from numgap.pipeline.capture import Capture
from numgap.pipeline.delegation.timing import Timer
from numgap.pipeline.export.check import ExportCheck, Sample
from numgap.pipeline.memory import DoesNotFit
from numgap.pipeline.options import Options
from numgap.pipeline.samples.generated import GeneratedSamples
from numgap.pipeline.stages import Stages
from numgap.results.comparison import Comparison
from numgap.results.delegation import Lowered
from numgap.results.recipe import LOWERING
from numgap.results.source.inherited_places import place_nodes
from numgap.storage.garbage import collecting_rarely, release_garbage
from numgap.storage.scratch import scratch_folder
from numgap.targets.base import Job, Target


class ExportedRun(Stages):
    def __init__(self, spec: ModelSpec, target: Target, options: Options) -> None:
        super().__init__(spec, target, options)
        self.model_name = spec.name
        self._notes: list[str] = []
        self._first_generated = math.inf
        """The number of the first sample that numgap added."""

    def lower(self, timer: Timer) -> Lowered:
        with scratch_folder() as folder, self.started(folder, compares=False):
            lowered = self._target.delegated(self.job)
            lowered.notes += self._notes
            if any("native_dropout" in node.op for node in lowered.nodes):
                lowered.notes.append("The model's dropout is active. Call eval() before exporting.")
            self._time(lowered, timer)
        return lowered

    def prepare(self, *, compares: bool) -> tuple[ExportCheck, Program]:
        """The stages before the build."""
        options = self._options
        options.announce("Exporting")
        with collecting_rarely():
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

    @contextlib.contextmanager
    def started(self, folder: Path, *, compares: bool = True) -> Iterator[None]:
        self._folder, name = folder, self._target.name
        self._rest()
        self._check, program = self.prepare(compares=compares)
        if compares:
            self._fit(program)
            self._rest()
        with contextlib.closing(Builder(self._identity(program), self._notes)) as builder:
            self.job = self._job(program, builder)
            if self.job.lower is not self._spec.lower:
                self._notes.append(f"lower() was not used: {name} is not ExecuTorch.")
            self._options.announce(f"Building for {name}")
            self._cached = builder.build_into(folder, lambda _: self._target.build(self.job))
            self._options.announce(f"Running on {name}")
            yield

    def complete(self, result: Comparison, capture: Capture) -> None:
        try:
            lowered = self._target.delegated(self.job)
        except InputError:
            return
        # Only a run that is stored is worth timing.
        if self._options.out is not None:
            self._time(lowered, Timer(None, "ns", None))
        place_nodes(lowered.nodes)
        assert result._outline is not None
        result._outline.delegation = report(lowered, result.model, result.target, "time")
        result._outline.lowered_origins = lowered.origins

    def _time(self, lowered: Lowered, timer: Timer) -> None:
        job, example = self.job, self._check.example.flat
        timer.time(lowered, lambda: self._target.profile(job.folder, example, job.timeout))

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

    def generated_samples(self) -> GeneratedSamples:
        own, spec, check = GeneratedSamples(), self._spec, self._check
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

    def capture(self, inputs: list[Inputs], is_final: bool) -> list[Capture]:
        self._check.take(inputs, explains=is_final)
        return [self._capture(dataclasses.replace(self.job, stays_loaded=not is_final))]

    def capture_given(self, generated: GeneratedSamples) -> list[Capture]:
        self._first_generated = count = len(self.given)
        if not generated.inputs:
            return [self._capture(self.job)]
        try:
            return super().capture_given(generated)
        except TargetError as error:
            if error.sample is not None and error.sample < count:
                raise
            generated.give_up("The target fails on", str(error).splitlines()[0])
        except DoesNotFit as error:
            generated.give_up("There is no room for", str(error))
        return self.capture(self.given, True)

    def _capture(self, job: Job) -> Capture:
        check, left_out = self._check, list[str]()
        self._fit(job.program)
        samples, trace = self._run(job, check, left_out)
        # Analysing a decoded text takes far longer than starting the runtime again.
        if not job.stays_loaded or self._spec.unroll:
            self._rest()
        notes = [*check.notes, *job.program.notes, *self._notes, *left_out]
        earlier = self._target.earlier_runs(job, [sample.flat for sample in samples])
        rest = {"check": check, "unchecked": check.unchecked, "earlier": earlier}
        return self._captured(job.program, samples, trace, notes, **rest)

    def _rest(self) -> None:
        if self.memory.is_large:
            self._target.rest()
            release_garbage()

    def _fit(self, program: Program) -> None:
        runnable = [sample.flat for sample in self._check.samples if sample.exported is not None]
        self.memory.fit(program.graph, runnable)

    def _identity(self, program: Program) -> list[object] | None:
        # What the user's own code depends on cannot be known.
        is_lowered = self._spec.lower and "lower" in self._target.takes
        is_given = is_lowered or self._target.is_prebuilt
        if not self._options.cache or is_given or program.has_custom_operators:
            return None
        how = (target_key(self._target), self._options.strict, self._versions, platform.machine())
        marked = [(c.action, c.ops) for c in self._changes if c.action in LOWERING]
        return (
            [program.fingerprint(), self._check.programs.shapes(), *how, *marked]
            if how[0]
            else None
        )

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
