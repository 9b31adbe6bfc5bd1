"""The largest dynamic range within any block of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.errors import InputError
from numgap.numerics.statistics.layout import chunk_length, flat_chunks, widest_float
from numgap.numerics.statistics.readable import require_readable

BLOCKWISE = "max_blockwise_dynamic_range"


@dataclass(frozen=True)
class Blocks:
    block_size: int = 32
    dims: int = 1

    @property
    def stat(self) -> str:
        return f"{BLOCKWISE}_block_size_{self.block_size}_dims_{self.dims}"


def blockwise_dynamic_range(tensor: Tensor, block_size: int, dims: int) -> Tensor:
    """Returns it over runs of elements (`dims` 1) or square tiles (`dims` 2), without a sync.

    A block of zeros has range 0. The result is NaN if the tensor is empty or has a NaN.
    """
    require_readable(tensor)
    _check(tensor, block_size, dims)
    wide = widest_float(tensor.device)
    if tensor.numel() == 0:
        return torch.full((), math.nan, dtype=wide, device=tensor.device)
    exact = torch.float32 if tensor.is_floating_point() and tensor.itemsize <= 4 else wide
    groups = (_runs if dims == 1 else _tiles)(torch.atleast_1d(tensor.detach()), block_size)
    return torch.stack([_largest_range(blocks.to(exact), wide) for blocks in groups]).amax()


def _check(tensor: Tensor, block_size: int, dims: int) -> None:
    if type(block_size) is not int or block_size < 1:
        raise InputError(f"{BLOCKWISE}: block_size is {block_size!r}. Give a positive integer.")
    if type(dims) is not int or dims not in (1, 2):
        raise InputError(
            f"{BLOCKWISE}: dims is {dims!r}. Give 1 for runs of elements or 2 for square tiles."
        )
    rows, columns = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
    divisor = tensor.numel() if dims == 1 else math.gcd(rows, columns)
    if divisor % block_size:
        what = f"{divisor} elements" if dims == 1 else f"{rows} rows and {columns} columns"
        raise InputError(
            f"{BLOCKWISE}: a tensor of shape {tuple(tensor.shape)} has {what}, which blocks of "
            f"{block_size} do not divide. Choose a block_size that divides {divisor}, or leave "
            "this statistic out for this tensor."
        )


def _runs(tensor: Tensor, size: int) -> Iterator[Tensor]:
    for chunk in flat_chunks(tensor, size * max(chunk_length(tensor.device) // size, 1)):
        yield chunk.reshape(-1, 1, 1, size)


def _tiles(tensor: Tensor, size: int) -> Iterator[Tensor]:
    tiles = max(chunk_length(tensor.device) // size**2, 1)
    for columns in tensor.split(tiles * size, dim=-1):
        across = columns.shape[-1] // size
        for chunk in flat_chunks(columns, tiles // across * across * size**2):
            yield chunk.reshape(-1, size, across, size)


def _largest_range(blocks: Tensor, wide: torch.dtype) -> Tensor:
    """Dimensions 1 and 3 run within a block."""
    magnitudes = blocks.abs()
    largest = magnitudes.amax((1, 3)).to(wide)
    smallest = magnitudes.masked_fill_(magnitudes == 0, math.inf).amin((1, 3)).to(wide)
    return (largest.log2() - smallest.log2()).masked_fill_(largest == 0, 0).amax()
