"""Edits a built `.pte` so that it also returns inner tensors. Nothing is lowered again."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_method import DELEGATE, JUMP, KERNEL, PteMethod
from numgap.formats.executorch.raw_tensors import SCALAR_TYPES
from numgap.formats.flatbuffers.flatbuffer import TableEdit, Variant, new
from numgap.matching.result import Matching

if TYPE_CHECKING:
    from torch import Tensor

EXPOSABLE = {"fp32": 6, "fp16": 5, "bf16": 15, "qint8": 1, "quint8": 0}
"""For each XNNPACK type that can be an output, its number in `SCALAR_TYPES`."""

# XNNPACK's kernels read a little past the end of a tensor.
_PADDING = 128


@dataclass(frozen=True)
class Probe:
    value: int
    """An index into the method's values, or for an inner probe the XNNPACK value's id."""
    instruction: int
    """The value is copied just before this instruction, or lies inside this delegate call."""
    is_inner: bool = False
    channels_last: bool = False
    scale: float | None = None
    zero_point: int = 0

    def as_reference(self, tensor: Tensor) -> Tensor:
        """Dequantize the probe's tensor, and give it the reference's order of dimensions."""
        if self.scale is not None:
            tensor = (tensor.float() - self.zero_point) * self.scale
        return tensor.permute(0, 3, 1, 2) if self.channels_last and tensor.dim() == 4 else tensor


@dataclass
class ProbePlan(Matching[Probe]):
    """The probes of one built program."""

    closed: list[str] = field(default_factory=list)
    """The tensors inside closed delegates, which only a build with more outputs can show."""
    quantizes_unseen: bool = False
    """The user's lowering adds Q/DQ pairs that the reference graph does not have."""


