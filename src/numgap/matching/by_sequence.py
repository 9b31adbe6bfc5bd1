"""Matches the operators of another run of the same code to the float run's, by their order."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from numgap.frontend.eager.tracer import EagerTracer
from numgap.ir.graph import Op, Role
from numgap.matching.result import Matching


class TracedOp(NamedTuple):
    tracer: EagerTracer
    op: Op


def steps_of(tracer: EagerTracer) -> list[TracedOp]:
    calls = (op for op in tracer.ops.values() if op.role is Role.CALL)
    return [TracedOp(tracer, op) for op in calls if op.name not in tracer.asides]


def match_by_sequence(
    reference: Sequence[TracedOp], other: Sequence[TracedOp], *, by_module: bool = True
) -> Matching[tuple[Op, Op]]:
    """Pair operators of `other` with their twins in `reference`. Either run may have more."""

    def mark(step: TracedOp) -> Hashable:
        described, ops = step.op.operator, step.tracer.ops
        # Layers repeat their lines, but not their weights.
        owner = described.module if by_module else tuple(ops[n].attribute for n in step.op.inputs)
        return described.op, described.source, owner, step.tracer.shapes.get(step.op.name)

    first, second = list(map(mark, reference)), list(map(mark, other))
    blocks = [(0, 0, len(first))]
    if first != second:
        matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
        blocks = [(a, b, size) for a, b, size in matcher.get_matching_blocks()]
    pairs = ((other[b + i].op, reference[a + i].op) for a, b, size in blocks for i in range(size))
    return Matching({twin.name: (op, twin) for op, twin in pairs})
