"""`sums_of` in one pass over memory, for the many tensors of a data set."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy
import torch
from torch import Tensor

from numgap.numerics.metrics import ErrorSums, sums_of

_EXPONENT, _SMALLEST_NORMAL = 0x7F800000, 0x00800000
_ONE_OVER = 254 << 23
"""Less a power of two's bits, it gives those of its reciprocal."""


def quick_sums(reference: Tensor, target: Tensor) -> ErrorSums:
    is_plain = reference.dtype == target.dtype == torch.float32 and reference.shape == target.shape
    if is_plain and reference.numel():
        right, seen = (t.detach().contiguous().view(-1).numpy() for t in (reference, target))
        sums = ErrorSums(reference.numel(), *_compiled()(right, seen))
        # The reciprocal of the highest power of two is not a normal number.
        if math.isfinite(sums.error + sums.max_abs) and sums.signal < 2.0**254:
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
        power = max(numpy.float32(right[index]).view(numpy.int32) & _EXPONENT, _SMALLEST_NORMAL)
        units = numpy.float64(size * numpy.int32(_ONE_OVER - power).view(numpy.float32))
        largest = max(largest, size.view(numpy.int64))
        most_units = max(most_units, units.view(numpy.int64))
    max_abs = numpy.int64(largest).view(numpy.float64)
    max_ulp = numpy.int64(most_units).view(numpy.float64) * 2.0**23
    return signal, error, overlap, l1, max_abs, max_ulp


@functools.cache
def _compiled() -> Any:
    import numba

    return numba.njit(_pass, fastmath={"reassoc"}, nogil=True)
