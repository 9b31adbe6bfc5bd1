"""Divides the output error among the sources.

With d the target's output minus the float model's, a source's share is how far along d it moves
the output. Averaging the gradient over the path from no errors to all errors makes the shares sum
to 1, and that sum is the check on the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy
import torch
from torch import Tensor

from numgap.analysis.replay import Replay
from numgap.numerics.metrics import all_finite, difference, energy, measure
from numgap.results.comparison import Attribution

TOLERANCE = 0.05
_POINTS = (1, 2, 4, 8)


class OutputError:
    """The flattened outputs of all calls, from the float model and from the target."""

    def __init__(self, reference: Sequence[Tensor], target: Sequence[Tensor]) -> None:
        self.reference, self.target = reference, target
        self.is_comparable = all(a.shape == b.shape for a, b in zip(reference, target, strict=True))
        self.deltas = list(map(difference, reference, target)) if self.is_comparable else []
        self.is_finite = all(map(all_finite, self.deltas))
        self.snr_db = measure(zip(reference, target, strict=True)).snr_db
        self._total = sum(map(self._amount, self.deltas, self.deltas))

    def fraction(self, outputs: Sequence[Tensor]) -> float:
        """How much of the error these outputs have: 0 for the reference, 1 for the target.

        Where the target's outputs are not finite, it counts the elements that are not.
        """
        shapes = [output.shape for output in outputs]
        if not self._total or shapes != [delta.shape for delta in self.deltas]:
            return math.nan
        own = map(difference, self.reference, outputs)
        return sum(map(self._amount, own, self.deltas)) / self._total

    def directions(self) -> list[Tensor]:
        return [delta / self._total for delta in self.deltas]

    def _amount(self, own: Tensor, delta: Tensor) -> float:
        if not self.is_finite:
            return float((~own.isfinite() & ~delta.isfinite()).sum())
        return energy(delta) if own is delta else (own * delta).sum().item()


def divide(
    replay: Replay, error: OutputError, count: int, suspects: Iterable[int]
) -> tuple[list[float], Attribution]:
    """Shares for `count` sources. If gradients fail, only `suspects` are tried one by one."""
    if not error.is_comparable:
        return [0.0] * count, Attribution("none")
    if error.is_finite:
        # An earlier stage may own part of the error.
        total = error.fraction(replay.scaled([1] * count)) - error.fraction(
            replay.scaled([0] * count)
        )
        for points in _POINTS:
            shares = _by_gradient(replay, error, count, points)
            if shares is None:
                break
            if abs(sum(shares) - total) <= TOLERANCE and (points > 1 or _is_linear(shares, total)):
                return shares, Attribution("gradient", points)
    return by_intervention(replay, error, count, suspects), Attribution("intervention")


def by_intervention(
    replay: Replay, error: OutputError, count: int, suspects: Iterable[int]
) -> list[float]:
    """What correcting each source alone takes away."""
    shares = [0.0] * count
    whole = error.fraction(replay.scaled([1] * count))
    for index in replay.active.intersection(suspects):
        try:
            rest = error.fraction(replay.scaled([int(i != index) for i in range(count)]))
        except (RuntimeError, IndexError):
            continue
        shares[index] = whole - rest if math.isfinite(whole - rest) else 0.0
    return shares


def _is_linear(shares: list[float], total: float) -> bool:
    """One point is trusted only if it leaves next to nothing over."""
    return abs(sum(shares) - total) <= TOLERANCE / 5


def _by_gradient(replay: Replay, error: OutputError, count: int, points: int) -> list[float] | None:
    shares = torch.zeros(count, dtype=torch.float64)
    directions = error.directions()
    for node, weight in zip(*numpy.polynomial.legendre.leggauss(points), strict=True):
        remaining = iter(directions)
        for calls in replay.batches():
            try:
                with torch.enable_grad():
                    scales = torch.full((count,), (node + 1) / 2, requires_grad=True)
                    outputs = replay.scaled(scales.unbind(), calls)
                    pairs = [(output, next(remaining)) for output in outputs]
                    pairs = [(y, d.to(y.dtype)) for y, d in pairs if y.requires_grad]
                    if pairs:
                        tensors, gradients = zip(*pairs, strict=True)
                        shares += torch.autograd.grad(tensors, scales, gradients)[0] * (weight / 2)
            except (RuntimeError, IndexError):
                # Not every operator has a derivative.
                return None
    return shares.tolist() if all_finite(shares) else None
