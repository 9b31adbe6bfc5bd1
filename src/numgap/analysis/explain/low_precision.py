"""Explains the loss of a kernel that works in low precision or on compressed weights."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from numgap.analysis.attribute.replay import ElementMask
from numgap.analysis.detect.low_precision import (
    first_excess,
    inner_loss,
    largest_in,
    own_overflow,
    weights_of,
    with_rounded,
)
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.long_sums import explain_long_sum
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source
from numgap.analysis.subgraphs import Subgraph
from numgap.ir import traits
from numgap.ir.graph import Role
from numgap.numerics.float_formats import format_name
from numgap.numerics.metrics import all_finite, difference, energy
from numgap.results.comparison import Site

OwnedBy = Callable[[ElementMask], float]
"""Takes a choice among the site's elements, and returns their share of the output error."""

_FEWEST_SMALL, _ONLY_MASKS = 1e-3, 1e30
_FAR_BEYOND_ROUNDING = 16


def explain_range(measurement: Measurement, source: Source) -> Explanation | None:
    """Explains a result that is far off because a value did not fit its format."""
    for check in source.checks:
        dtype = measurement.format_of(check.subgraph.ops)
        for call, judgement in enumerate(check.judgements):
            if dtype is None or not judgement.is_beyond_range:
                continue
            if excess := first_excess(measurement, check.subgraph, call, dtype):
                limit = torch.finfo(dtype).max
                is_call = excess.op.role is Role.CALL
                name = traits.short_name(excess.op)
                actor = f"The {name}" if is_call else "An input, weight or buffer of it"
                verb = "squares its input, which gives" if excess.is_square else "reaches"
                text = (
                    f"{actor} {verb} {excess.largest:.3g}, and {format_name(dtype)} ends at "
                    f"{limit:.5g}."
                )
                if excess.largest > _ONLY_MASKS:
                    text += " If that is a mask, look for rows that it covers whole."
                evidence = {"max_abs": excess.largest, "format_max": limit}
                return Explanation("overflow", text, evidence, excess.op if is_call else None)
    return None


def explain_low_precision(
    measurement: Measurement, source: Source, site: Site, owned_by: OwnedBy
) -> Explanation | None:
    subgraph, use = source.checks[0].subgraph, site.range
    kernels = filter(None, (measurement.kernel(op.name) for op in subgraph.ops))
    if compressed := next((kernel for kernel in kernels if kernel.weights), None):
        text = f"The target compresses the weights to {compressed.weights}."
        evidence = {"weight_error": compressed.weight_error}
        if compressed.inner_error > compressed.weight_error:
            return Explanation("rounding", f"{compressed.caveat} {text}", evidence)
        return Explanation("weight_rounding", text, evidence)
    if operands := measurement.operands_of(subgraph.ops):
        return Explanation("rounding", f"The target computes this product with {operands}.")
    dtype = measurement.format_of(subgraph.ops)
    if dtype is None or use is None:
        return None
    info = torch.finfo(dtype)
    excess = max(check.excess for check in source.checks)
    evidence = {"fraction_of_allowance": excess, "max_abs": use.max_abs}
    if weights := _explain_weights(measurement, subgraph, dtype):
        return dataclasses.replace(weights, evidence=evidence)
    if excess > 1:
        text = (
            f"It loses more in {use.format} than rounding its inputs and result does. Look for a "
            "constant or a step that depends on the dtype."
        )
        return Explanation("unknown", text, evidence)
    loss = inner_loss(measurement, subgraph, dtype)
    if narrow := explain_long_sum(measurement, subgraph, dtype, loss):
        return dataclasses.replace(narrow, evidence=evidence | narrow.evidence)
    small = use.underflow + use.subnormal
    if (
        small >= _FEWEST_SMALL
        and owned_by(lambda right, _: right.abs() < info.tiny) > site.share / 2
    ):
        text = (
            f"{small:.1%} of its results are below {info.tiny:.2g}, where {use.format} loses "
            f"digits, and {use.underflow:.1%} become 0."
        )
        return Explanation("underflow", text, {"flushed_fraction": use.underflow})
    if _FAR_BEYOND_ROUNDING < loss.times < math.inf:
        text = (
            f"It loses {loss.times:.0f} times as much as rounding its inputs and result to "
            f"{use.format} does, as a kernel can that also rounds its inner steps."
        )
        return Explanation("rounding", text, evidence)
    step = info.eps * 2.0 ** torch.tensor(max(use.max_abs, info.tiny)).log2().floor().item()
    actor = "It rounds" if subgraph.calls else f"The {source.kind} is rounded"
    rounds = f"{actor} to {use.format}"
    if subgraph.calls and not any(
        (k := measurement.kernel(op.name)) and k.precision for op in subgraph.ops
    ):
        rounds = (
            f"Eager mode rounds to {use.format} here, and the target at other steps or not at all"
        )
    text = f"{rounds}. Its values reach {use.max_abs:.3g}, where the step is {step:.3g}."
    return Explanation("rounding", text, evidence | {"step": step})


