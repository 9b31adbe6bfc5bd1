"""Finds the mean error that rounding gives each layer's channels, where that is no accident."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.ir.graph import Adjust, Op, ReferenceGraph, Values
from numgap.repair.fitting.layers import WeightedLayer
from numgap.repair.fitting.sensitivity import CallSequence
from numgap.repair.fitting.statistics import as_rows

_FEWEST_CALLS = 4


@torch.no_grad()
def bias_shifts(
    graph: ReferenceGraph,
    layers: Sequence[WeightedLayer],
    runs: Sequence[CallSequence],
    rounding: Adjust,
) -> dict[WeightedLayer, Tensor]:
    """Each layer runs on the float model's input, so its error is its own."""
    by_op = {layer.op: layer for layer in layers}
    means: dict[WeightedLayer, list[Tensor]] = defaultdict(list)

    def adjust(call: int, op: Op, value: Any, values: Values) -> Any:
        if op in by_op and value.numel():
            pairs = (graph.ops[name] for name in op.inputs if graph.ops[name].qdq)
            rounded = {p.name: rounding(call, p, values[p.name], values) for p in pairs}
            error = value - op.apply(ChainMap(rounded, values))
            means[by_op[op]].append(as_rows(error, by_op[op].dim).mean(0))
        return value

    for run in runs:
        graph.outputs_for([sample.flat for sample in run], adjust)
    shifts = {}
    for layer, own in means.items():
        if len(own) >= _FEWEST_CALLS:
            variance, mean = torch.var_mean(torch.stack(own), 0)
            # It shrinks to nothing where the samples disagree on it.
            trust = (1 - variance / mean.square()).clamp(min=0)
            shifts[layer] = (mean * trust).nan_to_num(0, 0, 0)
    return shifts
