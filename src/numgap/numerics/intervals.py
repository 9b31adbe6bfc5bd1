"""95% confidence intervals of figures whose values come in clusters, such as a text's tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence

_NORMAL = 1.959964
_STUDENT = (12.706, 4.303, 3.182, 2.776)
"""The quantiles for the first degrees of freedom, where a series is too coarse."""


def mean_interval(sums: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """For the mean of values that are not negative. Each cluster has a sum and a count.

    It is symmetric in the logarithm, since losses are skewed. One cluster gives no bounds.
    """
    mean = sum(sums) / sum(counts)
    if len(sums) < 2:
        return 0.0, math.inf
    if not 0 < mean < math.inf:
        return mean, mean
    factor = math.exp(_student(len(sums) - 1) * math.sqrt(_variance(sums, counts)) / mean)
    return mean / factor, mean * factor


def proportion_interval(hits: Sequence[int], counts: Sequence[int]) -> tuple[float, float]:
    """Wilson's interval, for as many independent trials as the clusters are worth."""
    part, trials = sum(hits) / sum(counts), float(sum(counts))
    if trials > len(counts) > 1 and (variance := _variance(hits, counts)):
        trials = min(max(part * (1 - part) / variance, len(counts)), trials)
    pull = _NORMAL**2 / trials
    half = math.sqrt(pull * part * (1 - part) + pull**2 / 4)
    low, high = ((part + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1))
    return min(max(low, 0.0), part), max(min(high, 1.0), part)


def _variance(sums: Sequence[float], counts: Sequence[int]) -> float:
    """Of the mean, from how far each cluster lies from it."""
    mean, clusters = sum(sums) / sum(counts), len(sums)
    squares = sum((own - mean * count) ** 2 for own, count in zip(sums, counts, strict=True))
    return squares * clusters / (clusters - 1) / sum(counts) ** 2


def _student(freedom: int) -> float:
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    return _NORMAL + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5559 / freedom**3
