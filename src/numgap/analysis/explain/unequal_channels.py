"""Explains a rounding loss by channels of unequal size, which one range cannot suit."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from numgap.analysis.explain.explanation import Explanation
from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph

_FEWEST_CHANNELS, _FEWEST_POSITIONS = 4, 8
_FEW_STEPS, _UNEQUAL, _MOST_POSITIONS = 1 / 12, 6, 2048


def explain_channels(
    graph: ReferenceGraph, op: Op, tensors: Sequence[Tensor], step: float, levels: int
) -> Explanation | None:
    """`tensors` are the float model's values at a Q/DQ pair that has one range for all channels."""
    if op.qdq is None or op.qdq.kind != "per_tensor" or any(t.dim() < 2 for t in tensors):
        return None
    dim = _channel_dim(graph, op, tensors[0])
    if len({tensor.shape[dim] for tensor in tensors}) != 1:
        return None
    channels = torch.cat([tensor.movedim(dim, 0).flatten(1) for tensor in tensors], 1)
    low, high = channels.aminmax(dim=1)
    widths = (high - low)[high > low] / step
    if len(widths) < _FEWEST_CHANNELS or channels.shape[1] < _FEWEST_POSITIONS:
        return None
    is_wide, narrow = channels.abs().amax(1) > step * levels / 4, widths.quantile(0.25).item()
    if narrow > _FEW_STEPS * levels or not is_wide.any():
        return None
    # A few large values in one channel are outliers, and say nothing of the channel.
    some = channels[:, :: 1 + channels.shape[1] // _MOST_POSITIONS | 1].float()
    first, last = some.quantile(torch.tensor([0.1, 0.9]), 1, interpolation="nearest")
    usual = (last - first, last.abs().maximum(first.abs()))
    if not any(own[is_wide].max() > _UNEQUAL * own[high > low].quantile(0.25) for own in usual):
        return None
    text = (
        f"Its {len(channels)} channels are unequal: the largest sets the range, and a quarter of "
        f"them span at most {narrow:.2g} of its {levels} steps. Rescale them, as SmoothQuant does."
    )
    return Explanation("unequal_channels", text, {"narrow_channel_steps": narrow})


def _channel_dim(graph: ReferenceGraph, op: Op, tensor: Tensor) -> int:
    near = [traits.short_name(each) for each in (graph.ops[op.inputs[0]], *graph.users[op.name])]
    if "linear" in near:
        return -1
    return 1 if tensor.dim() > 3 or any("conv" in name for name in near) else -1
