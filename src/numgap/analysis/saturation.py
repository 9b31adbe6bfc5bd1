"""Imitates int8 kernels that add products two at a time in 16 bits, as x86 does without VNNI."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from numgap.analysis import op_kinds
from numgap.analysis.measurement import Measurement
from numgap.graph.reference import Op, Values

_LOWEST, _HIGHEST = -(2**15), 2**15 - 1


def can_saturate(measurement: Measurement, op: Op) -> bool:
    given = op.named_arguments()
    is_product = op_kinds.short_name(op) in ("linear", "conv2d") and given.get("groups", 1) == 1
    return is_product and all(_rounding_before(measurement, name) for name in op.inputs[:2])


def saturated(measurement: Measurement, op: Op, call: int, values: Values) -> Tensor:
    """The operator's result, with what the saturation takes from it."""
    first, second = (_rounding_before(measurement, name) for name in op.inputs[:2])
    assert first is not None and second is not None
    actual, data, weight = measurement.actual[call], *(values[name] for name in op.inputs[:2])
    grid, weight_grid = (measurement.grid(r, actual[r.inputs[0]]) for r in (first, second))
    # The instruction takes the data unsigned.
    zero = grid.encode(data.new_zeros(())) - (0 if grid.lowest_code >= 0 else -128)
    codes, weights = (data / grid.step).round(), (weight / weight_grid.step).round()
    result, steps = op.apply(values), grid.step * weight_grid.step.flatten()
    if weight.dim() == 2:
        return result + _lost(codes + zero, weights) * steps
    given = op.named_arguments()
    window = {key: given[key] for key in ("dilation", "padding", "stride") if key in given}
    patches = F.unfold(codes, weight.shape[2:], **window).unflatten(1, (weight.shape[1], -1))
    # Pairs are neighbouring channels.
    odd = (0, weight.shape[1] % 2)
    rows = F.pad(patches.permute(0, 3, 2, 1) + zero, odd).flatten(2)
    lost = _lost(rows, F.pad(weights.flatten(2).transpose(1, 2), odd).flatten(1)) * steps
    return result + lost.transpose(1, 2).reshape(result.shape)


def _lost(rows: Tensor, weights: Tensor) -> Tensor:
    lost = torch.zeros(*rows.shape[:-1], len(weights))
    for start in range(0, weights.shape[1], 2):
        pair = rows[..., start : start + 2] @ weights[:, start : start + 2].T
        lost += pair.clamp(_LOWEST, _HIGHEST) - pair
    return lost


def _rounding_before(measurement: Measurement, name: str) -> Op | None:
    op = measurement.graph.ops[name]
    while op.rounding is None and op.inputs and op_kinds.only_rearranges(op):
        op = measurement.graph.ops[op.inputs[0]]
    return op if op.rounding is not None and not op.rounding.is_dynamic else None
