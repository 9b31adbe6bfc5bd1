"""Finds matched tensors whose channels the other side has rescaled, as SmoothQuant does.

Such a tensor resembles the model's, and looks like a layer with wrong weights. But a later step
takes the factors off again, and so its result is better foreseen without that tensor.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from numgap.ir.graph import Op, Values
from numgap.ir.raw_trace import RawValue
from numgap.ir.store import is_dense, keep
from numgap.matching.by_value.layouts import Wanted
from numgap.matching.by_value.walk import Walk
from numgap.traversal import reachable

_EXACT, _FAR, _MOST_LEFT, _CLEARLY_NEARER = 1e-3, 0.15, 0.4, 0.6


def rescaled_values(walk: Walk, outputs: Mapping[str, Tensor]) -> set[RawValue]:
    """Returns them with the steps that make and round them, which would be matched next.

    `outputs` are the other side's, by the reference's names.
    """
    ops, suspects, found = walk.graph.ops, set[str](), set[Op]()
    changed: Values = {}
    values = ChainMap(changed, walk.values)

    def sources(op: Op) -> Iterator[Op]:
        return (ops[name] for name in op.inputs if name in changed)

    for op in (op for op in ops.values() if op.name not in walk.fixed):
        seen = walk.values[op.name] if op.name in walk.matches else outputs.get(op.name)
        follows = any(sources(op))
        if not follows and (seen is None or _is_exact(walk, op)):
            continue
        own = walk.compute(op, values)
        if seen is None:
            changed[op.name] = keep(own)
        elif not (is_dense(own) and own.is_floating_point() and own.shape == seen.shape):
            continue
        elif op.name in walk.matches and _may_be_rescaled(walk, op, own, seen):
            changed[op.name] = keep(own)
            suspects.add(op.name)
        elif follows and is_dense(usual := walk.compute(op, walk.values)):
            distance = Wanted(seen).distance
            if distance(own) < _CLEARLY_NEARER * distance(usual):
                found.update(each for each in reachable([op], sources) if each.name in suspects)
    matched = [walk.matches[op.name].value.original for op in found]
    steps = (step.original for value in matched for step in walk.counterpart(value).computing)
    return {*steps, *reachable(matched, lambda value: _copies(walk, value))}


def _is_exact(walk: Walk, op: Op) -> bool:
    return op.name not in walk.matches or walk.matches[op.name].distance < _EXACT


def _may_be_rescaled(walk: Walk, op: Op, own: Tensor, seen: Tensor) -> bool:
    """Whether a factor for each channel explains most of what one for the whole tensor leaves."""
    # Large factors leave too little likeness for the match to be of just this step.
    if Wanted(own).distance(seen) > _FAR:
        return True
    if own.squeeze().dim() < 2:
        # Factors explain any single row, so only weights that are not the model's speak for it.
        weights = walk.counterpart(walk.matches[op.name].value).weights
        return any(map(walk.is_refitted, weights))
    own, seen = own.float(), seen.float()
    whole = _left(own.reshape(1, -1), seen.reshape(1, -1))
    rows = ([t.movedim(dim, 0).flatten(1) for t in (own, seen)] for dim in {1, own.dim() - 1})
    return any(_left(*pair) < _MOST_LEFT * whole for pair in rows)


def _left(own: Tensor, seen: Tensor) -> float:
    """The variance of the error that the best factor for each row leaves."""
    factors = (own * seen).sum(1) / own.square().sum(1).clamp(min=torch.finfo(own.dtype).tiny)
    return (seen - factors[:, None] * own).square().sum().item() / max(own.numel() - len(own), 1)


def _copies(walk: Walk, value: RawValue) -> Iterator[RawValue]:
    yield from (each.original for each in value.inputs[:1] if value.only_rounds)
    yield from (each for each in walk.candidates.readers[value] if each.only_rounds)
