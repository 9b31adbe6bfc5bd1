"""Hands a tensor's memory to the compiled kernels."""

from __future__ import annotations

import functools
import math
from array import array

import numpy as np
import torch
from torch import Tensor

from numgap.numerics.float_formats import format_name
from numgap.numerics.statistics.cpu import kernels
from numgap.numerics.statistics.cpu.thread_pool import ENTRY_POINTS, threads_for
from numgap.numerics.statistics.encodings import ENCODINGS
from numgap.numerics.statistics.layout import memory_order
from numgap.numerics.statistics.summary import Extras, Summary, histogram_of

_driver = functools.cache(kernels.compile_driver)


class CompiledPass:
    def __init__(self, dtype: torch.dtype, only_extremes: bool) -> None:
        self._encoding = ENCODINGS[format_name(dtype)]
        self._drive = _driver()
        self._worker = kernels.compile_worker(format_name(dtype), only_extremes)
        self._worker_address = self._worker.address
        self._only_extremes = only_extremes

    def _run(
        self, tensor: Tensor, threads: int, kurtosis: bool = False, bins: int = 0
    ) -> tuple[float, ...]:
        """Returns the row of the distinct elements: an expanded dimension counts once."""
        length, layout_address = tensor.numel(), 0
        if not tensor.is_contiguous():
            sizes, strides = memory_order(tensor)
            length = math.prod(sizes)
            if strides != [1]:
                layout = array("q", [len(sizes)])
                for pair in zip(reversed(sizes), reversed(strides), strict=True):
                    layout.extend(pair)
                layout_address = layout.buffer_info()[0]
        segments = threads if self._only_extremes else 0
        job = tensor.data_ptr(), length, layout_address, kurtosis, bins, segments
        return self._drive(self._worker_address, *job, threads, *ENTRY_POINTS)

    def __call__(self, tensor: Tensor, extras: Extras | None = None) -> Summary:
        """A pass for the extremes alone takes no `extras`."""
        count = tensor.numel()
        threads = threads_for(count)
        if extras is None:
            row = self._run(tensor, threads)
            return Summary(count, row[1], row[2])
        if extras.histogram:
            bins = np.zeros((threads, self._encoding.bins), np.int64)
            row = self._run(tensor, threads, extras.kurtosis, bins.ctypes.data)
            histogram = histogram_of(bins.sum(0).tolist(), self._encoding.lowest_exponent)
        else:
            row, histogram = self._run(tensor, threads, extras.kurtosis), None
        summary = Summary.from_row(row, extras.kurtosis, histogram)
        return summary.repeated(count // summary.count)
