"""Measures how the values of a quantized tensor lie in its integer range."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy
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
        cls,
        before: Tensor,
        after: Tensor,
        qparams: QParams,
        error: ErrorSums,
        stride: int = 1,
        *,
        is_dynamic: bool = False,
    ) -> RangeFit:
        """With a `stride`, the counts are estimated from some of the elements."""
        # NumPy, since on a data set's small tensors torch's time for each call is most of the cost.
        values, rounded = _array(before), _array(after)
        fit = cls(error.count, error.error, largest=float(max(-values.min(), values.max())))
        # A dynamic range holds every finite value.
        if not error.max_abs < (math.inf if is_dynamic else qparams.scale.min().item()):
            clipped = (before < qparams.low - qparams.scale) | (
                before > qparams.high + qparams.scale
            )
            fit.clipped = int(clipped.sum())
            fit.lost_by_clipping = energy(difference(before[clipped], after[clipped]))
        bound = numpy.broadcast_to(_bound(qparams), values.shape)
        some, rounded, bound = (array.ravel()[::stride] for array in (values, rounded, bound))
        with numpy.errstate(all="ignore"):
            reach = abs(some) / bound
        nonzero = some != 0
        flushed = nonzero & (rounded == 0)
        parts = nonzero, flushed, is_bulk(reach), (reach > 1 / 8) & (reach <= 1 / 2)
        counts = (int(numpy.count_nonzero(part)) * stride for part in parts)
        fit.nonzero, fit.flushed, fit.bulk, fit.between = counts
        fit.lost_by_flushing = float(numpy.square(some[flushed], dtype=float).sum()) * stride
        return fit

    def __add__(self, other: RangeFit) -> RangeFit:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["largest"] = max(self.largest, other.largest)
        return RangeFit(**sums)


def fraction_of_range(values: Tensor, qparams: QParams) -> Tensor:
    return values.abs() / torch.as_tensor(_bound(qparams))


def _bound(qparams: QParams) -> Any:
    zero = _array(qparams.zero_point)
    return numpy.maximum(abs(qparams.qmin - zero), abs(qparams.qmax - zero)) * _array(qparams.scale)


def _array(tensor: Tensor) -> Any:
    return tensor.float().numpy(force=True)


def is_bulk(fractions: Any) -> Any:
    return (fractions > 0) & (fractions <= 1 / 8)
