"""The inner loops over a run of elements, as Numba intrinsics. `dtype` is a constant name."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numgap.numerics.statistics.cpu.vectors import DOUBLE, FLOAT, Reduction, Value, Vectors, like


def _scan(emit: Callable[..., Sequence[Value]], results: int, *parameters: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> Value:
        # Inlined, the loop would lose registers to its caller's variables.
        operands = arguments[1:]
        result = context.get_value_type(signature.return_type)
        prototype = ir.FunctionType(result, [operand.type for operand in operands])
        function = ir.Function(builder.module, prototype, builder.module.get_unique_name("scan"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        body = ir.IRBuilder(function.append_basic_block())
        vectors = Vectors(context, body, signature.args[0].literal_value)
        scalars = [vectors.scalar(single) for single in emit(vectors, *function.args)]
        body.ret(context.make_tuple(body, signature.return_type, scalars))
        return builder.call(function, operands)

    return types.UniTuple(types.float64, results)(*parameters), generate


@intrinsic(prefer_literal=True)
def scan_extremes(_: Any, dtype: Any, elements: Any, count: Any) -> Any:
    """Returns the minimum and the maximum, both NaN if any element is."""
    return _scan(_emit_extremes, 2, dtype, elements, types.int64)


@intrinsic(prefer_literal=True)
def scan_sums(_: Any, dtype: Any, elements: Any, count: Any) -> Any:
    """Returns the extremes, the smallest nonzero magnitude, and the sums of x, x² and |x|.

    The last is in float32 unless the elements are wider, so it may overflow.
    """
    return _scan(_emit_sums, 6, dtype, elements, types.int64)


@intrinsic(prefer_literal=True)
def scan_around(_: Any, dtype: Any, elements: Any, count: Any, center: Any) -> Any:
    """Returns in float64, the sum of |x| and those of the first four powers of x - `center`."""
    return _scan(_emit_around, 5, dtype, elements, types.int64, types.float64)


def _emit_extremes(vectors: Vectors, elements: Value, count: Value) -> Sequence[Value]:
    bounds = vectors.reduce(elements, count, _bit_bounds(vectors), lambda bits: [bits] * 3, step=32)
    return _extremes(vectors, *bounds)


def _bit_bounds(vectors: Vectors) -> list[Reduction]:
    """Integer comparisons are cheaper than those of floats, and cannot drop a NaN."""
    return [
        vectors.integer_bound("smax", -vectors.encoding.magnitude_mask - 1),
        vectors.integer_bound("umax", 0),
        vectors.integer_bound("umin", -1),
    ]


def _extremes(vectors: Vectors, smax: Value, umax: Value, umin: Value) -> list[Value]:
    # smax is the largest positive element and umax the most negative. If one sign is absent, the
    # extreme on that side is the element nearest to zero, which is umin.
    builder, zero = vectors.builder, like(smax, 0)
    low = vectors.floats(builder.select(builder.icmp_signed("<", umax, zero), umax, umin))
    high = vectors.floats(builder.select(builder.icmp_signed("<", smax, zero), umin, smax))
    has_nan = builder.fcmp_unordered("uno", low, high)
    return [builder.select(has_nan, like(low, math.nan), extreme) for extreme in (low, high)]


def _emit_sums(vectors: Vectors, elements: Value, count: Value) -> Sequence[Value]:
    builder = vectors.builder

    # Each term is written just before it is used up, which keeps few values in registers.
    def terms(bits: Value) -> Iterator[Value]:
        yield from [bits] * 3
        # Zero wraps around to the largest integer, and so drops out of the minimum.
        yield builder.sub(vectors.magnitude_bits(bits), like(bits, 1))
        floats = vectors.floats(bits)
        if vectors.dtype == "float16":
            # Or LLVM converts the elements a second time for their magnitudes.
            floats = vectors.lanewise("arithmetic.fence", floats)
        yield vectors.lanewise("fabs", floats)
        values = vectors.doubles(floats)
        yield values
        yield vectors.product(values, values)

    reductions = [
        *_bit_bounds(vectors),
        vectors.integer_bound("umin", vectors.encoding.infinity - 1),
        vectors.float_sum(DOUBLE if vectors.dtype == "float64" else FLOAT, registers=1),
        vectors.float_sum(DOUBLE, registers=2),
        vectors.float_sum(DOUBLE, registers=2),
    ]
    smax, umax, umin, below, l1, total, squares = vectors.reduce(elements, count, reductions, terms)
    smallest = vectors.floats(builder.add(below, like(below, 1)))
    return [*_extremes(vectors, smax, umax, umin), smallest, total, squares, l1]


def _emit_around(vectors: Vectors, elements: Value, count: Value, center: Value) -> Sequence[Value]:
    def terms(bits: Value) -> list[Value]:
        values = vectors.doubles(vectors.floats(bits))
        distances = vectors.builder.fsub(values, vectors.broadcast(center, bits.type.count))
        squares = vectors.product(distances, distances)
        higher = [vectors.product(squares, distances), vectors.product(squares, squares)]
        return [vectors.lanewise("fabs", values), distances, squares, *higher]

    return vectors.reduce(elements, count, [vectors.float_sum(DOUBLE, registers=1)] * 5, terms)
