"""Two launches: each program reduces a span of the tensor to a row, and one merges the rows.

A row holds the figures of `Summary.from_row`, then the histogram's bins. A tile is THREADS by
RUN elements: each thread loads one run at once and keeps one set of accumulators, so the loops
over the tensor need no exchange between threads.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import triton
import triton.language as tl

THREADS = tl.constexpr(256)
UNROLL = tl.constexpr(4)
FIELDS = tl.constexpr(11)
_MERGED_AT_ONCE = tl.constexpr(16)
_MAX_HALVINGS = tl.constexpr(3)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _tile(data, start, stop, layout, RUN: tl.constexpr, DENSE: tl.constexpr, WHOLE: tl.constexpr):
    """Returns the values from `start` on as float32 or wider, and which of them lie before
    `stop`.
    """
    index = start + (tl.arange(0, THREADS)[:, None] * RUN + tl.arange(0, RUN)[None, :])
    if WHOLE:
        inside = tl.full((THREADS, RUN), True, tl.int1)
        values = tl.load(data + _offset(index, layout, DENSE))
    else:
        inside = index < stop
        values = tl.load(data + _offset(index, layout, DENSE), inside, 0.0)
    return _widened(values), inside


@triton.jit
def _offset(index, layout, DENSE: tl.constexpr):
    if DENSE:
        offset = index
    else:
        middle_size, inner_size, outer_stride, middle_stride, inner_stride = layout
        line = index // inner_size
        offset = line // middle_size * outer_stride + line % middle_size * middle_stride
        offset += index % inner_size * inner_stride
    return offset


@triton.jit
def _widened(values):
    if values.dtype == tl.bfloat16:
        # The interpreter's own conversion loses subnormals.
        wide = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif values.dtype == tl.float16:
        wide = values.to(tl.float32)
    else:
        wide = values
    return wide


@triton.jit
def _combined(first, second, HOW: tl.constexpr):
    if HOW == "min":
        result = tl.minimum(first, second, propagate_nan=tl.PropagateNan.ALL)
    elif HOW == "max":
        result = tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)
    else:
        result = first + second
    return result


@triton.jit
def _into(so_far, tile, HOW: tl.constexpr = "sum"):
    """Takes in each thread's run. tl.sum here would crash Triton's thread locality pass."""
    for _ in tl.static_range(_MAX_HALVINGS):
        if tile.shape[1] > 1:
            even, odd = tl.split(tl.reshape(tile, (THREADS, tile.shape[1] // 2, 2)))
            tile = _combined(even, odd, HOW)
    return _combined(so_far, tile, HOW)


@triton.jit
def _extremes(lows, highs):
    """tl.min and tl.max drop NaN."""
    nan = tl.sum(tl.where(lows != lows, lows, 0.0))
    return tl.min(lows) + nan, tl.max(highs) + nan


@triton.jit
def _summed(sums, values, inside, center, KURTOSIS: tl.constexpr):
    smallest, total, l1, s1, s2, s3, s4 = sums
    wide = values.to(tl.float64)
    distances = tl.where(inside, wide - center, 0.0)
    squares = distances * distances
    if KURTOSIS:
        s3 = _into(s3, squares * distances)
        s4 = _into(s4, squares * squares)
    return (
        _into(smallest, tl.where(values == 0, _INF, tl.abs(values)), "min"),
        _into(total, wide),
        _into(l1, tl.abs(wide)),
        _into(s1, distances),
        _into(s2, squares),
        s3,
        s4,
    )


@triton.jit
def _binned(values, BINS: tl.constexpr):
    """Counts by exponent, from float32's lowest. Every float32 is normal as a float64."""
    field = (tl.abs(values).to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32)
    field = tl.reshape(field, (field.numel,))
    return tl.histogram(field - (1023 - 149), BINS, mask=(field > 0) & (field < 2047))


@triton.jit
def _moved(count, s1, s2, s3, s4, by):
    return (
        s2 + by * (2 * s1 + by * count),
        s3 + by * (3 * s2 + by * (3 * s1 + by * count)),
        s4 + by * (4 * s3 + by * (6 * s2 + by * (4 * s1 + by * count))),
    )


@triton.jit
def _store(row, figures):
    for field in tl.static_range(FIELDS):
        tl.store(row + field, figures[field].to(tl.float64))


