"""Explains the loss of a source that is no fault: quantization, overflow or kernel rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from numgap.analysis.attention_masks import holds_mask
from numgap.analysis.detect.conditioning import cancellation, summed_terms
from numgap.analysis.detect.low_precision import first_excess, largest_in
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.low_precision import OwnedBy
from numgap.analysis.explain.range_fit import RangeFit, fraction_of_range, is_bulk
from numgap.analysis.explain.unequal_channels import explain_channels
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source
from numgap.analysis.subgraphs import Subgraph, evaluate
from numgap.ir import traits
from numgap.ir.graph import Op
from numgap.numerics.closeness import MASK
from numgap.numerics.float_formats import format_name
from numgap.numerics.metrics import all_finite, decibels, difference, energy, sums_of
from numgap.numerics.qparams import QParams
from numgap.results.comparison import Cause, Site

_STEPS_BACK = 3
_PART_ELEMENTS = 2**20
_FLOAT64_DB = 200.0
_CANCELS_FROM, _MANY_TERMS = 256, 2**16


def worst_qdq(measurement: Measurement, source: Source) -> Op:
    """Returns the Q/DQ pair with the lowest SNR among those that share the source's qparams."""

    def snr(op: Op) -> float:
        pairs = _pairs(measurement, op)
        lost = sum(energy(difference(before, after)) for before, after in pairs)
        value = decibels(sum(energy(before) for before, _ in pairs), lost)
        return -math.inf if math.isnan(value) else value

    return min(source.qdqs, key=snr) if source.qdqs[1:] else source.qdqs[0]


def explain_rounding(
    measurement: Measurement,
    source: Source,
    pooled: Mapping[str, RangeFit],
    share: float,
    owned_by: OwnedBy,
) -> Explanation:
    """`pooled` are the fits of a whole data set, if the measurement has only a part of it."""
    op = worst_qdq(measurement, source)
    fits = {o: pooled.get(o.name) or _fit(measurement, o) for o in source.qdqs}
    all_qparams = [(before, qparams) for before, _, qparams in _parts(measurement, op)]
    assert op.qdq is not None
    fit, name = fits[op], op.qdq.name_for(all_qparams[0][1])
    all_steps = sum(q.scale.expand(t.shape).double().sum().item() for t, q in all_qparams)
    evidence = {
        "range_low": min(qparams.low.min().item() for _, qparams in all_qparams),
        "range_high": max(qparams.high.max().item() for _, qparams in all_qparams),
        "step": all_steps / sum(t.numel() for t, _ in all_qparams),
        "max_abs": fit.largest,
    }
    extent = f"{evidence['range_low']:.3g} to {evidence['range_high']:.3g}"
    steps = f"steps of {evidence['step']:.3g}"
    widest = max(qparams.scale.max().item() for _, qparams in all_qparams)
    is_clipped = fit.lost_by_clipping > fit.lost / 2
    # What is cut off may lie in channels that the next layer hardly reads.
    if is_clipped and owned_by(lambda right, seen: (seen - right).abs() <= widest) > share / 2 > 0:
        is_clipped = False
    if is_clipped or not math.isfinite(fit.lost):
        part = fit.clipped / fit.count
        text = (
            f"{part:.2%} of its {source.operand} lies outside the {name} range of {extent} and is "
            f"cut off; the largest magnitude is {evidence['max_abs']:.3g}."
        )
        return Explanation("clipping", text, evidence | {"clipped_fraction": part})
    if source.kind == "weight":
        weight = measurement.graph.ops[op.inputs[0]].attribute or ""
        subject = "The bias is" if weight.endswith("bias") else "The weights are"
        text = f"{subject} rounded to {name}, in {steps} on average."
        return Explanation("weight_rounding", text, evidence)
    # The large values may lie in another tensor that shares the range.
    largest = max(each.largest for each in fits.values())
    is_range_used = largest > max(-evidence["range_low"], evidence["range_high"]) / 4
    bulk = torch.cat([t[is_bulk(fraction_of_range(t, qparams))] for t, qparams in all_qparams])
    floats = [values[op.name] for values in measurement.reference if values[op.name].numel()]
    levels = all_qparams[0][1].levels
    channels = explain_channels(measurement.graph, op, floats, evidence["step"], levels)
    evidence |= channels.evidence if channels else {}
    if is_range_used and bulk.numel() and fit.between <= 0.02 * fit.bulk:
        typical = bulk.abs().median().item()
        text = (
            f"Large values stretch the {name} range of its {source.operand} to {extent}, in "
            f"{steps}, while a typical value is {typical:.3g}."
        )
        text += f" {channels.text}" if channels else ""
        return Explanation("outliers", text, evidence | {"typical_abs": typical})
    if channels:
        text = f"Its {source.operand} is rounded to {name}, in {steps}. {channels.text}"
        return Explanation(channels.cause, text, evidence)
    if fit.flushed > fit.nonzero / 2 and fit.lost_by_flushing > fit.lost / 4:
        part = fit.flushed / fit.count
        text = f"{part:.0%} of its {source.operand} is too small for {name} {steps} and becomes 0."
        return Explanation("underflow", text, evidence | {"flushed_fraction": part})
    text = f"Its {source.operand} is rounded to {name}, in {steps}."
    if not is_range_used:
        text += (
            f" Its range of {extent} is far wider than its values, which reach {largest:.3g}: "
            "check the observer's smallest step (eps) and the calibration."
        )
    return Explanation("rounding", text, evidence)


