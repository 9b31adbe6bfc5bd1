"""The back end for any device and dtype: plain torch operators on one chunk at a time."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from numgap.numerics.statistics.layout import chunk_length, flat_chunks, widest_float
from numgap.numerics.statistics.pending import OnDevice
from numgap.numerics.statistics.summary import Extras, Summary, histogram_of, merged, moved

_LOWEST_EXPONENT = -1074
_BINS = 1024 - _LOWEST_EXPONENT
# An integer travels as three digits in this base, each of which float32 holds exactly.
_BASE = 2**20
_ROW_LENGTH = 15


def summarize(tensor: Tensor, extras: Extras) -> OnDevice:
    wide = widest_float(tensor.device)
    figures = []
    bins = torch.zeros(_BINS if extras.histogram else 0, dtype=torch.int64, device=tensor.device)
    for values in _chunks(tensor):
        figures.append(_row(values, extras.kurtosis))
        if extras.histogram:
            _count_exponents(values, bins)
    figures += [digit.to(wide) for digit in _digits(bins)]
    return OnDevice(torch.cat(figures), functools.partial(_decode, extras))


def extremes(tensor: Tensor) -> OnDevice:
    bounds = torch.stack([bound for values in _chunks(tensor) for bound in values.aminmax()])
    count = tensor.numel()
    return OnDevice(torch.stack(bounds.aminmax()), lambda row: Summary(count, row[0], row[1]))


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    falling_strides = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    for chunk in flat_chunks(tensor.detach().permute(falling_strides), chunk_length(tensor.device)):
        # Unlike `to`, this yields a plain tensor from a subclass.
        values = torch.empty(len(chunk), dtype=widest_float(tensor.device), device=tensor.device)
        values.copy_(chunk)
        yield values


def _row(values: Tensor, kurtosis: bool) -> Tensor:
    low, high = values.aminmax()
    magnitudes = values.abs()
    smallest = magnitudes.masked_fill(magnitudes == 0, math.inf).amin()
    counts = [low.new_full((), len(values)), values.isnan().sum(), values.isinf().sum()]
    if values.dtype == torch.float64:
        unit = torch.ones_like(low)
        total = [values.sum(), torch.zeros_like(low), torch.zeros_like(low)]
    else:
        # Without float64: scaling keeps the powers in range, and fixed point keeps a sum that
        # nearly cancels.
        unit = _power_of_two_below(torch.maximum(-low, high))
        values, magnitudes = values / unit, magnitudes / unit
        total = _digits((values.nan_to_num(0, 0, 0) * float(_BASE**2)).round().long().sum())
    distances = values - values.mean()
    squares = distances * distances
    unmeasured = torch.full_like(low, math.nan)
    third = (squares * distances).sum() if kurtosis else unmeasured
    fourth = (squares * squares).sum() if kurtosis else unmeasured
    sums = [magnitudes.sum(), distances.sum(), squares.sum(), third, fourth]
    row = [*counts, low, high, smallest, unit, *total, *sums]
    return torch.stack([figure.to(values.dtype) for figure in row])


def _power_of_two_below(magnitude: Tensor) -> Tensor:
    exponent_only = (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32)
    return exponent_only.clamp(min=torch.finfo(torch.float32).tiny)


def _digits(integers: Tensor) -> list[Tensor]:
    return [integers // _BASE**2, integers // _BASE % _BASE, integers % _BASE]


def _count_exponents(values: Tensor, bins: Tensor) -> None:
    # Reads the bits, as not every device has frexp.
    is_double = values.dtype == torch.float64
    integer, width, bias = (torch.int64, 52, 1023) if is_double else (torch.int32, 23, 127)
    bits = values.abs().view(integer)
    subnormal = (bits.to(values.dtype).view(integer) >> width) - 2 * bias + 1 - width
    exponents = torch.where(bits >> width == 0, subnormal, (bits >> width) - bias)
    counted = (bits != 0) & (exponents <= bias)
    bins.index_add_(0, (exponents - _LOWEST_EXPONENT) * counted, counted.long())


def _decode(extras: Extras, figures: list[float]) -> Summary:
    end = len(figures) - 3 * _BINS * extras.histogram
    rows = [figures[start : start + _ROW_LENGTH] for start in range(0, end, _ROW_LENGTH)]
    summary = merged([_decode_row(extras, row) for row in rows])
    if not extras.histogram:
        return summary
    digits = [figures[start : start + _BINS] for start in range(end, len(figures), _BINS)]
    counts = ((top * _BASE + mid) * _BASE + last for top, mid, last in zip(*digits, strict=True))
    return dataclasses.replace(summary, histogram=histogram_of(counts, _LOWEST_EXPONENT))


def _decode_row(extras: Extras, row: list[float]) -> Summary:
    count, nans, infinities, low, high, smallest, unit, top, mid, last, l1, s1, s2, s3, s4 = row
    total = top + (mid + last / _BASE) / _BASE
    m2, m3, m4 = moved(count, s1, s2, s3, s4, -s1 / count)
    sums = total * unit, l1 * unit, m2 * unit**2, m3 * unit**3, m4 * unit**4
    return Summary.from_row((count, low, high, smallest, *sums, nans, infinities), extras.kurtosis)
