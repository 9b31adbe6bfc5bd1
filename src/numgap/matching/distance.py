"""Measures how far a tensor is from an operator's result. This serves matching, not verdicts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.ir.graph import Op

_SUBSAMPLE = 256
_FAR = 0.5


class Expected:
    """An operator's result in each call, as flat tensors."""

    def __init__(self, tensors: Sequence[Tensor], scale: float | None = None) -> None:
        """Distances are in units of `scale` if it is given, and else relative to each element."""
        self.flat = [tensor.detach().reshape(-1) for tensor in tensors]
        self.is_float = tensors[0].is_floating_point()
        self._scale = scale
        self._floors = [_typical(_subsample(flat)) for flat in self.flat]

    @property
    def is_informative(self) -> bool:
        """Tensors of one value, such as zeros, are equal by chance."""
        return any(flat.numel() > 1 and bool((flat != flat[0]).any()) for flat in self.flat)

    def fits(self, seen: Sequence[Tensor]) -> bool:
        return all(
            a.numel() == b.numel() and b.is_floating_point() == self.is_float
            for a, b in zip(self.flat, seen, strict=True)
        )

    def distance(self, seen: Sequence[Tensor]) -> float:
        """Return the mean over the elements in the worst call. A large distance is an estimate."""
        if not self.fits(seen):
            return math.inf
        worst = 0.0
        for flat, other, floor in zip(self.flat, seen, self._floors, strict=True):
            other = other.reshape(-1)
            if flat.numel() > 4 * _SUBSAMPLE:
                rough = self._mean(_subsample(flat), _subsample(other), floor)
                if rough > _FAR:
                    return rough
            worst = max(worst, self._mean(flat, other, floor) if flat.numel() else 0.0)
        return worst

    def _mean(self, right: Tensor, seen: Tensor, floor: float) -> float:
        if not self.is_float:
            return float(not right.equal(seen.to(right.dtype)))
        right, seen = right.float(), seen.float()
        # Relative to each element, or a mask's huge values would hide all others.
        gaps = ((seen - right).abs() / (self._scale or right.abs() + floor)).nan_to_num(1, 1)
        is_same = (seen == right) | (seen.isnan() & right.isnan())
        return gaps.clamp(max=1).masked_fill(is_same, 0).mean().item()


def are_real_tensors(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Tensor) and not value.is_complex() for value in values)


def _subsample(flat: Tensor) -> Tensor:
    # An odd stride, since most sizes are even.
    return flat[:: flat.numel() // _SUBSAMPLE | 1]


def _typical(flat: Tensor) -> float:
    sizes = flat.float().abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    if sizes.numel() == 0:
        return torch.finfo(torch.float32).tiny
    return sizes.kthvalue(1 + sizes.numel() // 4).values.item()


def static_qparams(op: Op) -> tuple[float, int] | None:
    """Return the scale and zero point of a static, per-tensor Q/DQ pair."""
    if op.qdq is None or op.qdq.is_dynamic or op.qdq.kind != "per_tensor":
        return None
    qparams = op.qdq.qparams(torch.zeros(1))
    return qparams.scale.item(), int(qparams.zero_point.item())


def has_same_qparams(one: tuple[float, int] | None, other: tuple[float, int] | None) -> bool:
    """Calibration on another machine may differ in the last digits."""
    if one is None or other is None:
        return False
    return math.isclose(one[0], other[0], rel_tol=1e-5) and one[1] == other[1]
