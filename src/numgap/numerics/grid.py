"""The evenly spaced values that an integer format can hold."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """The values `step * (code - zero_point)`. Both tensors broadcast against the data."""

    step: Tensor
    zero_point: Tensor
    lowest_code: int
    highest_code: int

    @classmethod
    def spanning(cls, values: Tensor, trailing_dims: int, lowest: int, highest: int) -> Grid:
        """One range, always including zero, for each block of `trailing_dims` dimensions."""
        dims = tuple(range(-min(trailing_dims, values.dim()), 0))
        low = values.amin(dims, keepdim=True).clamp(max=0)
        high = values.amax(dims, keepdim=True).clamp(min=0)
        step = torch.where(high == low, 1.0, (high - low) / (highest - lowest))
        return cls(step, (lowest - low / step).round().clamp(lowest, highest), lowest, highest)

    @property
    def levels(self) -> int:
        return self.highest_code - self.lowest_code + 1

    @property
    def low(self) -> Tensor:
        return (self.lowest_code - self.zero_point) * self.step

    @property
    def high(self) -> Tensor:
        return (self.highest_code - self.zero_point) * self.step

    def clip(self, values: Tensor) -> Tensor:
        return values.clamp(self.low.to(values.dtype), self.high.to(values.dtype))

    def encode(self, values: Tensor) -> Tensor:
        codes = (values / self.step).round() + self.zero_point
        return codes.clamp(self.lowest_code, self.highest_code)

    def decode(self, codes: Tensor) -> Tensor:
        return (codes - self.zero_point) * self.step


def percentile_range(values: Tensor, percentile: float) -> tuple[float, float]:
    """From the percentile at one end to that at the other, over the finite values and with zero."""
    flat = values.detach().reshape(-1).float()
    flat = flat[flat.isfinite()]
    if flat.numel() == 0:
        return 0.0, 0.0
    rank = 1 + int(flat.numel() * (100 - percentile) / 100)
    low, high = (flat.topk(rank, largest=end).values[-1].item() for end in (False, True))
    return min(low, 0.0), max(high, 0.0)
