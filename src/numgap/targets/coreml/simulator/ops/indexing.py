"""Slices, gathers and scatters."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def slice_by_index(
    x: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    for dim in reversed(range(x.dim())):
        first = None if begin_mask and begin_mask[dim] else begin[dim]
        stop = None if end_mask and end_mask[dim] else end[dim]
        if squeeze_mask and squeeze_mask[dim]:
            x = x.select(dim, first or 0)
            continue
        places = range(x.shape[dim])[first : stop : stride[dim] if stride else 1]
        if places != range(x.shape[dim]):
            x = x.index_select(dim, torch.tensor(places, dtype=torch.int64))
    return x


def slice_update(
    x: Tensor,
    update: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    places = slice_by_index(_places(x), begin, end, stride, begin_mask, end_mask, squeeze_mask)
    return _scatter_flat(x, places, update, "update")


def slice_by_size(x: Tensor, begin: list[int], size: list[int]) -> Tensor:
    for dim, (first, length) in enumerate(zip(begin, size, strict=True)):
        rest = len(range(x.shape[dim])[first:])
        x = x.narrow(dim, first, rest if length == -1 else min(length, rest))
    return x


def gather(x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    axis %= x.dim()
    if batch_dims:
        pairs = zip(x, indices, strict=True)
        return torch.stack([gather(own, at, axis - 1, batch_dims - 1) for own, at in pairs])
    taken = x.index_select(axis, _wrapped(indices, x.shape[axis]).reshape(-1))
    return taken.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def gather_along_axis(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _wrapped(indices, x.shape[axis]))


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        pairs = zip(x, indices, strict=True)
        return torch.stack([gather_nd(own, at, batch_dims - 1) for own, at in pairs])
    return x[indices.unbind(-1)]


def scatter(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, mode: str = "add"
) -> Tensor:
    return _scatter_flat(data, gather(_places(data), indices, axis), updates, mode)


def scatter_along_axis(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, mode: str = "add"
) -> Tensor:
    return _scatter_flat(data, gather_along_axis(_places(data), indices, axis), updates, mode)


def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, mode: str = "add") -> Tensor:
    return _scatter_flat(data, gather_nd(_places(data), indices), updates, mode)


def non_zero(x: Tensor) -> Tensor:
    return x.nonzero()


def _wrapped(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices)


def _places(x: Tensor) -> Tensor:
    """Return each element's position. Gathering from these tells where a scatter writes."""
    return torch.arange(math.prod(x.shape)).reshape(x.shape)


def _scatter_flat(data: Tensor, places: Tensor, updates: Tensor, mode: str) -> Tensor:
    flat, at, values = data.reshape(-1), places.reshape(-1), updates.reshape(places.numel())
    if mode == "update":
        return flat.scatter(0, at, values).reshape(data.shape)
    if mode == "div":
        divisors = torch.ones_like(flat).scatter_reduce(0, at, values, "prod")
        return (flat / divisors).reshape(data.shape)
    reduction = {"add": "sum", "sub": "sum", "mul": "prod", "max": "amax", "min": "amin"}[mode]
    values = -values if mode == "sub" else values
    return flat.scatter_reduce(0, at, values, reduction).reshape(data.shape)
