"""Takes a model through the stages in order: export, quantize, build, run."""

from __future__ import annotations

import contextlib
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

from numgap.analysis.coverage import report
from numgap.errors import InputError, TargetError
from numgap.graph.program import Program
from numgap.graph.reference import Role
from numgap.loading.subject import Subject
from numgap.pipeline.assessment import Examined, FinishedRun, assess
from numgap.pipeline.building import Builder, code_of
from numgap.pipeline.export_check import ExportCheck, Sample
from numgap.pipeline.memory import collector_paused
from numgap.pipeline.options import Options
from numgap.pipeline.timing import Timer
from numgap.pipeline.versions import versions_with
from numgap.results.borrowed_places import place_nodes
from numgap.results.comparison import Comparison
from numgap.results.delegation import Lowered
from numgap.results.recipe import LOWERING
from numgap.results.trace import Trace
from numgap.targets.base import Job, Target


class StagedRun:
    def __init__(self, subject: Subject, target: Target, options: Options) -> None:
        self._subject, self._target, self._options = subject, target, options
        self.model_name = subject.name
        self._notes: list[str] = []
        self._scheme: str | None = None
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

    def examine(self, folder: Path | None = None) -> Examined:
        with self.built(folder, compares=True) as (check, job, cached):
            samples, trace = self._run(job, check)
            self._options.announce("Analysing")
            run = FinishedRun(
                subject=self._subject,
                target=self._target.name,
                scheme=self._scheme,
                check=check,
                program=job.program,
                samples=samples,
                trace=trace,
                cached=cached,
                notes=[*check.notes, *job.program.notes, *self._notes, *trace.notes],
                versions=self._versions,
                earlier=self._target.earlier_runs(job, [sample.flat for sample in samples]),
            )
            result = assess(run, self._options.comparator, urgent_only=self._options.urgent_only)
            if folder is None:
                self._add_delegation(result, job, check)
            return Examined(result, [run], job)

    def prepare(self, *, compares: bool) -> tuple[ExportCheck, Program]:
        """The stages before the build."""
        options = self._options
        options.announce("Exporting")
        with collector_paused():
            check = ExportCheck(self._subject, options.strict, options.recipe, runs_eager=compares)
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
        lower = self._subject.lower if "lower" in self._target.takes else None
        if lower is not self._subject.lower:
            self._notes.append(f"lower() was not used: {self._target.name} is not ExecuTorch.")
        with tempfile.TemporaryDirectory(prefix="numgap-") as folder:
            timeout, settings = self._options.timeout, self._options.settings
            place = kept or Path(folder)
            job = Job(program, place, lower, timeout, settings, builder.variant, self._changes)
            announce(f"Building for {self._target.name}")
            cached = builder.build_into(job.folder, lambda _: self._target.build(job))
            announce(f"Running on {self._target.name}")
            yield check, job, cached

    def _quantize(self, check: ExportCheck) -> Program:
        scheme, own = self._options.quantize, self._subject.quantizer
        if scheme is not None and own is not None:
            self._notes.append(f"--quantize {scheme} was used in place of the model's quantizer.")
        if scheme == "none" or (scheme is None and own is None):
            return check.programs.float_program
        if check.is_quantized:
            raise InputError("The model is already quantized. Leave out the quantizer.")
        self._options.announce("Quantizing")
        self._scheme = scheme or "custom"
        quantizer = self._target.quantizer(scheme) if scheme else own and own()
        recipe = self._options.recipe
        seen = recipe.seen(check.samples) if recipe else check.samples
        fitting = [sample.inputs for sample in seen if sample.exported is not None]
        program = check.programs.quantized(
            quantizer,
            fitting or [self._subject.example],
            folds=self._target.folds_weights,
            changes=None if recipe is None else recipe.changes,
        )
        if not program.graph.with_role(Role.ROUND) and not program.layers:
            self._notes.append("The quantizer found nothing to quantize in this model.")
        return program

    def _identity(self, program: Program, check: ExportCheck) -> list[object] | None:
        kind = type(self._target)
        # What the user's own code depends on cannot be known.
        is_lowered = self._subject.lower and "lower" in self._target.takes
        is_given = is_lowered or self._target.is_prebuilt
        if not self._options.cache or is_given or program.has_custom_operators:
            return None
        how = (kind, code_of(kind), self._options.strict, self._versions, platform.machine())
        marked = [(c.action, c.ops) for c in self._changes if c.action in LOWERING]
        return [program.fingerprint(), check.programs.shapes(), *how, *marked] if how[1] else None

    def _run(self, job: Job, check: ExportCheck) -> tuple[list[Sample], Trace]:
        """Samples that export is already blamed for are left out if nothing can run them."""
        kept = [sample for sample in check.samples if sample.exported is not None]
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
                self._notes.append(
                    f"The program cannot run the samples {left}. The figures and the numbering of "
                    f"tensors cover {'the others' if kept else 'the example inputs'}."
                )
            return samples, trace
