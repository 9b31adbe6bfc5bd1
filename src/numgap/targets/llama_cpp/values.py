"""Describes ggml's nodes as raw values, with the weights as the GGUF file stores them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import torch

from numgap.errors import InputError, summarize
from numgap.ir.raw_trace import BLOCKS_INT8, RawValue, Rounding
from numgap.ir.store import keep

_FLOATS = {"f32": None, "f16": "float16", "bf16": "bfloat16"}
_MOVES = ("CONT", "CPY", "PERMUTE", "RESHAPE", "TRANSPOSE", "VIEW")
_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")


class GgufValues:
    def __init__(self, path: Path) -> None:
        try:
            self._stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        except Exception as error:
            raise InputError(
                f"Cannot read {path} ({summarize(error)}). Give a whole GGUF file."
            ) from error
        self._weights: dict[str, RawValue] = {}

    def of(self, nodes: Sequence[dict[str, Any]], tensors: Sequence[Any]) -> list[RawValue]:
        values: list[RawValue] = []
        for node, tensor in zip(nodes, tensors, strict=True):
            inputs = tuple(values[number] for number in node["inputs"])
            if node["op"]:
                values.append(_computed(node, inputs, tensor))
            elif node["name"] in self._stored:
                values.append(self._weight(node["name"]))
            else:
                # The tokens, the positions or a mask, of which the model has its own.
                values.append(RawValue(node["name"], None, is_constant=True))
        return [value for value in values if not value.is_constant]

    def _weight(self, name: str) -> RawValue:
        if name not in self._weights:
            stored = self._stored[name]
            kind, array = (
                stored.tensor_type.name,
                gguf.quants.dequantize(stored.data, stored.tensor_type),
            )
            weight = RawValue(name, keep(torch.tensor(array)), is_constant=True)
            if kind.lower() in _FLOATS:
                weight.precision = _FLOATS[kind.lower()]
            else:
                # A block's scales take a part of its bits.
                weight.rounding = Rounding(
                    kind, max(int(8 * stored.n_bytes / stored.n_elements - 0.1), 1)
                )
            self._weights[name] = weight
        return self._weights[name]


def _computed(node: dict[str, Any], inputs: tuple[RawValue, ...], tensor: Any) -> RawValue:
    operator, first = node["op"], inputs[0] if inputs else None
    value = RawValue(
        node["name"], tensor, op=operator, inputs=inputs, numbers=tuple(node["numbers"])
    )
    value.precision = _FLOATS.get(node["type"])
    # Only the look-up of the tokens makes something that varies out of what does not.
    value.is_constant = all(each.is_constant for each in inputs) and operator != "GET_ROWS"
    if operator in _MOVES and first is not None and tensor is not None and first.tensor is not None:
        value.only_moves = first.tensor.numel() == tensor.numel()
        value.inputs = inputs[:1] if value.only_moves else inputs
    if operator in _PRODUCTS and first is not None:
        # The activations are converted to the weights' kind of format.
        value.operands = BLOCKS_INT8 if first.original.rounding else None
        value.precision = first.original.precision
        value.node = first.original.name if first.is_constant else ""
    if operator == "FLASH_ATTN_EXT":
        value.precision, value.sums_widely = "float16", False
    if operator in ("GELU", "GEGLU", "GELU_QUICK", "GEGLU_QUICK"):
        # These come from a table of float16.
        value.precision, value.sums_widely = "float16", False
    if node["type"] not in (*_FLOATS, "i32", "i64"):
        value.rounding = Rounding(node["type"], 4)
    return value
