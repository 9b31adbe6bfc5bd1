"""Works out what a low-precision format, such as float16, does to a subgraph's values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.analysis.attention_masks import holds_mask
from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import Subgraph, evaluate, plain_step
from numgap.ir import traits
from numgap.ir.graph import Op, Role, Values
from numgap.numerics.closeness import MASK, bands
from numgap.numerics.float_formats import LOW_PRECISION, format_name, rounded_to
from numgap.numerics.metrics import all_finite, energy, sums_of
from numgap.results.comparison import RangeUse

_SMALLEST_MASK = 1e4


class Excess(NamedTuple):
    """A value that the format cannot hold."""

    op: Op
    largest: float
    is_square: bool
    """The value is the square of an input, which the operator computes inside."""


class InnerLoss(NamedTuple):
    """A subgraph's error in the call where it is largest."""

    call: int
    relative: float
    times: float
    """As a multiple of what rounding its inputs and its operators' results costs."""


def inner_loss(measurement: Measurement, subgraph: Subgraph, dtype: torch.dtype) -> InnerLoss:
    end, calls = subgraph.end.name, range(len(measurement.actual))

    def error(call: int, result: Tensor) -> float:
        expected = measurement.expected[call][end]
        return sums_of(expected, result).error if expected.shape == result.shape else 0.0

    lost, call = max((error(call, measurement.actual[call][end]), call) for call in calls)
    size = energy(measurement.expected[call][end])
    rounding = max(
        size * torch.finfo(dtype).eps ** 2 / 12,
        error(call, with_rounded(measurement, subgraph, call, dtype, only_weights=False)),
        error(call, with_rounded_steps(measurement, subgraph, call, dtype)),
    )
    return InnerLoss(call, *(math.sqrt(lost / (each or math.inf)) for each in (size, rounding)))


def with_rounded(
    measurement: Measurement,
    subgraph: Subgraph,
    call: int,
    dtype: torch.dtype,
    *,
    only_weights: bool,
) -> Tensor:
    """The subgraph's result when its weights, or all its inputs, are rounded first."""
    actual, ops = measurement.actual[call], measurement.graph.ops
    inputs = {
        name: _rounded(actual[name], dtype)
        for name in subgraph.inputs
        if ops[name].is_constant or not only_weights
    }
    return evaluate(measurement, subgraph, call, inputs=inputs)[subgraph.end.name]


def with_rounded_steps(
    measurement: Measurement, subgraph: Subgraph, call: int, dtype: torch.dtype
) -> Tensor:
    """The subgraph's result when its inputs and each operator's result are rounded."""

    def step(op: Op, values: Values) -> Any:
        return _rounded(plain_step(measurement, op, values), dtype)

    inputs = {name: _rounded(measurement.actual[call][name], dtype) for name in subgraph.inputs}
    return evaluate(measurement, subgraph, call, step, inputs)[subgraph.end.name]


def weights_of(measurement: Measurement, subgraph: Subgraph) -> list[Tensor]:
    """The float constants that the subgraph reads, without a mask's values."""
    ops, actual = measurement.graph.ops, measurement.actual[0]
    values = (actual[name] for name in subgraph.inputs if ops[name].is_constant)
    return [_unmasked(v) for v in values if _is_plain_float(v)]


def first_excess(
    measurement: Measurement, subgraph: Subgraph, call: int, dtype: torch.dtype
) -> Excess | None:
    limit, values = torch.finfo(dtype).max, evaluate(measurement, subgraph, call)
    # An input may have been made in float32, and overflow only when it is cast.
    for op in (*map(measurement.graph.ops.__getitem__, subgraph.inputs), *subgraph.ops):
        if (largest := largest_in(values[op.name])) > limit:
            return Excess(op, largest, False)
        if op not in subgraph.ops:
            continue
        if traits.squares_input(op) and (largest := largest_in(values[op.inputs[0]]) ** 2) > limit:
            return Excess(op, largest, True)
    return None


