"""What a narrow float format, such as float16, does to a span's values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.analysis import op_kinds
from numgap.analysis.measurement import Measurement
from numgap.analysis.spans import Span, evaluate, plain_step
from numgap.graph.reference import Op, Values
from numgap.numerics.closeness import bands
from numgap.numerics.metrics import all_finite
from numgap.results.comparison import RangeUse

NARROW = (torch.float16, torch.bfloat16)


class Excess(NamedTuple):
    """A value that the format cannot hold."""

    op: Op
    largest: float
    is_square: bool
    """It is the square of an input, which the operator takes on its way."""


def format_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def with_rounded(
    measurement: Measurement, span: Span, call: int, dtype: torch.dtype, *, only_weights: bool
) -> Tensor:
    """The span's result when its weights, or all its inputs, are rounded first."""
    actual, ops = measurement.actual[call], measurement.graph.ops
    inputs = {
        name: _on_floats(lambda tensor: tensor.to(dtype).to(tensor.dtype), actual[name])
        for name in span.inputs
        if ops[name].is_constant or not only_weights
    }
    return evaluate(measurement, span, call, inputs=inputs)[span.end.name]


def first_excess(
    measurement: Measurement, span: Span, call: int, dtype: torch.dtype
) -> Excess | None:
    limit, values = torch.finfo(dtype).max, evaluate(measurement, span, call)
    for op in span.ops:
        # A weight or an input that does not fit shows at the operator that reads it.
        own = [values[op.name], *(values[name] for name in op.inputs if name in span.inputs)]
        if (largest := max(map(_largest, own))) > limit:
            return Excess(op, largest, False)
        if op_kinds.squares_input(op) and (largest := _largest(values[op.inputs[0]]) ** 2) > limit:
            return Excess(op, largest, True)
    return None


def beyond_range(measurement: Measurement, span: Span, call: int, dtype: torch.dtype) -> Tensor:
    """The elements of the result that depend on a value which the format cannot hold."""
    limit = torch.finfo(dtype).max
    expected = evaluate(measurement, span, call)[span.end.name]

    def result_with(stand_in: float) -> Tensor:
        def replace(value: Any, limit: float = limit) -> Any:
            return _on_floats(
                lambda t: t.where((t.abs() <= limit) | ~t.isfinite(), t.sign() * stand_in), value
            )

        def step(op: Op, values: Values) -> Any:
            if op_kinds.squares_input(op):
                values = values | {op.inputs[0]: replace(values[op.inputs[0]], math.sqrt(limit))}
            return replace(plain_step(measurement, op, values))

        inputs = {name: replace(measurement.actual[call][name]) for name in span.inputs}
        return replace(evaluate(measurement, span, call, step, inputs)[span.end.name])

    affected = torch.zeros_like(expected, dtype=torch.bool)
    # Some hardware saturates. NaN shows the reach of a value even where its effect cancels.
    for stand_in in (math.inf, limit, math.nan):
        try:
            affected |= result_with(stand_in) != expected
        except (RuntimeError, IndexError):
            continue
    return affected


def range_use(measurement: Measurement, span: Span) -> RangeUse | None:
    """How the results of a site that works in a narrow format lie in that format's range."""
    result = measurement.expected[0][span.end.name]
    dtype = measurement.format_of(span.ops) or result.dtype
    if dtype not in NARROW or not result.is_floating_point():
        return None
    info = torch.finfo(dtype)
    largest, nonzero, subnormal, flushed = 0.0, 0, 0, 0
    for expected, actual in zip(measurement.expected, measurement.actual, strict=True):
        inner = [actual[op.name] for op in span.ops[:-1] if op_kinds.computes(op)]
        result = expected[span.end.name]
        largest = max(largest, *(_largest(_on_floats(_unmasked, v)) for v in (*inner, result)))
        size = result.abs()
        small = size[size < info.tiny]
        small = small[small > 0]
        nonzero += int(size.count_nonzero())
        subnormal += small.numel()
        flushed += int((small.to(dtype) == 0).sum())
    return RangeUse(
        format=format_name(dtype),
        max_abs=largest,
        headroom=info.max / largest if largest else math.inf,
        underflow=flushed / max(nonzero, 1),
        subnormal=(subnormal - flushed) / max(nonzero, 1),
    )


def _unmasked(tensor: Tensor) -> Tensor:
    """Without an attention mask's huge negative values, which are meant to be out of reach."""
    if tensor.numel() == 0 or not tensor.min() <= -1e4:
        return tensor
    return tensor[bands(tensor)[0] & (tensor > -1e30) | (tensor > 0)]


def _largest(value: Any) -> float:
    """The largest finite magnitude in a value's float tensors."""
    leaves = (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor))
    tensors = (leaf for leaf in leaves if leaf.is_floating_point() and leaf.numel())
    finite = (tensor if all_finite(tensor) else tensor.nan_to_num(0, 0, 0) for tensor in tensors)
    return max((tensor.abs().max().item() for tensor in finite), default=0.0)


def _on_floats(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return pytree.tree_map_only(
        Tensor, lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, value
    )
