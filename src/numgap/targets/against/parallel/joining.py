"""Makes whole tensors of the parts that the ranks hold."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.numerics.metrics import identical

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Join:
    """One way in which the ranks may have divided a tensor."""

    rows: Sequence[Sequence[int]]
    """For each part of the batch, the ranks that get it."""
    batch_dim: int | None
    """None if the tensor is the same for all parts of the batch."""
    shard_dim: int | None = None
    is_partial: bool = False
    """The ranks of a row hold terms of a sum."""

    def value(self, parts: Sequence[Tensor]) -> Tensor:
        if self.is_partial:
            return self._batch([torch.stack([parts[r] for r in row]).sum(0) for row in self.rows])
        return self.replicas(parts)[0]

    def replicas(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Returns the whole tensor, once for each set of ranks that has a different one."""
        if (dim := self.shard_dim) is not None:
            return [self._batch([torch.cat([parts[r] for r in row], dim) for row in self.rows])]
        columns = zip(*self.rows, strict=True)
        return distinct([self._batch([parts[rank] for rank in own]) for own in columns])

    def own_part(self, whole: Tensor, parts: Sequence[Tensor], rank: int) -> Tensor:
        """Cuts one rank's part out of a tensor that is shaped as the whole."""
        index, row = next((at, row) for at, row in enumerate(self.rows) if rank in row)
        if (dim := self.batch_dim) is not None:
            whole = whole.split([parts[own[0]].shape[dim] for own in self.rows], dim)[index]
        if (dim := self.shard_dim) is not None:
            whole = whole.split([parts[own].shape[dim] for own in row], dim)[row.index(rank)]
        return whole

    def _batch(self, parts: list[Tensor]) -> Tensor:
        return parts[0] if self.batch_dim is None else torch.cat(parts, self.batch_dim)


def distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns all of them, or only the first if they are the same."""
    return list(tensors[:1] if all(identical(tensors[0], each) for each in tensors) else tensors)


def joins(
    parts: Sequence[Tensor], rows: Sequence[Sequence[int]], shapes: Container[Shape]
) -> Iterator[Join]:
    """Yields the ways that give one of these shapes, the likeliest first."""
    dims = list(range(parts[0].dim()))
    is_shared = len(distinct([parts[rank] for rank in rows[0]])) == 1
    is_batched = len(distinct([parts[row[0]] for row in rows])) > 1
    for batch_dim in [None] if len(rows) == 1 else dims if is_batched else [*dims[:1], None]:
        ways = [Join(rows, batch_dim, dim) for dim in dims[::-1] if len(rows[0]) > 1]
        whole = [Join(rows, batch_dim, is_partial=True)] * (parts[0].is_floating_point())
        plain = Join(rows, batch_dim)
        for join in [plain, *ways] if is_shared else [*ways, *whole, plain]:
            try:
                shape = join.value(parts).shape
            except RuntimeError:
                continue  # The parts differ in another dimension.
            if tuple(shape) in shapes:
                yield join
