"""How far a probed tensor is from what an operator should give. It ties, and judges nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_GLANCE = 256
_FAR = 0.5


class Expected:
    """An operator's result in each call, as flat tensors."""

    def __init__(self, tensors: Sequence[Tensor], step: float | None = None) -> None:
        """With a `step`, distances are in steps of that size, and else relative to each element."""
        self.flat = [tensor.detach().reshape(-1) for tensor in tensors]
        self.is_float = tensors[0].is_floating_point()
        self._step = step
        self._floors = [_typical(_glance(flat)) for flat in self.flat]

    @property
    def is_telling(self) -> bool:
        """Tensors of one value, such as zeros, are equal by chance."""
        return any(flat.numel() > 1 and bool((flat != flat[0]).any()) for flat in self.flat)

    def fits(self, seen: Sequence[Tensor]) -> bool:
        return all(
            a.numel() == b.numel() and b.is_floating_point() == self.is_float
            for a, b in zip(self.flat, seen, strict=True)
        )

    def distance(self, seen: Sequence[Tensor]) -> float:
        """The mean over the elements, in the worst call. Rough where it is large."""
        if not self.fits(seen):
            return math.inf
        worst = 0.0
        for flat, other, floor in zip(self.flat, seen, self._floors, strict=True):
            other = other.reshape(-1)
            if flat.numel() > 4 * _GLANCE:
                rough = self._mean(_glance(flat), _glance(other), floor)
                if rough > _FAR:
                    return rough
            worst = max(worst, self._mean(flat, other, floor) if flat.numel() else 0.0)
        return worst

    def _mean(self, right: Tensor, seen: Tensor, floor: float) -> float:
        if not self.is_float:
            return float(not right.equal(seen.to(right.dtype)))
        right, seen = right.float(), seen.float()
        # Relative to each element, or a mask's huge values would hide all others.
        gaps = ((seen - right).abs() / (self._step or right.abs() + floor)).nan_to_num(1, 1)
        is_same = (seen == right) | (seen.isnan() & right.isnan())
        return gaps.clamp(max=1).masked_fill(is_same, 0).mean().item()


def are_real_tensors(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Tensor) and not value.is_complex() for value in values)


def _glance(flat: Tensor) -> Tensor:
    # An odd stride, since most sizes are even.
    return flat[:: flat.numel() // _GLANCE | 1]


def _typical(flat: Tensor) -> float:
    sizes = flat.float().abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    if sizes.numel() == 0:
        return torch.finfo(torch.float32).tiny
    return sizes.kthvalue(1 + sizes.numel() // 4).values.item()
