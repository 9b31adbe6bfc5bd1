"""Reads a method's instructions, and the graphs of its XNNPACK delegates, into a raw graph."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from numgap.formats.executorch.pte_method import (
    DELEGATE,
    JUMP,
    KERNEL,
    MOVE,
    PteInstruction,
    PteMethod,
)
from numgap.formats.executorch.xnnpack_blob import (
    MOVE_NODES,
    NO_HANDLE,
    RESHAPE_NODES,
    XNNPACK_BACKEND,
    XnnConstant,
    XnnpackBlob,
    XnnValue,
    operators_for,
    scale_precision,
)
from numgap.matching.raw_graph import RawBuffer, RawGraph, RawNode, RawTensor
from numgap.op_traits import CASTS, RESHAPES, WEIGHTED, base_name
from numgap.targets.executorch.probing.instrument import EXPOSABLE, Probe
from numgap.targets.executorch.probing.xnnpack_values import channels_last_values

PORTABLE, XNNPACK = "ExecuTorch", "XNNPACK"
COMPUTED = object()
"""An argument that is known only while the program runs."""
_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def read_raw_graph(method: PteMethod) -> RawGraph:
    raw_graph = _MethodReader(method).raw_graph
    for slot in raw_graph.slots:
        if slot.producer and slot not in raw_graph.outputs and _is_redundant(slot, slot.producer):
            slot.probe = None
    return raw_graph


def is_reshape(name: str) -> bool:
    """Tell whether a kernel or an XNNPACK node keeps its input's elements in order."""
    return name in RESHAPE_NODES or base_name(name) in {*RESHAPES, "copy", "copy_"}


def named_data_keys(raw_graph: RawGraph) -> set[str]:
    """Return the keys under which the program's stored tensors lie."""
    places = [slot.content for slot in raw_graph.slots]
    places += [
        p
        for c in places
        if isinstance(c, XnnConstant)
        for p in (c.elements, c.scales, c.group_scales)
    ]
    return {place for place in places if isinstance(place, str)}


def _new_node(runtime: str, name: str, number: int, inputs: list[RawTensor]) -> RawNode:
    node = RawNode(runtime, name, number, inputs, is_closed=runtime not in (PORTABLE, XNNPACK))
    converts = name.startswith(("quantize_", "dequantize_")) or base_name(name) in CASTS
    node.only_moves = converts or is_reshape(name) or name in {*MOVE_NODES, "permute_copy"}
    node.has_weights = operators_for(name)[0] in WEIGHTED
    node.can_fuse = runtime == XNNPACK and name != "Clamp"
    node.precision = scale_precision(slot.dtype for slot in inputs)
    for slot in inputs:
        slot.users.append(node)
    return node


def _is_redundant(slot: RawTensor, node: RawNode) -> bool:
    """It is a copy of a weight, or shows nothing that its source's probe does not."""
    if not node.only_moves or not node.inputs:
        return False
    if slot.original.content is not None and not slot.varies:
        return True
    source = node.inputs[0]
    is_decoded = (
        slot.qparams is not None and slot.qparams == source.qparams and "dequantize" in node.name
    )
    is_same = is_reshape(node.name) or is_decoded or (node.is_inserted and node.name != "Convert")
    return is_same and source.probe is not None


