"""Describes a program's raw graph as raw values, for matching against a float model by value."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.raw_tensors import tensor_from
from numgap.formats.executorch.xnnpack_blob import XnnConstant, operators_for
from numgap.ir.raw_trace import ROWS_INT8, RawValue, Rounding
from numgap.ir.store import keep
from numgap.matching.raw_graph import RawGraph, RawNode, RawTensor
from numgap.numerics.qparams import QParams
from numgap.op_traits import base_name
from numgap.targets.executorch.prebuilt.stored import stored_in

_PRECISIONS = {"fp16": "float16", "float16": "float16", "bf16": "bfloat16", "bfloat16": "bfloat16"}
_TABLES = {"embedding_2bit": 2, "embedding_4bit": 4, "embedding_byte": 8}
_CHANNELS = ("dequantize_per_channel", "dequantize_per_channel_group", "dequantize_per_tensor")


class ProgramValues:
    def __init__(self, graph: RawGraph, data: PteFile) -> None:
        self._graph, self._data = graph, data
        self._constants: dict[RawTensor, RawValue] = {}
        self._tables: dict[RawNode, RawValue] = {}
        for number, slot in enumerate(graph.slots):
            node = slot.producer
            if node and node.name in _TABLES and node not in self._tables:
                self._tables[node] = self._table(f"table {number}", node)
            if not slot.varies:
                self._constants[slot] = self._constant(f"constant {number}", slot)

    def of(self, seen: Mapping[RawTensor, Tensor]) -> list[RawValue]:
        values: dict[RawTensor, RawValue] = {}
        for number, slot in enumerate(self._graph.slots):
            if slot.varies:
                sources = slot.producer.inputs if slot.producer else ()
                inputs = tuple(values.get(each) or self._constants[each] for each in sources)
                values[slot] = self._computed(number, slot, inputs, seen.get(slot))
        return list(values.values())

    def _computed(
        self, number: int, slot: RawTensor, inputs: tuple[RawValue, ...], tensor: Tensor | None
    ) -> RawValue:
        if (node := slot.producer) is None:
            return RawValue(f"value {number}", tensor, precision=_PRECISIONS.get(slot.dtype))
        name = f"{node.label} in instruction {node.instruction}"
        value = RawValue(name, tensor, op=base_name(operators_for(node.name)[0]), inputs=inputs)
        value.precision, value.sums_widely = _PRECISIONS.get(slot.dtype), False
        value.is_closed = node.is_closed
        if node in self._tables:
            value.op, value.inputs = "embedding", (self._tables[node], inputs[-1])
        is_integer = "int8" in slot.dtype
        if slot.qparams and is_integer:
            lowest = 0 if "uint8" in slot.dtype else -128
            scale, zero = (torch.tensor(float(each)) for each in slot.qparams)
            is_new = (
                not node.only_moves
                or node.inputs[0].qparams != slot.qparams
                or "quantize" in node.name
            )
            value.rounding = (
                Rounding("int8", 8, QParams(scale, zero, lowest, lowest + 255)) if is_new else None
            )
            value.only_rounds = node.only_moves and is_new
        elif is_integer and node.only_moves:
            # A dynamic range, which its reader allows for.
            value.tensor, value.operands = None, ROWS_INT8
        if node.only_moves and not value.only_rounds and inputs and not inputs[0].is_constant:
            value.only_moves, value.inputs = slot.size == node.inputs[0].size, inputs[:1]
        return value

    def _constant(self, name: str, slot: RawTensor) -> RawValue:
        node = slot.producer
        if node and node.name in _CHANNELS and all(each.content for each in node.inputs):
            return self._dequantized(name, node)
        value = RawValue(name, None, is_constant=True, precision=_PRECISIONS.get(slot.dtype))
        if node is not None:
            value.inputs = tuple(self._constants[each] for each in node.inputs)
            value.only_moves = node.only_moves and bool(node.inputs)
        elif isinstance(slot.content, XnnConstant) and slot.dtype.startswith("q"):
            weight, bits = (
                self._xnnpack_weight(slot, slot.content),
                int(slot.dtype.rpartition("int")[2]),
            )
            value.tensor, value.rounding = keep(weight), Rounding(f"int{bits}", min(bits, 16))
        elif slot.content is not None and slot.dtype.startswith(("f", "bf")):
            value.tensor = keep(stored_in(slot, self._data)[0].tensor)
        return value

    def _xnnpack_weight(self, slot: RawTensor, content: XnnConstant) -> Tensor:
        elements, *scales = (each.tensor.float() for each in stored_in(slot, self._data))
        if content.group_scales is not None:
            groups = tensor_from(
                self._data.resolve(content.group_scales),
                "bfloat16",
                [len(elements), content.groups],
            )
            return _scaled(elements, groups, None)
        if not scales:
            return elements
        sizes = [-1 if dim == content.channel_dim else 1 for dim in range(elements.dim())]
        return (elements - (slot.qparams[1] if slot.qparams else 0)) * scales[0].view(sizes)

    def _table(self, name: str, node: RawNode) -> RawValue:
        """Four-bit integers start at a byte's highest bits, and two-bit ones at its lowest."""
        bits = _TABLES[node.name]
        elements, scales, *zeros = (
            stored_in(each, self._data)[0].tensor for each in node.inputs[:-1]
        )
        if bits < 8:
            shifts = torch.tensor([4, 0] if bits == 4 else [0, 2, 4, 6], dtype=torch.uint8)
            elements = ((elements[..., None] >> shifts) & (2**bits - 1)).flatten(1).float() - 2 ** (
                bits - 1
            )
        table = _scaled(elements, scales, zeros[0] if zeros else None)
        return RawValue(name, keep(table), is_constant=True, rounding=Rounding(f"int{bits}", bits))

    def _dequantized(self, name: str, node: RawNode) -> RawValue:
        elements, *given = (stored_in(each, self._data)[0].tensor for each in node.inputs)
        numbers = [each for each in node.arguments if isinstance(each, int | float)]
        if given:
            axis = int(numbers[0]) if node.name == "dequantize_per_channel" else 0
            weight = _scaled(
                elements.movedim(axis, 0), given[0], given[1] if given[1:] else None
            ).movedim(0, axis)
        else:
            weight = (elements.float() - numbers[1]) * numbers[0]
        bits = 4 if int(elements.max()) - int(elements.min()) < 16 else 8
        return RawValue(name, keep(weight), is_constant=True, rounding=Rounding(f"int{bits}", bits))


def _scaled(elements: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Each row has one scale, or one for each of its groups."""
    scales = scales.float().reshape(len(elements), -1, 1)
    groups = elements.float().reshape(len(elements), scales.shape[1], -1)
    groups = groups if zeros is None else groups - zeros.float().reshape(scales.shape)
    return (groups * scales).reshape(elements.shape)