@triton.jit
def reduce_spans(
    data,
    rows,
    length,
    span,
    layout,
    RUN: tl.constexpr,
    DENSE: tl.constexpr,
    SUMS: tl.constexpr,
    KURTOSIS: tl.constexpr,
    BINS: tl.constexpr,
):
    """`span` is a multiple of the unrolled tile. Without SUMS, only the extremes are measured."""
    TILE: tl.constexpr = THREADS * RUN
    program = tl.program_id(0).to(tl.int64)
    begin = program * span
    stop = tl.minimum(begin + span, length)
    # The other variants are bound by arithmetic, and unrolling them would spill registers.
    TILES: tl.constexpr = UNROLL if DENSE and not BINS else 1
    whole = begin + (stop - begin) // (TILES * TILE) * (TILES * TILE)

    # Powers around any one element lose at most log2(span) of float64's bits, whatever the mean.
    first = _widened(tl.load(data + _offset(begin, layout, DENSE)))
    center = first.to(tl.float64)
    lows = tl.full((THREADS, 1), _INF, first.dtype)
    highs, zero = -lows, tl.zeros((THREADS, 1), tl.float64)
    sums = lows, zero, zero, zero, zero, zero, zero
    bins = tl.zeros((max(BINS, 1),), tl.int32)
    for start in range(begin, whole, TILES * TILE):
        for part in tl.static_range(TILES):
            values, inside = _tile(data, start + part * TILE, stop, layout, RUN, DENSE, True)
            lows, highs = _into(lows, values, "min"), _into(highs, values, "max")
            if SUMS:
                sums = _summed(sums, values, inside, center, KURTOSIS)
            if BINS:
                bins += _binned(values, BINS)
    for start in range(whole, stop, TILE):
        values, inside = _tile(data, start, stop, layout, RUN, DENSE, False)
        padded = tl.where(inside, values, first)
        lows, highs = _into(lows, padded, "min"), _into(highs, padded, "max")
        if SUMS:
            sums = _summed(sums, values, inside, center, KURTOSIS)
        if BINS:
            bins += _binned(values, BINS)

    low, high = _extremes(lows, highs)
    nans, infinities = tl.zeros((THREADS, 1), tl.int32), tl.zeros((THREADS, 1), tl.int32)
    # Counting would slow every span, so only those that need it are read again.
    if SUMS and not ((low > -_INF) & (high < _INF)):
        for start in range(begin, stop, TILE):
            values, inside = _tile(data, start, stop, layout, RUN, DENSE, False)
            nans = _into(nans, (values != values).to(tl.int32))
            infinities = _into(infinities, (tl.abs(values) == _INF).to(tl.int32))

    count = (stop - begin).to(tl.float64)
    smallest, total, l1, s1 = tl.min(sums[0]), tl.sum(sums[1]), tl.sum(sums[2]), tl.sum(sums[3])
    m2, m3, m4 = _moved(count, s1, tl.sum(sums[4]), tl.sum(sums[5]), tl.sum(sums[6]), -s1 / count)
    row = rows + program * (FIELDS + BINS)
    nan_count, inf_count = tl.sum(nans), tl.sum(infinities)
    _store(row, (count, low, high, smallest, total, l1, m2, m3, m4, nan_count, inf_count))
    if BINS:
        tl.store(row + FIELDS + tl.arange(0, BINS), bins.to(tl.float64))


@triton.jit(do_not_specialize=["row_count"])
def merge_rows(rows, merged, row_count, MAX_ROWS: tl.constexpr, BINS: tl.constexpr):
    index = tl.arange(0, MAX_ROWS)
    row, used = rows + index * (FIELDS + BINS), index < row_count
    counts, totals = tl.load(row, used, 0.0), tl.load(row + 4, used, 0.0)
    count, total = tl.sum(counts), tl.sum(totals)
    low, high = _extremes(tl.load(row + 1, used, _INF), tl.load(row + 2, used, -_INF))
    smallest, l1 = tl.min(tl.load(row + 3, used, _INF)), tl.sum(tl.load(row + 5, used, 0.0))
    s2, s3 = tl.load(row + 6, used, 0.0), tl.load(row + 7, used, 0.0)
    by = tl.where(used, totals / tl.maximum(counts, 1.0) - total / count, 0.0)
    s2, s3, s4 = _moved(counts, 0.0, s2, s3, tl.load(row + 8, used, 0.0), by)
    m2, m3, m4 = tl.sum(s2), tl.sum(s3), tl.sum(s4)
    nans, infinities = tl.sum(tl.load(row + 9, used, 0.0)), tl.sum(tl.load(row + 10, used, 0.0))
    _store(merged, (count, low, high, smallest, total, l1, m2, m3, m4, nans, infinities))
    if BINS:
        columns = FIELDS + tl.arange(0, BINS)
        bins = tl.zeros((BINS,), tl.float64)
        for start in range(0, row_count, _MERGED_AT_ONCE):
            some = start + tl.arange(0, _MERGED_AT_ONCE)[:, None]
            places = rows + some * (FIELDS + BINS) + columns[None, :]
            bins += tl.sum(tl.load(places, some < row_count, 0.0), 0)
        tl.store(merged + columns, bins)
