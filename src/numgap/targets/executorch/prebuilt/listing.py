"""Reads a method's instructions, and the graphs of its XNNPACK delegates, into steps."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_data import PteData
from numgap.formats.executorch.scalar_types import SCALAR_TYPES
from numgap.formats.executorch.xnnpack_blob import NO_HANDLE, XNNPACK_BACKEND, XnnpackBlob, XnnValue
from numgap.formats.flatbuffers.flatbuffer import Table
from numgap.targets.executorch.prebuilt.steps import (
    COMPUTED,
    PORTABLE,
    RESHAPES,
    XNNPACK,
    PteBuffer,
    PteListing,
    PteSlot,
    PteStep,
)
from numgap.targets.executorch.probing.instrument import EXPOSABLE, Probe
from numgap.targets.executorch.probing.xnnpack_values import channels_last_values

_SCALARS = {"Int": "int_val", "Bool": "bool_val", "Double": "double_val", "String": "string_val"}
_CHANNELS_LAST = [0, 2, 3, 1]


def list_steps(pte: PteFile, method: Table, data: PteData) -> PteListing:
    reader = _MethodReader(pte, method, data)
    for slot in reader.listing.slots:
        if slot.step and slot not in reader.listing.outputs and _is_redundant(slot, slot.step):
            slot.probe = None
    return reader.listing


def _is_redundant(slot: PteSlot, step: PteStep) -> bool:
    """It is a copy of a weight, or shows nothing that its source's probe does not."""
    if not step.only_moves or not step.inputs:
        return False
    if slot.top.content is not None and not slot.varies:
        return True
    source = step.inputs[0]
    is_decoded = (
        slot.qparams is not None and slot.qparams == source.qparams and "dequantize" in step.name
    )
    is_same = step.name in RESHAPES or is_decoded or (step.is_inserted and step.name != "Convert")
    return is_same and source.probe is not None


