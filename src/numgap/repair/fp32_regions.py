"""Finds the operators that must stay in float32 together, so that no tensor overflows float16."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role, Values
from numgap.results.comparison import Finding

_HALF = torch.finfo(torch.float16)
# Other inputs will give somewhat larger values than the samples do.
_HEADROOM = 2
_VANISHES = _HALF.smallest_normal * _HALF.eps


def regions_around(
    ops: Sequence[Op], finding: Finding, graph: ReferenceGraph, calls: Sequence[Values]
) -> Iterator[list[Op]]:
    """Yields ever larger regions: the least that will do, then its neighbours, then the module."""
    grower = _Grower(graph, calls, bool(finding.evidence.get("zeroed_inputs")))
    least = grower.grown(ops)
    yield least
    yield grower.grown([*least, *(other for op in least for other in grower.neighbours(op))])
    own = (op for op in graph.with_role(Role.CALL) if op.operator.module == finding.module)
    yield grower.grown([*least, *own])


class _Grower:
    def __init__(self, graph: ReferenceGraph, calls: Sequence[Values], has_zeros: bool) -> None:
        self._graph, self._calls, self._has_zeros = graph, calls, has_zeros

    def grown(self, start: Sequence[Op]) -> list[Op]:
        """Adds both ends of each tensor that float16 cannot hold."""
        region, pending = set(start), [(op, self._has_zeros) for op in start]
        while pending:
            op, minds_zeros = pending.pop()
            joined = [(user, False) for user in self._readers(op)] if self._is_unfit(op) else []
            for source in self._sources(op):
                is_lost = minds_zeros and self._lost_fraction(source) > 0
                if is_lost or self._is_unfit(source):
                    joined.append((source, is_lost))
            pending += [(other, minds) for other, minds in joined if other not in region]
            region.update(other for other, _ in joined)
        return [op for op in self._graph.ops.values() if op in region]

    def neighbours(self, op: Op) -> list[Op]:
        return [*self._sources(op), *self._readers(op)]

    def _sources(self, op: Op) -> list[Op]:
        sources = (self._graph.ops[name] for name in op.inputs)
        return [source for source in sources if source.role is Role.CALL and not source.is_size]

    def _readers(self, op: Op) -> list[Op]:
        users = self._graph.users[op.name]
        return [user for user in users if user.role is Role.CALL and not user.is_size]

    def _is_unfit(self, op: Op) -> bool:
        if traits.is_bookkeeping(op) and op.inputs and not self._floats(op):
            return False
        sizes = (t.nan_to_num(0, 0, 0).abs().max().item() for t in self._floats(op))
        return max(sizes, default=0) * _HEADROOM > _HALF.max or self._lost_fraction(op) > 0.05

    def _lost_fraction(self, op: Op) -> float:
        lost = (((t != 0) & (t.abs() < _VANISHES)).float().mean().item() for t in self._floats(op))
        return max(lost, default=0.0)

    def _floats(self, op: Op) -> list[Tensor]:
        values = [call[op.name] for call in self._calls]
        values = [v for own in values for v in (own if isinstance(own, list | tuple) else [own])]
        return [v for v in values if isinstance(v, Tensor) and v.is_floating_point() and v.numel()]
