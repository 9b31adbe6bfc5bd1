"""Estimates what unobserved weights may cost a subgraph, where the target rounds them itself."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from numgap.analysis.detect.operand_formats import operand_format, with_operands
from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import Subgraph, evaluate
from numgap.ir.graph import Values
from numgap.numerics.metrics import difference, rms

_TIE_STEPS = 1e-3


def compression_error(
    measurement: Measurement, subgraph: Subgraph, call: int, signs: Callable[[Tensor], Tensor]
) -> Tensor:
    """The effect of errors of the size that the target's compressed weights have."""
    kernels = filter(None, (measurement.kernel(op.name) for op in subgraph.ops))
    error = max((kernel.weight_error for kernel in kernels), default=0.0)
    actual, ops = measurement.actual[call], measurement.graph.ops
    constants = {name: actual[name] for name in subgraph.inputs if error and ops[name].is_constant}
    moved = {
        name: weight + signs(weight) * (rms(weight) * error)
        for name, weight in constants.items()
        if isinstance(weight, Tensor) and weight.is_floating_point() and weight.dim() > 1
    }
    return _effect(measurement, subgraph, call, moved)


def operand_error(measurement: Measurement, subgraph: Subgraph, call: int) -> Tensor:
    """The effect of the format to which the target rounds the operands of its products."""
    if (name := measurement.operands_of(subgraph.ops)) is None:
        return torch.zeros((), dtype=torch.float64)
    exact = evaluate(measurement, subgraph, call)[subgraph.end.name]
    rounded = with_operands(measurement, subgraph, call, operand_format(name))
    return difference(exact, rounded).nan_to_num(0, 0, 0)


def tie_error(measurement: Measurement, subgraph: Subgraph, call: int) -> Tensor:
    """The effect of rounding the other way those weights that lie halfway between two integers."""
    moved = {}
    for op in (measurement.graph.ops[name] for name in subgraph.inputs):
        if op.is_weight_qdq:
            before, after = measurement.before_and_after(op, call)
            steps = (before - after).abs() / measurement.qparams(op, before).scale
            if (is_tie := (steps - 0.5).abs() < _TIE_STEPS).any():
                moved[op.name] = torch.where(is_tie, 2 * before - after, after)
    return _effect(measurement, subgraph, call, moved)


def _effect(measurement: Measurement, subgraph: Subgraph, call: int, moved: Values) -> Tensor:
    if not moved:
        return torch.zeros((), dtype=torch.float64)
    results = (evaluate(measurement, subgraph, call, inputs=inputs) for inputs in (None, moved))
    return difference(*(values[subgraph.end.name] for values in results)).nan_to_num(0, 0, 0)
