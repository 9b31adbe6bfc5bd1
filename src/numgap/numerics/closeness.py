"""How close two sets of outputs are, where a few huge values could drown all the others."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from numgap.numerics.metrics import measure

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


def worst_band_db(pairs: Sequence[tuple[Tensor, Tensor]]) -> float:
    """The lower SNR of the ordinary and the huge values, over several calls of one output."""
    ordinary, huge = [], []
    for reference, target in pairs:
        if reference.shape != target.shape:
            return measure(pairs).snr_db
        lowest = bands(reference)[0]
        ordinary.append((reference[lowest], target[lowest]))
        huge.append((reference[~lowest], target[~lowest]))
    figures = measure(ordinary).snr_db, measure(huge).snr_db
    return math.nan if any(map(math.isnan, figures)) else min(figures)


def output_snr(reference: Sequence[Sequence[Tensor]], target: Sequence[Sequence[Tensor]]) -> float:
    """The SNR over all calls and outputs, or that of the worst part if the others would hide it."""
    calls = [list(zip(a, b, strict=True)) for a, b in zip(reference, target, strict=True)]
    pooled = measure(pair for call in calls for pair in call).snr_db
    worst = min(map(worst_band_db, zip(*calls, strict=True)), default=pooled)
    is_hidden = worst < MATCH_DB and (pooled >= MATCH_DB or pooled > worst + _DROWNED_DB)
    return worst if is_hidden else pooled
