"""Checks every site of many samples cheaply.

Judging a tensor takes several runs of its subgraph. So one sample is judged in full, and the other
samples are compared with the noise found there. Those that stand out are judged later.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from numgap.analysis.aggregate.accumulator import Accumulator, site_key
from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.attribute.replay import Replay
from numgap.analysis.attribute.shares import TOLERANCE, integral
from numgap.analysis.detect.checks import Check, check_all
from numgap.analysis.detect.tolerance import FAULT_FACTOR
from numgap.analysis.explain.range_fit import RangeFit
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source, find_sources
from numgap.ir.graph import Op, ReferenceGraph
from numgap.ir.trace import Trace
from numgap.numerics.closeness import MASK
from numgap.numerics.metrics import ErrorSums, rms
from numgap.numerics.quick_sums import quick_sums

# The noise of another sample may be lower, so a tensor is suspect well before it is a fault.
_MARGIN = 4
# A tie that falls the other way moves a few elements by one step.
_RMS_STEPS, _PEAK_STEPS = 0.35, 1.5
_PEAK_OVER_RMS = 8
_ORDERS = (1, 2, 4)
_ALWAYS_ATTRIBUTED = 96
_ONE_IN, _ORDINARY_FACTOR = 8, 1.5


class Prefilter:
    def __init__(
        self, graph: ReferenceGraph, samples: Sequence[Sequence[Any]], trace: Trace, calls: int
    ) -> None:
        """It judges the first `calls` in full."""
        self.graph = graph
        self._ordinary = 0.0
        """The first window's output error for each call."""
        first = Measurement(graph, samples[:calls], replace(trace, calls=trace.calls[:calls]))
        checks = check_all(first)
        self.trusted = frozenset(first.observed)
        self.sources = find_sources(first, checks)
        self._low_precision = {
            n for n, check in checks.items() if first.format_of(check.subgraph.ops)
        }
        self._limits = {n: _limit(first, c) for n, c in checks.items() if not c.faulty_calls}

    def add_sites(
        self, totals: Accumulator, measurement: Measurement, numbers: Sequence[int]
    ) -> None:
        """`numbers` are the samples that the calls belong to."""
        totals.is_uniform &= measurement.observed == self.trusted
        for call, number in enumerate(numbers):
            actual, expected = measurement.actual[call], measurement.expected[call]
            errors = {n: quick_sums(expected[n], actual[n]) for n in sorted(measurement.observed)}
            for name in filter(errors.__contains__, self._limits):
                if (excess := _excess(errors[name], *self._limits[name])) > 1:
                    totals.suspect(name, excess, number)
            for name in self._low_precision & errors.keys():
                totals.peak = max(totals.peak, (_largest(expected[name]), -number))
            for source in self.sources if totals.is_uniform else ():
                for end, local in _local_errors(source, measurement, call, errors):
                    key = site_key(source.name, end)
                    whole = quick_sums(measurement.reference[call][end], actual[end])
                    if source.qdqs and local.count:
                        fit = _fit(measurement, self.graph.ops[end], call, local)
                        totals.fits[end] = totals.fits.get(end, RangeFit()) + fit
                    totals.local[key] = totals.local.get(key, ErrorSums()) + local
                    totals.accumulated[key] = totals.accumulated.get(key, ErrorSums()) + whole

    def add_shares(
        self,
        totals: Accumulator,
        measurement: Measurement,
        error: OutputError,
        points: int | None,
        first: int,
        size: int,
    ) -> None:
        """Integrates at `points` points. For None it takes the fewest whose shares add up.

        `first` is the number of the window's first sample, and a full window has `size` samples.
        """
        totals.total = error.total if error.is_finite and error.is_comparable else math.nan
        totals.divided = error.worst
        weight = self._weight(first, size, abs(totals.total) / len(measurement.samples))
        totals.total *= weight
        totals.is_estimated = weight != 1
        if (
            0 in (points, weight)
            or not (totals.is_uniform and error.has_gradient)
            or math.isnan(totals.total)
        ):
            return
        replay, count = Replay(measurement, self.sources), len(self.sources)
        together = [range(len(measurement.samples))]
        for order in _ORDERS if points is None else [points]:
            try:
                earned = integral(replay, error, count, (0, 1), order, together).tolist()
            except (RuntimeError, IndexError, AssertionError):
                return
            if points or abs(sum(earned) - error.total) <= TOLERANCE / 2 * abs(error.total):
                parts = zip(self.sources, earned, strict=True)
                totals.earned = {source.name: weight * part for source, part in parts}
                totals.points = order
                return

    def _weight(self, first: int, size: int, error: float) -> int:
        """Returns how many windows this one stands for in the shares, which cost most of the time.

        Beyond the first samples, one in several of the windows with an ordinary error is drawn.
        """
        self._ordinary = error if first == 0 else self._ordinary
        if not error <= _ORDINARY_FACTOR * self._ordinary:
            return 1
        # Gradually, so that no drawn window outweighs the samples before it.
        one_in = min(1 + first // _ALWAYS_ATTRIBUTED, _ONE_IN)
        # One from each run of windows, so that no stretch of the data is drawn twice or left out.
        run, place = divmod(first // size, one_in)
        return one_in * (random.Random(run).randrange(one_in) == place)


def _local_errors(
    source: Source, measurement: Measurement, call: int, errors: dict[str, ErrorSums]
) -> list[tuple[str, ErrorSums]]:
    actual = measurement.actual[call]
    if not source.qdqs:
        end = source.checks[0].subgraph.end.name
        return [(end, errors[end])]
    varying = (op for op in source.qdqs if not op.is_constant)
    return [(op.name, quick_sums(actual[op.inputs[0]], actual[op.name])) for op in varying]


def _largest(tensor: Tensor) -> float:
    """Returns the largest magnitude, without an attention mask's values."""
    if not tensor.is_floating_point() or not tensor.numel():
        return 0.0
    return tensor.where(tensor > MASK, 0).abs().max().item()


def _fit(measurement: Measurement, op: Op, call: int, error: ErrorSums) -> RangeFit:
    before, after = (measurement.actual[call][name] for name in (op.inputs[0], op.name))
    # A prime, so that it meets every channel.
    stride = 1 if before.numel() < 2**14 else 13
    qparams, is_dynamic = measurement.qparams(op, before), bool(op.qdq and op.qdq.is_dynamic)
    return RangeFit.of(before, after, qparams, error, stride, is_dynamic=is_dynamic)


def _limit(measurement: Measurement, check: Check) -> tuple[float, bool]:
    """Returns a quantized tensor's scale and True, or else the relative noise and False."""
    end = check.subgraph.end
    if end.qdq is not None:
        return min(judgement.floor for judgement in check.judgements), True
    sizes = (rms(expected[end.name]) for expected in measurement.expected)
    pairs = zip(check.judgements, sizes, strict=True)
    fractions = (judgement.floor / size for judgement, size in pairs if 0 < size < math.inf)
    return min(fractions, default=0.0), False


def _excess(sums: ErrorSums, limit: float, is_step: bool) -> float:
    if sums.error == 0:
        return 0.0
    if not (math.isfinite(sums.error) and limit and (is_step or sums.signal)):
        return math.inf
    if is_step:
        return (
            max(math.sqrt(sums.error / sums.count) / _RMS_STEPS, sums.max_abs / _PEAK_STEPS) / limit
        )
    error = max(math.sqrt(sums.error / sums.count), sums.max_abs / _PEAK_OVER_RMS)
    return error / math.sqrt(sums.signal / sums.count) / limit * _MARGIN / FAULT_FACTOR
