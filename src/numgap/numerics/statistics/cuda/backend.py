"""Launches the Triton kernels on a tensor."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from numgap.numerics.statistics import torch_backend
from numgap.numerics.statistics.cuda import kernels
from numgap.numerics.statistics.encodings import ENCODINGS
from numgap.numerics.statistics.layout import memory_order
from numgap.numerics.statistics.pending import OnDevice
from numgap.numerics.statistics.summary import Extras, Summary, histogram_of

MAX_ROWS = 2048
"""Several waves of programs on a large GPU. It is fixed, so that all GPUs add in one order."""
BINS = 512
OPTIONS = {"num_warps": kernels.THREADS.value // 32, "enable_fp_fusion": True}
LOAD_BYTES = 16
_FIELDS = kernels.FIELDS.value
_MAX_DIMENSIONS = 3


def summarize(tensor: Tensor, extras: Extras) -> OnDevice:
    # The bins do not cover float64's exponents.
    if not _fits(tensor) or (extras.histogram and tensor.dtype == torch.float64):
        return torch_backend.summarize(tensor, extras)
    return OnDevice(_launch(tensor, extras), functools.partial(_decode, tensor.numel(), extras))


def extremes(tensor: Tensor) -> OnDevice:
    if not _fits(tensor):
        return torch_backend.extremes(tensor)
    count = tensor.numel()
    return OnDevice(_launch(tensor, None), lambda row: Summary(count, row[1], row[2]))


def _fits(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or len(memory_order(tensor)[0]) <= _MAX_DIMENSIONS


def _launch(tensor: Tensor, extras: Extras | None) -> Tensor:
    """Returns the row of the distinct elements: an expanded dimension counts once."""
    sizes, strides = ([tensor.numel()], [1]) if tensor.is_contiguous() else memory_order(tensor)
    length, is_dense = math.prod(sizes), strides == [1]
    missing = _MAX_DIMENSIONS - len(sizes)
    layout = (0,) * 5 if is_dense else (*([1] * missing + sizes)[1:], *[0] * missing, *strides)
    run = LOAD_BYTES // tensor.itemsize
    step = kernels.UNROLL.value * kernels.THREADS.value * run
    # A program reads at least two steps, which keeps the rows small beside the tensor.
    span = max(-(-length // (step * MAX_ROWS)), 2) * step
    programs = -(-length // span)
    bins = BINS if extras and extras.histogram else 0
    variant = run, is_dense, extras is not None, bool(extras and extras.kurtosis), bins
    with torch.cuda.device_of(tensor):
        rows = torch.empty(programs * (_FIELDS + bins), dtype=torch.float64, device=tensor.device)
        launch = kernels.reduce_spans[(programs,)]
        launch(tensor.detach(), rows, length, span, layout, *variant, **OPTIONS)
        if programs == 1:
            return rows
        merged = rows.new_empty(_FIELDS + bins)
        kernels.merge_rows[(1,)](rows, merged, programs, MAX_ROWS, bins, **OPTIONS)
        return merged


def _decode(count: int, extras: Extras, row: list[float]) -> Summary:
    lowest = ENCODINGS["float32"].lowest_exponent
    histogram = histogram_of(row[_FIELDS:], lowest) if extras.histogram else None
    summary = Summary.from_row(row[:_FIELDS], extras.kurtosis, histogram)
    return summary.repeated(count // summary.count)