def explain_inner_steps(measurement: Measurement, source: Source) -> Explanation | None:
    """Explains a site that is right in float32, and far off in simulated low precision."""
    subgraph, actual = source.checks[0].subgraph, measurement.actual[0]
    if (dtype := measurement.format_of(subgraph.ops)) is None:
        return None
    info, name = torch.finfo(dtype), format_name(dtype)
    tensors = [
        actual[n] for n in (*subgraph.inputs, subgraph.end.name) if isinstance(actual[n], Tensor)
    ]
    whole = largest_in([tensor.double() for tensor in tensors if not tensor.is_floating_point()])
    text = f"It is right in float32, and loses far more in {name} than rounding does."
    if whole > 2 / info.eps:
        text += (
            f" Its integers reach {whole:.0f}, and {name} holds each only up to {2 / info.eps:.0f}."
        )
    for op in subgraph.calls:
        eps = op.named_arguments().get("eps")
        if isinstance(eps, float) and 0 < eps < info.tiny * info.eps:
            text += f" Its eps of {eps:g} is too small for {name}."
    return Explanation("unknown", text)


def _explain_weights(
    measurement: Measurement, subgraph: Subgraph, dtype: torch.dtype
) -> Explanation | None:
    """Explains an error that comes mostly from rounding the subgraph's constants."""
    expected, seen = (v[0][subgraph.end.name] for v in (measurement.expected, measurement.actual))
    rounded = with_rounded(measurement, subgraph, 0, dtype, only_weights=True)
    if not rounded.shape == expected.shape == seen.shape:
        return None
    if not energy(difference(rounded, seen)) < 0.4 * energy(difference(expected, seen)):
        return None
    weights, info, name = weights_of(measurement, subgraph), torch.finfo(dtype), format_name(dtype)
    if (largest := largest_in(weights)) > info.max:
        text = (
            f"A weight or constant of it reaches {largest:.3g}, and {name} ends at {info.max:.5g}."
        )
        return Explanation("overflow", text)
    if small := [size for size in map(largest_in, weights) if 0 < size < info.tiny]:
        text = (
            f"A weight or constant of it is at most {min(small):.3g}, and {name} loses digits "
            f"below {info.tiny:.2g}."
        )
        return Explanation("underflow", text)
    text = f"Most of its error comes from rounding its weights or constants to {name}."
    return Explanation("weight_rounding", text)


def explain_own_overflow(measurement: Measurement, source: Source) -> Explanation | None:
    """Explains where a half-precision model first overflows in eager mode too."""
    for check in source.checks:
        for call, reference in enumerate(measurement.reference):
            op = own_overflow(measurement, check.subgraph, call)
            given = (
                [reference[name] for name in op.inputs] if op in check.subgraph.ops and op else []
            )
            if op and given and all(all_finite(t) for t in given if isinstance(t, Tensor)):
                text = (
                    f"The {traits.short_name(op)} is infinite in eager mode too, in the model's "
                    f"own {format_name(reference[op.name].dtype)}. A target that fuses it may not "
                    "be, so the operators that read it were not judged."
                )
                count = float(reference[op.name].isposinf().sum())
                return Explanation("overflow", text, {"nonfinite": count}, op)
    return None
