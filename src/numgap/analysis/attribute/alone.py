"""Divides the error by what each source does alone, where errors hide or cause one another.

In a ruined model a late tensor is clipped only because an early rounding has wrecked it, and of two
roundings that each ruin the output, undoing either changes nothing. So each source is put into the
float model by itself.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numgap.analysis.aggregate.tasks import losses
from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.attribute.replay import Replay
from numgap.analysis.padding import unpadded
from numgap.ir.store import saving_for_backward
from numgap.numerics.closeness import comparable, output_snr
from numgap.results.workload import Task

_PROBES, _MOST_MEASURED, _MOST_SUSPECTS = 8, 10, 4
_OVERLAPPING, _LARGEST_SHARE, _LARGEST_SUM = 1.5, 1.5, 2.0
_LARGE, _APART, _NEARLY = 0.2, 4, 0.7
_WORST_DB = -20.0


class Harm(NamedTuple):
    snr_db: float
    loss: float
    """The task's mean KL divergence, or else the calls' mean relative squared error."""


class Judge:
    """Scores replayed outputs: by the task if it reads logits, and else by their SNR."""

    def __init__(self, error: OutputError, task: Task | None) -> None:
        self.error, self.task = error, task if task != "embed" else None

    def harm(self, outputs: Sequence[Tensor]) -> Harm:
        error = self.error
        calls = unpadded(error.by_call(outputs), error.masks)
        snr_db = output_snr(error.reference_calls, calls)
        # Each call counts alike, or one with large outputs would decide alone.
        each = (output_snr([a], [b]) for a, b in zip(error.reference_calls, calls, strict=True))
        loss = statistics.fmean(10 ** (-max(comparable(own), _WORST_DB) / 10) for own in each)
        if self.task and math.isfinite(snr_db):
            masks = error.masks or [None] * len(calls)
            pairs = zip(error.reference_calls, calls, masks, strict=True)
            loss = torch.cat([losses(self.task, a[0], b[0], m) for a, b, m in pairs]).mean().item()
        return Harm(snr_db, loss)

    def directions(self, outputs: Sequence[Tensor], calls: range) -> list[tuple[Tensor, Tensor]]:
        chosen = [0] if self.task else self.error.worst
        pairs: list[tuple[Tensor, Tensor]] = []
        for call, own in zip(calls, self.error.by_call(outputs), strict=True):
            floats = [own[index] for index in chosen if own[index].requires_grad]
            drawn = [random_direction(y.detach(), by_kl=bool(self.task)) for y in floats]
            pairs += zip(
                floats, unpadded([drawn], self.error.masks[call : call + 1])[0], strict=True
            )
        return pairs


def random_direction(output: Tensor, *, by_kl: bool) -> Tensor:
    """Its product with a small error of the output, squared, is on average that error's loss.

    For logits, its covariance is the second derivative of the KL divergence. Drawn labels have the
    same, with far more variance where the model is sure.
    """
    noise = torch.randn_like(output)
    if not by_kl:
        return noise / (output.nan_to_num(0, 0, 0).norm().item() or 1)
    chances = output.softmax(-1)
    noise *= chances.sqrt()
    return noise - chances * noise.sum(-1, keepdim=True)


def are_absurd(shares: Sequence[float]) -> bool:
    return max(map(abs, shares), default=0) > _LARGEST_SHARE or abs(sum(shares)) > _LARGEST_SUM


def attribute_alone(
    replay: Replay, judge: Judge, shares: Sequence[float]
) -> tuple[list[float], dict[int, Harm]] | None:
    """Returns new shares, and the harm of the sources that were measured and not only estimated.

    None if `shares` can stand: the errors add up as independent ones do, or rank alike.
    """
    estimates = _estimates(replay, judge, len(shares))
    by_estimate = sorted(replay.active, key=lambda index: -estimates[index])
    by_share = sorted(replay.active, key=lambda index: -abs(shares[index]))
    if not any(estimates) and not are_absurd(shares):
        return None
    suspects = by_share[: _MOST_SUSPECTS if any(estimates) else _MOST_MEASURED]
    largest = (index for index in by_estimate[:_MOST_MEASURED] if estimates[index])
    try:
        harms = {i: judge.harm(replay.afresh(_only(i, len(shares)))) for i in {*largest, *suspects}}
        together = judge.harm(replay.scaled([1] * len(shares))).loss
    except (RuntimeError, IndexError):
        return None
    # The least of the measured losses is the nearest to linear, and sets the others' scale.
    least = min(
        (i for i in harms if estimates[i]), key=lambda i: -by_estimate.index(i), default=None
    )
    unit = 0.0 if least is None else harms[least].loss / estimates[least]
    alone = [harms[i].loss if i in harms else unit * own for i, own in enumerate(estimates)]
    if not 0 < (whole := sum(alone)) < math.inf:
        return None
    parts = [each / whole for each in alone]
    is_additive = together / _OVERLAPPING**3 < whole < _OVERLAPPING * together
    can_stand = (is_additive or _rank_alike(shares, parts)) and not are_absurd(shares)
    return None if can_stand else (parts, harms)


def _rank_alike(shares: Sequence[float], parts: Sequence[float]) -> bool:
    """The leading source is about the worst alone, and no large share is harmless alone."""
    pairs = list(zip(shares, parts, strict=True))
    is_backed = all(share < _LARGE or share < _APART * part for share, part in pairs)
    return is_backed and max(pairs)[1] >= _NEARLY * max(parts)


def _only(index: int, count: int) -> list[int]:
    return [int(each == index) for each in range(count)]


def _estimates(replay: Replay, judge: Judge, count: int) -> list[float]:
    """The squared gradients of random directions of the output, in the float model."""
    sums, batches = torch.zeros(count, dtype=torch.float64), list(replay.batches())
    probes = math.ceil(_PROBES / len(batches))
    # Not every operator has a derivative.
    with contextlib.suppress(RuntimeError, IndexError), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for calls in batches:
            with torch.enable_grad(), saving_for_backward():
                gates = torch.zeros(count, requires_grad=True)
                outputs = replay.afresh(gates.unbind(), calls)
            for _ in range(probes):
                if pairs := judge.directions(outputs, calls):
                    ends, directions = zip(*pairs, strict=True)
                    found = torch.autograd.grad(ends, gates, directions, retain_graph=True)[0]
                    sums += found.double().nan_to_num(0, 0, 0).square()
    return sums.tolist()
