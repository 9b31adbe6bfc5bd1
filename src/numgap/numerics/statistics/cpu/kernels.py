"""The compiled pass: a driver shares segments among workers, which scan them block by block.

The segments depend on the element count alone and merge in order, so the number of threads never
changes a sum. A row holds the figures of `Summary.from_row`.
"""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

import hashlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import numba
from numba import float64, int32, int64, types
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import register_jitable

from numgap.numerics.statistics import encodings, summary
from numgap.numerics.statistics.cpu import pointers, scans, vectors
from numgap.numerics.statistics.cpu.pointers import call, on_stack, pointer
from numgap.numerics.statistics.cpu.scans import scan_around, scan_extremes, scan_sums

# A block stays in the first-level cache for a second look. Its float32 sum of magnitudes rounds
# about 130 times in a row, so it is off by less than 1e-5.
_BLOCK = 2048
_MAX_SEGMENTS = 256
# Below this share of the squares, a variance taken from them has lost too many digits.
_CANCELLED = 1e-6

_COUNT, _MIN, _MAX, _SMALLEST, _TOTAL, _L1, _M2, _M3, _M4, _NANS, _INFINITIES = range(11)
_ROW = 11
_ALL_ROWS = _ROW * _MAX_SEGMENTS
_DATA, _LENGTH, _LAYOUT, _KURTOSIS, _BINS, _SEGMENTS, _ROWS, _THREAD_NUMBER, _TEAM_SIZE = range(9)
_JOB = 9

_compiled = register_jitable(error_model="numpy", _nrt=False)
_moved = _compiled(summary.moved)


def compile_driver() -> Callable[..., tuple[float, ...]]:
    def build(cache: bool) -> Any:
        signature = (int64,) * 11
        return numba.njit(_drive, cache=cache, nogil=True, error_model="numpy").compile(signature)

    return _cached(_drive, "drive", build)


def compile_worker(dtype: str, only_extremes: bool) -> Any:
    """Returns a C function, which is at `.address` for as long as the result lives."""
    work = _extremes_worker(dtype) if only_extremes else _summary_worker(dtype)

    def build(cache: bool) -> Any:
        return numba.cfunc(int32(int64), cache=cache, error_model="numpy")(work)

    return _cached(work, f"{'extremes' if only_extremes else 'summary'}_{dtype}", build)


def _cached(function: Callable[..., Any], name: str, build: Callable[[bool], Any]) -> Any:
    try:
        # Numba names its cache files after the function, and notices edits to this file only.
        sources = "".join(map(inspect.getsource, (encodings, pointers, scans, summary, vectors)))
        function.__qualname__ = f"{name}_{hashlib.sha256(sources.encode()).hexdigest()[:12]}"
        return build(True)
    except Exception:
        # No folder is writable, or a cache file is damaged.
        return build(False)


