"""A Core ML model's MIL program as plain data."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import math
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from numgap.formats.files import malformed
from numgap.formats.flatbuffers.schema import FormatError

MilArray = np.ndarray[Any, Any]

PACKED_BITS = {"int4": 4, "uint1": 1, "uint2": 2, "uint3": 3, "uint4": 4, "uint6": 6}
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
        """Return the elements, unpacked if their type has less than a byte."""
        count = math.prod(self.shape)
        with malformed(f"a constant is no {self.dtype}{list(self.shape)}"):
            if isinstance(self.data, np.ndarray):
                flat = self.data
            elif bits := PACKED_BITS.get(self.dtype):
                flat = unpack_bits(np.frombuffer(self.data, np.uint8), bits, count)
                flat = (flat << 4).view(np.int8) >> 4 if self.dtype == "int4" else flat
            else:
                flat = np.frombuffer(self.data, np.dtype(self.dtype))
            return flat.reshape(self.shape)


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
        """Return the variables that depend on neither inputs nor state."""
        found: set[str] = set()
        for op in self.operations:
            if found.issuperset(op.sources):
                found.update(result.name for result in op.outputs)
        return found


def read_function(
    model: bytes | memoryview, weights: Mapping[str, bytes | memoryview], name: str = "main"
) -> MilFunction:
    """`model` is a `model.mlmodel`, and `weights` are the files of its folder `weights`."""
    from google.protobuf.message import DecodeError

    with malformed("it holds something that is no protocol buffer", DecodeError):
        functions = _protobuf("Model_pb2").Model.FromString(bytes(model)).mlProgram.functions
        function = functions.get(name)
        block = function and function.block_specializations.get(function.opset)
        if block is None:
            raise FormatError(f"it has no ML program with a function named {name!r}")
        operations = [_operation(op, weights) for op in block.operations]
        return MilFunction(list(map(_variable, function.inputs)), operations, list(block.outputs))


def unpack_bits(packed: MilArray, bits: int, count: int) -> MilArray:
    """Unpack fields of `bits` bits, from the least significant bit of the first byte on."""
    if count * bits > 8 * packed.size:
        raise FormatError("a packed constant is shorter than its shape")
    fields = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
    return np.packbits(fields, axis=1, bitorder="little").reshape(count)


@functools.cache
def _protobuf(module: str) -> Any:
    """Import one of coremltools' generated modules alone, since the package takes seconds."""
    found, package = importlib.util.find_spec("coremltools"), f"{__name__}_protobuf"
    assert found is not None and found.origin is not None
    spec = importlib.machinery.ModuleSpec(package, None)
    spec.submodule_search_locations = [str(Path(found.origin).with_name("proto"))]
    sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{package}.{module}")


def _operation(op: Any, weights: Mapping[str, bytes | memoryview]) -> Operation:
    inputs: dict[str, list[str | Literal]] = {
        name: [
            _literal(b.value, weights) if b.HasField("value") else b.name for b in given.arguments
        ]
        for name, given in sorted(op.inputs.items())
    }
    # Constants have their data in attributes, and so do compressed ones before iOS 18.
    for name in sorted(op.attributes.keys() - {"name"}) if op.type.startswith("const") else ():
        inputs[name] = [_literal(op.attributes[name], weights)]
    return Operation(op.type, inputs, list(map(_variable, op.outputs)))


def _variable(named: Any) -> Variable:
    is_state = named.type.HasField("stateType")
    kind = named.type.stateType.wrappedType if is_state else named.type
    return Variable(named.name, *_tensor_type(kind.tensorType), is_state)


def _tensor_type(tensor: Any) -> tuple[str, tuple[int | None, ...] | None]:
    known = _protobuf("MIL_pb2").DataType.DESCRIPTOR.values_by_number.get(tensor.dataType)
    shape = tuple(d.constant.size if d.HasField("constant") else None for d in tensor.dimensions)
    is_variadic = any(size.unknown.variadic for size in tensor.dimensions)
    return known.name.lower() if known else "unknown", None if is_variadic else shape


def _literal(value: Any, weights: Mapping[str, bytes | memoryview]) -> Literal:
    dtype, sizes = _tensor_type(value.type.tensorType)
    shape = tuple(size or 0 for size in sizes or ())
    if value.HasField("blobFileValue"):
        return Literal(dtype, shape, _weight(value.blobFileValue, weights))
    field = value.immediateValue.tensor.WhichOneof("value") or "bytes"
    items = getattr(value.immediateValue.tensor, field).values
    kind = {"floats": np.float32, "ints": np.int64, "longInts": np.int64, "bools": bool}.get(field)
    return Literal(dtype, shape, items if field == "bytes" else np.array(list(items), kind))


def _weight(reference: Any, weights: Mapping[str, bytes | memoryview]) -> memoryview:
    file, at = reference.fileName.rpartition("/")[2], reference.offset
    data = memoryview(weights.get(file, b""))
    if at + _WEIGHT.size <= len(data):
        mark, _, size, start = _WEIGHT.unpack_from(data, at)
        if mark == _WEIGHT_MARK and start + size <= len(data):
            return data[start : start + size]
    raise FormatError(f"{file} has no weight at offset {at}")
