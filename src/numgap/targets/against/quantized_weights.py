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
    stored, result = _stored_integers(value), value.tensor
    is_float = result is not None and result.is_floating_point()
    if stored is not None and value.is_constant:
        is_scaled = not (value.only_moves or value.op in CASTS)
        if result is not None and is_float and is_scaled and result.numel() >= stored.numel():
            # The steps before it, such as the integers less their zero point, are no weights.
            for earlier in reachable(value.inputs, lambda each: each.inputs):
                earlier.rounding = None
            value.rounding, value.only_moves = _of_integers(stored, result), False
    elif stored is not None and "embedding" in value.op:
        [rows] = [
            name for name, each in zip(op.inputs, value.inputs, strict=True) if not each.is_constant
        ]
        table = keep(op.apply({**tensors, rows: torch.arange(len(stored))}))
        rounding = _of_integers(stored, table) if table.is_floating_point() else Rounding("int8", 8)
        if table.is_floating_point():
            weight = RawValue(value.inputs[0].name, table, is_constant=True, rounding=rounding)
            value.inputs = (weight, *(each for each in value.inputs if not each.is_constant))
        else:
            value.rounding = rounding
    elif not value.is_constant and "quantize_per_token" in value.op:
        value.operands = ROWS_INT8
    elif not value.is_constant and (stored is not None or "quantize" in value.op):
        value.rounding = Rounding("int8", 8)


def _stored_integers(value: RawValue) -> Tensor | None:
    """Finds a matrix of bytes that the value is computed from, through constants alone."""
    for each in reachable([value], lambda v: (source for source in v.inputs if source.is_constant)):
        tensor = each.tensor if each.is_constant and not each.inputs else None
        is_bytes = tensor is not None and tensor.dtype in (torch.int8, torch.uint8)
        if (
            tensor is not None
            and is_bytes
            and tensor.dim() > 1
            and int(tensor.max()) - int(tensor.min()) > 1
        ):
            # Those that were dequantized already are that value's.
            return None if not value.is_constant and _is_dequantized(value) else tensor
    return None


def _is_dequantized(value: RawValue) -> bool:
    return any(each.is_constant and each.original.rounding for each in value.inputs)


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
