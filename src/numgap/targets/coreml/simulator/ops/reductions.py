"""Reductions, running sums and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

# Each works on the last dimension.
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1) if x.is_floating_point() else x.double().mean(-1),
    "prod": lambda x: x.prod(-1),
    "max": lambda x: x.amax(-1),
    "min": lambda x: x.amin(-1),
    "l1_norm": lambda x: x.abs().sum(-1),
    "l2_norm": lambda x: x.square().sum(-1).sqrt(),
    "sum_square": lambda x: x.square().sum(-1),
    "log_sum": lambda x: x.sum(-1).log(),
    "log_sum_exp": lambda x: x.logsumexp(-1),
}


def _over_axes(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: list[int] | None = None, keep_dims: bool = False) -> Tensor:
        everything = range(x.dim())
        dims = sorted(everything if axes is None or not x.dim() else {a % x.dim() for a in axes})
        kept = [dim for dim in everything if dim not in dims]
        count = math.prod(x.shape[dim] for dim in dims)
        result = function(x.permute([*kept, *dims]).reshape(*(x.shape[d] for d in kept), count))
        sizes = [1 if dim in dims else x.shape[dim] for dim in everything]
        return result.reshape(sizes) if keep_dims else result

    return reduce


REDUCTIONS = {f"reduce_{name}": _over_axes(own) for name, own in _REDUCTIONS.items()}


def reduce_argmax(x: Tensor, axis: int = -1, keep_dims: bool = False) -> Tensor:
    return x.argmax(axis, keep_dims)


def reduce_argmin(x: Tensor, axis: int = -1, keep_dims: bool = False) -> Tensor:
    return x.argmin(axis, keep_dims)


def cumsum(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    sums = (x.flip(axis) if reverse else x).cumsum(axis)
    if exclusive:
        sums = sums.roll(1, axis).index_fill(axis, torch.tensor([0]), 0)
    return sums.flip(axis) if reverse else sums


def argsort(x: Tensor, axis: int = -1, ascending: bool = False) -> Tensor:
    return x.argsort(dim=axis, descending=not ascending, stable=True)


def topk(
    x: Tensor,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
) -> list[Tensor]:
    # MIL leaves the order of ties and of unsorted results open, so PyTorch's does no harm.
    return list(x.topk(k, axis, largest=not ascending, sorted=sort))[: 1 + return_indices]
