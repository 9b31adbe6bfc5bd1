"""Matches a program's mutable memory to the model's buffers, which it seldom names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from numgap.ir.graph import Op, ReferenceGraph, Role, Values
from numgap.matching.distance import Expected
from numgap.matching.raw_graph import RawBuffer, RawTensor

_ALIKE = 0.1


def match_buffers(
    graph: ReferenceGraph,
    buffers: Sequence[RawBuffer],
    calls: Sequence[Values],
    seen: Mapping[RawTensor, list[Tensor]],
) -> dict[str, RawTensor]:
    """Match by type and shape, and among equal ones by what the calls leave in them."""
    writes: dict[tuple[str, tuple[int, ...]], list[Op]] = defaultdict(list)
    for op in graph.with_role(Role.STATE_WRITE):
        value = calls[0][op.name]
        writes[str(value.dtype).removeprefix("torch."), tuple(value.shape)].append(op)
    reads = {op.attribute: op.name for op in graph.with_role(Role.STATE_READ)}
    slots = {}
    for kind, ops in writes.items():
        alike = [b for b in buffers if (b.read.dtype, b.read.shape) == kind and b.written in seen]
        for op, buffer in _pairs(ops, alike, calls, seen).items():
            slots[op.name] = buffer.written
            slots |= {reads[op.attribute]: buffer.read} if op.attribute in reads else {}
    return slots


def _pairs(
    ops: list[Op],
    buffers: list[RawBuffer],
    calls: Sequence[Values],
    seen: Mapping[RawTensor, list[Tensor]],
) -> dict[Op, RawBuffer]:
    distances: dict[tuple[Op, RawBuffer], float] = {}
    for op in ops:
        expected = Expected([values[op.name] for values in calls])
        distances |= {(op, b): expected.distance(seen[b.written]) for b in buffers}
    pairs = {}
    for (op, buffer), distance in distances.items():
        rivals = [distances[op, other] for other in buffers if other is not buffer]
        rivals += [distances[other, buffer] for other in ops if other is not op]
        if distance <= _ALIKE and all(rival > 2 * distance for rival in rivals):
            pairs[op] = buffer
    left = [op for op in ops if op not in pairs], [b for b in buffers if b not in pairs.values()]
    return pairs | ({left[0][0]: left[1][0]} if len(left[0]) == len(left[1]) == 1 else {})
