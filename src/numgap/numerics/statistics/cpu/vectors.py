"""Writes reductions over floats as LLVM vector code, which LLVM fits to the machine.

Explicit vectors fix the order of every addition, and do not depend on the auto-vectorizer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from numgap.numerics.statistics.encodings import ENCODINGS

Value: TypeAlias = Any
Combine: TypeAlias = Callable[[Value, Value], Value]

FLOAT, DOUBLE, _INT32, _INT64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)
_REGISTER_BYTES = 32
_LINE_BYTES = 64
_PREFETCH_BYTES = 1024


class Reduction(NamedTuple):
    combine: Combine
    start: float
    element: Any
    registers: int = 1
    """Several take the terms in turn. A single one takes them after they are combined in pairs."""


class Vectors:
    """Emits operations on vectors that hold the bits of one kind of float."""

    def __init__(self, context: Any, builder: Any, dtype: str) -> None:
        self.builder = builder
        self.dtype = dtype
        self.encoding = ENCODINGS[dtype]
        self.integer = ir.IntType(self.encoding.bits)
        triple, _, features = context.codegen().magic_tuple()
        self._converts_half = "+f16c" in features or triple.startswith(("aarch64", "arm64"))

    def reduce(
        self,
        elements: Value,
        count: Value,
        reductions: Sequence[Reduction],
        terms: Callable[[Value], Iterable[Value]],
        step: int = 16,
    ) -> list[Value]:
        """Combines each of the `terms` of all elements, into vectors of one lane.

        A longer `step` makes a loop with many reductions spill registers.
        """
        builder = self.builder
        whole = builder.and_(count, _INT64(-step))
        wide = [splat(r.element, r.registers * _lanes(r.element), r.start) for r in reductions]
        wide = self._loop(elements, _INT64(0), whole, step, wide, reductions, terms)
        single = [self._folded(r.combine, v, 1) for r, v in zip(reductions, wide, strict=True)]
        return self._loop(elements, whole, count, 1, single, reductions, terms)

    def _loop(
        self,
        elements: Value,
        start: Value,
        stop: Value,
        lanes: int,
        initial: Sequence[Value],
        reductions: Sequence[Reduction],
        terms: Callable[[Value], Iterable[Value]],
    ) -> list[Value]:
        builder = self.builder
        slots = [cgutils.alloca_once_value(builder, value) for value in initial]
        vector = ir.VectorType(self.integer, lanes)
        with cgutils.for_range_slice(builder, start, stop, _INT64(lanes)) as (index, _):
            place = builder.gep(elements, [index])
            for offset in range(0, lanes * self.encoding.bits // 8, _LINE_BYTES):
                self._prefetch(place, _PREFETCH_BYTES + offset)
            bits = builder.load(builder.bitcast(place, vector.as_pointer()), align=1)
            for slot, reduction, term in zip(slots, reductions, terms(bits), strict=True):
                so_far = builder.load(slot)
                if reduction.registers == 1:
                    term = self._folded(reduction.combine, term, so_far.type.count)
                for part in self._parts(term, so_far.type.count):
                    so_far = reduction.combine(so_far, part)
                builder.store(so_far, slot)
        return [builder.load(slot) for slot in slots]

    def _prefetch(self, place: Value, ahead: int) -> None:
        bytewise = self.builder.bitcast(place, cgutils.voidptr_t)
        read, keep, data = _INT32(0), _INT32(3), _INT32(1)
        arguments = [self.builder.gep(bytewise, [_INT64(ahead)]), read, keep, data]
        self._call("llvm.prefetch.p0", ir.VoidType(), arguments)

    def _parts(self, vector: Value, lanes: int) -> list[Value]:
        starts = range(0, vector.type.count, lanes)
        return [self._picked(vector, vector, range(start, start + lanes)) for start in starts]

    def _picked(self, first: Value, second: Value, lanes: range) -> Value:
        mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(first, second, mask)

    def _folded(self, combine: Combine, vector: Value, lanes: int) -> Value:
        while vector.type.count > lanes:
            vector = combine(*self._parts(vector, vector.type.count // 2))
        return vector

    def _call(self, name: str, result: Any, arguments: Sequence[Value]) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def lanewise(self, operation: str, *operands: Value) -> Value:
        """Calls an LLVM intrinsic such as smax or fabs."""
        vector = operands[0].type
        name = f"llvm.{operation}.v{vector.count}{vector.element.intrinsic_name}"
        return self._call(name, vector, operands)

    def integer_bound(self, operation: str, start: int) -> Reduction:
        return Reduction(functools.partial(self.lanewise, operation), start, self.integer)

    def float_sum(self, element: Any, registers: int) -> Reduction:
        add = functools.partial(self.builder.fadd, flags=["contract"])
        return Reduction(add, 0.0, element, registers)

    def product(self, first: Value, second: Value) -> Value:
        return self.builder.fmul(first, second, flags=["contract"])

    def magnitude_bits(self, bits: Value) -> Value:
        return self.builder.and_(bits, like(bits, self.encoding.magnitude_mask))

    def floats(self, bits: Value) -> Value:
        """Returns the values as float32 or wider, in any order."""
        builder, lanes = self.builder, bits.type.count
        if self.dtype == "float16":
            return self._from_half(bits)
        if self.dtype == "bfloat16" and lanes == 1:
            bits = builder.shl(builder.zext(bits, ir.VectorType(_INT32, 1)), splat(_INT32, 1, 16))
        elif self.dtype == "bfloat16":
            pairs = builder.bitcast(bits, ir.VectorType(_INT32, lanes // 2))
            even, odd = (
                builder.shl(pairs, like(pairs, 16)),
                builder.and_(pairs, like(pairs, -65536)),
            )
            bits = self._picked(even, odd, range(lanes))
        element = DOUBLE if self.dtype == "float64" else FLOAT
        return builder.bitcast(bits, ir.VectorType(element, lanes))

    def doubles(self, floats: Value) -> Value:
        if floats.type.element == DOUBLE:
            return floats
        return self.builder.fpext(floats, ir.VectorType(DOUBLE, floats.type.count))

    def _from_half(self, bits: Value) -> Value:
        builder, lanes = self.builder, bits.type.count
        floats, words = ir.VectorType(FLOAT, lanes), ir.VectorType(_INT32, lanes)
        if self._converts_half:
            return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), floats)
        # Here LLVM would call a library routine that the process may not have.
        size = builder.zext(self.magnitude_bits(bits), words)
        is_finite = builder.icmp_signed("<", size, like(size, self.encoding.infinity))
        rebias = builder.select(is_finite, like(size, 112 << 23), like(size, 224 << 23))
        normal = builder.add(builder.shl(size, like(size, 13)), rebias)
        subnormal = builder.fmul(builder.sitofp(size, floats), splat(FLOAT, lanes, 2.0**-24))
        is_normal = builder.icmp_signed(">=", size, like(size, 1 << self.encoding.mantissa))
        magnitude = builder.select(is_normal, builder.bitcast(normal, floats), subnormal)
        is_negative = builder.icmp_signed("<", bits, like(bits, 0))
        return builder.select(is_negative, builder.fneg(magnitude), magnitude)

    def broadcast(self, scalar: Value, lanes: int) -> Value:
        single = self.builder.insert_element(splat(scalar.type, 1, 0), scalar, _INT32(0))
        return self.builder.shuffle_vector(single, single, splat(_INT32, lanes, 0))

    def scalar(self, single: Value) -> Value:
        """Returns the double in a vector of one float."""
        return self.builder.extract_element(self.doubles(single), _INT32(0))


def splat(element: Any, lanes: int, value: float) -> Value:
    return ir.Constant(ir.VectorType(element, lanes), [element(value)] * lanes)


def like(vector: Value, value: float) -> Value:
    return splat(vector.type.element, vector.type.count, value)


def _lanes(element: Any) -> int:
    bits = 32 if element == FLOAT else 64 if element == DOUBLE else element.width
    return _REGISTER_BYTES * 8 // bits
