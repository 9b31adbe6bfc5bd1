"""Reads a `.tflite` file's main subgraph, and writes a copy that returns more tensors."""

from __future__ import annotations

import math
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from numgap.formats.files import map_own_file
from numgap.ir.raw_trace import Rounding
from numgap.numerics.qparams import QParams

_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_BITS = {"int4": 4, "int8": 8, "uint8": 8, "int16": 16, "int32": 32, "int64": 64}
_OUTPUTS_FIELD = 8


class TfliteModel:
    def __init__(self, path: Path) -> None:
        self.path, self._data = path, map_own_file(path)
        if not schema.Model.ModelBufferHasIdentifier(self._data, 0):
            raise ValueError("it is no TensorFlow Lite model")
        self._model = schema.ModelT.InitFromPackedBuf(self._data, 0)
        graph = self._model.subgraphs[0]
        self.tensors, self.operators = graph.tensors, graph.operators or []
        self.inputs, self.outputs = (
            self._named(graph.inputs, "inputs"),
            self._named(graph.outputs, "outputs"),
        )

    @property
    def has_state(self) -> bool:
        reads = any(self.kind(operator) == "VAR_HANDLE" for operator in self.operators)
        return reads or any(tensor.isVariable for tensor in self.tensors)

    def kind(self, operator: Any) -> str:
        code = self._model.operatorCodes[operator.opcodeIndex]
        name = _OPERATORS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "CUSTOM")
        return (code.customCode or b"CUSTOM").decode() if name == "CUSTOM" else name

    def dtype(self, index: int) -> str:
        return _TYPES[self.tensors[index].type]

    def shape(self, index: int) -> list[int]:
        """A dynamic size is -1."""
        tensor = self.tensors[index]
        sizes = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
        return [] if sizes is None else [int(size) for size in sizes]

    def size(self, index: int) -> int:
        """Estimates its bytes."""
        return 4 * math.prod(max(size, 1) for size in self.shape(index))

    def is_array(self, index: int) -> bool:
        """Returns whether NumPy has its type."""
        return self.dtype(index) in {"bool", "float16", "float32", "float64", *_BITS} - {"int4"}

    def stored(self, index: int) -> Tensor | None:
        buffer, dtype = self._model.buffers[self.tensors[index].buffer], self.dtype(index)
        # A model above 2 GB keeps its weights behind the FlatBuffer.
        data = self._data[buffer.offset :][: buffer.size] if buffer.offset > 1 else buffer.data
        if (
            data is None
            or self.tensors[index].sparsity
            or not (self.is_array(index) or dtype == "int4")
        ):
            return None
        array, shape = (
            numpy.frombuffer(data, "int8" if dtype == "int4" else dtype),
            self.shape(index),
        )
        if dtype == "int4":
            array = numpy.stack([array << 4 >> 4, array >> 4], -1).ravel()[: math.prod(shape)]
        return torch.from_numpy(array.reshape(shape).copy())

    def rounding(self, index: int) -> Rounding | None:
        given, dtype = self.tensors[index].quantization, self.dtype(index)
        if given is None or dtype not in _BITS:
            return None
        bits, sizes = _BITS[dtype], self.shape(index)
        if given.scale is not None and len(given.scale):
            axis = min(given.quantizedDimension, len(sizes) - 1)
            shape = [-1 if n == axis else 1 for n in range(len(sizes))] * (len(given.scale) > 1)
            points = numpy.zeros(1) if given.zeroPoint is None else given.zeroPoint
            scale, zero = (torch.tensor(x).float().view(shape) for x in (given.scale, points))
        elif (blocks := getattr(given.details, "scales", None)) is not None:
            scales: Any = self.stored(blocks)
            scale = (
                scales.float().view(*sizes[:-1], -1).repeat_interleave(given.details.blockSize, -1)
            )
            zero = torch.zeros(())
        else:
            return None
        lowest = 0 if dtype == "uint8" else -(2 ** (bits - 1))
        return Rounding(dtype, bits, QParams(scale, zero, lowest, lowest + 2**bits - 1))

    def write_with_outputs(self, path: Path, outputs: Sequence[int]) -> None:
        """Appends a new list of outputs and points the subgraph at it, so no other byte moves."""
        table = schema.Model.GetRootAs(self._data, 0).Subgraphs(0)._tab
        field = table.Pos + table.Offset(_OUTPUTS_FIELD)
        end = len(self._data) + -len(self._data) % 4
        if end - field >= 2**31:
            raise ValueError("it is larger than 2 GB")
        if not path.exists():
            shutil.copyfile(self.path, path)
        with path.open("r+b") as file:
            file.seek(field)
            file.write(struct.pack("<I", end - field))
            file.seek(end)
            file.write(struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs))

    def _named(self, indices: Sequence[int], side: str) -> dict[int, str]:
        """Returns the tensors in the subgraph's order, by their names in its signature."""
        signatures = [each for each in self._model.signatureDefs or () if not each.subgraphIndex]
        names = {
            m.tensorIndex: m.name for each in signatures[:1] for m in getattr(each, side) or ()
        }
        return {int(n): (names.get(n) or self.tensors[n].name or b"").decode() for n in indices}
