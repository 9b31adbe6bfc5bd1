"""Recognises a closed back end that works in a coarser format than float32 without saying so."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from numgap.analysis.measurement import Measurement
from numgap.analysis.narrow import with_rounded, with_rounded_steps
from numgap.analysis.noise import Allowance
from numgap.analysis.operand_formats import OPERAND_FORMATS, has_operands, with_operands
from numgap.analysis.spans import Span
from numgap.numerics.float_formats import NARROW, fits, format_name
from numgap.numerics.metrics import difference, rms

# Each value fits float16 by chance once in 8,192 times.
_FEWEST_VALUES = 4
_MOST_TIMES_SIMULATED = 3
_MOST_SPANS_TRIED, _LEFT_OVER = 4, 0.1


def find_hidden_formats(measurement: Measurement, wrong: Sequence[tuple[Span, int]]) -> bool:
    """Look at spans, each with a call, that seem wrong. Returns whether it explained any."""
    unknown: dict[str, list[tuple[Span, int]]] = {}
    for span, call in wrong:
        kernel = measurement.kernel(span.end.name)
        if kernel and kernel.opaque and not kernel.precision and not span.end.rounding:
            unknown.setdefault(kernel.name, []).append((span, call))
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
    measurement: Measurement, back_end: str, suspects: Sequence[tuple[Span, int]]
) -> bool:
    """A format must give one span's very error. The others need only have errors of its size."""

    def errors(span: Span, call: int, name: str) -> tuple[float, float, float]:
        """The target's error, the format's, and how far the two are apart."""
        seen, right = (v[call][span.end.name] for v in (measurement.actual, measurement.expected))
        guess = with_operands(measurement, span, call, OPERAND_FORMATS[name])
        return (
            rms(difference(right, seen)),
            rms(difference(right, guess)),
            rms(difference(guess, seen)),
        )

    products = [
        (span, call)
        for span, call in suspects
        if any(map(has_operands, span.ops)) and not measurement.operands_of(span.ops)
        if (seen := measurement.actual[call][span.end.name]).dtype is torch.float32
        if seen.shape == measurement.expected[call][span.end.name].shape
    ]
    telling = (
        (span, call)
        for span, call in products
        if measurement.actual[call][span.end.name].numel() >= _FEWEST_VALUES
    )
    for span, call in itertools.islice(telling, _MOST_SPANS_TRIED):
        misses = {name: errors(span, call, name) for name in OPERAND_FORMATS}
        name = min(misses, key=lambda name: misses[name][2])
        if misses[name][2] < _LEFT_OVER * misses[name][0]:
            sizes = ((each.end.name, *errors(each, call, name)) for each, call in products)
            ends = [end for end, own, its, _ in sizes if own <= _MOST_TIMES_SIMULATED * its]
            measurement.assume_format(ends, back_end, operands=name)
            return True
    return False


def _format_shown(measurement: Measurement, span: Span, call: int) -> torch.dtype | None:
    seen, expected = (v[call][span.end.name] for v in (measurement.actual, measurement.expected))
    if seen.dtype != torch.float32 or seen.shape != expected.shape:
        return None
    possible = [dtype for dtype in NARROW if _has_size_of(measurement, span, call, dtype)]
    for dtype in reversed(possible):
        # Zeros and whole numbers, which many faults give, fit any format.
        telling = seen[~fits(expected, dtype) & (seen != seen.round()) & seen.isfinite()]
        if fits(seen, dtype).all() and telling.unique().numel() >= _FEWEST_VALUES:
            return dtype
    allowance = Allowance(measurement, span, call, draws=1)
    for dtype in possible:
        rounded = with_rounded(measurement, span, call, dtype, only_weights=False)
        weights_only = with_rounded(measurement, span, call, dtype, only_weights=True)
        if any(allowance.excess(guess, seen) <= 1 for guess in (rounded, weights_only)):
            return dtype
    return None


def _has_size_of(measurement: Measurement, span: Span, call: int, dtype: torch.dtype) -> bool:
    """The span's error is not far above what rounding each step to the format gives."""
    seen, expected = (v[call][span.end.name] for v in (measurement.actual, measurement.expected))
    simulated = with_rounded_steps(measurement, span, call, dtype)
    if not seen.shape == expected.shape == simulated.shape:
        return False
    error, bound = (rms(difference(expected, tensor)) for tensor in (seen, simulated))
    return error <= _MOST_TIMES_SIMULATED * bound
