"""Edits a built `.pte` so that it also returns inner tensors. Nothing is lowered again."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.xnnpack_blob import XnnpackBlob
from numgap.formats.flatbuffers.flatbuffer import TableEdit, Variant, new
from numgap.matching.result import Matching

if TYPE_CHECKING:
    from torch import Tensor

EXPOSABLE = {"fp32": "FLOAT", "fp16": "HALF", "bf16": "BFLOAT16", "qint8": "CHAR", "quint8": "BYTE"}
"""The program's scalar type for each XNNPACK type that can be an output."""

_BYTES = {
    "BYTE": 1,
    "CHAR": 1,
    "BOOL": 1,
    "HALF": 2,
    "BFLOAT16": 2,
    "FLOAT": 4,
    "INT": 4,
    "LONG": 8,
}
_WIDEST = 16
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
        """What the probe gave, as floats and in the reference's order of dimensions."""
        if self.scale is not None:
            tensor = (tensor.float() - self.zero_point) * self.scale
        return tensor.permute(0, 3, 1, 2) if self.channels_last and tensor.dim() == 4 else tensor


@dataclass
class ProbePlan(Matching[Probe]):
    """The probes of one built program."""

    closed: list[str] = field(default_factory=list)
    """Tensors inside closed delegates, which only a build with more outputs can show."""
    quantizes_unseen: bool = False
    """The user's lowering adds roundings that the reference graph does not have."""


class Editor:
    def __init__(self, pte: PteFile) -> None:
        self.pte = pte
        self.method = pte.method("forward")
        self.values: list[Any] = self.method["values"]
        self.instructions: list[Any] = self.method["chains"][0]["instructions"]
        self.calls: list[Variant] = [entry["instr_args"] for entry in self.instructions]
        self.call_counts = Counter(
            call["delegate_index"] for kind, call in self.calls if kind == "DelegateCall"
        )
        self.delegates: list[Any] = self.method["delegates"]
        self.operators: list[Any] = self.method["operators"]
        self.blobs: list[Any] = pte.program["backend_delegate_data"]
        # Index 0 is reserved. Planned memory is reused, so probes get an arena of their own.
        self.arenas: list[int] = self.method["non_const_buffer_sizes"] or [0]
        self.arena_size = 0
        self.copies: dict[int, list[TableEdit]] = defaultdict(list)
        self.contents: list[bytes] = []
        self.initial: list[Any] = pte.program["mutable_data_segments"]
        self.content_offsets: list[int] = (self.initial and self.initial[0]["offsets"]) or [0]
        delegates = self.method["delegates"]
        self._blob = functools.cache(lambda i: XnnpackBlob(pte.delegate_blob(delegates[i])))
        self.none = self._add_value("Null", new())

    def probe(self, probes: Sequence[Probe]) -> list[int]:
        """The values that will hold the probes' tensors."""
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
            value = self._blob(self.calls[probe.instruction].table["delegate_index"]).values[
                probe.value
            ]
            return math.prod(value.dims) * _BYTES[EXPOSABLE[value.datatype]]
        tensor = self.values[probe.value]["val"].table
        return math.prod(tensor["sizes"]) * _BYTES.get(tensor.enum_name("scalar_type"), _WIDEST)

    def tensor_like(self, value: int) -> int:
        source = self.values[value]["val"].table
        return self._add_tensor(
            source.enum_name("scalar_type"),
            source["sizes"],
            source["dim_order"],
            source.enum_name("shape_dynamism"),
        )

    def tensor_of(self, content: bytes) -> int:
        """A tensor of bytes that the runtime fills when it loads the method."""
        self.contents.append(content)
        index = len(self.content_offsets) + len(self.contents) - 1
        return self._add_tensor("BYTE", [len(content)], [0], "STATIC", data_buffer_idx=index)

    def copy(self, source: int, destination: int, before: int) -> None:
        if not self.copies:
            self.operators.append(new(name="aten::clone", overload="out"))
        arguments = [source, self.none, destination, destination]
        call = new(op_index=len(self.operators) - 1, args=arguments)
        self.copies[before].append(new(instr_args=Variant("KernelCall", call)))

    def _expose(self, instruction: int, value_ids: list[int]) -> list[int]:
        call = self.calls[instruction].table
        index = call["delegate_index"]
        delegate = self.method["delegates"][index]
        blob = self._blob(index)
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
        call = call.edit(delegate_index=index, args=[*call["args"], *results])
        self.instructions[instruction] = new(instr_args=Variant("DelegateCall", call))
        return results

    def write(self, outputs: list[int], file: BinaryIO) -> None:
        """`outputs` follow the program's own."""
        chains = self.method["chains"]
        all_outputs = [*self.method["outputs"], *outputs]
        chains[0] = chains[0].edit(
            instructions=self._merged_instructions(), outputs=all_outputs, stacktrace=None
        )
        method = self.method.edit(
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
        """The runtime reads first contents from one segment, so that grows to the file's end."""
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
        for index, (kind, jump) in enumerate(self.calls):
            if kind == "JumpFalseCall":
                jump = jump.edit(destination_instruction=moved[jump["destination_instruction"]])
                merged[moved[index]] = new(instr_args=Variant(kind, jump))
        return merged

    def _add_tensor(
        self,
        scalar_type: str,
        sizes: Sequence[int],
        dim_order: Sequence[int],
        dynamism: str,
        **further: int,
    ) -> int:
        place = new(
            memory_id=len(self.arenas),
            memory_offset_low=self.arena_size % 2**32,
            memory_offset_high=self.arena_size >> 32,
        )
        size = math.prod(sizes) * _BYTES.get(scalar_type, _WIDEST)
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
