"""Recognises a closed back end that works in a narrow format without saying so."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from numgap.analysis.measurement import Measurement
from numgap.analysis.narrow import NARROW, format_name, with_rounded
from numgap.analysis.noise import Allowance
from numgap.analysis.spans import Span
from numgap.numerics.metrics import same_elements

# Each value fits float16 by chance once in 8,192 times.
_FEWEST_VALUES = 4


def find_hidden_formats(measurement: Measurement, wrong: Iterable[tuple[Span, int]]) -> bool:
    """Look at spans, each with a call, that seem wrong. Returns whether it found a format."""
    found: dict[str, torch.dtype] = {}
    for span, call in wrong:
        kernel = measurement.kernel(span.end.name)
        is_unknown = kernel and kernel.opaque and not kernel.precision and kernel.name not in found
        if kernel and is_unknown and (dtype := _format_shown(measurement, span, call)):
            found[kernel.name] = dtype
    for name, dtype in found.items():
        measurement.assume_format(name, format_name(dtype))
    return bool(found)


def _format_shown(measurement: Measurement, span: Span, call: int) -> torch.dtype | None:
    seen, expected = (v[call][span.end.name] for v in (measurement.actual, measurement.expected))
    if seen.dtype != torch.float32 or seen.shape != expected.shape or span.end.rounding:
        return None
    for dtype in reversed(NARROW):
        # Zeros and whole numbers, which many faults give, fit any format.
        telling = seen[~_fits(expected, dtype) & (seen != seen.round()) & seen.isfinite()]
        if _fits(seen, dtype).all() and telling.unique().numel() >= _FEWEST_VALUES:
            return dtype
    allowance = Allowance(measurement, span, call, draws=1)
    for dtype in NARROW:
        rounded = with_rounded(measurement, span, call, dtype, only_weights=False)
        weights_only = with_rounded(measurement, span, call, dtype, only_weights=True)
        if any(allowance.excess(guess, seen) <= 1 for guess in (rounded, weights_only)):
            return dtype
    return None


def _fits(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return same_elements(tensor, tensor.to(dtype).to(tensor.dtype))
