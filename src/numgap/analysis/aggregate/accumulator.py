"""Accumulates a data set's figures as sums that merge in any order."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import TypeVar

from numgap.analysis.aggregate.tasks import TaskSums
from numgap.analysis.attribute.shares import TOLERANCE
from numgap.analysis.explain.range_fit import RangeFit
from numgap.numerics.closeness import BandSums, comparable, snr_of, worst_outputs
from numgap.numerics.metrics import ErrorSums
from numgap.results.comparison import Site

MOST_WORST = 5

T = TypeVar("T", ErrorSums, RangeFit, float)


@dataclass
class Accumulator:
    samples: int = 0
    calls: int = 0
    outputs: list[BandSums] = field(default_factory=list)
    task: TaskSums = field(default_factory=TaskSums)
    metric: float = 0.0
    worst: list[tuple[float, int]] = field(default_factory=list)
    """The lowest SNRs, each with the number of its sample."""
    local: dict[str, ErrorSums] = field(default_factory=dict)
    accumulated: dict[str, ErrorSums] = field(default_factory=dict)
    """The keys here and in `local` are those of `site_key`."""
    fits: dict[str, RangeFit] = field(default_factory=dict)
    """How each Q/DQ pair's values lie in its range, by the pair's name."""
    earned: dict[str, float] = field(default_factory=dict)
    """Each site's part of `total`."""
    total: float = 0.0
    divided: list[int] = field(default_factory=list)
    """The positions of the outputs whose error `total` is."""
    points: int = 0
    is_estimated: bool = False
    """`earned` and `total` come from a random part of the samples."""
    suspects: dict[str, tuple[float, int]] = field(default_factory=dict)
    """Each operator's largest error, in multiples of the prefilter's limit, and its sample."""
    peak: tuple[float, int] = (0.0, 0)
    """The largest low-precision value and its sample, negated so that the earliest wins a tie."""
    is_uniform: bool = True
    """Every sample had the same sites."""
    is_faithful: bool = True

    @property
    def snr_db(self) -> float:
        return snr_of(self.outputs)

    def add(self, other: Accumulator) -> None:
        self.samples += other.samples
        self.calls += other.calls
        pairs = itertools.zip_longest(self.outputs, other.outputs, fillvalue=BandSums())
        self.outputs = [mine + theirs for mine, theirs in pairs]
        self.task += other.task
        self.metric += other.metric
        ranked = sorted(self.worst + other.worst, key=lambda each: (comparable(each[0]), each[1]))
        # A sample whose calls take several control-flow paths counts with its worst.
        firsts = {sample: (snr_db, sample) for snr_db, sample in reversed(ranked)}
        self.worst = [each for each in ranked if firsts[each[1]] == each][:MOST_WORST]
        _add_each(self.local, other.local)
        _add_each(self.accumulated, other.accumulated)
        _add_each(self.fits, other.fits)
        _add_each(self.earned, other.earned)
        self.total += other.total
        self.divided = self.divided or other.divided
        self.points = max(self.points, other.points)
        for name, (excess, sample) in other.suspects.items():
            self.suspect(name, excess, sample)
        self.peak = max(self.peak, other.peak)
        self.is_estimated |= other.is_estimated
        self.is_uniform &= other.is_uniform
        self.is_faithful &= other.is_faithful

    def suspect(self, name: str, excess: float, sample: int) -> None:
        known = self.suspects.get(name)
        if known is None or (excess, -sample) > (known[0], -known[1]):
            self.suspects[name] = excess, sample

    def pool(self, site: Site, end: str) -> None:
        """Gives a site the figures of all samples. The user's comparator has seen only a few."""
        if self.is_uniform and (key := site_key(site.name, end)) in self.local:
            local, accumulated = self.local[key].metrics(), self.accumulated[key].metrics()
            site.local = dataclasses.replace(local, custom=site.local.custom)
            site.accumulated = dataclasses.replace(accumulated, custom=site.accumulated.custom)

    def shares_of(self, names: list[str]) -> list[float] | None:
        """Returns the pooled shares, or None if they are of other sites or do not add up."""
        if not (self.is_uniform and self.total and self.earned.keys() == set(names)):
            return None
        if worst_outputs(self.outputs) != self.divided:
            return None
        shares = [self.earned[name] / self.total for name in names]
        return shares if abs(1 - sum(shares)) <= TOLERANCE else None


def site_key(site: str, end: str) -> str:
    """A site may have several Q/DQ pairs, and each has its own sums."""
    return f"{site} at {end}"


def _add_each(sums: dict[str, T], others: dict[str, T]) -> None:
    for key, other in others.items():
        sums[key] = sums[key] + other if key in sums else other
