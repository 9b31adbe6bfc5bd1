"""Formats to which a kernel may round the operands of a product, while its result is float32."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import Subgraph, evaluate, plain_step
from numgap.ir import traits
from numgap.ir.graph import Op, Ref, Values
from numgap.ir.raw_trace import BLOCKS_INT8, ROWS_FLOAT8, ROWS_INT8, TENSOR_INT8
from numgap.ir.trace import TF32
from numgap.numerics.qparams import QParams

Round = Callable[[Tensor, int], Tensor]
"""Rounds a tensor. The number is the axis of its channels, or -1 for its rows."""

_DROPPED_BITS = 13


class OperandFormat(NamedTuple):
    weight: Round
    activation: Round | None
    needs_weight: bool
    """It applies only to products with a constant."""


def _tf32(*, truncates: bool) -> Round:
    def rounded(tensor: Tensor, axis: int) -> Tensor:
        half = 0 if truncates else 1 << (_DROPPED_BITS - 1)
        bits = (tensor.float().view(torch.int32) + half) >> _DROPPED_BITS << _DROPPED_BITS
        return bits.view(torch.float32).where(tensor.isfinite(), tensor)

    return rounded


def _integers(highest: float, *, symmetric: bool, per_tensor: bool) -> Round:
    def rounded(tensor: Tensor, axis: int) -> Tensor:
        moved = tensor if axis < 0 else tensor.movedim(axis, 0)
        dims = moved.dim() if per_tensor else 1 if axis < 0 else moved.dim() - 1
        if symmetric:
            step = moved.abs().amax(tuple(range(-dims, 0)), keepdim=True) / highest
            qparams = QParams(step.where(step > 0, 1.0), torch.zeros(()), -128, 127)
        else:
            qparams = QParams.from_min_max(moved, dims, 0, int(highest))
        result = qparams.dequantize(qparams.quantize(moved))
        return result if axis < 0 else result.movedim(0, axis)

    return rounded


def _integer_formats() -> dict[str, OperandFormat]:
    codes: dict[str, tuple[float, bool]] = {
        "int8": (127, True),
        "full-range int8": (127.5, True),
        "uint8": (255, False),
        "int7": (64, True),
        "uint7": (127, False),
    }
    all_qparams = {
        (name, per_tensor): _integers(highest, symmetric=symmetric, per_tensor=per_tensor)
        for (name, (highest, symmetric)), per_tensor in itertools.product(
            codes.items(), (True, False)
        )
    }
    activations: dict[str, Round | None] = {"": None}
    for name, per_tensor in [("uint8", True), ("uint7", True), ("uint8", False), ("int8", False)]:
        text = f" and dynamic {name} activations per {'tensor' if per_tensor else 'row'}"
        activations[text] = all_qparams[name, per_tensor]
    return {
        f"{name} weights per {'tensor' if per_tensor else 'channel'}{text}": OperandFormat(
            weight, activation, needs_weight=True
        )
        for text, activation in activations.items()
        for (name, per_tensor), weight in all_qparams.items()
    }


OPERAND_FORMATS = {
    TF32: OperandFormat(_tf32(truncates=False), _tf32(truncates=False), needs_weight=False),
    f"{TF32}, by truncation": OperandFormat(
        _tf32(truncates=True), _tf32(truncates=True), needs_weight=False
    ),
    **_integer_formats(),
}


def _in_blocks(tensor: Tensor, axis: int) -> Tensor:
    """llama.cpp takes blocks of 256 where they fit a row, and else of 32."""
    size = next((size for size in (256, 32) if tensor.shape[-1] % size == 0), tensor.shape[-1])
    rounded = _integers(127, symmetric=True, per_tensor=False)(tensor.reshape(-1, size), -1)
    return rounded.reshape(tensor.shape)


def _float8(tensor: Tensor, axis: int) -> Tensor:
    scale = (tensor.abs().max() / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-30)
    return (tensor / scale).to(torch.float8_e4m3fn).to(tensor.dtype) * scale


_ACTIVATION_FORMATS = {
    ROWS_INT8: _integers(127, symmetric=True, per_tensor=False),
    TENSOR_INT8: _integers(127, symmetric=True, per_tensor=True),
    BLOCKS_INT8: _in_blocks,
    ROWS_FLOAT8: _float8,
}


def operand_format(name: str) -> OperandFormat:
    """One of `OPERAND_FORMATS`, or one that leaves the weights to their own Q/DQ pairs."""
    if name in OPERAND_FORMATS:
        return OPERAND_FORMATS[name]
    return OperandFormat(lambda tensor, axis: tensor, _ACTIVATION_FORMATS[name], needs_weight=True)


def has_operands(op: Op) -> bool:
    return traits.is_product(op) or traits.short_name(op) == "embedding"


def with_operands(
    measurement: Measurement, subgraph: Subgraph, call: int, format: OperandFormat
) -> Tensor:
    """The subgraph's result when the operands of its products are rounded to this format."""
    ops = measurement.graph.ops

    def step(op: Op, values: Values) -> Any:
        if not has_operands(op) or op.is_constant:
            return plain_step(measurement, op, values)
        name = traits.short_name(op)
        # The first argument of these is the bias.
        positions = (1, 2) if name in ("addmm", "baddbmm") else (0, 1)
        operands = {
            at: own.name
            for at, own in enumerate(op.args)
            if at in positions and isinstance(own, Ref) and values[own.name].is_floating_point()
        }
        if format.needs_weight and not any(ops[own].is_constant for own in operands.values()):
            return op.apply(values)
        args = list(op.args)
        for at, own in operands.items():
            tensor = values[own]
            if tensor.numel() and ops[own].is_constant and tensor.dim() > 1:
                is_transposed = name in ("addmm", "matmul", "mm")
                args[at] = format.weight(tensor, tensor.dim() - 1 if is_transposed else 0)
            elif tensor.numel() and format.activation:
                args[at] = format.activation(tensor, -1)
        return dataclasses.replace(op, args=tuple(args)).apply(values)

    return evaluate(measurement, subgraph, call, step)[subgraph.end.name]
