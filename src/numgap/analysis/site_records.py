"""Writes up a source of error as a site, and its explanation as a finding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from numgap.analysis.detect.low_precision import range_use
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source, quantized_reader
from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.numerics.metrics import ErrorMetrics, measure
from numgap.op_traits import REARRANGING, base_name
from numgap.results.comparison import Finding, Site, SiteTensors, StageName
from numgap.results.source.provenance import Operator, SourceLine

Comparator = Callable[[Tensor, Tensor], float]


def measure_with(
    pairs: Sequence[tuple[Tensor, Tensor]], comparator: Comparator | None
) -> ErrorMetrics:
    return measure(pairs, compared(pairs, comparator))


def compared(pairs: Sequence[tuple[Tensor, Tensor]], comparator: Comparator | None) -> float | None:
    if comparator is None:
        return None
    return sum(comparator(a, b) if a.shape == b.shape else math.nan for a, b in pairs) / len(pairs)


def by_urgency(
    findings: Sequence[Finding], *, keeps_faults_in_order: bool = False
) -> list[Finding]:
    """Sorts the sites that make infinities or NaN first, then faults, then the rest by share.

    Overflows that give infinities keep their order, which must be that of execution: the first one
    changes all that follows it.
    """
    is_explained = any(finding.is_urgent and finding.share > 0.5 for finding in findings)

    def rank(finding: Finding) -> tuple[bool, bool, bool, float]:
        # Such as the logarithm of a zero that a fault has made, or an overflow without effect.
        is_minor = is_explained and not finding.fault and abs(finding.share) < 0.01
        leads = "nonfinite" in finding.evidence and not is_minor
        keeps_place = keeps_faults_in_order if finding.fault else leads
        share = 0.0 if keeps_place else abs(finding.share)
        return not leads, not finding.fault, not finding.is_urgent, -share

    return sorted(findings, key=rank)


def point_to_zeros(findings: Sequence[Finding]) -> None:
    """Adds the line that made the zero to a finding on a division by zero."""
    owner = next(
        (f for f in findings if f.cause == "underflow" and f.share > 0.5 and not f.is_urgent), None
    )
    for finding in findings:
        line = owner.lines[0] if owner and owner.lines else None
        if line and line not in finding.lines and finding.evidence.get("zeroed_inputs"):
            finding.explanation += f" The zeros arise at {line.file}:{line.line}."
            finding.lines = [*finding.lines, line]


def point_to_reader(graph: ReferenceGraph, source: Source, finding: Finding) -> None:
    """Adds the line of the quantized layer for whose sake a float result is rounded."""
    reader = quantized_reader(graph, source)
    if reader and (line := reader.operator.source) and line not in finding.lines:
        name = traits.short_name(reader)
        finding.explanation += (
            f" It is rounded for the {name} at {Path(line.file).name}:{line.line}."
        )
        finding.lines = [*finding.lines, line]


def lines_of(operators: Iterable[Operator]) -> list[SourceLine]:
    return list(dict.fromkeys(operator.source for operator in operators if operator.source))


def tensors_of(measurement: Measurement, source: Source, op: Op) -> list[SiteTensors]:
    calls = range(len(measurement.samples))
    reference, actual = measurement.reference, measurement.actual
    if source.qdqs:
        expected = [actual[call][op.inputs[0]] for call in calls]
    else:
        expected = [measurement.expected[call][op.name] for call in calls]
    return [SiteTensors(reference[c][op.name], expected[c], actual[c][op.name]) for c in calls]


def site_of(
    measurement: Measurement,
    source: Source,
    end: Op,
    tensors: list[SiteTensors],
    stage: StageName,
    folded: Mapping[str, Operator],
    comparator: Comparator | None,
) -> Site:
    kernel = use = None
    if source.qdqs:
        members: list[Op] = [source.owner]
        qparams = measurement.qparams(end, tensors[0].expected)
        floor, stage = qparams.scale.mean().item(), "quantized"
    else:
        check = source.checks[0]
        members = check.subgraph.calls
        # The backward pass reads forward results that were not observed, such as a norm's mean.
        members = [op for op in members if op.is_backward] if end.is_backward else members
        members += [source.owner] if source.owner not in members else []
        floor = max(judgement.floor for judgement in check.judgements)
        kernel, use = measurement.kernel(end.name), range_use(measurement, check.subgraph)
    operators, shown = [], []
    for op in members:
        own = [op.operator, *([folded[op.name]] if op.name in folded else [])]
        operators += own
        shown += [] if op.role is Role.CALL and traits.is_bookkeeping(op) else own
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
        range=use,
        quantized_nodes=_quantized_nodes(measurement, end),
        direction="backward" if end.is_backward else "forward",
    )


def _quantized_nodes(measurement: Measurement, end: Op) -> list[str]:
    part, kernel = measurement.trace.counterparts.get(end.name), measurement.kernel(end.name)
    if part is None or not (end.qdq or (kernel and (kernel.inner_error or kernel.weight_error))):
        return []
    return list(
        dict.fromkeys(step.node for step in part.computing if step.node and step.is_quantized)
    )


def finding_of(site: Site, blamed: Op, explanation: Explanation) -> Finding:
    ops = site.ops
    if site.direction == "backward" and blamed.operator.op in ops:
        others = (op for op in ops if base_name(op) not in REARRANGING)
        ops = list(dict.fromkeys([blamed.operator.op, *others]))
    return Finding(
        site=site.name,
        module=blamed.operator.module,
        lines=list(dict.fromkeys([*lines_of([blamed.operator]), *explanation.lines, *site.lines])),
        ops=ops,
        stage=site.stage,
        cause=explanation.cause,
        fault=site.fault,
        share=site.share,
        explanation=explanation.text,
        evidence=explanation.evidence,
        direction=site.direction,
    )