class _MethodReader:
    def __init__(self, pte: PteFile, method: Table, data: PteData) -> None:
        self._pte, self._data = pte, data
        self._values = [entry["val"] for entry in method["values"]]
        self.listing = PteListing()
        self._by_value: dict[int, PteSlot] = {}
        self._by_place: dict[Hashable, PteSlot] = {}
        self._kept: dict[Hashable, PteSlot] = {}
        self._stores: dict[Hashable, tuple[int, PteSlot]] = {}
        self._computed = set(method["inputs"])
        for index in method["inputs"]:
            slot = self._written(index, None, 0) if self._is_tensor(index) else None
            self.listing.inputs.append(slot)
        operators, delegates = method["operators"], method["delegates"]
        instructions = method["chains"][0]["instructions"]
        skippable: set[int] = set()
        for number, (kind, call) in enumerate(entry["instr_args"] for entry in instructions):
            if kind == "KernelCall":
                self._kernel(operators[call["op_index"]]["name"], call["args"], number)
            elif kind == "DelegateCall":
                self._delegate(delegates[call["delegate_index"]], call["args"], number)
            elif kind == "MoveCall":
                self._join(call["move_from"], call["move_to"], number)
            elif kind == "JumpFalseCall":
                ends = number, call["destination_instruction"]
                skippable.update(range(min(ends), max(ends)))
        for slot in self.listing.slots:
            # A probe in a branch that a call does not take would show an earlier call's tensor.
            if slot.step and slot.step.instruction in skippable:
                slot.probe = None
        outputs = method["outputs"]
        self.listing.outputs = [self._read(i) if self._is_tensor(i) else None for i in outputs]
        self._list_buffers(len(instructions))

    def _list_buffers(self, end: int) -> None:
        for place, (index, last) in self._stores.items():
            read = self._kept[place]
            read.probe, read.shape = Probe(index, 0), last.shape
            step = PteStep(PORTABLE, "copy_", end, [last])
            written = PteSlot(last.dtype, last.shape, step, probe=Probe(index, end), is_kept=True)
            self.listing.buffers.append(PteBuffer(read, written))

    def _kernel(self, operator: str, indices: list[int], number: int) -> None:
        name, results = operator.rpartition("::")[2], list(self._tensors(indices[-1]))
        self._computed.add(indices[-1])
        if name.endswith("_") or name == "et_copy_index":
            given, results = indices[:-1] if name.endswith("_") else indices, indices[:1]
        else:
            given = [index for index in indices[:-1] if index not in results]
        arguments = [self._argument(index) for index in given]
        inputs = [self._read(tensor) for index in given for tensor in self._tensors(index)]
        # The source, and not the memory that is overwritten.
        inputs = inputs[1:] if name in ("copy", "copy_") else inputs
        step = self._connect(PteStep(PORTABLE, name, number, inputs, arguments))
        for index in filter(self._is_tensor, results):
            slot = self._written(index, step, number + 1)
            if name.endswith("quantize_per_tensor") and isinstance(arguments[1], float):
                slot.qparams = scale, zero_point = arguments[1], arguments[2]
                if name == "quantize_per_tensor":
                    slot.probe = Probe(index, number + 1, scale=scale, zero_point=zero_point)

    def _join(self, source: int, destination: int, number: int) -> None:
        """Each branch moves its result to the same value."""
        if self._is_tensor(source):
            earlier = [self._by_value[destination]] if destination in self._by_value else []
            step = self._connect(
                PteStep(PORTABLE, "branch", number, [self._read(source), *earlier])
            )
            self._outer(destination, step)

    def _delegate(self, delegate: Table, indices: list[int], number: int) -> None:
        if delegate["id"] == XNNPACK_BACKEND:
            self._open(XnnpackBlob(self._pte.delegate_blob(delegate)), indices, number)
            return
        # The file does not say where the inputs end and the results begin.
        tensors = list(filter(self._is_tensor, indices))
        count = len(tensors) - 1
        while count > 0 and not self._is_filled(tensors[count - 1]):
            count -= 1
        inputs = [self._read(index) for index in tensors[:count]]
        step = self._connect(PteStep(delegate["id"], "delegate", number, inputs))
        for index in tensors[count:]:
            self._written(index, step, number + 1)

    def _open(self, blob: XnnpackBlob, indices: list[int], number: int) -> None:
        can_edit = len(indices) == blob.external_count
        # Sizes that a delegate is handed are not among its graph's values.
        indices = indices if can_edit else list(filter(self._is_tensor, indices))
        turned = {
            position
            for position, index in enumerate(indices)
            if self._is_tensor(index) and self._values[index].table["dim_order"] == _CHANNELS_LAST
        }
        channels_last = channels_last_values(blob, turned)
        slots: dict[int, PteSlot] = {}
        for value in blob.values.values():
            if value.is_constant:
                slots[value.id] = self._inner(value, None)
                slots[value.id].content = blob.constant(value.id)
            elif value.is_input and value.external_id is not None:
                slots[value.id] = self._read(indices[value.external_id])
        for node in blob.nodes:
            inputs, value = [slots[i] for i in node.inputs if i in slots], blob.values[node.output]
            step = PteStep(XNNPACK, node.kind, number, inputs, node.arguments, node.bounds)
            self._connect(step).is_inserted = node.debug_handle == NO_HANDLE
            codes: Any = {"scale": value.scale, "zero_point": value.zero_point}
            if value.external_id is None:
                slot = self._inner(value, step)
                # The blob gives a scalar one dimension, and the runtime may or may not.
                if can_edit and value.datatype in EXPOSABLE and slot.size > 1:
                    slot.probe = Probe(value.id, number, True, value.id in channels_last, **codes)
            else:
                index = indices[value.external_id]
                slot = self._written(index, step, number + 1)
                slot.probe, slot.qparams = Probe(index, number + 1, **codes), _qparams(value)
            if node.kind == "Convert" and inputs and slot.qparams is None:
                slot.qparams = inputs[0].qparams
            slots[value.id] = slot

    def _connect(self, step: PteStep) -> PteStep:
        for slot in step.inputs:
            slot.users.append(step)
        return step

    def _inner(self, value: XnnValue, step: PteStep | None) -> PteSlot:
        return self._add(
            PteSlot(
                value.datatype,
                value.dims,
                step,
                qparams=_qparams(value),
                range_dims=value.range_dims,
            )
        )

    def _outer(self, index: int, step: PteStep | None) -> PteSlot:
        tensor = self._values[index].table
        dtype, order = SCALAR_TYPES[tensor["scalar_type"]][0], tuple(tensor["dim_order"])
        self._by_value[index] = PteSlot(dtype, tuple(tensor["sizes"]), step, dim_order=order)
        return self._add(self._by_value[index])

    def _add(self, slot: PteSlot) -> PteSlot:
        if slot.step is not None:
            slot.step.outputs.append(slot)
            slot.is_fed = any(source.is_fed for source in slot.step.inputs)
            slot.is_kept = any(source.is_kept for source in slot.step.inputs)
        self.listing.slots.append(slot)
        return slot

    def _written(self, index: int, step: PteStep | None, before: int) -> PteSlot:
        slot, place = self._outer(index, step), self._place(index)
        slot.is_fed |= step is None
        slot.probe = None if "complex" in slot.dtype else Probe(index, before)
        if place in self._kept:
            self._stores[place] = index, slot
        if step and step.name == "copy_":
            # What is read from a buffer afterwards was meant to be its old content.
            del self._by_value[index]
        else:
            self._by_place[place] = slot
        return slot

    def _read(self, index: int) -> PteSlot:
        """A static view is only another value at the same place in memory."""
        place = self._place(index)
        if known := self._by_value.get(index) or self._by_place.get(place):
            return known
        slot = self._by_place[place] = self._outer(index, None)
        slot.content = self._data.of_tensor(self._values[index].table)
        if place != index:
            slot.is_kept, self._kept[place] = True, slot
        return slot

    def _is_filled(self, index: int) -> bool:
        tensor, last = self._values[index].table, self._by_place.get(self._place(index))
        is_view = last is not None and not last.users and last.size == math.prod(tensor["sizes"])
        return index in self._by_value or is_view or self._data.of_tensor(tensor) is not None

    def _place(self, index: int) -> Hashable:
        memory = self._values[index].table["allocation_info"]
        return index if memory is None else tuple(memory[name] for name in memory.fields)

    def _is_tensor(self, index: int) -> bool:
        return index >= 0 and self._values[index].kind == "Tensor"

    def _tensors(self, index: int) -> Iterator[int]:
        kind, table = self._values[index]
        items: Sequence[int] = table["items"] if kind.endswith("TensorList") else [index]
        return filter(self._is_tensor, items)

    def _argument(self, index: int) -> Any:
        if index < 0:
            return None
        kind, table = self._values[index]
        if kind == "Tensor":
            return self._read(index)
        if index in self._computed:
            return COMPUTED
        if kind in ("IntList", "TensorList", "OptionalTensorList"):
            return [self._argument(item) for item in table["items"]]
        return None if kind == "Null" else table[_SCALARS.get(kind, "items")]


def _qparams(value: XnnValue) -> tuple[float, int] | None:
    return None if value.scale is None else (value.scale, value.zero_point)
