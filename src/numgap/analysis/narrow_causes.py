"""Says why a kernel that works in a narrow format, or on compressed weights, loses what it does."""

from __future__ import annotations

from collections.abc import Callable

import torch

from numgap.analysis import op_kinds
from numgap.analysis.explanation import Explanation
from numgap.analysis.measurement import Measurement
from numgap.analysis.narrow import first_excess, format_name, with_rounded
from numgap.analysis.replay import Choice
from numgap.analysis.sources import Source
from numgap.numerics.metrics import difference, energy
from numgap.results.comparison import RangeUse

PartOfShare = Callable[[Choice], float]
"""From a choice among the site's elements to the part of its share that these own."""

_FEWEST_SMALL = 1e-3


def explain_range(measurement: Measurement, source: Source) -> Explanation | None:
    """Set if the site's result is far off because a value did not fit its format."""
    for check in source.checks:
        dtype = measurement.format_of(check.span.ops)
        for call, judgement in enumerate(check.judgements):
            if dtype is None or not judgement.is_beyond_range:
                continue
            if excess := first_excess(measurement, check.span, call, dtype):
                limit = torch.finfo(dtype).max
                is_call = excess.op in check.span.calls
                subject = f"The {op_kinds.short_name(excess.op)}" if is_call else "It"
                verb = "squares its input, which gives" if excess.is_square else "reaches"
                text = (
                    f"{subject} {verb} {excess.largest:.3g}, and {format_name(dtype)} ends at "
                    f"{limit:.5g}."
                )
                evidence = {"max_abs": excess.largest, "format_max": limit}
                return Explanation("overflow", text, evidence, excess.op if is_call else None)
    return None


def explain_narrow_kernel(
    measurement: Measurement, source: Source, use: RangeUse | None, part_of_share: PartOfShare
) -> Explanation | None:
    span = source.checks[0].span
    kernels = filter(None, (measurement.kernel(op.name) for op in span.ops))
    if compressed := next((kernel for kernel in kernels if kernel.weights), None):
        text = f"The target compresses the weights to {compressed.weights}."
        return Explanation("weight_rounding", text, {"weight_error": compressed.weight_error})
    dtype = measurement.format_of(span.ops)
    if dtype is None or use is None:
        return None
    info = torch.finfo(dtype)
    small = use.underflow + use.subnormal
    if small >= _FEWEST_SMALL and part_of_share(lambda right, _: right.abs() < info.tiny) > 0.5:
        text = (
            f"{small:.1%} of its results are below {info.tiny:.2g}, where {use.format} loses "
            f"digits, and {use.underflow:.1%} become 0."
        )
        return Explanation("underflow", text, {"flushed_fraction": use.underflow})
    excess = max(check.excess for check in source.checks)
    evidence = {"fraction_of_allowance": excess, "max_abs": use.max_abs}
    if excess > 1:
        text = (
            f"It loses more in {use.format} than rounding its inputs and result does. Look for a "
            "constant that depends on the dtype, or a long sum."
        )
        return Explanation("rounding", text, evidence)
    expected, seen = (v[0][span.end.name] for v in (measurement.expected, measurement.actual))
    rounded = with_rounded(measurement, span, 0, dtype, only_weights=True)
    if energy(difference(expected, rounded)) > 0.6 * energy(difference(expected, seen)) > 0:
        text = f"Most of its error comes from rounding its weights or constants to {use.format}."
        return Explanation("weight_rounding", text, evidence)
    step = info.eps * 2.0 ** torch.tensor(max(use.max_abs, info.tiny)).log2().floor().item()
    subject = "It rounds" if span.calls else f"The {source.kind} is rounded"
    text = (
        f"{subject} to {use.format}. Its values reach {use.max_abs:.3g}, where the step is "
        f"{step:.3g}."
    )
    return Explanation("rounding", text, evidence | {"step": step})
