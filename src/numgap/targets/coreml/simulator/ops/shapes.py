"""Operators that make tensors, or rearrange them whole."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def shape(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


def fill(shape: list[int], value: Tensor) -> Tensor:
    return value.expand(shape)


def fill_like(ref_tensor: Tensor, value: Tensor) -> Tensor:
    return value.expand(ref_tensor.shape)


def range_1d(start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    count = math.ceil((end.item() - start.item()) / step.item())
    return start + step * torch.arange(max(count, 0))


def one_hot(
    indices: Tensor, one_hot_vector_size: int, on_value: Tensor, off_value: Tensor, axis: int = -1
) -> Tensor:
    is_hot = indices.unsqueeze(-1) == torch.arange(one_hot_vector_size)
    return torch.where(is_hot, on_value, off_value).movedim(-1, axis)


def reshape(x: Tensor, shape: list[int]) -> Tensor:
    """A zero stands for the size that `x` has there, counting from the right."""
    own = [1] * len(shape) + list(x.shape)
    return x.reshape([size or own[at - len(shape)] for at, size in enumerate(shape)])


def flatten2d(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def expand_dims(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


def transpose(x: Tensor, perm: list[int]) -> Tensor:
    return x.permute(perm)


def reverse(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.flip(list(range(x.dim())) if axes is None else axes)


def tile(x: Tensor, reps: list[int]) -> Tensor:
    return x.tile(reps)


def concat(values: list[Tensor], axis: int, interleave: bool = False) -> Tensor:
    if interleave:
        axis %= values[0].dim()
        return torch.stack(values, axis + 1).flatten(axis, axis + 1)
    return torch.cat([torch.atleast_1d(value) for value in values], axis)


def stack(values: list[Tensor], axis: int) -> Tensor:
    return torch.stack(values, axis)


def split(
    x: Tensor, axis: int, num_splits: int = 1, split_sizes: list[int] | None = None
) -> list[Tensor]:
    return list(x.split(split_sizes or x.shape[axis] // num_splits, axis))


def pad(x: Tensor, pad: list[int], mode: str = "constant", constant_val: float = 0.0) -> Tensor:
    """`pad` has a pair for each of the last dimensions, outermost first."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    if mode == "constant":
        return F.pad(x, [size for pair in reversed(pairs) for size in pair], value=constant_val)
    for dim, (before, after) in enumerate(pairs, start=-len(pairs)):
        last = x.shape[dim] - 1
        places = torch.arange(-before, last + 1 + after)
        mirrored = last - (last - places.abs()).abs()
        x = x.index_select(dim, {"reflect": mirrored, "replicate": places.clamp(0, last)}[mode])
    return x


def crop(x: Tensor, crop_height: list[int], crop_width: list[int]) -> Tensor:
    return pad(x, [-size for size in (*crop_height, *crop_width)])


def band_part(x: Tensor, lower: int = -1, upper: int = -1) -> Tensor:
    x = x.triu(-lower) if lower >= 0 else x
    return x.tril(upper) if upper >= 0 else x


def sliding_windows(x: Tensor, axis: int, size: int, stride: int = 1) -> Tensor:
    return x.unfold(axis, size, stride).movedim(-1, axis % x.dim() + 1)


def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    return F.pixel_shuffle(x, upscale_factor)


def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    return F.pixel_unshuffle(x, downscale_factor)
