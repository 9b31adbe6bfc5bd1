"""What one pass learns about a tensor, the statistics that follow from it, and how parts merge."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

STANDARD = ("min", "max", "mean", "std", "l1_norm", "l2_norm", "cur_amax", "dynamic_range")
FREE = (*STANDARD, "rms", "nan_count", "inf_count", "nonfinite_count")
"""The statistics that every full pass yields."""
HISTOGRAM = "exponent_histogram"
NAMES = (*FREE, "kurtosis", HISTOGRAM)

BinCounts = tuple[tuple[int, int], ...]


class Extras(NamedTuple):
    """The costly work, which a pass does only on request."""

    kurtosis: bool
    histogram: bool

    @classmethod
    def needed_for(cls, names: Collection[str]) -> Extras:
        return cls("kurtosis" in names, HISTOGRAM in names)


@dataclass(frozen=True, slots=True)
class Summary:
    """A field that the pass did not measure is NaN. One NaN element makes `min` and `max` NaN."""

    count: int
    min: float
    max: float
    smallest: float = math.nan
    """The smallest nonzero magnitude, or infinity if there is none."""
    total: float = math.nan
    l1: float = math.nan
    m2: float = math.nan
    """The sum of squared distances from the mean. `m3` and `m4` sum the higher powers."""
    m3: float = math.nan
    m4: float = math.nan
    nan_count: int = 0
    inf_count: int = 0
    histogram: BinCounts | None = None
    """Sorted (exponent, count) pairs."""

    @classmethod
    def from_row(
        cls, row: Sequence[float], kurtosis: bool, histogram: BinCounts | None = None
    ) -> Summary:
        """Makes a summary from a back end's figures, which are in the order of the fields."""
        count, low, high, smallest, total, l1, m2, m3, m4, nans, infinities = row
        if nans:
            low = high = smallest = total = l1 = m2 = m3 = m4 = math.nan
        elif infinities:
            total = sum(extreme for extreme in (low, high) if math.isinf(extreme))
            l1 = math.inf
            m2 = m3 = m4 = math.nan
        elif low == high or m2 < 0:
            m2 = m3 = m4 = 0.0
        moments = (total, l1, m2, m3, m4) if kurtosis else (total, l1, m2, math.nan, math.nan)
        return cls(int(count), low, high, smallest, *moments, int(nans), int(infinities), histogram)

    def statistic(self, name: str) -> float:
        if name not in _FORMULAS:
            raise ValueError(f"'{name}' is not a scalar statistic. Use one of {list(_FORMULAS)}.")
        return _FORMULAS[name](self)

    @property
    def exponents(self) -> dict[int, int]:
        """How many finite nonzero elements have each value of floor(log2|x|)."""
        if self.histogram is None:
            raise ValueError(f"The pass did not count exponents. Ask it for '{HISTOGRAM}'.")
        return dict(self.histogram)

    def repeated(self, times: int) -> Summary:
        """Returns the summary as if every element occurred that many times."""
        if times == 1:
            return self
        sums = ("count", "total", "l1", "m2", "m3", "m4", "nan_count", "inf_count")
        histogram = self.histogram and tuple((key, n * times) for key, n in self.histogram)
        scaled = {name: getattr(self, name) * times for name in sums}
        return dataclasses.replace(self, **scaled, histogram=histogram)

    def to_list(self) -> list[Any]:
        """Returns it as JSON data.

        NaN becomes None, so that the lists of equal summaries compare equal.
        """
        numbers = (getattr(self, name) for name in _NUMBERS)
        pairs = None if self.histogram is None else [list(pair) for pair in self.histogram]
        return [*(None if math.isnan(number) else number for number in numbers), pairs]

    @classmethod
    def from_list(cls, values: Sequence[Any]) -> Summary:
        fields: list[Any] = [math.nan if value is None else value for value in values[:-1]]
        fields.append(None if values[-1] is None else tuple(map(tuple, values[-1])))
        return cls(*fields)


_NUMBERS = tuple(field.name for field in dataclasses.fields(Summary))[:-1]
EMPTY = Summary(0, math.nan, math.nan, math.inf, 0.0, 0.0, 0.0, 0.0, 0.0, histogram=())


def histogram_of(counts: Iterable[float], lowest_exponent: int) -> BinCounts:
    return tuple((key, int(n)) for key, n in enumerate(counts, lowest_exponent) if n)


def moved(
    count: float, s1: float, s2: float, s3: float, s4: float, by: float
) -> tuple[float, float, float]:
    """Returns the sums of the second to fourth powers of x + `by`, from those of the powers
    of x.
    """
    return (
        s2 + by * (2 * s1 + by * count),
        s3 + by * (3 * s2 + by * (3 * s1 + by * count)),
        s4 + by * (4 * s3 + by * (6 * s2 + by * (4 * s1 + by * count))),
    )


def merged(parts: Sequence[Summary]) -> Summary:
    """Returns the summary of the concatenated tensors.

    Moments move to the common mean (Chan, Pébay).
    """
    parts = [part for part in parts if part.count]
    if len(parts) < 2:
        return parts[0] if parts else EMPTY
    count = sum(part.count for part in parts)
    total = sum(part.total for part in parts)
    moments = [
        moved(part.count, 0.0, part.m2, part.m3, part.m4, part.total / part.count - total / count)
        for part in parts
    ]
    has_nan = any(math.isnan(part.min) for part in parts)
    row = (
        count,
        math.nan if has_nan else min(part.min for part in parts),
        math.nan if has_nan else max(part.max for part in parts),
        min(part.smallest for part in parts),
        total,
        sum(part.l1 for part in parts),
        *map(sum, zip(*moments, strict=True)),
        sum(part.nan_count for part in parts),
        sum(part.inf_count for part in parts),
    )
    kurtosis = not any(math.isnan(part.m4) for part in parts)
    return Summary.from_row(row, kurtosis, _merged_histogram(parts))


def _merged_histogram(parts: Sequence[Summary]) -> BinCounts | None:
    counts: Counter[int] = Counter()
    for part in parts:
        if part.histogram is None:
            return None
        counts.update(part.exponents)
    return tuple(sorted(counts.items()))


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else math.nan


def _amax(summary: Summary) -> float:
    return max(abs(summary.min), abs(summary.max))


def _l2_norm(summary: Summary) -> float:
    if summary.count == 0 or summary.inf_count:
        return summary.l1
    return math.hypot(math.sqrt(summary.m2), summary.total / math.sqrt(summary.count))


def _dynamic_range(summary: Summary) -> float:
    amax = _amax(summary)
    return 0.0 if amax == 0 else math.log2(amax) - math.log2(summary.smallest)


_FORMULAS: dict[str, Callable[[Summary], float]] = {
    "min": lambda s: s.min,
    "max": lambda s: s.max,
    "mean": lambda s: _ratio(s.total, s.count),
    "std": lambda s: math.sqrt(_ratio(s.m2, s.count - 1)),
    "l1_norm": lambda s: s.l1,
    "l2_norm": _l2_norm,
    "cur_amax": _amax,
    "dynamic_range": _dynamic_range,
    "rms": lambda s: _ratio(_l2_norm(s), math.sqrt(s.count)),
    "nan_count": lambda s: float(s.nan_count),
    "inf_count": lambda s: float(s.inf_count),
    "nonfinite_count": lambda s: float(s.nan_count + s.inf_count),
    "kurtosis": lambda s: _ratio(_ratio(s.m4, s.m2) * s.count, s.m2),
}
