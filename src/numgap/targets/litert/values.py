"""Describes a `.tflite` file's operators as raw values, with their data flow and their formats."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from numgap.ir.raw_trace import ROWS_INT8, TENSOR_INT8, RawValue
from numgap.ir.store import keep
from numgap.targets.litert.float_ops import float_function
from numgap.targets.litert.model_file import TfliteModel

_MOVES = {"DEQUANTIZE", "EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE"}
# Their results are integers of their input's format, and no new rounding.
_SELECTING = {
    *_MOVES,
    *("BROADCAST_TO", "EMBEDDING_LOOKUP", "GATHER", "GATHER_ND", "MAX_POOL_2D", "PAD", "PADV2"),
    *("SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "TILE"),
}
# With integer weights and a float input, they round that input as they run.
_PRODUCTS = {"BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"}


class TfliteValues:
    def __init__(self, model: TfliteModel) -> None:
        self._model, varying = model, set(model.inputs)
        self._constants: dict[int, RawValue] = {}
        self._operators: list[Any] = []
        for operator in model.operators:
            kind = model.kind(operator)
            if kind == "READ_VARIABLE" or (varying & {*_inputs(operator)} and kind != "SHAPE"):
                varying.update(_outputs(operator))
                self._operators.append(operator)
                continue
            inputs = tuple(map(self._constant, _inputs(operator)))
            moves = kind in (*_MOVES, "CAST")
            for index in _outputs(operator):
                value = RawValue(self._name(index), None, op=kind, is_constant=True)
                value.inputs, value.only_moves = inputs[:1] if moves else inputs, moves
                self._constants[index] = value
        results = (index for operator in self._operators for index in _outputs(operator))
        self.probes = [index for index in results if model.is_array(index)]

    def of(self, tensors: Mapping[int, Tensor]) -> dict[int, RawValue]:
        """`tensors` are one call's inputs, and what the probes gave."""
        known = {}
        for index in self._model.inputs:
            known[index] = value = self._value(index, tensors[index])
            if value.rounding:
                # The file takes integers, so the model's input is rounded before it.
                given = RawValue(f"{value.name} (float)", tensors[-1 - index])
                known = {-1 - index: given} | known
                value.inputs, value.only_rounds = (given,), True
        for operator in self._operators:
            inputs = tuple(known.get(n) or self._constant(n) for n in _inputs(operator))
            for index in _outputs(operator):
                known[index] = self._computed(operator, index, inputs, tensors.get(index))
        return known

    def dequantized(self, index: int, tensor: Tensor) -> Tensor:
        rounding = self._model.rounding(index)
        return (
            rounding.qparams.dequantize(tensor.float()) if rounding and rounding.qparams else tensor
        )

    def _constant(self, index: int) -> RawValue:
        if index not in self._constants:
            value = self._constants[index] = self._value(index, self._model.stored(index))
            value.is_constant = True
            # A bias has as many bits as the sum that it joins, and is as good as a float.
            if value.rounding and value.rounding.bits >= 32:
                value.rounding = None
            if value.tensor is not None and not value.tensor.is_floating_point():
                value.tensor = None
        return self._constants[index]

    def _computed(
        self, operator: Any, index: int, inputs: tuple[RawValue, ...], tensor: Tensor | None
    ) -> RawValue:
        model, kind = self._model, self._model.kind(operator)
        value, sources = self._value(index, tensor), _inputs(operator)
        # A transposed convolution takes its shape first.
        data = sources[2 if kind == "TRANSPOSE_CONV" else 0] if sources else index
        is_float_cast = kind == "CAST" and all("float" in model.dtype(n) for n in (data, index))
        value.only_moves = (kind in _MOVES or is_float_cast) and not inputs[0].is_constant
        value.op, value.inputs = kind, inputs[:1] if value.only_moves else inputs
        value.only_rounds = kind == "QUANTIZE"
        value.in_float = None if tensor is None else float_function(model, operator, tensor.shape)
        if kind in _SELECTING and any(_same_scale(model, index, n) for n in sources):
            value.rounding = None
        has_integers = any(each.is_constant and each.rounding for each in inputs)
        if kind in _PRODUCTS and has_integers and model.dtype(data) == "float32":
            value.operands = TENSOR_INT8 if "CONV" in kind else ROWS_INT8
        options = vars(operator.builtinOptions) if operator.builtinOptions else {}
        scalars = (each.tensor for each in inputs if each.is_constant and each.tensor is not None)
        numbers = [option for option in options.values() if isinstance(option, float)]
        value.numbers = (*numbers, *(each.item() for each in scalars if each.numel() == 1))
        return value

    def _value(self, index: int, tensor: Tensor | None) -> RawValue:
        is_half = tensor is not None and tensor.dtype is torch.float16
        tensor = None if tensor is None else keep(self.dequantized(index, tensor))
        value = RawValue(self._name(index), tensor, rounding=self._model.rounding(index))
        value.precision = "float16" if is_half else None
        return value

    def _name(self, index: int) -> str:
        """The converter names a tensor by the classes and names of the modules that it fuses."""
        name = (self._model.tensors[index].name or b"").decode(errors="replace")
        longest = max(name.split(";"), key=len)
        path = re.findall(r"/[\w.]+?[A-Z][^/_.]*_(\w+)", longest)
        return f"{'.'.join(path) or longest.rpartition('.')[2]}:{index}"


def _inputs(operator: Any) -> list[int]:
    """An optional input that is left out is -1."""
    return [] if operator.inputs is None else [int(n) for n in operator.inputs if n >= 0]


def _outputs(operator: Any) -> list[int]:
    return [] if operator.outputs is None else [int(n) for n in operator.outputs]


def _same_scale(model: TfliteModel, one: int, other: int) -> bool:
    first, second = (getattr(model.rounding(n), "qparams", None) for n in (one, other))
    return bool(first and second and torch.equal(first.scale, second.scale))
