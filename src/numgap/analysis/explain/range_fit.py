"""Measures how the values of a quantized tensor lie in its integer range."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.numerics.metrics import ErrorSums, difference, energy
from numgap.numerics.qparams import QParams


@dataclass
class RangeFit:
    count: int = 0
    lost: float = 0.0
    clipped: int = 0
    lost_by_clipping: float = 0.0
    nonzero: int = 0
    flushed: int = 0
    lost_by_flushing: float = 0.0
    bulk: int = 0
    """The nonzero values in the lowest eighth of the range."""
    between: int = 0
    """The values from there to the middle of the range."""
    largest: float = 0.0

    @classmethod
    def of(
        cls, before: Tensor, after: Tensor, qparams: QParams, error: ErrorSums, stride: int = 1
    ) -> RangeFit:
        """With a `stride`, the counts are estimated from some of the elements."""
        lowest, highest = (end.item() for end in before.aminmax())
        fit = cls(error.count, error.error, largest=max(-lowest, highest))
        if not error.max_abs <= qparams.scale.min().item():
            clipped = (before < qparams.low - qparams.scale) | (
                before > qparams.high + qparams.scale
            )
            fit.clipped = int(clipped.sum())
            fit.lost_by_clipping = energy(difference(before[clipped], after[clipped]))
        tensors = before, after, _bound(qparams).expand(before.shape)
        some, rounded, bound = (tensor.reshape(-1)[::stride].contiguous() for tensor in tensors)
        reach = some.abs() / bound
        nonzero = some != 0
        flushed = nonzero & (rounded == 0)
        parts = nonzero, flushed, is_bulk(reach), (reach > 1 / 8) & (reach <= 1 / 2)
        fit.nonzero, fit.flushed, fit.bulk, fit.between = (int(p.sum()) * stride for p in parts)
        fit.lost_by_flushing = energy(some[flushed]) * stride
        return fit

    def __add__(self, other: RangeFit) -> RangeFit:
        names = [field.name for field in dataclasses.fields(self)]
        sums = {name: getattr(self, name) + getattr(other, name) for name in names}
        return dataclasses.replace(RangeFit(**sums), largest=max(self.largest, other.largest))


def fraction_of_range(values: Tensor, qparams: QParams) -> Tensor:
    return values.abs() / _bound(qparams)


def _bound(qparams: QParams) -> Tensor:
    return torch.maximum(qparams.low.abs(), qparams.high.abs())


def is_bulk(fractions: Tensor) -> Tensor:
    return (fractions > 0) & (fractions <= 1 / 8)
