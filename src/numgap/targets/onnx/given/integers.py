"""Finds the scales of an ONNX file's integer tensors, in the QDQ form and in the QOperator form."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import onnx_ir
import torch
from torch import Tensor

from numgap.ir.raw_trace import RawValue, Rounding
from numgap.ir.store import keep
from numgap.numerics.qparams import QParams
from numgap.targets.onnx.model_graph import MOVES, attribute

DTYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16)
_PASSING = {
    *MOVES,
    "Concat",
    "Flatten",
    "Gather",
    "Identity",
    "MaxPool",
    "Pad",
    "Resize",
    "Slice",
    "Split",
}
# Elsewhere a tensor is followed by its scale and its zero point.
_OTHER_PLACES = {"MatMulIntegerToFloat": (3, 5), "QAttention": (4, 7)}


def stored_tensor(value: Any) -> Tensor | None:
    stored = None if value is None else onnx_ir.convenience.get_const_tensor(value)
    if stored is None or stored.dtype == onnx_ir.DataType.STRING:
        return None
    array = stored.numpy()
    # Four-bit integers and the small floats have types of their own.
    if array.dtype.type.__module__ != "numpy":
        array = array.astype(numpy.int8 if stored.dtype.is_integer() else numpy.float32)
    return torch.from_numpy(numpy.array(array))


def stored_weight(value: Any, integers: Tensor) -> RawValue | None:
    """Returns None for integers that are no quantized weight, such as a shape or a zero point."""
    if packed := next((use for use in value.uses() if _is_packed(*use)), None):
        return _unpacked(value.name, packed[0], integers)
    rounding = rounding_of(value, integers.shape) if integers.dim() else None
    if rounding is not None and rounding.qparams is not None:
        weight = rounding.qparams.dequantize(integers.float())
        return RawValue(value.name, keep(weight), is_constant=True, rounding=rounding)
    if integers.dtype in DTYPES and integers.dim() > 1 and min(integers.shape[-2:]) > 1:
        is_zero_point = any(
            node.op_type in ("DequantizeLinear", "MatMulNBits") for node in value.consumers()
        )
        # Its scales are unknown, so it counts as a rounding inside whatever reads it.
        return None if is_zero_point else RawValue(value.name, None, rounding=Rounding("int8", 8))
    return None


def quantized_weight(value: Any, weight: Tensor) -> RawValue | None:
    rounding = rounding_of(value, weight.shape)
    if rounding is None or (qparams := rounding.qparams) is None:
        return None
    rounded = qparams.dequantize(qparams.quantize(weight.float()))
    return RawValue(value.name, keep(rounded), is_constant=True, rounding=rounding)


def rounding_of(value: Any, shape: Sequence[int]) -> Rounding | None:
    """Reads an integer tensor's qparams from the nodes that use it."""
    for node, scale, zero in _given_qparams(value):
        stored = zero is not None and onnx_ir.convenience.get_const_tensor(zero)
        dtype = stored.dtype if stored else value.dtype or onnx_ir.DataType.UINT8
        if not dtype.is_integer():
            continue
        bits, point = dtype.bitwidth, stored_tensor(zero)
        lowest = -(2 ** (bits - 1)) * dtype.is_signed()
        both = (
            _spread(node, each, shape)
            for each in (scale, torch.zeros(()) if point is None else point)
        )
        qparams = QParams(next(both), next(both), lowest, lowest + 2**bits - 1)
        return Rounding(dtype.name.lower(), bits, qparams)
    return None


def _given_qparams(value: Any) -> Iterator[tuple[Any, Tensor, Any]]:
    for node, index in value.uses():
        inputs = [*node.inputs, *[None] * 8]
        if node.op_type in _PASSING:
            if index == 0 or node.op_type == "Concat":
                yield from _given_qparams(node.outputs[0])
            continue
        scale, zero = inputs[index + 1], inputs[index + 2]
        if node.op_type in ("ConvInteger", "MatMulInteger"):
            scale, zero = _scale_after(node) if index == 1 else None, inputs[3]
        elif node.op_type in _OTHER_PLACES:
            places = _OTHER_PLACES[node.op_type]
            scale, zero = (inputs[place] if index == 1 else None for place in places)
        elif not node.op_type.startswith(("Q", "Dequantize", "DynamicQuantizeMatMul")):
            continue
        is_zero_point = index and _is_scale(inputs[index - 1]) and node.op_type != "QLinearConcat"
        if _is_scale(scale) and not (is_zero_point and node.op_type != "DynamicQuantizeMatMul"):
            yield node, stored_tensor(scale), zero  # type: ignore[misc]


def _is_scale(value: Any) -> bool:
    stored = None if value is None else onnx_ir.convenience.get_const_tensor(value)
    return stored is not None and stored.dtype.is_floating_point()


def _scale_after(product: Any) -> Any:
    """The whole-number result is cast, and multiplied by the product of both operands' scales."""
    casts = (node for node in product.successors() if node.op_type == "Cast")
    for scaling in (node for cast in casts for node in cast.successors() if node.op_type == "Mul"):
        for both in (node for node in scaling.predecessors() if node.op_type == "Mul"):
            return next(filter(_is_scale, both.inputs[::-1]), None)
    return None


def _spread(node: Any, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Shapes a scale or a zero point to broadcast against its tensor."""
    values = values.float()
    if values.numel() == 1:
        return values.reshape(())
    if node.op_type == "DequantizeLinear":
        axis = 1 if (given := attribute(node, "axis")) is None else given
        if block := attribute(node, "block_size"):
            return values.repeat_interleave(block, axis).narrow(axis, 0, shape[axis])
        axis = axis if len(shape) > 1 else 0
    else:
        axis = 0 if "Conv" in node.op_type or attribute(node, "transB") else -1
    sizes = [1] * len(shape)
    sizes[axis] = -1
    return values.reshape(sizes)


def _is_packed(node: Any, index: int) -> bool:
    return node.op_type == "MatMulNBits" and index == 1


def _unpacked(name: str, node: Any, packed: Tensor) -> RawValue | None:
    """`MatMulNBits` keeps each row in blocks, with the first value in a byte's lowest bits."""
    rows, width, block = (attribute(node, key) for key in ("N", "K", "block_size"))
    bits, blocks = attribute(node, "bits") or 4, math.ceil(width / block)
    scales, zeros = (stored_tensor(each) for each in [*node.inputs, None][2:4])
    if scales is None:
        return None

    def unpack(data: Tensor) -> Tensor:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        return ((data.reshape(rows, -1, 1) >> shifts) & (2**bits - 1)).flatten(1).float()

    points = torch.tensor(2.0 ** (bits - 1))
    if zeros is not None:
        points = zeros.reshape(rows, -1) if zeros.is_floating_point() else unpack(zeros)
        points = points[:, :blocks, None].float()
    weight = (unpack(packed).view(rows, blocks, -1) - points) * scales.float().view(rows, blocks, 1)
    rounding = Rounding(f"int{bits}", bits)
    return RawValue(name, keep(weight.flatten(1)[:, :width]), is_constant=True, rounding=rounding)
