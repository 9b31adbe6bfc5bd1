"""Reads the weights that torchao has quantized, which are subclasses of `Tensor`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from numgap.ir.raw_trace import ROWS_FLOAT8, ROWS_INT8, TENSOR_INT8, RawValue, Rounding
from numgap.ir.store import keep
from numgap.numerics.float_formats import LOW_PRECISION, format_name


def quantized_weight(name: str, weight: Any) -> RawValue | None:
    if not is_traceable_wrapper_subclass(weight):
        return None
    dense = dequantized(weight)
    stored = getattr(weight, weight.__tensor_flatten__()[0][0])
    rounding = _rounding(weight, stored, dense)
    value = RawValue(name, keep(dense), is_constant=True, rounding=rounding)
    value.precision = format_name(weight.dtype) if weight.dtype in LOW_PRECISION else None
    value.operands = _operands(weight, stored)
    return value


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
