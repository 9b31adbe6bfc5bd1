"""Checks each stage of a finished run against the one before, and writes up the result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from numgap.analysis.diagnosis import Diagnosis, diagnose
from numgap.analysis.export_stage import agree
from numgap.analysis.inheritance import EarlierRuns
from numgap.analysis.outlining import nodes_of
from numgap.analysis.shares import OutputError
from numgap.analysis.site_records import by_urgency, measure_with
from numgap.errors import InputError, summarize
from numgap.graph.program import Reference
from numgap.graph.reference import Ref, Role, as_output, rounded, traced_outputs
from numgap.loading.subject import Subject
from numgap.numerics.closeness import MATCH_DB, output_snr
from numgap.numerics.metrics import measure
from numgap.pipeline.earlier_stages import diagnose_export, diagnose_quantizer
from numgap.pipeline.export_check import ExportCheck, Outputs, Sample, outputs_of
from numgap.results.comparison import FORMAT, Comparison, Finding, Stage, StageName, Verdict
from numgap.results.outline import Outline
from numgap.results.trace import Trace
from numgap.targets.base import Job, ModuleJob


@dataclass(frozen=True)
class FinishedRun:
    subject: Subject
    target: str
    scheme: str | None
    """How numgap quantized the model, if it did."""
    check: ExportCheck | None
    """None if the target ran the module itself."""
    program: Reference
    samples: list[Sample]
    trace: Trace
    cached: bool
    notes: list[str]
    versions: dict[str, str]
    earlier: EarlierRuns = ()
    """Run only if they are asked for."""
    nesting: pytree.TreeSpec | None = None
    """Of the model's outputs, where no export tells."""


@dataclass(frozen=True)
class Examined:
    result: Comparison
    runs: list[FinishedRun]
    """One for each way through the model's code. The first is the one that `result` covers."""
    job: Job | ModuleJob


@torch.no_grad()
def assess(
    run: FinishedRun, comparator: Callable[[Any, Any], Any] | None, *, urgent_only: bool = False
) -> Comparison:
    comparator = comparator and _scoring(comparator, "comparator")
    samples, graph = run.samples, run.program.graph
    flat = [sample.flat for sample in samples]
    reference = [sample.reference for sample in samples]
    results = traced_outputs(run.trace)
    snr_db = output_snr(reference, results)
    # Sites can explain only the run that showed them.
    probed = [call.probed_outputs or call.outputs for call in run.trace.calls]
    error = OutputError(reference, [list(map(as_output, values)) for values in probed])

    outputs: dict[StageName, list[Outputs]] = {}
    parts = []
    if run.check is not None:
        outputs["exported"] = [sample.exported or [] for sample in samples]
        parts.append(diagnose_export(run.check, samples, error, comparator))
    if graph.with_role(Role.ROUND):
        outputs["quantized"] = outputs_of(graph, samples, rounded)
    if run.check and run.scheme:
        floating = run.check.programs.float_program
        if not all(map(agree, outputs["exported"], outputs_of(graph, samples))):
            parts.append(diagnose_quantizer(floating, run.program, flat, error))
    notes = list(run.notes)

    def earlier() -> Iterator[tuple[StageName, Trace]]:
        for stage, trace in run.earlier:
            notes.extend(note for note in trace.notes if note not in notes)
            if trace.calls:
                outputs[stage] = traced_outputs(trace)
            yield stage, trace

    parts.append(
        diagnose(run.program, flat, run.trace, error, "target", comparator, earlier(), urgent_only)
    )
    outputs["target"] = results
    whole = _merged(parts)
    verdict = _verdict(whole.findings, snr_db)
    if verdict != "match":
        whole.attribution.unexplained = 1 - sum(site.share for site in whole.sites)

    per_output = zip(zip(*reference, strict=True), zip(*results, strict=True), strict=True)
    result = Comparison(
        format=FORMAT,
        model=run.subject.name,
        target=run.target,
        quantize=run.scheme,
        verdict=verdict,
        snr_db=snr_db,
        faithful=run.trace.faithful,
        simulated=run.trace.simulated,
        samples=len(samples),
        metric=metric_of(run, reference, results),
        findings=whole.findings,
        stages=list(_stages(reference, outputs, whole.findings)),
        attribution=whole.attribution,
        outputs=[measure_with(list(zip(a, b, strict=True)), comparator) for a, b in per_output],
        sites=whole.sites,
        unmatched=whole.unmatched,
        notes=[*notes, *whole.notes, *_remarks(error, snr_db, reference, results)],
        cached=run.cached,
        versions=run.versions,
        probe_snr_db=run.trace.probe_snr_db,
    )
    result._tensors = whole.tensors
    result._outline = Outline(nodes_of(graph, whole.placements), whole.placements)
    return result


def metric_of(run: FinishedRun, reference: list[Outputs], results: list[Outputs]) -> float | None:
    if run.subject.metric is None:
        return None
    score = _scoring(run.subject.metric, "metric")
    nesting = run.check.programs.exported.call_spec.out_spec if run.check else run.nesting
    assert nesting is not None
    fixed = [op.args[0] for op in run.program.graph.with_role(Role.OUTPUT)]

    def nested(outputs: Outputs) -> Any:
        leaves = zip(fixed, outputs, strict=True)
        return pytree.tree_unflatten([t if isinstance(f, Ref) else f for f, t in leaves], nesting)

    scores = [score(nested(a), nested(b)) for a, b in zip(reference, results, strict=True)]
    return sum(scores) / len(scores)


def _remarks(
    error: OutputError, snr_db: float, reference: list[Outputs], results: list[Outputs]
) -> Iterator[str]:
    pairs = zip(itertools.chain(*reference), itertools.chain(*results), strict=True)
    if not error.is_comparable:
        yield "An output has another shape than the float model's, so it has no SNR or shares."
    elif (pooled := measure(pairs).snr_db) > snr_db:
        yield (
            "The SNR is that of the worst output, without any huge values such as a mask's. "
            f"Over all values it is {pooled:.1f} dB."
        )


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
        whole.placements |= part.placements
        whole.unmatched += part.unmatched
        whole.notes += part.notes
    whole.findings = by_urgency(whole.findings)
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
        snr_db = output_snr(before, after)
        yield Stage(name, snr_db, _verdict([f for f in findings if f.stage == name], snr_db))
        before = after
