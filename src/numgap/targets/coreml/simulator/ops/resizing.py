"""Resizing and resampling of images."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def resize_nearest_neighbor(x: Tensor, target_size_height: int, target_size_width: int) -> Tensor:
    for dim, size in ((-2, target_size_height), (-1, target_size_width)):
        x = x.index_select(dim, torch.arange(size) * x.shape[dim] // size)
    return x


def upsample_nearest_neighbor(
    x: Tensor, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Tensor:
    return resize_nearest_neighbor(x, *_scaled(x, scale_factor_height, scale_factor_width))


def resize_bilinear(
    x: Tensor, target_size_height: int, target_size_width: int, sampling_mode: str = "DEFAULT"
) -> Tensor:
    for dim, size in ((-2, target_size_height), (-1, target_size_width)):
        last = x.shape[dim] - 1
        points = _grid_points(sampling_mode, last + 1, size).clamp(0, last)
        below = points.floor().long()
        weight = (points - below).float().reshape(-1, *[1] * (-1 - dim))
        low, high = (x.index_select(dim, at) for at in (below, (below + 1).clamp(max=last)))
        x = low * (1 - weight) + high * weight
    return x


def upsample_bilinear(
    x: Tensor,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Tensor:
    mode = "UNALIGN_CORNERS" if half_pixel_centers in (None, True) else "DEFAULT"
    sizes = _scaled(x, scale_factor_height, scale_factor_width)
    return resize_bilinear(x, *sizes, "STRICT_ALIGN_CORNERS" if align_corners else mode)


def resample(
    x: Tensor,
    coordinates: Tensor,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    # `reflection` mirrors at the centre of the edge pixel, and `symmetric` at its outer side.
    mirror = "reflection" if align_corners else "symmetric"
    padding = {"constant": "zeros", "border": "border", mirror: "reflection"}.get(padding_mode)
    if padding is None or coordinates_mode != "normalized_minus_one_to_one":
        raise NotImplementedError(f"{padding_mode} padding with {coordinates_mode} coordinates")
    offset = padding_value if padding == "zeros" else 0.0
    return F.grid_sample(x - offset, coordinates, sampling_mode, padding, align_corners) + offset


def _scaled(x: Tensor, height: float, width: float) -> tuple[int, int]:
    return math.floor(x.shape[-2] * height), math.floor(x.shape[-1] * width)


def _grid_points(mode: str, source: int, target: int) -> Tensor:
    steps = torch.arange(target, dtype=torch.float64)
    if mode == "ALIGN_CORNERS" and target == 1:
        return steps + (source - 1) / 2
    corners = steps * (source - 1) / max(target - 1, 1)
    return {
        "STRICT_ALIGN_CORNERS": corners,
        "ALIGN_CORNERS": corners,
        "DEFAULT": steps * source / target,
        "OFFSET_CORNERS": (steps + 0.5) * max(source - 1, 1) / target,
        "UNALIGN_CORNERS": (steps + 0.5) * source / target - 0.5,
    }[mode]