class Editor:
    """Collects changes to the method `forward`, and writes the changed program."""

    def __init__(self, pte: PteFile) -> None:
        self.pte, self.method = pte, PteMethod(pte)
        table = self.method.table
        self.values: list[Any] = table["values"]
        self.instructions: list[Any] = table["chains"][0]["instructions"]
        calls = (item.delegate for item in self.method.instructions if item.kind == DELEGATE)
        self.call_counts = Counter(calls)
        self.delegates: list[Any] = table["delegates"]
        self.operators: list[Any] = table["operators"]
        self.blobs: list[Any] = pte.program["backend_delegate_data"]
        # Index 0 is reserved. Planned memory is reused, so probes get an arena of their own.
        self.arenas: list[int] = table["non_const_buffer_sizes"] or [0]
        self.arena_size = 0
        self.copies: dict[int, list[TableEdit]] = defaultdict(list)
        self.contents: list[bytes] = []
        self.initial: list[Any] = pte.program["mutable_data_segments"]
        self.content_offsets: list[int] = (self.initial and self.initial[0]["offsets"]) or [0]
        self.none = self._add_value("Null", new())

    def probe(self, probes: Sequence[Probe]) -> list[int]:
        """Add the probes, and return the values that will hold their tensors."""
        results: dict[Probe, int] = {}
        inner: dict[int, list[Probe]] = defaultdict(list)
        for probe in dict.fromkeys(probes):
            if probe.is_inner:
                inner[probe.instruction].append(probe)
            else:
                results[probe] = self.tensor_like(probe.value)
                self.copy(probe.value, results[probe], probe.instruction)
        for instruction, group in inner.items():
            value_ids = list(dict.fromkeys(probe.value for probe in group))
            exposed = dict(zip(value_ids, self._expose(instruction, value_ids), strict=True))
            results |= {probe: exposed[probe.value] for probe in group}
        return [results[probe] for probe in probes]

    def size_of(self, probe: Probe) -> int:
        """Return the bytes that the probe adds to the program's memory."""
        if probe.is_inner:
            delegate = self.method.instructions[probe.instruction].delegate
            value = self.method.xnnpack_blob(delegate).values[probe.value]
            return _size(EXPOSABLE[value.datatype], value.dims)
        [tensor] = self.method.tensors(probe.value)
        return _size(tensor.scalar_type, tensor.shape)

    def tensor_like(self, value: int) -> int:
        [like] = self.method.tensors(value)
        dynamism = like.table["shape_dynamism"]
        return self._add_tensor(like.scalar_type, like.shape, like.dim_order, dynamism)

    def tensor_of(self, content: bytes) -> int:
        """Add a tensor of bytes that the runtime fills when it loads the method."""
        self.contents.append(content)
        index = len(self.content_offsets) + len(self.contents) - 1
        return self._add_tensor(0, [len(content)], [0], "STATIC", data_buffer_idx=index)

    def copy(self, source: int, destination: int, before: int) -> None:
        if not self.copies:
            self.operators.append(new(name="aten::clone", overload="out"))
        arguments = [source, self.none, destination, destination]
        call = new(op_index=len(self.operators) - 1, args=arguments)
        self.copies[before].append(new(instr_args=Variant(KERNEL, call)))

    def _expose(self, instruction: int, value_ids: list[int]) -> list[int]:
        call = self.method.instructions[instruction]
        index = call.delegate
        delegate, blob = self.method.delegates[index], self.method.xnnpack_blob(index)
        results = [
            self._add_tensor(EXPOSABLE[v.datatype], v.dims, range(len(v.dims)), "DYNAMIC_BOUND")
            for v in map(blob.values.__getitem__, value_ids)
        ]
        self.blobs.append(new(data=blob.with_outputs(value_ids)))
        edited = delegate.edit(processed=new(location="INLINE", index=len(self.blobs) - 1))
        if self.call_counts[index] > 1:
            # Identical partitions share a delegate, and each may need other outputs.
            index = len(self.delegates)
        self.delegates[index : index + 1] = [edited]
        changed = call.table.edit(delegate_index=index, args=[*call.args, *results])
        self.instructions[instruction] = new(instr_args=Variant(DELEGATE, changed))
        return results

    def write(self, outputs: list[int], file: BinaryIO) -> None:
        """`outputs` follow the program's own."""
        chains = self.method.table["chains"]
        all_outputs = [*self.method.outputs, *outputs]
        chains[0] = chains[0].edit(
            instructions=self._merged_instructions(), outputs=all_outputs, stacktrace=None
        )
        method = self.method.table.edit(
            values=self.values,
            outputs=all_outputs,
            chains=chains,
            operators=self.operators,
            delegates=self.delegates,
            non_const_buffer_sizes=[*self.arenas, self.arena_size],
        )
        methods = self.pte.program["execution_plan"]
        methods = [method if plan["name"] == "forward" else plan for plan in methods]
        program = self.pte.program.edit(
            execution_plan=methods, backend_delegate_data=self.blobs, **self._with_contents()
        )
        self.pte.write(program, file, b"".join(self.contents))

    def _with_contents(self) -> dict[str, Any]:
        """The runtime reads initial contents from one segment, so that grows to the file's end."""
        if not self.contents:
            return {}
        segments, end = self.pte.program["segments"], self.pte.segments_size
        start = segments[self.initial[0]["segment_index"]]["offset"] if self.initial else end
        *offsets, size = itertools.accumulate(map(len, self.contents), initial=end - start)
        grown = new(segment_index=len(segments), offsets=[*self.content_offsets, *offsets])
        return {
            "segments": [*segments, new(offset=start, size=size)],
            "mutable_data_segments": [grown, *self.initial[1:]],
        }

    def _merged_instructions(self) -> list[Any]:
        merged: list[Any] = []
        moved = []
        for index, instruction in enumerate(self.instructions):
            merged += self.copies.get(index, [])
            moved.append(len(merged))
            merged.append(instruction)
        moved.append(len(merged))
        merged += self.copies.get(len(self.instructions), [])
        for jump in (item for item in self.method.instructions if item.kind == JUMP):
            changed = jump.table.edit(destination_instruction=moved[jump.destination])
            merged[moved[jump.number]] = new(instr_args=Variant(JUMP, changed))
        return merged

    def _add_tensor(
        self,
        scalar_type: int,
        sizes: Sequence[int],
        dim_order: Sequence[int],
        dynamism: str | int,
        **further: int,
    ) -> int:
        place = new(
            memory_id=len(self.arenas),
            memory_offset_low=self.arena_size % 2**32,
            memory_offset_high=self.arena_size >> 32,
        )
        size = _size(scalar_type, sizes)
        self.arena_size += size + -size % _PADDING + _PADDING
        tensor = new(
            scalar_type=scalar_type,
            sizes=list(sizes),
            dim_order=list(dim_order),
            allocation_info=place,
            shape_dynamism=dynamism,
            **further,
        )
        return self._add_value("Tensor", tensor)

    def _add_value(self, kind: str, table: TableEdit) -> int:
        self.values.append(new(val=Variant(kind, table)))
        return len(self.values) - 1


def _size(scalar_type: int, shape: Sequence[int]) -> int:
    return math.prod(shape) * SCALAR_TYPES[scalar_type][1]