class _MethodReader:
    def __init__(self, method: PteMethod) -> None:
        self._method = method
        self.raw_graph = RawGraph()
        self._by_value: dict[int, RawTensor] = {}
        self._by_place: dict[Hashable, RawTensor] = {}
        self._kept: dict[Hashable, RawTensor] = {}
        self._stores: dict[Hashable, tuple[int, RawTensor]] = {}
        self._computed = set(method.inputs)
        for index in method.inputs:
            slot = self._written(index, None, 0) if self._method.tensor(index) else None
            self.raw_graph.inputs.append(slot)
        skippable: set[int] = set()
        readers = {KERNEL: self._kernel, DELEGATE: self._delegate, MOVE: self._join}
        for item in method.instructions:
            if item.kind in readers:
                readers[item.kind](item)
            elif item.kind == JUMP:
                skippable.update(range(*sorted((item.number, item.destination))))
        for slot in self.raw_graph.slots:
            # A probe in a branch that a call does not take would show an earlier call's tensor.
            if slot.producer and slot.producer.instruction in skippable:
                slot.probe = None
        self.raw_graph.outputs = [
            self._read(i) if self._method.tensor(i) else None for i in method.outputs
        ]
        self._list_buffers(len(method.instructions))

    def _list_buffers(self, end: int) -> None:
        for place, (index, last) in self._stores.items():
            read = self._kept[place]
            read.probe, read.shape = Probe(index, 0), last.shape
            node = RawNode(PORTABLE, "copy_", end, [last], only_moves=True)
            written = RawTensor(last.dtype, last.shape, node, probe=Probe(index, end), is_kept=True)
            self.raw_graph.buffers.append(RawBuffer(read, written))

    def _kernel(self, item: PteInstruction) -> None:
        name, indices, number = item.name.rpartition("::")[2], item.args, item.number
        results = [tensor.index for tensor in self._method.tensors(indices[-1])]
        self._computed.add(indices[-1])
        if name.endswith("_") or name == "et_copy_index":
            given, results = indices[:-1] if name.endswith("_") else indices, indices[:1]
        else:
            given = [index for index in indices[:-1] if index not in results]
        arguments = [self._argument(index) for index in given]
        inputs = [self._read(tensor.index) for tensor in self._method.tensors(*given)]
        # The source, and not the memory that is overwritten.
        inputs = inputs[1:] if name in ("copy", "copy_") else inputs
        node = _new_node(PORTABLE, name, number, inputs)
        node.arguments = arguments
        for index in filter(self._method.tensor, results):
            slot = self._written(index, node, number + 1)
            if name.endswith("quantize_per_tensor") and isinstance(arguments[1], float):
                slot.qparams = scale, zero_point = arguments[1], arguments[2]
                if name == "quantize_per_tensor":
                    slot.probe = Probe(index, number + 1, scale=scale, zero_point=zero_point)

    def _join(self, item: PteInstruction) -> None:
        """Each branch moves its result to the same value."""
        source, destination = item.args
        if self._method.tensor(source):
            earlier = [self._by_value[destination]] if destination in self._by_value else []
            node = _new_node(PORTABLE, "branch", item.number, [self._read(source), *earlier])
            self._outer(destination, node)

    def _delegate(self, item: PteInstruction) -> None:
        indices, number = item.args, item.number
        if item.name == XNNPACK_BACKEND:
            self._open(self._method.xnnpack_blob(item.delegate), indices, number)
            return
        # The file does not say where the inputs end and the results begin.
        tensors = list(filter(self._method.tensor, indices))
        count = len(tensors) - 1
        while count > 0 and not self._is_filled(tensors[count - 1]):
            count -= 1
        inputs = [self._read(index) for index in tensors[:count]]
        node = _new_node(item.name, "delegate", number, inputs)
        for index in tensors[count:]:
            self._written(index, node, number + 1)

    def _open(self, blob: XnnpackBlob, indices: list[int], number: int) -> None:
        can_edit = len(indices) == blob.external_count
        # Sizes that a delegate is handed are not among its graph's values.
        indices = indices if can_edit else list(filter(self._method.tensor, indices))
        tensors = enumerate(map(self._method.tensor, indices))
        turned = {at for at, tensor in tensors if tensor and tensor.dim_order == _TO_NHWC}
        channels_last = channels_last_values(blob, turned)
        slots: dict[int, RawTensor] = {}
        for value in blob.values.values():
            if value.is_constant:
                slots[value.id] = self._inner(value, None)
                slots[value.id].content = blob.constant(value.id)
            elif value.is_input and value.external_id is not None:
                slots[value.id] = self._read(indices[value.external_id])
        for xnn in blob.nodes:
            inputs, value = [slots[i] for i in xnn.inputs if i in slots], blob.values[xnn.output]
            node = _new_node(XNNPACK, xnn.kind, number, inputs)
            node.arguments, node.bounds = xnn.arguments, xnn.bounds
            node.is_inserted = xnn.debug_handle == NO_HANDLE
            qparams: Any = {"scale": value.scale, "zero_point": value.zero_point}
            if value.external_id is None:
                slot = self._inner(value, node)
                # The blob gives a scalar one dimension, and the runtime may or may not.
                if can_edit and value.datatype in EXPOSABLE and slot.size > 1:
                    is_last = value.id in channels_last
                    slot.probe = Probe(value.id, number, True, is_last, **qparams)
                    other = Probe(value.id, number, True, not is_last, **qparams)
                    slot.other_layout = other, _TO_NHWC if is_last else _TO_NCHW
            else:
                index = indices[value.external_id]
                slot = self._written(index, node, number + 1)
                slot.probe, slot.qparams = Probe(index, number + 1, **qparams), _qparams(value)
            if xnn.kind == "Convert" and inputs and slot.qparams is None:
                slot.qparams = inputs[0].qparams
            slots[value.id] = slot

    def _inner(self, value: XnnValue, node: RawNode | None) -> RawTensor:
        slot = RawTensor(value.datatype, value.dims, node, range_dims=value.range_dims)
        slot.qparams = _qparams(value)
        return self._add(slot)

    def _outer(self, index: int, node: RawNode | None) -> RawTensor:
        [tensor] = self._method.tensors(index)
        self._by_value[index] = RawTensor(
            tensor.dtype, tensor.shape, node, dim_order=tensor.dim_order
        )
        return self._add(self._by_value[index])

    def _add(self, slot: RawTensor) -> RawTensor:
        if slot.producer is not None:
            slot.producer.outputs.append(slot)
            slot.is_fed = any(source.is_fed for source in slot.producer.inputs)
            slot.is_kept = any(source.is_kept for source in slot.producer.inputs)
        self.raw_graph.slots.append(slot)
        return slot

    def _written(self, index: int, node: RawNode | None, before: int) -> RawTensor:
        slot, place = self._outer(index, node), self._place(index)
        slot.is_fed |= node is None
        slot.probe = None if "complex" in slot.dtype else Probe(index, before)
        if place in self._kept:
            self._stores[place] = index, slot
        if node and node.name == "copy_":
            # What is read from a buffer afterwards was meant to be its old content.
            del self._by_value[index]
        else:
            self._by_place[place] = slot
        return slot

    def _read(self, index: int) -> RawTensor:
        """A static view is only another value at the same place in memory."""
        place = self._place(index)
        if known := self._by_value.get(index) or self._by_place.get(place):
            return known
        slot = self._by_place[place] = self._outer(index, None)
        slot.content = self._method.pte.content(self._method.values[index].table)
        if place != index:
            slot.is_kept, self._kept[place] = True, slot
        return slot

    def _is_filled(self, index: int) -> bool:
        [tensor], last = self._method.tensors(index), self._by_place.get(self._place(index))
        is_view = last is not None and not last.users and last.size == math.prod(tensor.shape)
        return (
            index in self._by_value or is_view or self._method.pte.content(tensor.table) is not None
        )

    def _place(self, index: int) -> Hashable:
        return self._method.tensors(index)[0].place

    def _argument(self, index: int) -> Any:
        if self._method.tensor(index):
            return self._read(index)
        return COMPUTED if index in self._computed else self._method.argument(index, self._argument)


def _qparams(value: XnnValue) -> tuple[float, int] | None:
    return None if value.scale is None else (value.scale, value.zero_point)