def _drive(
    worker: int,
    data: int,
    length: int,
    layout: int,
    kurtosis: int,
    bins: int,
    segments: int,
    threads: int,
    run_parallel: int,
    thread_number: int,
    team_size: int,
) -> tuple[float, ...]:
    """Zero stands for dense elements in `layout`, no histogram in `bins`, and most `segments`."""
    segments = min(segments or _MAX_SEGMENTS, _MAX_SEGMENTS, (length + _BLOCK - 1) // _BLOCK)
    rows, job_address = on_stack(_ALL_ROWS), on_stack(_JOB)
    job = pointer(job_address, int64)
    job[_DATA], job[_LENGTH], job[_LAYOUT] = data, length, layout
    job[_KURTOSIS], job[_BINS], job[_SEGMENTS], job[_ROWS] = kurtosis, bins, segments, rows
    if threads > 1:
        job[_THREAD_NUMBER], job[_TEAM_SIZE] = thread_number, team_size
        call(run_parallel, (worker, job_address, int32(threads), int32(0)))
    else:
        job[_TEAM_SIZE] = 0
        call(worker, (job_address,))
    whole = pointer(rows, float64)
    for segment in range(1, segments):
        _absorb(whole, _read(pointer(rows + 8 * _ROW * segment, float64)))
    return _read(whole)


def _extremes_worker(dtype: str) -> Callable[[int], int]:
    itemsize = encodings.ENCODINGS[dtype].bits // 8
    element = types.Integer.from_bitwidth(8 * itemsize, signed=False)

    def work(job_address: int) -> int:
        job, buffer = pointer(job_address, int64), pointer(on_stack(_BLOCK), element)
        _, first, last = _share(job)
        for segment in range(first, last):
            row, start, stop = _open_segment(job, segment)
            while start < stop:
                count = min(_BLOCK, stop - start) if job[_LAYOUT] else stop - start
                block = pointer(job[_DATA] + start * itemsize, element)
                if job[_LAYOUT]:
                    block = _gathered(job, pointer(job[_DATA], element), start, count, buffer)
                low, high = scan_extremes(dtype, block, count)
                _absorb(row, (float(count), low, high, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0))
                start += count
        return 0

    return work


def _summary_worker(dtype: str) -> Callable[[int], int]:
    encoding = encodings.ENCODINGS[dtype]
    itemsize, bin_count = encoding.bits // 8, encoding.bins
    layout_of_bits = encoding.magnitude_mask, encoding.infinity, encoding.mantissa
    element = types.Integer.from_bitwidth(encoding.bits, signed=False)

    def work(job_address: int) -> int:
        job, buffer = pointer(job_address, int64), pointer(on_stack(_BLOCK), element)
        thread, first, last = _share(job)
        bins = pointer(job[_BINS] + 8 * bin_count * thread, int64)
        for segment in range(first, last):
            row, begin, stop = _open_segment(job, segment)
            for start in range(begin, stop, _BLOCK):
                count = min(_BLOCK, stop - start)
                block = pointer(job[_DATA] + start * itemsize, element)
                if job[_LAYOUT]:
                    block = _gathered(job, pointer(job[_DATA], element), start, count, buffer)
                low, high, smallest, total, squares, l1 = scan_sums(dtype, block, count)
                n, mean = float(count), total / count
                m2, m3, m4, nans, infinities = squares - total * mean, 0.0, 0.0, 0.0, 0.0
                if not (-math.inf < low and high < math.inf):
                    nans, infinities = _count_nonfinite(block, count, layout_of_bits)
                elif low == high:
                    m2, l1 = 0.0, abs(total)
                elif job[_KURTOSIS] or l1 == math.inf or not m2 > _CANCELLED * squares:
                    l1, s1, s2, s3, s4 = scan_around(dtype, block, count, mean)
                    m2, m3, m4 = _moved(n, s1, s2, s3, s4, -s1 / n)
                _absorb(row, (n, low, high, smallest, total, l1, m2, m3, m4, nans, infinities))
                if job[_BINS]:
                    _count_exponents(block, count, layout_of_bits, bins)
        return 0

    return work


@_compiled
def _share(job: Any) -> tuple[int, int, int]:
    """Returns this thread's number and its segments, which lie where torch's loops would put its
    work.
    """
    thread, team = 0, 1
    if job[_TEAM_SIZE]:
        thread, team = call(job[_THREAD_NUMBER], ()), call(job[_TEAM_SIZE], ())
    return thread, job[_SEGMENTS] * thread // team, job[_SEGMENTS] * (thread + 1) // team


@_compiled
def _open_segment(job: Any, segment: int) -> tuple[Any, int, int]:
    row = pointer(job[_ROWS] + 8 * _ROW * segment, float64)
    row[_COUNT] = 0.0
    blocks = (job[_LENGTH] + _BLOCK - 1) // _BLOCK
    stop = blocks * (segment + 1) // job[_SEGMENTS] * _BLOCK
    return row, blocks * segment // job[_SEGMENTS] * _BLOCK, min(stop, job[_LENGTH])


@_compiled
def _gathered(job: Any, elements: Any, start: int, count: int, buffer: Any) -> Any:
    """The layout is the number of dimensions, then each one's size and stride, innermost first."""
    layout = pointer(job[_LAYOUT], int64)
    width, step = layout[1], layout[2]
    filled = 0
    while filled < count:
        offset, rest = 0, start + filled
        run = min(width - rest % width, count - filled)
        for dimension in range(layout[0]):
            offset += rest % layout[2 * dimension + 1] * layout[2 * dimension + 2]
            rest //= layout[2 * dimension + 1]
        if step == 1:
            for index in range(run):
                buffer[filled + index] = elements[offset + index]
        else:
            for index in range(run):
                buffer[filled + index] = elements[offset + index * step]
        filled += run
    return buffer


@_compiled
def _count_nonfinite(block: Any, count: int, bits: tuple[int, int, int]) -> tuple[float, float]:
    mask, infinity, _ = bits
    nans = infinities = 0
    for index in range(count):
        magnitude = int64(block[index]) & mask
        nans += magnitude > infinity
        infinities += magnitude == infinity
    return float(nans), float(infinities)


@_compiled
def _count_exponents(block: Any, count: int, bits: tuple[int, int, int], bins: Any) -> None:
    mask, infinity, mantissa = bits
    for index in range(count):
        magnitude = int64(block[index]) & mask
        if 1 << mantissa <= magnitude < infinity:
            bins[(magnitude >> mantissa) + mantissa - 1] += 1
        elif 0 < magnitude < infinity:
            bins[63 - leading_zeros(magnitude)] += 1


@_compiled
def _read(row: Any) -> tuple[float, ...]:
    return row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8], row[9], row[10]


@_compiled
def _absorb(row: Any, part: tuple[float, ...]) -> None:
    if row[_COUNT] == 0:
        for field in range(_ROW):
            row[field] = part[field]
        return
    ours, theirs = row[_COUNT], part[_COUNT]
    step = (part[_TOTAL] / theirs - row[_TOTAL] / ours) / (ours + theirs)
    a2, a3, a4 = _moved(ours, 0.0, row[_M2], row[_M3], row[_M4], -step * theirs)
    b2, b3, b4 = _moved(theirs, 0.0, part[_M2], part[_M3], part[_M4], step * ours)
    row[_M2], row[_M3], row[_M4] = a2 + b2, a3 + b3, a4 + b4
    for field in (_COUNT, _TOTAL, _L1, _NANS, _INFINITIES):
        row[field] += part[field]
    is_nan = math.isnan(part[_MIN])
    if is_nan or part[_MIN] < row[_MIN]:
        row[_MIN] = part[_MIN]
    if is_nan or part[_MAX] > row[_MAX]:
        row[_MAX] = part[_MAX]
    if part[_SMALLEST] < row[_SMALLEST]:
        row[_SMALLEST] = part[_SMALLEST]
