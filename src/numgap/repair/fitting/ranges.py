"""Chooses a fixed range by least error, from a histogram in which values count by sensitivity."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from numgap.repair.fitting.fit import Fit
from numgap.repair.fitting.sensitivity import WithGradient
from numgap.repair.fitting.statistics import ChannelSums, Statistics
from numgap.repair.fitting.tensors import RoundedActivation, SharedRange

_BINS = 1024
_FRACTIONS = tuple(0.9**step for step in range(36))


class RangeChoice:
    """Collects each fixed range's values, as they are after a fit's division."""

    def __init__(self, ranges: Sequence[SharedRange], fit: Fit, statistics: Statistics) -> None:
        self._fit = fit
        self._histograms: dict[
            SharedRange, tuple[SensitivityHistogram, list[RoundedActivation]]
        ] = {}
        freed = {name for group in fit.scales for name in group.freed}
        for shared in ranges:
            kept = {op.inputs[0] for op in shared.pairs if op.name not in freed}
            if kept and kept <= statistics.channels.keys():
                own = [tensor for tensor in shared.tensors if tensor.name in kept]
                sums = [(statistics.channels[t.name], fit.divided(t).flatten()) for t in own]
                histogram = SensitivityHistogram(sums, shared.present.levels)
                self._histograms |= {shared: (histogram, own)} if histogram.width > 0 else {}

    def add(self, rounded: Mapping[str, WithGradient]) -> None:
        for histogram, own in self._histograms.values():
            for tensor in (tensor for tensor in own if tensor.name in rounded):
                (value, gradient), scales = rounded[tensor.name], self._fit.divided(tensor)
                histogram.add(tensor.kept(value) / scales, (gradient * scales).square_())

    def best(self, caution: float) -> Iterator[tuple[SharedRange, tuple[float, float], float]]:
        """Yields each range's best ends, and what it costs with them.

        Clipping counts `caution` times its estimate, which holds only for small errors.
        """
        for shared, (histogram, _) in self._histograms.items():
            yield shared, *histogram.best_range(caution)


class SensitivityHistogram:
    def __init__(self, sums: Sequence[tuple[ChannelSums, Tensor]], levels: int) -> None:
        """`sums` are those of the tensors in one range, each with its scales."""
        self._sums, self._levels = sums, levels
        reach = torch.cat([each.peaks.reach(levels) / scales for each, scales in sums], 1).amax(1)
        self._low, self._high = -reach[1].item(), reach[0].item()
        self.width = self._high - self._low
        self._sensitivity = torch.zeros(_BINS, dtype=torch.float64)

    def add(self, values: Tensor, squared_gradients: Tensor) -> None:
        bins = ((values - self._low) * (_BINS / self.width)).clamp_(0, _BINS - 1)
        self._sensitivity += (
            bins.int().flatten().bincount(squared_gradients.flatten(), minlength=_BINS)
        )

    def best_range(self, caution: float) -> tuple[tuple[float, float], float]:
        """Returns the range at which rounding and clipping together cost least, and that loss."""
        edges = torch.linspace(self._low, self._high, _BINS + 1, dtype=torch.float64)
        highs, lows = (torch.tensor(_FRACTIONS).double() * edges[end] for end in (-1, 0))
        # From each bin's far edge, so that the range is never cut for nothing.
        above = (edges[1:] - highs[:, None]).clamp(min=0).square() @ self._sensitivity
        below = (lows[:, None] - edges[:-1]).clamp(min=0).square() @ self._sensitivity
        noise = (
            ((highs[:, None] - lows) / (self._levels - 1)).square() / 12 * self._sensitivity.sum()
        )
        rest = noise + self._unseen(highs, 0)[:, None] + self._unseen(-lows, 1)
        clipping = above[:, None] + below
        best = divmod(int((rest + caution * clipping).argmin()), len(_FRACTIONS))
        return (lows[best[1]].item(), highs[best[0]].item()), (rest + clipping)[best].item()

    def _unseen(self, ends: Tensor, side: int) -> Tensor:
        """What each of these ends would cut off the records that further samples set."""
        loss = torch.zeros_like(ends)
        for sums, scales in self._sums:
            peaks = sums.peaks
            excess, margin = peaks.excess[side], ends[:, None] * scales - peaks.records[side]
            beyond = (-margin.clamp(min=0) / excess).exp().nan_to_num(0)
            loss += 2 * peaks.chance * beyond @ (excess.square() * sums.sensitivity).double()
        return loss
