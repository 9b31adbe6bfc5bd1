"""Recognises a closed back end that works in a narrow format without saying so."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from numgap.analysis.measurement import Measurement
from numgap.analysis.narrow import with_rounded, with_rounded_steps
from numgap.analysis.noise import Allowance
from numgap.analysis.spans import Span
from numgap.numerics.float_formats import NARROW, fits, format_name
from numgap.numerics.metrics import difference, rms

# Each value fits float16 by chance once in 8,192 times.
_FEWEST_VALUES = 4
_MOST_TIMES_SIMULATED = 3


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
            continue
        # A back end may keep some kernels in float32, and those have no claim to the allowance.
        narrow = [
            end
            for end in measurement.observed
            if (kernel := measurement.kernel(end)) and kernel.name == name
            if all(fits(actual[end], dtype).all() for actual in measurement.actual)
        ]
        narrow += [s.end.name for s, call in suspects if _has_size_of(measurement, s, call, dtype)]
        measurement.assume_format(narrow, name, format_name(dtype))
        is_found = True
    return is_found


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
