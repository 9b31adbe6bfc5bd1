"""From a trace to sites and findings."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.analysis import op_kinds
from numgap.analysis.checks import check_all
from numgap.analysis.explanation import Explanation
from numgap.analysis.fault_causes import explain_fault
from numgap.analysis.measurement import Measurement
from numgap.analysis.replay import Replay
from numgap.analysis.rounding_causes import (
    explain_kernel_rounding,
    explain_overflow,
    explain_rounding,
    worst_rounding,
)
from numgap.analysis.shares import OutputError, divide
from numgap.analysis.sources import Source, find_sources
from numgap.analysis.verification import verify
from numgap.graph.program import Program
from numgap.graph.reference import Op, Role
from numgap.numerics.closeness import MATCH_DB
from numgap.numerics.metrics import ErrorMetrics, measure
from numgap.results.comparison import Attribution, Finding, Site, SiteTensors, StageName
from numgap.results.provenance import Operator, SourceLine
from numgap.results.trace import Trace

Comparator = Callable[[Tensor, Tensor], float]

_SMALLEST_SHARE, _MOST_LOSSES = 0.02, 10
_FLOAT32_NOISE_DB = 100.0


@dataclass
class Diagnosis:
    sites: list[Site] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    tensors: dict[tuple[str, int], SiteTensors] = field(default_factory=dict)
    attribution: Attribution = field(default_factory=lambda: Attribution("none"))
    unmatched: list[str] = field(default_factory=list)


@torch.no_grad()
def diagnose(
    program: Program,
    samples: Sequence[Sequence[Any]],
    trace: Trace,
    error: OutputError,
    stage: StageName,
    comparator: Comparator | None = None,
) -> Diagnosis:
    """`stage` made the trace. Shares are of `error`, to which other stages may add."""
    measurement = Measurement(program.graph, samples, trace)
    sources = find_sources(measurement, check_all(measurement))
    diagnosis = Diagnosis(unmatched=[*trace.unmatched, *measurement.unmatched])
    explanations: dict[Source, Explanation] = {}
    sites: dict[Source, Site] = {}
    for source in sources:
        end = worst_rounding(measurement, source) if source.roundings else source.checks[0].span.end
        tensors = _tensors(measurement, source, end)
        sites[source] = _site(measurement, source, end, tensors, stage, program.folded, comparator)
        diagnosis.tensors |= {(source.name, call): t for call, t in enumerate(tensors)}
        if explanation := _explain_failure(measurement, source, program.frozen):
            sites[source].stage = explanation.stage or sites[source].stage
            explanations[source] = explanation
            sites[source].fault = source.is_fault and explanation.cause != "overflow"
    diagnosis.sites = list(sites.values())

    is_match = error.snr_db >= MATCH_DB
    if is_match and not explanations:
        return diagnosis
    replay = Replay(measurement, sources)
    coarse = [i for i, s in enumerate(sources) if not sites[s].local.snr_db > _FLOAT32_NOISE_DB]
    shares, diagnosis.attribution = divide(replay, error, len(sources), coarse or replay.active)
    for source, share in zip(sources, shares, strict=True):
        sites[source].share = share

    ranked = sorted(
        explanations,
        key=lambda s: ("nonfinite" not in explanations[s].evidence, -abs(sites[s].share)),
    )
    losses = sorted((s for s in sources if s not in explanations), key=lambda s: -sites[s].share)
    for rank, source in enumerate([] if is_match else losses[:_MOST_LOSSES]):
        # A loss spread thinly over many sites still has a largest part.
        is_first = rank == 0 and not explanations and sum(shares) > 0.5
        if is_first or sites[source].share >= _SMALLEST_SHARE:
            explanations[source] = (
                explain_rounding(measurement, source)
                if source.roundings
                else explain_kernel_rounding(source)
            )
            ranked.append(source)
    findings = {
        s: _finding(sites[s], explanations[s].culprit or s.owner, explanations[s]) for s in ranked
    }
    verify(replay, measurement, sources, findings)
    diagnosis.findings = list(findings.values())
    return diagnosis


def measure_with(
    pairs: Sequence[tuple[Tensor, Tensor]], comparator: Comparator | None
) -> ErrorMetrics:
    if comparator is None:
        return measure(pairs)
    values = [comparator(a, b) if a.shape == b.shape else math.nan for a, b in pairs]
    return measure(pairs, sum(values) / len(values))


def lines_of(operators: Iterable[Operator]) -> list[SourceLine]:
    return list(dict.fromkeys(operator.source for operator in operators if operator.source))


def _explain_failure(
    measurement: Measurement, source: Source, frozen: set[str]
) -> Explanation | None:
    overflow = explain_overflow(measurement, source)
    if not source.is_fault:
        return overflow
    check = source.checks[0]
    if any(op.name in frozen for op in check.span.ops):
        text = (
            "Quantization stores a buffer that the model changes as a constant. "
            "Keep the operators that read it out of the quantizer."
        )
        return Explanation(
            "state", text, {"first_sample": check.faulty_calls[0]}, stage="quantized"
        )
    result = measurement.actual[0][check.span.end.name]
    # PyTorch widens a narrow format inside its operators, which a kernel need not do.
    if overflow and result.dtype == torch.float16:
        return overflow
    fault = explain_fault(measurement, check)
    if overflow is None:
        return fault
    text, evidence = f"{fault.text} {overflow.text}", fault.evidence | overflow.evidence
    return Explanation(fault.cause, text, evidence, fault.culprit)


def _tensors(measurement: Measurement, source: Source, op: Op) -> list[SiteTensors]:
    calls = range(len(measurement.samples))
    reference, actual = measurement.reference, measurement.actual
    if source.roundings:
        expected = [actual[call][op.inputs[0]] for call in calls]
    else:
        expected = [measurement.expected[call][op.name] for call in calls]
    return [SiteTensors(reference[c][op.name], expected[c], actual[c][op.name]) for c in calls]


def _site(
    measurement: Measurement,
    source: Source,
    end: Op,
    tensors: list[SiteTensors],
    stage: StageName,
    folded: Mapping[str, Operator],
    comparator: Comparator | None,
) -> Site:
    kernel = None
    if source.roundings:
        members: list[Op] = [source.owner]
        grid = measurement.grid(end, tensors[0].expected)
        floor, stage = grid.step.mean().item(), "quantized"
    else:
        check = source.checks[0]
        members = check.span.calls
        members += [source.owner] if source.owner not in members else []
        floor = max(judgement.floor for judgement in check.judgements)
        kernel = measurement.kernel(end.name)
    operators, shown = [], []
    for op in members:
        own = [op.operator, *([folded[op.name]] if op.name in folded else [])]
        operators += own
        shown += [] if op.role is Role.CALL and op_kinds.is_bookkeeping(op) else own
    if source.kind == "weight":
        local = accumulated = measure_with([tensors[0][1:]], comparator)
    else:
        local = measure_with([(t.expected, t.target) for t in tensors], comparator)
        accumulated = measure_with([(t.reference, t.target) for t in tensors], comparator)
    return Site(
        name=source.name,
        kind=source.kind,
        stage=stage,
        module=source.owner.operator.module,
        ops=[operator.op for operator in shown or operators],
        lines=lines_of(shown or operators),
        operators=operators,
        kernel=kernel.name if kernel else None,
        local=local,
        accumulated=accumulated,
        noise_floor=floor,
        fault=source.is_fault,
    )


def _finding(site: Site, blamed: Op, explanation: Explanation) -> Finding:
    return Finding(
        site=site.name,
        module=blamed.operator.module,
        lines=list(dict.fromkeys([*lines_of([blamed.operator]), *site.lines])),
        ops=site.ops,
        stage=site.stage,
        cause=explanation.cause,
        fault=site.fault,
        share=site.share,
        explanation=explanation.text,
        evidence=explanation.evidence,
    )
