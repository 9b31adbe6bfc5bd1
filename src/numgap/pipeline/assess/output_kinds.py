"""Finds the outputs that a plain SNR would misjudge, by how the model makes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.analysis.aggregate.accumulator import Accumulator
from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role, Values
from numgap.numerics.closeness import output_sums
from numgap.numerics.levels import MATCH_DB

_UNIT = torch.finfo(torch.float32).eps / 2
_SMALL, _NOISE_DB = 1e-3, 20.0


def index_outputs(graph: ReferenceGraph) -> Iterator[int]:
    """The positions of outputs that come from a choice, such as `argmax`, in whatever type."""
    for position, op in enumerate(graph.with_role(Role.OUTPUT)):
        while op.inputs and (
            op.role is Role.OUTPUT
            or traits.only_rearranges(op)
            or traits.is_cast(op)
            or traits.short_name(op) in ("add", "sub")
        ):
            op = graph.ops[op.inputs[0]]
        if traits.chooses(op):
            yield position


def rescale_vanishing(
    totals: Accumulator, graph: ReferenceGraph, samples: Sequence[Sequence[Any]], count: int
) -> list[int]:
    """Hold each output that is only float32's noise to the size of the values that cancel in it.

    Returns the positions of those among the first `count`, such as the mean of a normalized tensor.
    """
    small = [
        index
        for index, sums in enumerate(totals.outputs[:count])
        if sums.snr_db < MATCH_DB and sums.ordinary.signal < _SMALL**2 * sums.ordinary.count
    ]
    if not small:
        return []
    random = torch.Generator().manual_seed(0)

    def shaken(call: int, op: Op, value: Any, values: Values) -> Any:
        is_float = isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64)
        if not (is_float and traits.computes(op)) or traits.is_exact(op):
            return value
        noise = torch.rand(value.shape, generator=random).to(value.dtype)
        return value * (1 + 4 * _UNIT * (noise - 0.5))

    try:
        runs = [graph.outputs_for(samples, adjust) for adjust in (None, shaken)]
    except (RuntimeError, IndexError):
        return []
    noise, found = output_sums(*runs), []
    for index in small:
        own, sums = noise[index].ordinary, totals.outputs[index]
        if own.snr_db < _NOISE_DB and 0 < own.error < _SMALL**2 * own.count:
            signal = own.error / own.count / _UNIT**2 * sums.ordinary.count
            sums.ordinary = dataclasses.replace(sums.ordinary, signal=signal)
            found.append(index)
    return found
