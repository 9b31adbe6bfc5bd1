"""Ranks a faulty subgraph's operators by how small an error in each would explain the fault."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.analysis.explain.hypotheses.simulation import REFUSALS, FaultSimulator
from numgap.ir import traits
from numgap.ir.graph import Op, Values
from numgap.numerics.metrics import difference, rms

_NUDGE, _FAR_MORE = 1e-5, 10


def most_sensitive(site: FaultSimulator) -> Op | None:
    """The operator whose errors the subgraph magnifies far more than those of its last one."""
    gains = {op: _gain(site, op) for op in site.suspects}
    if (
        len(gains) < 2
        or not (highest := max(gains.values())) > _FAR_MORE * gains[site.suspects[-1]]
    ):
        return None
    return [op for op, gain in gains.items() if gain > highest / 2][-1]


def _gain(site: FaultSimulator, op: Op) -> float:
    random = torch.Generator().manual_seed(0)

    def nudged(tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        # A sum's error goes by its large terms, and not by the size of each result.
        size = tensor.abs() if traits.is_pointwise(op) else rms(tensor.abs().nan_to_num(0, 0, 0))
        return tensor + torch.randn(tensor.shape, generator=random).to(tensor.dtype) * size * _NUDGE

    def instead(values: Values) -> Any:
        return pytree.tree_map_only(Tensor, nudged, op.apply(values))

    try:
        return rms(difference(site.expected, site.guess(op, instead)()).nan_to_num(0, 0, 0))
    except REFUSALS:
        return 0.0