def explain_overflow(measurement: Measurement, source: Source) -> Explanation | None:
    """Explains infinities or NaN that the source makes and the float model does not have."""
    for check in source.checks:
        name = check.subgraph.end.name
        for call, actual in enumerate(measurement.actual):
            reference = measurement.reference[call]
            count = _new_nonfinite(reference[name], actual[name])
            inputs = [name for name in check.subgraph.inputs if isinstance(actual[name], Tensor)]
            if count and any(_new_nonfinite(reference[n], actual[n]) for n in inputs):
                # Only what PyTorch does not make of those inputs is this site's.
                count = _new_nonfinite(measurement.expected[call][name], actual[name])
                count *= measurement.format_of(check.subgraph.ops) is not None
            if count:
                largest = largest_in([actual[n].double() for n in inputs])
                evidence = {"nonfinite": float(count), "max_input": largest}
                zeros = sum(_new_zeros(reference[name], actual[name]) for name in inputs)
                reason = (
                    f"{zeros} inputs have become zero before it"
                    if zeros
                    else f"the largest input is {largest:.3g}"
                )
                text = f"{count} results are infinite or NaN, unlike the float model's; {reason}."
                if not zeros and any(map(traits.takes_logarithm, check.subgraph.calls)):
                    text += " A value inside may have underflowed to 0 before its logarithm."
                evidence["zeroed_inputs"] = zeros
                if vanished := _vanished(measurement, check.subgraph, call):
                    text = (
                        f"{count} results are infinite or NaN, unlike the float model's. {vanished}"
                    )
                    return Explanation("underflow", text, evidence)
                is_mask = _are_masked(measurement, name)
                return Explanation("overflow", text, evidence, may_be_harmless=is_mask)
    return None


def _vanished(measurement: Measurement, subgraph: Subgraph, call: int) -> str | None:
    """Describes a division by an underflowed value, or a logarithm of one."""
    if (dtype := measurement.format_of(subgraph.ops)) is None:
        return None
    ops, info = measurement.graph.ops, torch.finfo(dtype)
    reference, actual = measurement.reference[call], measurement.actual[call]
    pole = next((op for op in subgraph.calls if traits.has_pole_at_zero(op)), None)
    tensors = (name for name in subgraph.inputs if isinstance(actual[name], Tensor))
    zeroed = [name for name in tensors if _new_zeros(reference[name], actual[name])]
    # The epsilon may be added a few steps before the division, or inside one operator.
    near, suspects = [ops[name] for name in zeroed if pole], list(subgraph.calls)
    for _ in range(_STEPS_BACK):
        suspects, near = suspects + near, [ops[name] for op in near for name in op.inputs]
    for op in suspects:
        given = op.named_arguments()
        default = {p.name: p.default_value for p in op.parameters if p.name == "eps"}
        numbers = (n for n in (default | given).values() if isinstance(n, float))
        if (lost := next((n for n in numbers if 0 < n < info.tiny * info.eps / 2), None)) and (
            (pole and zeroed) or "eps" in default
        ):
            is_log = any(map(traits.takes_logarithm, subgraph.calls))
            has_nan = actual[subgraph.end.name].isnan().any()
            left = "log(0)" if is_log else "0/0" if has_nan else "a zero to divide by"
            return (
                f"The epsilon {lost:g} of {traits.short_name(op)} underflows to 0 in "
                f"{format_name(dtype)}, which leaves {left}."
            )
    if pole is None or first_excess(measurement, subgraph, call, dtype) or not zeroed:
        return None
    count = sum(_new_zeros(reference[name], actual[name]) for name in zeroed)
    return f"{count} inputs have become zero before the {traits.short_name(pole)}."


