"""Compares an exported graph with the eager model."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from numgap.frontend.eager.tracer import EagerTracer
from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role, Values
from numgap.numerics.closeness import SHORT_INTEGERS, worst_band_db
from numgap.numerics.levels import MATCH_DB

_MOST_ROUNDED_OTHERWISE = 0.01


def agree(reference: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether each output is the same but for the rounding of its own format."""

    def needed_db(tensor: Tensor) -> float:
        eps = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
        return min(MATCH_DB, -20 * math.log10(eps) - 30) if eps else MATCH_DB

    def is_same(right: Tensor, seen: Tensor) -> bool:
        # Large indices in 16 bits can all be off by one, and still be 80 dB from the right ones.
        is_short = right.dtype in SHORT_INTEGERS and right.shape == seen.shape
        if is_short and (right != seen).sum() > _MOST_ROUNDED_OTHERWISE * right.numel():
            return False
        return worst_band_db([(right, seen)]) >= needed_db(right)

    return len(reference) == len(outputs) and all(map(is_same, reference, outputs))


def first_difference(graph: ReferenceGraph, values: Values, eager: EagerTracer) -> Op | None:
    """The first operator of an exported graph that gives something else than in an eager call.

    `values` are the graph's for the inputs of that call.
    """
    steps = [op for op in eager.ops.values() if op.name in eager.results]
    computing = [op for op in graph.ops.values() if traits.computes(op)]
    own, other = ([(o.operator.op, o.operator.source) for o in ops] for ops in (computing, steps))
    blocks = difflib.SequenceMatcher(None, own, other, autojunk=False).get_matching_blocks()
    twins = {computing[a + i]: steps[b + i] for a, b, size in blocks for i in range(size)}

    def differs(op: Op) -> bool:
        value = values[op.name]
        return isinstance(value, Tensor) and not agree([eager.results[twins[op].name]], [value])

    first = next(filter(differs, twins), None)
    # What the eager call never ran, and this one reads, is the more likely cause.
    pending, seen = [first] if first else graph.with_role(Role.OUTPUT), set()
    while pending:
        for source in map(graph.ops.__getitem__, pending.pop(0).inputs):
            if source in twins or source in seen:
                continue
            if traits.computes(source) and isinstance(values[source.name], Tensor):
                return source
            seen.add(source)
            pending.append(source)
    return first
