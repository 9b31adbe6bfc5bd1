"""Imitates int8 kernels that add products two at a time in 16 bits, as x86 does without VNNI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from numgap.analysis.measurement import Measurement
from numgap.ir import traits
from numgap.ir.graph import Op, Values

_LOWEST, _HIGHEST = -(2**15), 2**15 - 1


def can_saturate(measurement: Measurement, op: Op) -> bool:
    is_product = traits.short_name(op) in ("linear", "conv1d", "conv2d", "conv3d")
    return is_product and all(_rounding_before(measurement, name) for name in op.inputs[:2])


def saturated(measurement: Measurement, op: Op, call: int, pads: bool, values: Values) -> Tensor:
    """The operator's result, with what the saturation takes from it.

    A convolution either `pads` its channels to pairs, or pairs them across places.
    """
    first, second = (_rounding_before(measurement, name) for name in op.inputs[:2])
    assert first is not None and second is not None
    actual, data, weight = measurement.actual[call], *(values[name] for name in op.inputs[:2])
    qparams, weight_qparams = (measurement.qparams(r, actual[r.inputs[0]]) for r in (first, second))
    # The instruction takes the data unsigned.
    zero = qparams.quantize(data.new_zeros(())) - (0 if qparams.qmin >= 0 else -128)
    codes, weights = (data / qparams.scale).round(), (weight / weight_qparams.scale).round()
    result, steps = op.apply(values), qparams.scale * weight_qparams.scale.flatten()
    if weight.dim() == 2:
        return result + _lost(codes + zero, weights) * steps
    given = op.named_arguments()
    batched = codes if codes.dim() == weight.dim() else codes[None]
    patches, groups = _patches(batched, weight.shape[2:], given) + zero, given.get("groups", 1)
    weights = weights.flatten(2).transpose(1, 2)
    parts = zip(patches.chunk(groups, -1), weights.chunk(groups), strict=True)
    lost = torch.cat([_lost(*(_paired(each, pads) for each in part)) for part in parts], -1) * steps
    return result + lost.transpose(1, 2).reshape(result.shape)


def _patches(codes: Tensor, window: Sequence[int], given: dict[str, Any]) -> Tensor:
    """Unfolds the input by sample, place in the result, place in the window, and channel."""

    def along(name: str, axis: int, default: int) -> int:
        sizes = given.get(name, default)
        return sizes[axis % len(sizes)] if isinstance(sizes, list | tuple) else sizes

    for axis, size in enumerate(window):
        dilation = along("dilation", axis, 1)
        reach = dilation * (size - 1)
        if isinstance(padding := given.get("padding"), str):
            sides = (reach // 2, reach - reach // 2) if padding == "same" else (0, 0)
        else:
            sides = (along("padding", axis, 0),) * 2
        codes = F.pad(codes, (0, 0) * (codes.dim() - 3 - axis) + sides)
        codes = codes.unfold(2 + axis, reach + 1, along("stride", axis, 1))[..., ::dilation]
    return codes.flatten(-len(window)).flatten(2, -2).permute(0, 2, 3, 1)


def _paired(tensor: Tensor, pads: bool) -> Tensor:
    """Pairs are neighbouring channels, or neighbouring places where there is only one."""
    channels = tensor.shape[-1]
    return F.pad(tensor, (0, channels % 2 if channels > 1 and pads else 0)).flatten(-2)


def _lost(rows: Tensor, weights: Tensor) -> Tensor:
    lost = torch.zeros(*rows.shape[:-1], len(weights))
    for start in range(0, weights.shape[1], 2):
        pair = rows[..., start : start + 2] @ weights[:, start : start + 2].T
        lost += pair.clamp(_LOWEST, _HIGHEST) - pair
    return lost


def _rounding_before(measurement: Measurement, name: str) -> Op | None:
    op = measurement.graph.ops[name]
    while op.qdq is None and op.inputs and traits.only_rearranges(op):
        op = measurement.graph.ops[op.inputs[0]]
    # A second implementation's dynamic range is known to be one for the whole tensor.
    is_known = op.qdq is not None and (
        not op.qdq.is_dynamic or bool(measurement.trace.counterparts)
    )
    return op if is_known else None
