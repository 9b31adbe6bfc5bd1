"""The scale and zero point of an integer format."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class QParams:
    """The values `scale * (integer - zero_point)`. Both tensors broadcast against the data."""

    scale: Tensor
    zero_point: Tensor
    qmin: int
    qmax: int

    @classmethod
    def from_min_max(cls, values: Tensor, trailing_dims: int, lowest: int, highest: int) -> QParams:
        """Returns one range, always including zero, for each block of `trailing_dims`
        dimensions.
        """
        dims = tuple(range(-min(trailing_dims, values.dim()), 0))
        low = values.amin(dims, keepdim=True).clamp(max=0)
        high = values.amax(dims, keepdim=True).clamp(min=0)
        scale = torch.where(high == low, 1.0, (high - low) / (highest - lowest))
        return cls(scale, (lowest - low / scale).round().clamp(lowest, highest), lowest, highest)

    @classmethod
    def dynamic(cls, values: Tensor, trailing_dims: int) -> QParams:
        """Return the int8 qparams that a dynamic kernel, such as XNNPACK's, takes from a tensor."""
        return cls.from_min_max(values, trailing_dims, -128, 127)

    @property
    def levels(self) -> int:
        return self.qmax - self.qmin + 1

    @property
    def low(self) -> Tensor:
        return (self.qmin - self.zero_point) * self.scale

    @property
    def high(self) -> Tensor:
        return (self.qmax - self.zero_point) * self.scale

    def of_rows(self, rows: slice, dims: int) -> QParams:
        """Returns the qparams for these rows of a tensor with `dims` dimensions."""
        both = (self.scale, self.zero_point)
        scale, zero_point = (t[rows] if t.dim() == dims and len(t) > 1 else t for t in both)
        return QParams(scale, zero_point, self.qmin, self.qmax)

    def clip(self, values: Tensor) -> Tensor:
        return values.clamp(self.low.to(values.dtype), self.high.to(values.dtype))

    def quantize(self, values: Tensor) -> Tensor:
        integers = (values / self.scale).round_() + self.zero_point
        return integers.clamp_(self.qmin, self.qmax)

    def dequantize(self, integers: Tensor) -> Tensor:
        return (integers - self.zero_point) * self.scale


def percentile_range(values: Tensor, percentile: float) -> tuple[float, float]:
    """Returns the range between the percentiles at both ends, over the finite values and
    with zero.
    """
    flat = values.detach().reshape(-1).float()
    flat = flat[flat.isfinite()]
    if flat.numel() == 0:
        return 0.0, 0.0
    rank = 1 + int(flat.numel() * (100 - percentile) / 100)
    low, high = (flat.topk(rank, largest=end).values[-1].item() for end in (False, True))
    return min(low, 0.0), max(high, 0.0)


def round_dynamically(trailing_dims: int, values: Tensor) -> Tensor:
    qparams = QParams.dynamic(values, trailing_dims)
    return qparams.dequantize(qparams.quantize(values))
