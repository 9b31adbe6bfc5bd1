"""Tells an attention mask's huge negative values from results that have grown that large."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from numgap.analysis.measurement import Measurement
from numgap.frontend.eager.control_flow import plain_arguments
from numgap.ir import traits
from numgap.ir.graph import Op, Role
from numgap.numerics.closeness import MASK


def holds_mask(measurement: Measurement, op: Op) -> bool:
    """Whether the operator's values below `MASK` all come from a constant or an input."""
    ops, calls = measurement.graph.ops, measurement.reference
    pending, visited = [op], {op}
    while pending:
        op = pending.pop()
        if op.role in (Role.INPUT, Role.CONSTANT, Role.STATE_READ):
            continue
        carriers = [ops[n] for n in op.inputs if any(_is_far_below(call[n]) for call in calls)]
        if traits.is_product(op) or not (carriers or _fills(measurement, op)):
            return False
        pending += [carrier for carrier in carriers if carrier not in visited]
        visited.update(carriers)
    return True


def _fills(measurement: Measurement, op: Op) -> bool:
    """Whether the operator writes one huge constant, as `masked_fill(mask, -1e9)` does."""
    calls = measurement.reference
    constants = (calls[0][n] for n in op.inputs if measurement.graph.ops[n].is_constant)
    numbers = [*plain_arguments(op), *(c.item() for c in constants if _is_scalar(c))]
    if not any(isinstance(number, int | float) and abs(number) >= -MASK for number in numbers):
        return False
    results = (call[op.name] for call in calls if isinstance(call[op.name], Tensor))
    return all(result[result <= MASK].unique().numel() <= 1 for result in results)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _is_far_below(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_far_below, value))
    return isinstance(value, Tensor) and value.is_floating_point() and bool((value <= MASK).any())
