"""A Core ML model's MIL program as plain data. The field numbers are those of `MIL.proto`."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numgap.formats.coreml.protobuf_wire import Message
from numgap.formats.flatbuffers.schema import FormatError

MilArray = np.ndarray[Any, Any]

_DTYPES = {
    1: "bool",
    2: "string",
    10: "float16",
    11: "float32",
    12: "float64",
    21: "int8",
    22: "int16",
    23: "int32",
    24: "int64",
    25: "int4",
    31: "uint8",
    32: "uint16",
    33: "uint32",
    34: "uint64",
    35: "uint4",
    36: "uint2",
    37: "uint1",
    38: "uint6",
    39: "uint3",
}
PACKED_BITS = {"int4": 4, "uint1": 1, "uint2": 2, "uint3": 3, "uint4": 4, "uint6": 6}
_ML_PROGRAM = 502
# A weight's header: this mark, its type, its size and the offset of its data.
_WEIGHT, _WEIGHT_MARK = struct.Struct("<IIQQ"), 0xDEADBEEF


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    """None in place of a dynamic size, and for a dynamic rank."""
    is_state: bool = False


@dataclass(frozen=True, eq=False)
class Literal:
    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview | MilArray

    def array(self) -> MilArray:
        """Types of less than a byte are unpacked."""
        count = math.prod(self.shape)
        try:
            if isinstance(self.data, np.ndarray):
                flat = self.data
            elif bits := PACKED_BITS.get(self.dtype):
                flat = unpack_bits(np.frombuffer(self.data, np.uint8), bits, count)
                flat = (flat << 4).view(np.int8) >> 4 if self.dtype == "int4" else flat
            else:
                flat = np.frombuffer(self.data, np.dtype(self.dtype))
            return flat.reshape(self.shape)
        except (TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"a constant is no {self.dtype}{list(self.shape)}") from error


@dataclass(frozen=True, eq=False)
class Operation:
    kind: str
    inputs: dict[str, list[str | Literal]]
    """For each parameter: the names of variables, or constants."""
    outputs: list[Variable]

    @property
    def sources(self) -> list[str]:
        return [item for items in self.inputs.values() for item in items if isinstance(item, str)]


@dataclass(frozen=True)
class MilFunction:
    inputs: list[Variable]
    operations: list[Operation]
    outputs: list[str]

    def producers(self) -> dict[str, Operation]:
        return {result.name: op for op in self.operations for result in op.outputs}

    def variables(self) -> dict[str, Variable]:
        results = (result for op in self.operations for result in op.outputs)
        return {variable.name: variable for variable in (*self.inputs, *results)}

    def constants(self) -> set[str]:
        """The variables that depend on neither inputs nor state."""
        found: set[str] = set()
        for op in self.operations:
            if found.issuperset(op.sources):
                found.update(result.name for result in op.outputs)
        return found


def read_function(
    model: bytes | memoryview, weights: Mapping[str, bytes | memoryview], name: str = "main"
) -> MilFunction:
    """`model` is a `model.mlmodel`, and `weights` are the files of its folder `weights`."""
    function = Message(model).child(_ML_PROGRAM).mapping(2).get(name)
    block = None if function is None else function.mapping(3).get(function.text(2))
    if function is None or block is None:
        raise FormatError(f"it has no ML program with a function named {name!r}")
    return MilFunction(
        [_variable(item) for item in function.children(1)],
        [_operation(item, weights) for item in block.children(3)],
        block.texts(2),
    )


def unpack_bits(packed: MilArray, bits: int, count: int) -> MilArray:
    """Fields of `bits` bits, from the least significant bit of the first byte on."""
    if count * bits > 8 * packed.size:
        raise FormatError("a packed constant is shorter than its shape")
    fields = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
    return np.packbits(fields, axis=1, bitorder="little").reshape(count)


def _operation(message: Message, weights: Mapping[str, bytes | memoryview]) -> Operation:
    inputs: dict[str, list[str | Literal]] = {
        name: [
            _literal(binding.child(2), weights) if binding.has(2) else binding.text(1)
            for binding in argument.children(1)
        ]
        for name, argument in message.mapping(2).items()
    }
    kind = message.text(1)
    # Constants have their data in attributes, and so do compressed ones before iOS 18.
    if kind.startswith("const"):
        attributes = message.mapping(5).items()
        inputs |= {name: [_literal(value, weights)] for name, value in attributes if name != "name"}
    return Operation(kind, inputs, [_variable(item) for item in message.children(3)])


def _variable(message: Message) -> Variable:
    kind = message.child(2)
    tensor = (kind.child(5).child(1) if kind.has(5) else kind).child(1)
    return Variable(message.text(1), *_tensor_type(tensor), is_state=kind.has(5))


def _tensor_type(tensor: Message) -> tuple[str, tuple[int | None, ...] | None]:
    sizes = tensor.children(3)
    shape = tuple(size.child(1).number(1) if size.has(1) else None for size in sizes)
    is_variadic = any(size.child(2).number(1) for size in sizes)
    return _DTYPES.get(tensor.number(1), "unknown"), None if is_variadic else shape


def _literal(value: Message, weights: Mapping[str, bytes | memoryview]) -> Literal:
    dtype, sizes = _tensor_type(value.child(2).child(1))
    shape = tuple(size or 0 for size in sizes or ())
    if value.has(5):
        return Literal(dtype, shape, _weight(value.child(5), weights))
    tensor = value.child(3).child(1)
    if tensor.has(4):
        return Literal(dtype, shape, np.array(tensor.child(4).texts(1)))
    for field in (2, 3, 5):
        if tensor.has(field):
            numbers = np.array(tensor.child(field).numbers(1), np.uint64).view(np.int64)
            return Literal(dtype, shape, numbers != 0 if dtype == "bool" else numbers)
    return Literal(dtype, shape, b"".join(tensor.child(field).raw(1) for field in (1, 6, 7)))


def _weight(reference: Message, weights: Mapping[str, bytes | memoryview]) -> memoryview:
    file, at = reference.text(1).rpartition("/")[2], reference.number(2)
    data = memoryview(weights.get(file, b""))
    if at + _WEIGHT.size <= len(data):
        mark, _, size, start = _WEIGHT.unpack_from(data, at)
        if mark == _WEIGHT_MARK and start + size <= len(data):
            return data[start : start + size]
    raise FormatError(f"{file} has no weight at offset {at}")
