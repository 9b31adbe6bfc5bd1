"""`sums_of` in one pass over memory, for the many tensors of a data set."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy
import torch
from torch import Tensor

from numgap.numerics.metrics import ErrorSums, energy, identical, sums_of

# In the bits of a float64: its exponent, and the smallest normal float32.
_EXPONENT, _SMALLEST_NORMAL = 0x7FF << 52, (1023 - 126) << 52
_ONE_OVER = 2046 << 52
"""Less a power of two's bits, it gives those of its reciprocal."""


def quick_sums(reference: Tensor, target: Tensor) -> ErrorSums:
    if not reference.is_floating_point() and identical(reference, target):
        return ErrorSums(reference.numel(), energy(reference))
    is_plain = reference.dtype == target.dtype == torch.float32 and reference.shape == target.shape
    if is_plain and reference.numel():
        # The order of the elements does not matter, so equal layouts need no copy.
        order: Any = "K" if reference.stride() == target.stride() else "C"
        right, seen = reference.numpy(force=True), target.numpy(force=True)
        right, seen = right.ravel(order), seen.ravel(order)
        sums = ErrorSums(reference.numel(), *_compiled()(right, seen))
        if math.isfinite(sums.error + sums.max_abs + sums.signal):
            return sums
    return sums_of(reference, target)


def _pass(right: Any, seen: Any) -> tuple[float, ...]:
    signal = error = overlap = l1 = 0.0
    largest = most_units = numpy.int64(0)
    power: Any
    for index in range(right.size):
        value = numpy.float64(right[index])
        delta = numpy.float64(seen[index]) - value
        signal += value * value
        error += delta * delta
        overlap += value * delta
        l1 += abs(delta)
        # Sizes are compared by their bits, since a maximum of floats is not vectorized.
        size = numpy.float64(abs(delta))
        power = max(value.view(numpy.int64) & _EXPONENT, _SMALLEST_NORMAL)
        units = numpy.float64(size * numpy.int64(_ONE_OVER - power).view(numpy.float64))
        largest = max(largest, size.view(numpy.int64))
        most_units = max(most_units, units.view(numpy.int64))
    max_abs = numpy.int64(largest).view(numpy.float64)
    max_ulp = numpy.int64(most_units).view(numpy.float64) * 2.0**23
    return signal, error, overlap, l1, max_abs, max_ulp


@functools.cache
def _compiled() -> Any:
    import numba

    return numba.njit(_pass, fastmath={"reassoc"}, nogil=True)
