"""Ways through a strided tensor that never copy all of it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor


def memory_order(tensor: Tensor) -> tuple[list[int], list[int]]:
    """Returns the fewest sizes and falling strides that reach the elements, less expanded
    dimensions.

    A permutation of a dense tensor comes out flat.
    """
    sizes: list[int] = []
    strides: list[int] = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if stride == 0 or size == 1:
            continue
        if strides and strides[-1] == size * stride:
            sizes[-1] *= size
            strides[-1] = stride
        else:
            sizes.append(size)
            strides.append(stride)
    return sizes or [1], strides or [1]


def flat_chunks(tensor: Tensor, length: int) -> Iterator[Tensor]:
    """Yields what `tensor.flatten().split(length)` holds, copying at most one chunk at a time."""
    count = tensor.numel()
    for start in range(0, count, length):
        pieces = [view.reshape(-1) for view in _views(tensor, start, min(start + length, count))]
        yield pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    if tensor.dim() < 2 or tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    row_length = math.prod(tensor.shape[1:])
    while start < stop:
        row, column = divmod(start, row_length)
        whole_rows = (stop - start) // row_length
        if column == 0 and whole_rows:
            yield tensor[row : row + whole_rows]
            start += whole_rows * row_length
        else:
            length = min(row_length - column, stop - start)
            yield from _views(tensor[row], column, column + length)
            start += length


def chunk_length(device: torch.device) -> int:
    """Returns a length that fits a CPU's cache, or that is worth an accelerator's launches."""
    return 2**16 if device.type == "cpu" else 2**21


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
