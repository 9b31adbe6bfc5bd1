"""Attributes the output error to its sources by integrated gradients.

With d the target's output minus the float model's, a source's share is how far along d it moves the
output. Averaging the gradient over the path from no errors to all errors makes the shares sum to 1,
and that sum is the check on the result.
"""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.attribute.replay import Replay
from numgap.ir.store import saving_for_backward
from numgap.numerics.metrics import all_finite
from numgap.results.comparison import Attribution

TOLERANCE = 0.05
MOST_INTERVENTIONS = 400
"""Each one replays the whole graph, so without a limit the time would be quadratic."""
_MOST_POINTS = 40
# A replay of a backward pass makes tensors of the weights' size, and so gets fewer tries.
_MOST_JOINT_INTERVENTIONS, _MOST_JOINT_POINTS, _LARGEST_JOINT_MISS = 64, 10, 0.3
_LARGEST_REPLAY_MISS = 2.0
# In the replay, nan_to_num turns an infinity into the largest float32.
_NEARLY_INFINITE = 1e12


def attribute_error(
    replay: Replay, error: OutputError, count: int, suspects: Iterable[int]
) -> tuple[list[float], Attribution]:
    """Shares for `count` sources. If gradients fail, only `suspects` are tried one by one."""
    if not error.is_comparable or not error.total:
        return [0.0] * count, Attribution("none")
    try:
        if error.is_finite and error.has_gradient and (found := _by_gradient(replay, error, count)):
            return found
    except (RuntimeError, IndexError, AssertionError):
        pass  # Not every operator has a derivative.
    # Shares of an error that the replay does not reproduce would mean nothing.
    if (
        abs(1 - error.fraction(replay.scaled([1] * count))) > _LARGEST_REPLAY_MISS
        and error.is_finite
    ):
        return [0.0] * count, Attribution("none")
    return by_intervention(replay, error, count, suspects), Attribution("intervention")


def most_interventions(replay: Replay) -> int:
    return _MOST_JOINT_INTERVENTIONS if replay.has_gradients else MOST_INTERVENTIONS


def by_intervention(
    replay: Replay, error: OutputError, count: int, suspects: Iterable[int]
) -> list[float]:
    """What correcting each source alone takes away.

    Many sources are searched by halves, the most promising first. Those not reached get 0.
    """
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
    one_by_one = (error.is_finite and len(chosen) <= most_interventions(replay)) or not chosen
    groups = [[index] for index in chosen] if one_by_one else [chosen]
    pending = [(0.0, group) for group in groups]
    for _ in range(most_interventions(replay)):
        if not pending:
            break
        group = heapq.heappop(pending)[1]
        removed = removed_by(group)
        if len(group) == 1:
            shares[group[0]] = removed if math.isfinite(removed) else 0.0
        elif removed != 0:
            # By the share of each member, so that the search reaches single sources.
            priority = -abs(removed) / len(group) if math.isfinite(removed) else -math.inf
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                heapq.heappush(pending, (priority, half))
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
        shares = integral(replay, error, count, (start, end), order) / error.total
        miss = abs(shares.sum().item() - (fraction_at(end) - fraction_at(start)))
        return _Stretch(start, end, shares, miss)

    stretches = [integrate(0, 1, 1)]
    # One point is trusted only if it leaves next to nothing over.
    if stretches[0].miss > TOLERANCE / 5:
        stretches = [integrate(0, 1, 2)]
    while (miss := sum(stretch.miss for stretch in stretches)) > TOLERANCE:
        if replay.has_gradients and points >= _MOST_JOINT_POINTS:
            if miss > _LARGEST_JOINT_MISS:
                return None
            break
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
    """Overflows have no gradient, so each is added in turn after all other errors."""
    shares = torch.zeros(count, dtype=torch.float64)
    jumping: set[int] = set()
    owner = last = None
    # Half of a mask's changes, without those of the sum that it goes into, would open it.
    for group in filter(None, [replay.masks, *({index} for index in sorted(replay.abrupt))]):
        jumping |= group
        if owner is None:
            owner = last if last is not None and group <= replay.clamping else min(group)
        fraction = error.fraction(replay.scaled([1] * count, jumping=jumping))
        # An infinity that a later step clamps again is still the first one's doing.
        if abs(fraction) < _NEARLY_INFINITE:
            shares[owner] += fraction - reached
            reached, last, owner = fraction, owner, None
    return shares if owner is None else shares + math.nan


def integral(
    replay: Replay,
    error: OutputError,
    count: int,
    stretch: tuple[float, float],
    order: int,
    batches: Sequence[range] | None = None,
) -> Tensor:
    """What each source adds to `error.total` on a stretch of the path, from `order` points."""
    start, half = stretch[0], (stretch[1] - stretch[0]) / 2
    added = torch.zeros(count, dtype=torch.float64)
    for node, weight in zip(*numpy.polynomial.legendre.leggauss(order), strict=True):
        for calls in batches or replay.batches():
            with torch.enable_grad(), saving_for_backward():
                scales = torch.full((count,), start + half * (node + 1), requires_grad=True)
                pulls = error.pulls(replay.scaled(scales.unbind(), calls, jumping=()), calls)
                if pulls := [(y, pull.to(y.dtype)) for y, pull in pulls if y.requires_grad]:
                    outputs, weights = zip(*pulls, strict=True)
                    gradient = torch.autograd.grad(outputs, scales, weights)[0]
                    added += gradient.double() * error.unit * half * weight
    return added
