"""Divides the output error among the sources.

With d the target's output minus the float model's, a source's share is how far along d it moves
the output. Averaging the gradient over the path from no errors to all errors makes the shares sum
to 1, and that sum is the check on the result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from numgap.analysis.replay import Replay
from numgap.numerics.closeness import output_snr
from numgap.numerics.metrics import all_finite, difference, energy
from numgap.results.comparison import Attribution

Outputs = Sequence[Tensor]

TOLERANCE = 0.05
_MOST_POINTS = 40
_LARGEST_REPLAY_MISS = 2.0


class OutputError:
    """The outputs of each call, from the float model and from the target."""

    def __init__(self, reference_calls: Sequence[Outputs], target_calls: Sequence[Outputs]) -> None:
        self.snr_db = output_snr(reference_calls, target_calls)
        self.reference = reference = [output for call in reference_calls for output in call]
        target = [output for call in target_calls for output in call]
        self.is_comparable = all(a.shape == b.shape for a, b in zip(reference, target, strict=True))
        self.deltas = list(map(difference, reference, target)) if self.is_comparable else []
        self.is_finite = all(map(all_finite, self.deltas))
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
    try:
        if error.is_finite and (found := _by_gradient(replay, error, count)):
            return found
    except (RuntimeError, IndexError):
        pass  # Not every operator has a derivative.
    # Shares of an error that the replay does not reproduce would mean nothing.
    if (
        abs(1 - error.fraction(replay.scaled([1] * count))) > _LARGEST_REPLAY_MISS
        and error.is_finite
    ):
        return [0.0] * count, Attribution("none")
    return by_intervention(replay, error, count, suspects), Attribution("intervention")


def by_intervention(
    replay: Replay, error: OutputError, count: int, suspects: Iterable[int]
) -> list[float]:
    """What correcting each source alone takes away."""
    shares = [0.0] * count
    whole = error.fraction(replay.scaled([1] * count))

    def removed_by(group: Sequence[int]) -> float:
        weights = [int(index not in group) for index in range(count)]
        try:
            removed = whole - error.fraction(replay.scaled(weights))
            # Later errors, put onto the mended values, can leave a function's domain.
            alone = [1 - weight for weight in weights]
            return removed if math.isfinite(removed) else error.fraction(replay.scaled(alone))
        except (RuntimeError, IndexError):
            return math.nan

    chosen = sorted(replay.active.intersection(suspects) if error.is_finite else replay.active)
    # Few sources bear on a count of infinities, so whole groups can be ruled out at once.
    pending = [[index] for index in chosen] if error.is_finite or not chosen else [chosen]
    while pending:
        group = pending.pop()
        removed = removed_by(group)
        if len(group) == 1:
            shares[group[0]] = removed if math.isfinite(removed) else 0.0
        elif removed != 0:
            pending += [group[: len(group) // 2], group[len(group) // 2 :]]
    return shares


class _Stretch(NamedTuple):
    """A part of the path, with the shares earned on it."""

    start: float
    end: float
    shares: Tensor
    miss: float
    """How far their sum is from the error that the output really gains there."""


def _by_gradient(
    replay: Replay, error: OutputError, count: int
) -> tuple[list[float], Attribution] | None:
    """Halve the stretch that misses most, until all together miss little."""
    points = 0

    @functools.cache
    def fraction_at(position: float) -> float:
        return error.fraction(replay.scaled([position] * count, jumping=()))

    def integrate(start: float, end: float, order: int) -> _Stretch:
        nonlocal points
        points += order
        half = (end - start) / 2
        shares = torch.zeros(count, dtype=torch.float64)
        for node, weight in zip(*numpy.polynomial.legendre.leggauss(order), strict=True):
            shares += _gradient(replay, error, count, start + half * (node + 1)) * half * weight
        miss = abs(shares.sum().item() - (fraction_at(end) - fraction_at(start)))
        return _Stretch(start, end, shares, miss)

    stretches = [integrate(0, 1, 1)]
    # One point is trusted only if it leaves next to nothing over.
    if stretches[0].miss > TOLERANCE / 5:
        stretches = [integrate(0, 1, 2)]
    while (miss := sum(stretch.miss for stretch in stretches)) > TOLERANCE:
        if points >= _MOST_POINTS:
            return None
        stretches.sort(key=lambda stretch: stretch.miss)
        start, end, *_ = stretches.pop()
        stretches += [integrate(start, (start + end) / 2, 2), integrate((start + end) / 2, end, 2)]
    if math.isnan(miss):
        return None
    shares = torch.stack([stretch.shares for stretch in stretches]).sum(0)
    shares += _of_jumps(replay, error, count, fraction_at(1))
    return (shares.tolist(), Attribution("gradient", points)) if all_finite(shares) else None


def _of_jumps(replay: Replay, error: OutputError, count: int, reached: float) -> Tensor:
    """An overflow has no gradient, so these come in after all other errors, one at a time."""
    shares = torch.zeros(count, dtype=torch.float64)
    jumping: set[int] = set()
    owner = None
    # Half of a mask's changes, without those of the sum that it goes into, would open it.
    for group in filter(None, [replay.masks, *({index} for index in sorted(replay.abrupt))]):
        jumping |= group
        owner = min(group) if owner is None else owner
        fraction = error.fraction(replay.scaled([1] * count, jumping=jumping))
        # An infinity that a later step clamps again is still the first one's doing.
        if math.isfinite(fraction):
            shares[owner], reached, owner = fraction - reached, fraction, None
    return shares if owner is None else shares + math.nan


def _gradient(replay: Replay, error: OutputError, count: int, position: float) -> Tensor:
    gradient = torch.zeros(count, dtype=torch.float64)
    directions = iter(error.directions())
    for calls in replay.batches():
        with torch.enable_grad():
            scales = torch.full((count,), position, requires_grad=True)
            replayed = replay.scaled(scales.unbind(), calls, jumping=())
            pairs = [(output, next(directions)) for output in replayed]
            if pairs := [(y, d.to(y.dtype)) for y, d in pairs if y.requires_grad]:
                outputs, weights = zip(*pairs, strict=True)
                gradient += torch.autograd.grad(outputs, scales, weights)[0]
    return gradient
