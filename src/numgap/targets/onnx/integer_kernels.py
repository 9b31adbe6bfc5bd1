"""Reads what ONNX Runtime makes of a quantized model.

It renames values as it shifts signed integers to unsigned ones, but an integer kernel keeps the
name of the float node that it replaces. Elementwise kernels are left out: their layout is unknown.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from numgap.targets.onnx.model_graph import MOVES, ModelGraph, names

# Where the result's scale is among each one's inputs. Its zero point comes next.
_PRODUCTS = {"QGemm": 7, "QLinearConv": 6, "QLinearMatMul": 6}
_WEIGHT = 3
_KERNEL_NAME = re.compile(r"(.*?)(/MatMulAddFusion)?(_token_\d+)?", re.DOTALL)
_KEEPING_INTEGERS = {*MOVES, "MaxPool", "Slice"}
_SAFE_WEIGHT = 64
"""Two products of this and an unsigned byte still fit in 16 bits."""


def quantized_results(
    runtime: ModelGraph, given: ModelGraph
) -> Iterator[tuple[Any, list[str], list[str]]]:
    """Yield each node that gives integers, with its qparams and the values they dequantize to."""
    for node in runtime.graph:
        match = _KERNEL_NAME.fullmatch(node.name or "")
        if match is None or (original := given.nodes.get(match[1])) is None:
            continue
        if node.op_type in _PRODUCTS:
            first = _PRODUCTS[node.op_type]
        elif node.op_type == "QuantizeLinear" and node.inputs[0].name == original.inputs[0].name:
            first = 1
        else:
            continue
        qparams = node.inputs[first : first + 2]
        if len(qparams) == 2 and all(_is_stored(v) and v.const_value.size == 1 for v in qparams):
            yield node, names(qparams), _dequantized(original, takes_bias=bool(match[2]))


def is_dequantized(value: Any) -> bool:
    """Tell whether the value holds dequantized integers, at most rearranged."""
    while value and value.producer() and value.producer().op_type in _KEEPING_INTEGERS:
        value = value.producer().inputs[0]
    return bool(value and value.producer() and value.producer().op_type == "DequantizeLinear")


def could_saturate(runtime: ModelGraph) -> bool:
    """x86 processors without VNNI add pairs of 8-bit products in 16 bits."""
    values = (node.inputs[_WEIGHT] for node in runtime.graph if node.op_type in _PRODUCTS)
    weights = (value.const_value.numpy() for value in values if _is_stored(value))
    return any(
        w.dtype == np.int8 and np.abs(w.astype(np.int16)).max() > _SAFE_WEIGHT for w in weights
    )


def saturation_test(path: Path) -> tuple[ModelGraph, int]:
    """Write a model that multiplies the largest integers, and return it with its right result."""
    left, right = (", ".join([largest] * 32) for largest in ("255", "127"))
    text = f"""<ir_version: 8, opset_import: ["" : 18]> saturation () => (int32[2, 2] sums)
        <uint8[2, 16] a = {{{left}}}, int8[16, 2] b = {{{right}}}>
        {{ sums = MatMulInteger(a, b) }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return ModelGraph(path), 16 * 255 * 127


def _is_stored(value: Any) -> bool:
    return value is not None and value.const_value is not None


def _dequantized(node: Any, *, takes_bias: bool) -> list[str]:
    # The range of the integers does the work of a clamp.
    taken_in = ("Relu", "Clip", "QuantizeLinear")
    expected = ("Add",) if takes_bias else taken_in
    while node.op_type != "QuantizeLinear":
        readers = [reader for reader, _ in node.outputs[0].uses()]
        if len(readers) != 1 or readers[0].op_type not in expected:
            return []
        node, expected = readers[0], taken_in
    return names(r.outputs[0] for r in node.successors() if r.op_type == "DequantizeLinear")
