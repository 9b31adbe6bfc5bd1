"""Checks what a quantizer does to the model, apart from rounding it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.diagnosis import Diagnosis, diagnose
from numgap.ir.graph import Op, ReferenceGraph, Role, Values, rounded
from numgap.ir.trace import Call, Trace
from numgap.numerics.closeness import output_snr
from numgap.numerics.metrics import identical
from numgap.passes.program import Reference
from numgap.results.comparison import Site

_MARGIN_DB, _SMALLEST_SHARE = 6.0, 0.02
_REFITTED = (
    "The quantizer changes this layer's weights or bias before it rounds them, as equalization and "
    "bias correction do. That moves the output no more than rounding does."
)


def diagnose_quantizer(
    floating: Reference, quantized: Reference, samples: Sequence[Sequence[Any]], error: OutputError
) -> Diagnosis:
    """Without its roundings, the quantized graph should compute what the float one does."""
    names: dict[str, str] = {}
    for origin, results in quantized.graph.results.items():
        norm = quantized.folded.get(results[0].name)
        twins = floating.graph.results.get(norm.name if norm else origin, [])
        if len(twins) == len(results) and quantized.graph.ops[results[0].name].role is Role.CALL:
            names |= {twin.name: result.name for twin, result in zip(twins, results, strict=True)}
    calls = [
        Call(quantized.graph.outputs(values), {twin: values[name] for twin, name in names.items()})
        for values in quantized.graph.run(samples)
    ]
    found = diagnose(floating, samples, Trace(calls), error, "quantized")
    wrong = [site for site in found.sites if site.fault]
    refitted = [s for s in wrong if _has_other_constants(s, floating.graph, quantized.graph, names)]
    if refitted and not _is_within_rounding(floating.graph, quantized.graph, samples):
        refitted = []
    _pool_if_cancelling(refitted)
    diagnosis = Diagnosis()
    for site in wrong:
        name = f"{site.name}:quantizer"
        diagnosis.tensors |= {(name, c): found.tensors[site.name, c] for c in range(len(samples))}
        finding = next(finding for finding in found.findings if finding.site == site.name)
        site.name = finding.site = name
        diagnosis.sites.append(site)
        if any(site is own for own in refitted):
            site.kind, site.fault = "weight", False
            finding = dataclasses.replace(
                finding,
                cause="weight_rounding",
                fault=False,
                share=site.share,
                explanation=_REFITTED,
                evidence={},
            )
        diagnosis.findings += [finding] if site.fault or site.share >= _SMALLEST_SHARE else []
    return diagnosis


def _has_other_constants(
    site: Site, floating: ReferenceGraph, quantized: ReferenceGraph, names: Mapping[str, str]
) -> bool:
    def constants(graph: ReferenceGraph, op: Op) -> list[Tensor]:
        if op.role is Role.CONSTANT:
            return [op.value] if isinstance(op.value, Tensor) else []
        sources = (graph.ops[name] for name in op.inputs)
        return [each for own in sources if own.is_constant for each in constants(graph, own)]

    for name in (operator.name for operator in site.operators if operator.name in names):
        before = constants(floating, floating.ops[name])
        after = constants(quantized, quantized.ops[names[name]])
        if len(before) != len(after) or not all(map(identical, before, after)):
            return True
    return False


def _is_within_rounding(
    floating: ReferenceGraph, quantized: ReferenceGraph, samples: Sequence[Sequence[Any]]
) -> bool:
    """Whether the quantizer's changes cost the output about as little as plain rounding would."""
    random = torch.Generator().manual_seed(0)

    def plainly_rounded(call: int, op: Op, value: Any, values: Values) -> Any:
        if op.qdq is None or not op.is_weight_qdq:
            return rounded(call, op, value, values)
        # The weights may lie on quantized values already, so rounding them would show nothing.
        noise = torch.rand(value.shape, generator=random) - 0.5
        return value + (noise * op.qdq.qparams(value).scale).to(value.dtype)

    right, changed, noisy = (
        graph.outputs_for(samples, adjust)
        for graph, adjust in ((floating, None), (quantized, None), (quantized, plainly_rounded))
    )
    return output_snr(right, changed) >= output_snr(changed, noisy) - _MARGIN_DB


def _pool_if_cancelling(sites: Sequence[Site]) -> None:
    """Equalization scales one layer up and the next down, so only their joint share counts."""
    total = sum(site.share for site in sites)
    if sum(abs(site.share) for site in sites) > 2 * abs(total) + 0.1:
        for site in sites:
            site.share = total if site is sites[-1] else 0.0
