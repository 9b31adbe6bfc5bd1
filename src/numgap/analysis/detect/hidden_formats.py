"""Recognises a closed back end that works in a coarser format than float32 without saying so."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from numgap.analysis.detect.low_precision import with_rounded, with_rounded_steps
from numgap.analysis.detect.operand_formats import OPERAND_FORMATS, has_operands, with_operands
from numgap.analysis.detect.tolerance import Tolerance
from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import Subgraph
from numgap.numerics.float_formats import LOW_PRECISION, fits, format_name
from numgap.numerics.metrics import difference, rms

# Each value fits float16 by chance once in 8,192 times.
_FEWEST_VALUES = 4
_MOST_TIMES_SIMULATED = 3
_MOST_SPANS_TRIED, _LEFT_OVER = 4, 0.1


def find_hidden_formats(measurement: Measurement, wrong: Sequence[tuple[Subgraph, int]]) -> bool:
    """Tries coarser formats on subgraphs that seem wrong. Returns whether one explained any."""
    unknown: dict[str, list[tuple[Subgraph, int]]] = {}
    for subgraph, call in wrong:
        kernel = measurement.kernel(subgraph.end.name)
        # Nobody chooses a format for the backward pass alone.
        is_chosen = not (subgraph.end.qdq or subgraph.end.is_backward)
        if kernel and kernel.opaque and not kernel.precision and is_chosen:
            unknown.setdefault(kernel.name, []).append((subgraph, call))
    is_found = False
    for name, suspects in unknown.items():
        dtype = next(filter(None, (_format_shown(measurement, *each) for each in suspects)), None)
        if dtype is None:
            is_found |= _find_operand_format(measurement, name, suspects)
            continue
        # A back end may keep some kernels in float32, and those have no claim to the allowance.
        narrow = [
            end
            for end in measurement.observed
            if (kernel := measurement.kernel(end)) and kernel.name == name
            if all(fits(actual[end], dtype).all() for actual in measurement.actual)
        ]
        narrow += [s.end.name for s, call in suspects if _has_size_of(measurement, s, call, dtype)]
        measurement.assume_format(narrow, name, precision=format_name(dtype))
        is_found = True
    return is_found


def _find_operand_format(
    measurement: Measurement, back_end: str, suspects: Sequence[tuple[Subgraph, int]]
) -> bool:
    """A format must reproduce one subgraph's error exactly, and the size of the others'."""

    def errors(subgraph: Subgraph, call: int, name: str) -> tuple[float, float, float]:
        """The target's error, the format's, and how far the two are apart."""
        seen, right = (
            v[call][subgraph.end.name] for v in (measurement.actual, measurement.expected)
        )
        guess = with_operands(measurement, subgraph, call, OPERAND_FORMATS[name])
        return (
            rms(difference(right, seen)),
            rms(difference(right, guess)),
            rms(difference(guess, seen)),
        )

    products = [
        (subgraph, call)
        for subgraph, call in suspects
        if any(map(has_operands, subgraph.ops)) and not measurement.operands_of(subgraph.ops)
        if (seen := measurement.actual[call][subgraph.end.name]).dtype is torch.float32
        if seen.shape == measurement.expected[call][subgraph.end.name].shape
    ]
    telling = (
        (subgraph, call)
        for subgraph, call in products
        if measurement.actual[call][subgraph.end.name].numel() >= _FEWEST_VALUES
    )
    for subgraph, call in itertools.islice(telling, _MOST_SPANS_TRIED):
        misses = {name: errors(subgraph, call, name) for name in OPERAND_FORMATS}
        name = min(misses, key=lambda name: misses[name][2])
        if misses[name][2] < _LEFT_OVER * misses[name][0]:
            sizes = ((each.end.name, *errors(each, call, name)) for each, call in products)
            ends = [end for end, own, its, _ in sizes if own <= _MOST_TIMES_SIMULATED * its]
            measurement.assume_format(ends, back_end, operands=name)
            return True
    return False


def _format_shown(measurement: Measurement, subgraph: Subgraph, call: int) -> torch.dtype | None:
    seen, expected = (
        v[call][subgraph.end.name] for v in (measurement.actual, measurement.expected)
    )
    # Any format gives zeros for tiny values, and so does a float32 kernel that squares them.
    if seen.dtype != torch.float32 or seen.shape != expected.shape or not seen.any():
        return None
    possible = [
        dtype for dtype in LOW_PRECISION if _has_size_of(measurement, subgraph, call, dtype)
    ]
    for dtype in reversed(possible):
        # Zeros and whole numbers, which many faults give, fit any format.
        telling = seen[~fits(expected, dtype) & (seen != seen.round()) & seen.isfinite()]
        if fits(seen, dtype).all() and telling.unique().numel() >= _FEWEST_VALUES:
            return dtype
    tolerance = Tolerance(measurement, subgraph, call, draws=1)
    for dtype in possible:
        rounded = with_rounded(measurement, subgraph, call, dtype, only_weights=False)
        weights_only = with_rounded(measurement, subgraph, call, dtype, only_weights=True)
        if any(tolerance.excess(guess, seen) <= 1 for guess in (rounded, weights_only)):
            return dtype
    return None


def _has_size_of(
    measurement: Measurement, subgraph: Subgraph, call: int, dtype: torch.dtype
) -> bool:
    """The subgraph's error is not far above what rounding each step to the format gives."""
    seen, expected = (
        v[call][subgraph.end.name] for v in (measurement.actual, measurement.expected)
    )
    simulated = with_rounded_steps(measurement, subgraph, call, dtype)
    if not seen.shape == expected.shape == simulated.shape:
        return False
    error, bound = (rms(difference(expected, tensor)) for tensor in (seen, simulated))
    return error <= _MOST_TIMES_SIMULATED * bound
