"""Reads a module's quantized weights: torchao's subclasses of `Tensor`, and plain integers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from numgap.ir.graph import Op
from numgap.ir.raw_trace import ROWS_FLOAT8, ROWS_INT8, TENSOR_INT8, RawValue, Rounding
from numgap.ir.store import keep
from numgap.numerics.float_formats import LOW_PRECISION, format_name
from numgap.op_traits import CASTS
from numgap.traversal import reachable

_INT8 = Rounding("int8", 8)


def quantized_weight(name: str, weight: Any) -> RawValue | None:
    if not bool(is_traceable_wrapper_subclass(weight)):
        return None
    dense = dequantized(weight)
    stored = getattr(weight, weight.__tensor_flatten__()[0][0])
    rounding = _rounding(weight, stored, dense)
    value = RawValue(name, keep(dense), is_constant=True, rounding=rounding)
    value.precision = format_name(weight.dtype) if weight.dtype in LOW_PRECISION else None
    value.operands = _operands(weight, stored)
    return value


def describe_integers(op: Op, value: RawValue, tensors: Mapping[str, Any]) -> None:
    """Marks what an operator makes of stored integers, or what it rounds to integers itself."""
    stored = _stored_integers(value)
    if value.is_constant:
        if stored is not None:
            _mark_dequantized(value, stored)
    elif op.operator.op == "quantized.linear_dynamic":
        weight = torch.ops.quantized.linear_unpack(op.args[1])[0].dequantize()
        packed = RawValue("a packed weight", keep(weight), is_constant=True, rounding=_INT8)
        value.op, value.inputs, value.operands = "linear", (*value.inputs, packed), TENSOR_INT8
    elif "quantize_per_token" in value.op:
        value.operands = ROWS_INT8
    elif "quantize" in op.operator.op and stored is None:
        value.rounding = _INT8
    elif stored is not None and not any(each.original.rounding for each in value.inputs):
        _mark_reader(op, value, stored, tensors)


def _mark_dequantized(value: RawValue, stored: RawValue) -> None:
    """The last float form of the integers is the weight. Its scale may also come later."""
    result, is_cast = value.tensor, value.op in CASTS
    assert stored.tensor is not None
    if result is None or not result.is_floating_point() or result.numel() < stored.tensor.numel():
        return
    if is_cast or not value.only_moves:
        for earlier in reachable(value.inputs, lambda each: each.inputs):
            earlier.rounding = None
        value.rounding, value.only_moves = _of_integers(stored.tensor, result), False


def _mark_reader(op: Op, value: RawValue, stored: RawValue, tensors: Mapping[str, Any]) -> None:
    """For a kernel that takes the integers themselves."""
    assert stored.tensor is not None
    varying = [
        name for name, each in zip(op.inputs, value.inputs, strict=False) if not each.is_constant
    ]
    is_float = value.tensor is not None and value.tensor.is_floating_point()
    if "embedding" in value.op and is_float and len(varying) == 1:
        table = keep(op.apply({**tensors, varying[0]: torch.arange(len(stored.tensor))}))
        weight = RawValue(stored.name, table, is_constant=True)
        weight.rounding = _of_integers(stored.tensor, table)
        value.inputs = (weight, *(each for each in value.inputs if not each.is_constant))
    else:
        value.rounding = _INT8


def _stored_integers(value: RawValue) -> RawValue | None:
    """Finds a matrix of bytes that the value is computed from, through constants alone."""
    for each in reachable([value], lambda v: (source for source in v.inputs if source.is_constant)):
        tensor = each.tensor if each.is_constant and not each.inputs else None
        if tensor is None or tensor.dtype not in (torch.int8, torch.uint8) or tensor.dim() < 2:
            continue
        # A mask has two values.
        if int(tensor.max()) - int(tensor.min()) > 1:
            return each
    return None


def _of_integers(stored: Tensor, dense: Tensor) -> Rounding:
    bits = (int(stored.max()) - int(stored.min())).bit_length()
    bits = max(min(bits, 8 * stored.numel() // dense.numel()), 1)
    return Rounding(f"int{bits}", bits)


@torch.no_grad()
def dequantized(weight: Any) -> Tensor:
    with contextlib.suppress(NotImplementedError, AttributeError):
        if type(dense := weight.dequantize()) is Tensor:
            return dense.float().cpu()
    # A packed format may have nothing but its product.
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    return torch.nn.functional.linear(identity, weight).T.float().cpu()


def _rounding(weight: Any, stored: Tensor, dense: Tensor) -> Rounding:
    if stored.is_floating_point():
        # Its largest values have steps of an eighth.
        return Rounding(format_name(stored.dtype), 4)
    dtype = getattr(weight, "target_dtype", None) or stored.dtype
    bits = int(str(dtype).rpartition("int")[2] or 8) if "int" in str(dtype) else 8
    packed = stored.numel() * stored.element_size() * 8 // dense.numel()
    bits = max(min(bits, packed), 1)
    return Rounding(f"int{bits}", bits)


def _operands(weight: Any, stored: Tensor) -> str | None:
    """Each class keeps its own field for the quantization of activations."""
    fields = {key: value for key, value in vars(weight).items() if "act" in key}
    fields = {key: value for key, value in fields.items() if "quant" in key and value is not None}
    if not fields:
        return None
    if stored.is_floating_point():
        return ROWS_FLOAT8
    granularities = (getattr(each, "granularity", None) for each in fields.values())
    is_whole = any(type(each).__name__ == "PerTensor" for each in granularities)
    return TENSOR_INT8 if is_whole else ROWS_INT8
