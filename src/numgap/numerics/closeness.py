"""How close two sets of outputs are, where a few huge values could drown all the others."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from numgap.numerics.metrics import ErrorSums, sums_of

MATCH_DB = 80.0
"""Outputs at least this close are the same but for float32 rounding."""
MASK = -6e4
"""An attention mask's values lie below this, in any format."""
_DROWNED_DB = 40.0
# In powers of two: a band of its own starts at 512 or more, and at least 128 times above the rest.
_HUGE, _GAP = 10, 7
_ZERO = -2000


def comparable(snr_db: float) -> float:
    """For sorting: NaN is worse than any level."""
    return -math.inf if math.isnan(snr_db) else snr_db


def bands(reference: Tensor) -> list[Tensor]:
    """Masks that part huge values, such as those of an attention mask, from the rest."""
    finite = reference.double().nan_to_num(0, 0, 0)
    if finite.numel() == 0 or finite.abs().max() < 2 ** (_HUGE - 1):
        return [torch.ones_like(finite, dtype=torch.bool)]
    exponents = finite.frexp().exponent.masked_fill(finite == 0, _ZERO)
    present = exponents.unique()
    starts = present[1:][(present.diff() >= _GAP) & (present[1:] >= _HUGE)]
    band = torch.bucketize(exponents.contiguous(), starts, right=True)
    return [band == index for index in range(len(starts) + 1)]


@dataclass
class BandSums:
    """One output's error, in its ordinary values and in its huge ones."""

    ordinary: ErrorSums = field(default_factory=ErrorSums)
    huge: ErrorSums = field(default_factory=ErrorSums)

    @classmethod
    def of(cls, reference: Tensor, target: Tensor) -> BandSums:
        if reference.shape != target.shape or (lowest := bands(reference)[0]).all():
            return cls(sums_of(reference, target))
        return cls(*(sums_of(reference[part], target[part]) for part in (lowest, ~lowest)))

    def __add__(self, other: BandSums) -> BandSums:
        return BandSums(self.ordinary + other.ordinary, self.huge + other.huge)

    @property
    def whole(self) -> ErrorSums:
        return self.ordinary + self.huge

    @property
    def worst_db(self) -> float:
        return min(self.ordinary.snr_db, self.huge.snr_db, key=comparable)


def worst_band_db(pairs: Sequence[tuple[Tensor, Tensor]]) -> float:
    """The lower SNR of the ordinary and the huge values, over several calls of one output."""
    return sum(itertools.starmap(BandSums.of, pairs), BandSums()).worst_db


def output_sums(
    reference: Sequence[Sequence[Tensor]], target: Sequence[Sequence[Tensor]]
) -> list[BandSums]:
    """For each output, over all calls."""
    pairs = zip(reference, target, strict=True)
    calls = [[BandSums.of(*pair) for pair in zip(a, b, strict=True)] for a, b in pairs]
    return [sum(own, BandSums()) for own in zip(*calls, strict=True)]


def pooled_db(outputs: Sequence[BandSums]) -> float:
    return sum((output.whole for output in outputs), ErrorSums()).snr_db


def snr_of(outputs: Sequence[BandSums]) -> float:
    """The SNR over all outputs, or that of the worst part if the others would hide it."""
    pooled = pooled_db(outputs)
    worst = min((output.worst_db for output in outputs), default=pooled)
    is_hidden = worst < MATCH_DB and (pooled >= MATCH_DB or pooled > worst + _DROWNED_DB)
    return worst if is_hidden else pooled


def output_snr(reference: Sequence[Sequence[Tensor]], target: Sequence[Sequence[Tensor]]) -> float:
    return snr_of(output_sums(reference, target))