def explain_kernel_rounding(measurement: Measurement, source: Source, site: Site) -> Explanation:
    excess = max(check.excess for check in source.checks)
    text = "The kernel loses no more than rounding can, but the model is sensitive to it here."
    end = source.checks[0].subgraph.end.name
    if measurement.actual[0][end].dtype is torch.float64 and site.local.snr_db < _FLOAT64_DB:
        text = "The model asks for float64 here, and the target is only as exact as float32."
    text = _costly_order(measurement, source.checks[0].subgraph) or text
    if excess > 1:
        text = "Its result is off, but it may have had other inputs than those that were seen."
    cause: Cause = "unknown" if excess > 1 else "rounding"
    return Explanation(cause, text, {"fraction_of_allowance": excess})


def _costly_order(measurement: Measurement, subgraph: Subgraph) -> str | None:
    """Returns a sentence if a common order of arithmetic loses far more than PyTorch's here."""
    values = evaluate(measurement, subgraph, 0)
    for op in filter(traits.computes, subgraph.calls):
        name, floats = traits.short_name(op), [values[each] for each in op.inputs]
        floats = [t for t in floats if isinstance(t, Tensor) and t.is_floating_point()]
        if floats and (factor := cancellation(op, values)) >= _CANCELS_FROM:
            return (
                f"The mean of the {name}'s input is {math.sqrt(factor):,.0f} times its spread, so "
                "a variance taken as E[x²] - E[x]² cancels. Subtract the offset first."
            )
        is_sum = floats and name in ("mean", "sum")
        if is_sum and (terms := summed_terms(op, floats, values[op.name])) >= _MANY_TERMS:
            return (
                f"The {name} adds {terms:,.0f} terms, and drifts if they are added in turn. Reduce "
                "one axis at a time."
            )
    return None


def _pairs(measurement: Measurement, op: Op) -> list[tuple[Tensor, Tensor]]:
    calls = range(1 if op.is_constant else len(measurement.samples))
    pairs = [measurement.before_and_after(op, call) for call in calls]
    return [pair for pair in pairs if pair[0].numel()]


def _parts(measurement: Measurement, op: Op) -> Iterator[tuple[Tensor, Tensor, QParams]]:
    """Some rows at a time, since a fit makes many temporaries and a weight can be huge."""
    for pair in _pairs(measurement, op):
        qparams = measurement.qparams(op, pair[0])
        before, after = torch.atleast_1d(*pair)
        step = math.ceil(len(before) * _PART_ELEMENTS / before.numel())
        for rows in (slice(start, start + step) for start in range(0, len(before), step)):
            yield before[rows], after[rows], qparams.of_rows(rows, before.dim())


def _fit(measurement: Measurement, op: Op) -> RangeFit:
    fits = (
        RangeFit.of(before, after, qparams, sums_of(before, after))
        for before, after, qparams in _parts(measurement, op)
    )
    return sum(fits, RangeFit())


def _new_nonfinite(reference: Tensor, actual: Tensor) -> int:
    if all_finite(actual) or reference.shape != actual.shape:
        return 0
    return int((reference.isfinite() & ~actual.isfinite()).sum())


def _are_masked(measurement: Measurement, name: str) -> bool:
    """Every new infinity is negative, and stands for a mask's value."""
    for actual, reference in zip(measurement.actual, measurement.reference, strict=True):
        if _new_nonfinite(reference[name], actual[name]):
            new = reference[name].isfinite() & ~actual[name].isfinite()
            if not (actual[name][new].isneginf() & (reference[name][new] <= MASK)).all():
                return False
    return holds_mask(measurement, measurement.graph.ops[name])


def _new_zeros(reference: Tensor, actual: Tensor) -> int:
    return int(((reference != 0) & (actual == 0)).sum()) if reference.shape == actual.shape else 0
