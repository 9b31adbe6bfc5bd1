"""How close two sets of outputs are, where a few huge values could drown all the others."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.numerics.levels import MATCH_DB
from numgap.numerics.metrics import ErrorSums, OutputMetrics, chunks, decibels, difference, sums_of

MASK = -6e4
"""An attention mask's values lie below this, in any format."""
_DROWNED_DB = 40.0
# In powers of two: a band of its own starts at 512 or more, and at least 128 times above the rest.
_HUGE, _GAP = 10, 7
_ZERO = -2000
SHORT_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16)
_MOST_LABELS = 32
_NEARLY_A_MATCH_DB = MATCH_DB - 0.1
_AS_BAD_DB = 3.0


def comparable(snr_db: float) -> float:
    """For sorting: NaN is worse than any level."""
    return -math.inf if math.isnan(snr_db) else snr_db


def bands(reference: Tensor) -> list[Tensor]:
    """Masks that part huge values, such as those of an attention mask, from the rest."""
    if not has_huge_values(reference):
        return [torch.ones((), dtype=torch.bool).expand(reference.shape)]
    finite = reference.double().nan_to_num(0, 0, 0)
    exponents = finite.frexp().exponent.masked_fill(finite == 0, _ZERO)
    present = exponents.unique()
    starts = present[1:][(present.diff() >= _GAP) & (present[1:] >= _HUGE)]
    band = torch.bucketize(exponents.contiguous(), starts, right=True)
    return [band == index for index in range(len(starts) + 1)]


def has_huge_values(tensor: Tensor) -> bool:
    """Whether `bands` may find more than one band."""
    parts = (part.float().nan_to_num(0, 0, 0) for part in chunks(tensor) if len(part))
    return any(part.abs_().max() >= 2 ** (_HUGE - 1) for part in parts)


def is_discrete(tensor: Tensor) -> bool:
    """Indices and booleans are right or wrong. Pixels and sound samples can be near."""
    if tensor.is_floating_point() or tensor.is_complex():
        return False
    return tensor.dtype not in SHORT_INTEGERS or tensor.int().unique().numel() <= _MOST_LABELS


@dataclass
class BandSums:
    """One output's error: in its ordinary values, in its huge ones, and in its indices."""

    ordinary: ErrorSums = field(default_factory=ErrorSums)
    huge: ErrorSums = field(default_factory=ErrorSums)
    discrete: ErrorSums = field(default_factory=ErrorSums)
    wrong: int = 0
    """How many of the discrete values differ."""
    nans: int = 0
    """In the reference."""

    @classmethod
    def of(cls, reference: Tensor, target: Tensor) -> BandSums:
        is_comparable = reference.shape == target.shape
        if is_comparable and is_discrete(reference):
            wrong = int(difference(reference, target).count_nonzero())
            return cls(discrete=sums_of(reference, target), wrong=wrong)
        if not is_comparable or (lowest := bands(reference)[0]).all():
            sums = cls(sums_of(reference, target))
        else:
            ordinary, huge = (sums_of(reference[part], target[part]) for part in (lowest, ~lowest))
            sums = cls(ordinary, huge)
        sums.nans = int(reference.isnan().sum()) if sums.whole.reference_nonfinite else 0
        return sums

    def __add__(self, other: BandSums) -> BandSums:
        return BandSums(*(mine + getattr(other, name) for name, mine in vars(self).items()))

    @property
    def whole(self) -> ErrorSums:
        return self.ordinary + self.huge + self.discrete

    @property
    def worst_db(self) -> float:
        return min(self.ordinary.snr_db, self.huge.snr_db, self._discrete_db, key=comparable)

    @property
    def is_drowned(self) -> bool:
        """Its huge values would hide the error of the others, or the other way round."""
        pooled = (self.ordinary + self.huge).snr_db
        worst = min(self.ordinary.snr_db, self.huge.snr_db)
        return worst < MATCH_DB and (pooled >= MATCH_DB or pooled > worst + _DROWNED_DB)

    @property
    def snr_db(self) -> float:
        if self.is_drowned:
            return self.worst_db
        return min((self.ordinary + self.huge).snr_db, self._discrete_db, key=comparable)

    def metrics(self, custom: float | None) -> OutputMetrics:
        figures: dict[str, Any] = asdict(self.whole.metrics(custom)) | {"snr_db": self.snr_db}
        wrong = self.wrong if self.discrete.count else None
        return OutputMetrics(**figures, count=self.whole.count, wrong=wrong)

    @property
    def _discrete_db(self) -> float:
        if not self.wrong:
            return math.inf
        return min(decibels(self.discrete.count, self.wrong), _NEARLY_A_MATCH_DB)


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


def snr_of(outputs: Sequence[BandSums]) -> float:
    """The SNR of the worst output."""
    return min((output.snr_db for output in outputs), key=comparable, default=math.inf)


def worst_outputs(outputs: Sequence[BandSums]) -> list[int]:
    """The position of the worst output, and of those that are about as bad."""
    limit = comparable(snr_of(outputs)) + _AS_BAD_DB
    return [index for index, output in enumerate(outputs) if comparable(output.snr_db) <= limit]


def output_snr(reference: Sequence[Sequence[Tensor]], target: Sequence[Sequence[Tensor]]) -> float:
    return snr_of(output_sums(reference, target))
