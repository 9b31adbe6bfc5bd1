"""Hypotheses in which the right values are in the wrong places."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.hypotheses.simulation import FaultSimulator, Guesses
from numgap.ir import traits
from numgap.ir.graph import Op, Values
from numgap.numerics.metrics import difference, rms

_LEFT_BY_SORTING = 0.02


def misplaced(site: FaultSimulator) -> Guesses:
    actual, expected = site.actual, site.expected
    for op in filter(traits.reorders, site.subgraph.calls):
        text = f"{site.actor} only reshapes where the model has a {traits.short_name(op)}."

        def reshape(values: Values, op: Op = op) -> Tensor:
            return values[op.inputs[0]].reshape(actual[op.name].shape)

        yield Explanation("layout", text, culprit=op), site.guess(op, reshape)
    strided = {n: _as_stored(actual[n]) for n in site.subgraph.inputs if _is_permuted(actual[n])}
    text = f"{site.actor} takes a tensor in another memory order as if it were contiguous."
    in_order = Explanation("layout", text)
    if strided:
        yield in_order, site.guess(inputs=strided)
        yield in_order, lambda: _stored_like(site.guess(inputs=strided)(), expected)
    if _is_permuted(expected):
        yield in_order, lambda: _as_stored(expected)
        yield in_order, lambda: _stored_like(expected, expected)
    elif expected.dim() == 4:
        other = expected.contiguous(memory_format=torch.channels_last)
        text = f"{site.actor} mixes up the channels-last and the contiguous memory order."
        yield Explanation("layout", text), lambda: _as_stored(other)
        yield Explanation("layout", text), lambda: _stored_like(expected, other)
    # With few distinct values, as after rounding, two tensors sort alike by chance.
    if expected.is_floating_point() and site.subgraph.end.qdq is None and expected.numel() > 3:
        ranks = site.seen.flatten().argsort().argsort()
        moved = expected.flatten().sort()[0][ranks].view(expected.shape)
        # Sorting also takes away a part of any small error.
        left, error = (rms(difference(tensor, site.seen)) for tensor in (moved, expected))
        if not left > _LEFT_BY_SORTING * error:
            text = f"{site.actor} gives the right values in the wrong places."
            yield Explanation("layout", text), lambda: moved


def _is_permuted(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_contiguous()


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def _as_stored(tensor: Tensor) -> Tensor:
    """The tensor's memory, read as if it were contiguous."""
    return tensor.permute(_memory_order(tensor)).reshape(tensor.shape)


def _stored_like(tensor: Tensor, model: Tensor) -> Tensor:
    """The tensor, written contiguously into memory that is then read with `model`'s strides."""
    order = _memory_order(model)
    stored = tensor.reshape([model.shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])
