"""Predicts how far other samples reach beyond those of the calibration, from how these vary.

A further sample sets a channel's record once in n + 1 times, and then by an exponentially
distributed amount.
"""

from __future__ import annotations

import torch
from torch import Tensor

_TAIL = 0.3
"""The mean excess over a record, in standard deviations of the samples' peaks."""
_NEIGHBOURS = 4
"""How many of a sample's values exceed a record together."""


class Peaks:
    """Each channel's largest value and its negated smallest, as the rows 0 and 1."""

    def __init__(self, channels: int, limits: tuple[float | None, float | None]) -> None:
        self.records = torch.zeros(2, channels)
        self._sums, self._squares = torch.zeros(2, 2, channels, dtype=torch.float64)
        self._calls = self._positions = 0
        low, high = limits
        ends = [torch.inf if high is None else high, torch.inf if low is None else -low]
        self._limits = torch.tensor(ends)[:, None]

    def add(self, rows: Tensor) -> None:
        """`rows` are one call's values, with a column for each channel."""
        low, high = rows.aminmax(dim=0)
        peaks = torch.stack([high, -low])
        self.records = self.records.maximum(peaks)
        # A channel that a ReLU has cut off never falls below 0.
        peaks = peaks.clamp(min=0).double()
        self._sums += peaks
        self._squares += peaks.square()
        self._calls, self._positions = self._calls + 1, self._positions + len(rows)

    @property
    def excess(self) -> Tensor:
        variance = self._squares / self._calls - (self._sums / self._calls).square()
        excess = _TAIL * variance.clamp(min=0).sqrt().float()
        return excess.minimum((self._limits - self.records).clamp(min=0) / 8)

    @property
    def chance(self) -> float:
        """The part of a further sample's values that lie beyond a record."""
        return min(_NEIGHBOURS * self._calls / self._positions, 1) / (self._calls + 1)

    def reach(self, levels: int) -> Tensor:
        """How far a range of each channel's own should go: more would cost more than it saves."""
        width, excess = self.records.sum(0).clamp(min=1e-30), self.excess
        odds = 12 * levels**2 * self.chance * excess / width
        return self.records + excess * odds.clamp(min=1).log().clamp(max=8)
