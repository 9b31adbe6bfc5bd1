"""Takes a model through the stages in order, and checks each against the one before."""

from __future__ import annotations

import contextlib
import gc
import itertools
import platform
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from numgap.analysis.diagnosis import MATCH_DB, Diagnosis, diagnose, measure_with
from numgap.analysis.export_stage import agree
from numgap.analysis.shares import OutputError
from numgap.errors import InputError, TargetError, summarize
from numgap.graph.program import Program
from numgap.graph.reference import as_output, rounded
from numgap.loading.subject import Subject
from numgap.numerics.metrics import measure
from numgap.pipeline.cache import BuildCache, key_of
from numgap.pipeline.earlier_stages import diagnose_export, diagnose_quantizer
from numgap.pipeline.export_check import ExportCheck, Outputs, Sample, outputs_of
from numgap.pipeline.options import Options
from numgap.results.comparison import FORMAT, Comparison, Finding, Stage, StageName, Verdict
from numgap.results.trace import Trace
from numgap.targets.base import Job, Target
from numgap.version import __version__


class StagedRun:
    def __init__(self, subject: Subject, target: Target, options: Options) -> None:
        self._subject, self._target, self._options = subject, target, options
        self._notes: list[str] = []
        self._scheme: str | None = None
        self._versions = {"numgap": __version__, "python": platform.python_version()} | {
            name: metadata.version(name) for name in ("torch", *target.packages)
        }

    def compare(self) -> Comparison:
        announce = self._options.announce
        announce("Exporting")
        with collector_paused():
            check = ExportCheck(self._subject, self._options.strict)
            program = self._quantize(check)
        with tempfile.TemporaryDirectory(prefix="numgap-") as folder:
            job = Job(program, Path(folder), self._subject.lower, self._options.timeout)
            announce(f"Building for {self._target.name}")
            cached = self._build(job, check)
            announce(f"Running on {self._target.name}")
            samples, trace = self._run(job, check)
        announce("Analysing")
        with torch.no_grad():
            return self._analyse(check, program, samples, trace, cached)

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
        fitting = [sample.inputs for sample in check.samples if sample.exported is not None]
        program = check.programs.quantized(quantizer, fitting or [self._subject.example])
        if not any(op.rounding for op in program.graph.ops.values()):
            self._notes.append("The quantizer found nothing to quantize in this model.")
        return program

    def _build(self, job: Job, check: ExportCheck) -> bool:
        """Whether the build came from the cache."""
        # What the user's own lowering depends on cannot be known.
        cache = BuildCache.from_environment() if self._options.cache and not job.lower else None
        if cache is not None:
            how = (type(self._target), self._options.strict, self._versions, platform.machine())
            key = key_of([job.program.fingerprint(), check.programs.shapes(), *how])
            if cache.restore(key, job.folder):
                return True
        with collector_paused():
            self._target.build(job)
        if cache is not None:
            try:
                cache.store(key, job.folder)
            except OSError as error:
                self._notes.append(f"The build was not cached ({summarize(error)}).")
        return False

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

    def _analyse(
        self, check: ExportCheck, program: Program, samples: list[Sample], trace: Trace, cached: bool
    ) -> Comparison:
        comparator = self._options.comparator and _scoring(self._options.comparator, "comparator")
        results = [[as_output(value) for value in call.outputs] for call in trace.calls]
        reference = [sample.reference for sample in samples]
        error = OutputError(_joined(reference), _joined(results))
        flat = [sample.flat for sample in samples]
        outputs: dict[StageName, list[Outputs]] = {"exported": [s.exported or [] for s in samples]}
        parts = [diagnose_export(check, samples, error, comparator)]
        if any(op.rounding for op in program.graph.ops.values()):
            outputs["quantized"] = outputs_of(program.graph, samples, rounded)
        if self._scheme and not all(map(agree, outputs["exported"], outputs_of(program.graph, samples))):
            parts.append(diagnose_quantizer(check.programs.float_program, program, flat, error))
        outputs["target"] = results
        parts.append(diagnose(program, flat, trace, error, "target", comparator))
        whole = _merged(parts)
        per_output = zip(zip(*reference, strict=True), zip(*results, strict=True), strict=True)
        result = Comparison(
            format=FORMAT,
            model=self._subject.name,
            target=self._target.name,
            quantize=self._scheme,
            verdict=_verdict(whole.findings, error.snr_db),
            snr_db=error.snr_db,
            faithful=trace.faithful,
            simulated=trace.simulated,
            samples=len(samples),
            metric=self._metric(check, reference, results),
            findings=whole.findings,
            stages=list(_stages(reference, outputs, whole.findings)),
            attribution=whole.attribution,
            outputs=[measure_with(list(zip(a, b, strict=True)), comparator) for a, b in per_output],
            sites=whole.sites,
            unmatched=whole.unmatched,
            notes=[*check.notes, *self._notes, *trace.notes],
            cached=cached,
            versions=self._versions,
        )
        result._tensors = whole.tensors
        return result

    def _metric(
        self, check: ExportCheck, reference: list[Outputs], results: list[Outputs]
    ) -> float | None:
        if self._subject.metric is None:
            return None
        score = _scoring(self._subject.metric, "metric")
        nesting = check.programs.exported.call_spec.out_spec
        scores = [
            score(pytree.tree_unflatten(a, nesting), pytree.tree_unflatten(b, nesting))
            for a, b in zip(reference, results, strict=True)
        ]
        return sum(scores) / len(scores)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing and lowering make millions of objects, which each collection would walk."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _joined(calls: Iterable[Outputs]) -> Outputs:
    return list(itertools.chain.from_iterable(calls))


def _scoring(function: Callable[[Any, Any], Any], name: str) -> Callable[[Any, Any], float]:
    def score(reference: Any, target: Any) -> float:
        # The user's function gets copies, since it may write to them.
        copies = pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, (reference, target))
        try:
            return float(function(*copies))
        except Exception as error:
            raise InputError(
                f"The {name} failed with {summarize(error)}\n"
                "It takes the reference and the target's value, and must return one number."
            ) from error

    return score


def _merged(parts: list[Diagnosis]) -> Diagnosis:
    whole = Diagnosis(attribution=parts[-1].attribution)
    for part in parts:
        whole.sites += part.sites
        whole.findings += part.findings
        whole.tensors |= part.tensors
        whole.unmatched += part.unmatched
    # The sort is stable, so each stage's own order stands within a class.
    whole.findings.sort(key=lambda f: ("nonfinite" not in f.evidence, not f.fault, -abs(f.share) * f.fault))
    if whole.findings or whole.attribution.method != "none":
        whole.attribution.unexplained = 1 - sum(site.share for site in whole.sites)
    return whole


def _verdict(findings: list[Finding], snr_db: float) -> Verdict:
    if any(finding.fault for finding in findings):
        return "fault"
    overflows = any(finding.cause == "overflow" for finding in findings)
    return "match" if snr_db >= MATCH_DB and not overflows else "precision"


def _stages(
    before: list[Outputs], outputs: dict[StageName, list[Outputs]], findings: list[Finding]
) -> Iterator[Stage]:
    for name, after in outputs.items():
        snr_db = measure(zip(_joined(before), _joined(after), strict=True)).snr_db
        yield Stage(name, snr_db, _verdict([f for f in findings if f.stage == name], snr_db))
        before = after