def beyond_range(
    measurement: Measurement, subgraph: Subgraph, call: int, dtype: torch.dtype
) -> Tensor:
    """The elements of the result that depend on a value which the format cannot hold."""
    limit = torch.finfo(dtype).max
    expected = evaluate(measurement, subgraph, call)[subgraph.end.name]

    def result_with(stand_in: float) -> Tensor:
        def replace(value: Any, limit: float = limit) -> Any:
            return _on_floats(
                lambda t: t.where((t.abs() <= limit) | ~t.isfinite(), t.sign() * stand_in), value
            )

        def step(op: Op, values: Values) -> Any:
            if traits.squares_input(op):
                values = values | {op.inputs[0]: replace(values[op.inputs[0]], math.sqrt(limit))}
            return replace(plain_step(measurement, op, values))

        inputs = {name: replace(measurement.actual[call][name]) for name in subgraph.inputs}
        return replace(evaluate(measurement, subgraph, call, step, inputs)[subgraph.end.name])

    affected = torch.zeros_like(expected, dtype=torch.bool)
    # Some hardware saturates. NaN shows the reach of a value even where its effect cancels.
    for stand_in in (math.inf, limit, math.nan):
        try:
            affected |= result_with(stand_in) != expected
        except (RuntimeError, IndexError):
            continue
    return affected


def own_overflow(measurement: Measurement, subgraph: Subgraph, call: int) -> Op | None:
    """Finds a low-precision result in or before the subgraph that overflows in eager mode too."""
    reference, ops = measurement.reference[call], measurement.graph.ops
    for op in (*map(ops.__getitem__, subgraph.inputs), *subgraph.ops):
        value = reference[op.name]
        is_low_precision = (
            isinstance(value, Tensor) and value.dtype in LOW_PRECISION and op.role is Role.CALL
        )
        if (
            is_low_precision
            and not op.is_constant
            and not all_finite(value)
            and value.isposinf().any()
        ):
            return op
    return None


def range_use(measurement: Measurement, subgraph: Subgraph) -> RangeUse | None:
    """Measures how the results of a low-precision site lie in its format's range."""
    result = measurement.expected[0][subgraph.end.name]
    dtype = measurement.format_of(subgraph.ops)
    if dtype is None or not result.is_floating_point():
        return None
    info = torch.finfo(dtype)
    largest, nonzero, subnormal, flushed = largest_in(weights_of(measurement, subgraph)), 0, 0, 0
    for expected, actual in zip(measurement.expected, measurement.actual, strict=True):
        result = expected[subgraph.end.name]
        values = {op: actual[op.name] for op in subgraph.ops[:-1] if traits.computes(op)}
        for op, value in (values | {subgraph.end: result}).items():
            size = largest_in(value)
            # Small masks fit any format, and are told from the other values by their size alone.
            if size >= _SMALLEST_MASK and (size < -MASK or holds_mask(measurement, op)):
                size = largest_in(_on_floats(_unmasked, value))
            largest = max(largest, size)
        magnitude, seen = result.abs(), actual[subgraph.end.name]
        is_small = (magnitude < info.tiny) & (magnitude > 0)
        nonzero += int(magnitude.count_nonzero())
        subnormal += int(is_small.count_nonzero())
        flushed += (
            int((is_small & (seen == 0)).count_nonzero()) if seen.shape == result.shape else 0
        )
    return RangeUse(
        format=format_name(dtype),
        max_abs=largest,
        headroom=info.max / largest if largest else math.inf,
        underflow=flushed / max(nonzero, 1),
        subnormal=(subnormal - flushed) / max(nonzero, 1),
    )


def _unmasked(tensor: Tensor) -> Tensor:
    """Drops an attention mask's huge negative values, which overflow on purpose."""
    if tensor.numel() == 0 or not tensor.min() <= -_SMALLEST_MASK:
        return tensor
    return tensor[bands(tensor)[0] & (tensor > -1e30) | (tensor > 0)]


def largest_in(value: Any) -> float:
    """The largest finite magnitude in a value's float tensors."""
    tensors = (leaf for leaf in pytree.tree_leaves(value) if _is_plain_float(leaf) and leaf.numel())
    finite = (tensor if all_finite(tensor) else tensor.nan_to_num(0, 0, 0) for tensor in tensors)
    return max((abs(end.item()) for tensor in finite for end in tensor.aminmax()), default=0.0)


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    return _on_floats(lambda tensor: rounded_to(tensor, dtype), value)


def _on_floats(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return pytree.tree_map_only(_is_plain_float, function, value)


def _is_plain_float(value: Any) -> bool:
    """A packed weight, such as torchao's, supports few operators, and so does float8."""
    is_plain = type(value) is Tensor and value.layout is torch.strided
    return is_plain and value.is_floating_point() and value.itemsize > 1
