"""What ONNX Runtime makes of a quantized model.

It renames codes as it shifts signed ones to unsigned ones, but an integer kernel keeps the name of
the float node that it replaces. Elementwise kernels are left out: their layout cannot be told.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from numgap.targets.onnx.model_graph import ModelGraph

# Where the result's scale is among each one's inputs. Its zero point comes next.
_PRODUCTS = {"QGemm": 7, "QLinearConv": 6, "QLinearMatMul": 6}
_WEIGHT = 3
_KERNEL_NAME = re.compile(r"(.*?)(/MatMulAddFusion)?(_token_\d+)?", re.DOTALL)
_MOVING = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_REORDERING = ("ReorderInput", "ReorderOutput")
_SAFE_WEIGHT = 64
"""Two products of this and an unsigned code still fit in 16 bits."""


def rounded_results(
    runtime: ModelGraph, given: ModelGraph
) -> Iterator[tuple[Any, list[str], list[str]]]:
    """Nodes that give codes, each with its scale and zero point and the values they decode to."""
    by_name = {node.name: node for node in given.nodes}
    for node in runtime.nodes:
        match = _KERNEL_NAME.fullmatch(node.name)
        if match is None or (original := by_name.get(match[1])) is None:
            continue
        if node.op_type in _PRODUCTS:
            first = _PRODUCTS[node.op_type]
        elif node.op_type == "QuantizeLinear" and node.input[0] == original.input[0]:
            first = 1
        else:
            continue
        qparams = list(node.input[first : first + 2])
        if len(qparams) == 2 and all(_is_single(runtime, value) for value in qparams):
            yield node, qparams, _decoded(given, original, takes_bias=bool(match[2]))


def is_rounded(model: ModelGraph, value: str) -> bool:
    """It holds decoded codes, at most rearranged."""
    node = model.producers.get(value)
    while node is not None and node.op_type in _MOVING + _REORDERING:
        node = model.producers.get(node.input[0])
    return node is not None and node.op_type == "DequantizeLinear"


def could_saturate(runtime: ModelGraph) -> bool:
    """x86 processors without VNNI add pairs of 8-bit products in 16 bits."""
    names = {node.input[_WEIGHT] for node in runtime.nodes if node.op_type in _PRODUCTS}
    weights = (runtime.constant(name) for name in names if name in runtime.initializers)
    return any(
        w.dtype == np.int8 and np.abs(w.astype(np.int16)).max() > _SAFE_WEIGHT for w in weights
    )


def saturation_test(path: Path) -> tuple[ModelGraph, int]:
    """A model without inputs that multiplies the largest codes, and its right result."""
    codes, weights = np.full((2, 16), 255, np.uint8), np.full((16, 2), 127, np.int8)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMulInteger", ["codes", "weights"], ["sums"])],
        "saturation",
        [],
        [onnx.ValueInfoProto(name="sums")],
        [
            onnx.numpy_helper.from_array(codes, "codes"),
            onnx.numpy_helper.from_array(weights, "weights"),
        ],
    )
    onnx.save(
        onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]),
        path,
    )
    return ModelGraph(path), 16 * 255 * 127


def _is_single(model: ModelGraph, value: str) -> bool:
    return value in model.initializers and set(model.initializers[value].dims) <= {1}


def _decoded(given: ModelGraph, node: Any, *, takes_bias: bool) -> list[str]:
    # The range of the codes does the work of a clamp.
    taken_in = ("Relu", "Clip", "QuantizeLinear")
    expected = ("Add",) if takes_bias else taken_in
    while node.op_type != "QuantizeLinear":
        readers = given.readers[node.output[0]]
        if len(readers) != 1 or readers[0].op_type not in expected:
            return []
        node, expected = readers[0], taken_in
    return [r.output[0] for r in given.readers[node.output[0]] if r.op_type == "DequantizeLinear"]
