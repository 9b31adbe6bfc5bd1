"""Ties the operators of another run of the same code to those of the float run."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from numgap.graph.reference import Op, Role
from numgap.graph.tape import Tape


class Step(NamedTuple):
    tape: Tape
    op: Op


def steps_of(tape: Tape) -> list[Step]:
    calls = (op for op in tape.ops.values() if op.role is Role.CALL)
    return [Step(tape, op) for op in calls if op.name not in tape.asides]


def align(
    reference: Sequence[Step], other: Sequence[Step], *, by_module: bool = True
) -> dict[Op, Op]:
    """For operators of `other`, their twins in `reference`. Either run may have more."""

    def mark(step: Step) -> Hashable:
        described, ops = step.op.operator, step.tape.ops
        # Layers repeat their lines, but not their weights.
        owner = described.module if by_module else tuple(ops[n].attribute for n in step.op.inputs)
        return described.op, described.source, owner, step.tape.shapes.get(step.op.name)

    first, second = list(map(mark, reference)), list(map(mark, other))
    blocks = [(0, 0, len(first))]
    if first != second:
        matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
        blocks = [(a, b, size) for a, b, size in matcher.get_matching_blocks()]
    return {other[b + i].op: reference[a + i].op for a, b, size in blocks for i in range(size)}
