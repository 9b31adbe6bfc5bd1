"""Describes an ONNX file's nodes as raw values, with their data flow and their formats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir
import torch
from torch import Tensor

from numgap.ir.raw_trace import BLOCKS_INT8, TENSOR_INT8, RawValue, Rounding
from numgap.ir.store import keep
from numgap.numerics.float_formats import format_name
from numgap.targets.onnx.given import integers
from numgap.targets.onnx.model_graph import MOVES, ModelGraph, attribute

_MOVES = {*MOVES, "Cast", "CastLike", "DequantizeLinear", "Dropout", "Flatten", "Identity"}
_SIZES = ("Shape", "Size")
_NO_TENSORS = (
    "Optional",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceInsert",
    "SplitToSequence",
)
_RANGING = ("DynamicQuantizeLSTM", "DynamicQuantizeMatMul")
_WHOLE_NUMBERS = ("ConvInteger", "MatMulInteger")
_DYNAMIC = Rounding("uint8", 8, is_dynamic=True)


class FileValues:
    def __init__(self, model: ModelGraph) -> None:
        self._model, self._varying = model, set(model.fed)
        # Converters append their casts, wherever those belong.
        model.graph.sort()
        self._constants: dict[str, RawValue] = {}
        self._nodes: list[Any] = []
        for name, value in model.graph.initializers.items():
            self._constants[name] = _stored(value)
        for node in model.graph:
            is_varying = not self._varying.isdisjoint(_read_by(node)) and node.op_type not in _SIZES
            # The scale of a dynamic range is a part of the rounding.
            results = node.outputs[: 1 if node.op_type == "DynamicQuantizeLinear" else None]
            self._varying.update(value.name for value in results if is_varying)
            self._nodes += [node] if is_varying else []
            for value in (value for value in node.outputs if value.name not in self._varying):
                self._constants[value.name] = self._constant(node, value)
        shown = (
            node for node in self._nodes if node.op_type not in (*_NO_TENSORS, *_WHOLE_NUMBERS)
        )
        values = (value for node in shown for value in node.outputs if value.name in self._varying)
        self.probes = [value.name for value in values if value.name and _has_numpy_type(value)]

    def of(self, tensors: Mapping[str, Tensor]) -> list[RawValue]:
        """`tensors` are one call's inputs, and what the probes gave."""
        known = {name: _value(name, tensors[name]) for name in self._model.fed}
        for node in self._nodes:
            inputs = tuple(known.get(name) or self._constants[name] for name in _read_by(node))
            for value in (value for value in node.outputs if value.name in self._varying):
                known[value.name] = _computed(node, value, inputs, tensors.get(value.name))
        return list(known.values())

    def _constant(self, node: Any, value: Any) -> RawValue:
        if node.op_type == "Constant":
            return _stored(value)
        inputs = tuple(self._constants[name] for name in _read_by(node) if name in self._constants)
        if node.op_type == "QuantizeLinear" and inputs[0].tensor is not None:
            # Quantization-aware training leaves the float weight in the file.
            weight = integers.quantized_weight(value, inputs[0].tensor)
            return weight or _value(value.name, None, is_constant=True)
        if node.op_type in _MOVES and inputs:
            return _value(value.name, None, is_constant=True, inputs=inputs[:1], only_moves=True)
        return _value(value.name, None, is_constant=True, inputs=inputs, op=node.op_type)


def _stored(value: Any) -> RawValue:
    tensor = integers.stored_tensor(value)
    if tensor is not None and not tensor.is_floating_point():
        return integers.stored_weight(value, tensor) or RawValue(value.name, None, is_constant=True)
    return _value(value.name, keep(tensor), is_constant=True)


def _computed(node: Any, value: Any, inputs: tuple[RawValue, ...], tensor: Any) -> RawValue:
    kind, rounding = node.op_type, None
    if kind == "DynamicQuantizeLinear":
        rounding, tensor = _DYNAMIC, None
    elif tensor is not None and tensor.dtype in integers.DTYPES:
        rounding = integers.rounding_of(value, tensor.shape)
        if rounding and rounding.qparams:
            tensor = keep(rounding.qparams.dequantize(tensor.float()))
        # The others only pass on what was rounded before.
        rounding = rounding if kind.startswith("Q") else None
    first = inputs[0] if inputs else None
    only_moves = kind in _MOVES and first is not None and not first.is_constant
    if kind in ("Cast", "CastLike") and first is not None:
        floats = [each is not None and each.is_floating_point() for each in (first.tensor, tensor)]
        only_moves, tensor = all(floats), None if first.op in _WHOLE_NUMBERS else tensor
    made = _value(value.name, tensor, rounding=rounding, only_moves=only_moves)
    made.op, made.inputs = kind, inputs[:1] if only_moves else inputs
    made.only_rounds = kind in ("DynamicQuantizeLinear", "QuantizeLinear")
    # ONNX Runtime's quantizer names an integer kernel after the node that it replaces.
    made.node = (node.name or "").removesuffix("_quant")
    scalars = (each.tensor for each in inputs if each.is_constant and each.tensor is not None)
    numbers = [each.value for each in node.attributes.values() if isinstance(each.value, float)]
    made.numbers = (*numbers, *(each.item() for each in scalars if each.numel() == 1))
    if kind == "MatMulNBits" and attribute(node, "accuracy_level") == 4:
        made.operands = BLOCKS_INT8
    made.operands = TENSOR_INT8 if kind in _RANGING else made.operands
    return made


def _value(name: str, tensor: Tensor | None, **known: Any) -> RawValue:
    is_low = tensor is not None and tensor.dtype is torch.float16
    return RawValue(name, tensor, precision=format_name(torch.float16) if is_low else None, **known)


def _read_by(node: Any) -> list[str]:
    """The main graph's values that a node reads, in its branches and loops too."""
    inner = onnx_ir.traversal.RecursiveGraphIterator
    graphs = [
        each.value for each in node.attributes.values() if each.type == onnx_ir.AttributeType.GRAPH
    ]
    values = [*node.inputs, *(value for g in graphs for each in inner(g) for value in each.inputs)]
    return [value.name for value in values if value is not None and _graph_of(value) is node.graph]


def _graph_of(value: Any) -> Any:
    return value.producer().graph if value.producer() else value.graph


def _has_numpy_type(value: Any) -> bool:
    if not isinstance(value.type, onnx_ir.TensorType | None):
        return False
    dtype = value.dtype
    return dtype is None or (
        dtype.numpy().kind in "biuf" and dtype.numpy().type.__module__ == "numpy"
    )
