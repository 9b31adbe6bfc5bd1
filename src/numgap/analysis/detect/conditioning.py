"""Estimates how much the order of an operator's arithmetic, a kernel's own choice, can cost."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.ir import traits
from numgap.ir.graph import Op, Values
from numgap.numerics.metrics import rms

# Where the result vanishes, fast kernels take a difference of the input's size, or multiply an
# approximation by the input, or both: the side of that tail, and the power of the input.
_TAILS = {
    "gelu": (-1, 1),
    "log_sigmoid": (1, 1),
    "mish": (-1, 2),
    "silu": (-1, 1),
    "softplus": (-1, 1),
}
_LARGEST_EXPONENT = 88


def summed_terms(op: Op, inputs: list[Tensor], result: Any) -> float:
    """Returns an upper bound on the terms that the operator adds up for one element."""
    name = traits.short_name(op)
    if traits.is_pointwise(op):
        return 1
    if name.startswith("conv") and len(inputs) > 1:
        weight = inputs[1]
        return weight.numel() / weight.shape[1 if "transpose" in name else 0]
    if (rows := normalised_rows(op, inputs[0])) is not None:
        return rows.shape[-1]
    first = pytree.tree_leaves(result)[0]
    ratio = inputs[0].numel() / max(first.numel(), 1) if isinstance(first, Tensor) else 1
    return max(ratio, *(size for tensor in inputs for size in tensor.shape), 1)


def cancellation(op: Op, values: Values) -> float:
    """How many times rounding is magnified by a variance taken in one pass, as E[x²] - E[x]²."""
    rows = normalised_rows(op, values[op.inputs[0]])
    if rows is None or rows.numel() == 0:
        return 1
    given = op.named_arguments()
    variance = rows.var(-1, correction=0) + given.get("eps", 1e-5)
    return (1 + rows.mean(-1).square() / variance).nan_to_num(1, 1).max().item()


def approximation_units(
    op: Op, values: Values, unit: float, sum_units: Callable[[float], float]
) -> Tensor | float:
    """The absolute error of a fast kernel, in rounding units. `sum_units` is that of a sum."""
    name, first = traits.short_name(op), values[op.inputs[0]]
    if name.endswith("_backward"):
        # The slope's error is absolute too, and the gradient multiplies it.
        at = values[op.inputs[1]] if len(op.inputs) > 1 else first
        power = at.abs().nan_to_num(0).clamp(1, _LARGEST_EXPONENT) ** 2
        return first.abs().nan_to_num(0, 0, 0) * power if at.shape == first.shape else 0.0
    if name in _TAILS:
        side, power = _TAILS[name]
        return (first * side).nan_to_num(0).clamp(1, _LARGEST_EXPONENT) ** power
    if name in ("expm1", "log1p"):
        # These exist to be exact near zero, so a kernel must keep about half of the digits there.
        return min(rms(first.nan_to_num(0, 0, 0)) / (2 * math.sqrt(unit)), 1.0)
    if name == "glu":
        gated = first.chunk(2, op.named_arguments().get("dim", -1))[0]
        return gated.abs().nan_to_num(0, 0, 0)
    if name == "log_softmax" and first.dim():
        return sum_units(first.shape[op.named_arguments()["dim"]])
    return 1.0


def normalised_rows(op: Op, tensor: Tensor) -> Tensor | None:
    """The input with one row for each mean and variance, if the operator is a norm."""
    name = traits.short_name(op).removeprefix("native_")
    if name == "layer_norm":
        return tensor.flatten(-len(op.args[1]))
    if name == "group_norm":
        given = op.named_arguments()
        groups = given.get("num_groups") or given["group"]
        return tensor.reshape(len(tensor), groups, math.prod(tensor.shape[1:]) // groups)
    return tensor.flatten(2) if name == "instance_norm" else None
