"""The one typed view of a `.pte` method: its tensors and its instructions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.raw_tensors import SCALAR_TYPES
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND, XnnpackBlob
from numgap.formats.files import malformed
from numgap.formats.flatbuffers.flatbuffer import Table
from numgap.formats.flatbuffers.schema import FormatError

KERNEL, DELEGATE, MOVE, JUMP = "KernelCall", "DelegateCall", "MoveCall", "JumpFalseCall"


@dataclass(frozen=True)
class PteTensor:
    place: tuple[int, int] | int
    """Its arena and offset if its memory is planned, which views share, and else its index."""
    scalar_type: int
    shape: tuple[int, ...]
    """Upper bounds where shapes are dynamic."""
    dim_order: tuple[int, ...]
    index: int = field(compare=False)
    """Its position among the method's values."""
    table: Table = field(compare=False)

    @property
    def dtype(self) -> str:
        return SCALAR_TYPES[self.scalar_type][0]

    @property
    def is_dynamic(self) -> bool:
        return bool(self.table["shape_dynamism"])


@dataclass(frozen=True)
class PteInstruction:
    number: int
    kind: str
    """One of `KERNEL`, `DELEGATE`, `MOVE` and `JUMP`, or the schema's name for another."""
    table: Table
    name: str = ""
    """A kernel's operator, such as `aten::add`, or a delegate's back end."""
    overload: str = ""

    @functools.cached_property
    def args(self) -> list[int]:
        """The values that it uses. A move has its source and destination, a jump its condition."""
        fields = {MOVE: ("move_from", "move_to"), JUMP: ("cond_value_index",)}.get(self.kind, ())
        return (
            self.table["args"] if "args" in self.table.fields else [self.table[f] for f in fields]
        )

    @property
    def delegate(self) -> int:
        return self.table["delegate_index"]

    @property
    def destination(self) -> int:
        return self.table["destination_instruction"]


class PteMethod:
    def __init__(self, pte: PteFile, table: Table | None = None) -> None:
        """`table` is one of the program's execution plans, by default `forward`."""
        self.pte, self.table = pte, table or pte.method("forward")
        self.name: str = self.table["name"] or ""
        self.inputs: list[int] = self.table["inputs"]
        self.outputs: list[int] = self.table["outputs"]
        self.delegates: list[Table] = self.table["delegates"]
        self.values = [entry["val"] for entry in self.table["values"]]
        self.instructions = list(self._read_instructions())
        self.tensor = functools.cache(self._read_tensor)
        self.xnnpack_blob = functools.cache(self._read_blob)

    def tensors(self, *indices: int) -> list[PteTensor]:
        """Return the tensors that these values are or list."""
        pairs = ((index, self.values[index]) for index in indices)
        lists = (v.table["items"] if v.kind.endswith("TensorList") else [i] for i, v in pairs)
        return [tensor for items in lists for item in items if (tensor := self.tensor(item))]

    def argument(self, index: int, read: Callable[[int], Any]) -> Any:
        """Decode a value that is no tensor. `read` gives the values that a list refers to."""
        kind, table = self.values[index]
        if kind in ("IntList", "TensorList", "OptionalTensorList"):
            return [None if item < 0 else read(item) for item in table["items"]]
        return None if kind == "Null" else table[next(iter(table.fields))]

    @functools.cached_property
    def planned(self) -> dict[tuple[Any, ...], int]:
        """Maps a place, a scalar type, a shape and a dim order to a value that has them."""
        tensors = filter(None, map(self.tensor, range(len(self.values))))
        return {(t.place, t.scalar_type, t.shape, t.dim_order): t.index for t in tensors}

    def _read_instructions(self) -> Iterator[PteInstruction]:
        operators = self.table["operators"]
        entries = (entry for chain in self.table["chains"][:1] for entry in chain["instructions"])
        for number, (kind, call) in enumerate(entry["instr_args"] for entry in entries):
            names = [self.delegates[call["delegate_index"]]["id"]] if kind == DELEGATE else []
            if kind == KERNEL:
                names = [operators[call["op_index"]][key] for key in ("name", "overload")]
            yield PteInstruction(number, kind, call, *(name or "" for name in names))

    def _read_tensor(self, index: int) -> PteTensor | None:
        if index < 0 or self.values[index].kind != "Tensor":
            return None
        table = self.values[index].table
        place: tuple[int, int] | int = index
        if at := table["allocation_info"]:
            place = at["memory_id"], at["memory_offset_high"] << 32 | at["memory_offset_low"]
        layout = tuple(table["sizes"]), tuple(table["dim_order"])
        return PteTensor(place, table["scalar_type"], *layout, index, table)

    def _read_blob(self, delegate: int) -> XnnpackBlob:
        return XnnpackBlob(self.pte.delegate_blob(self.delegates[delegate]))


class PteCall(NamedTuple):
    """An instruction, with its arguments divided into inputs and results."""

    method: str
    instruction: PteInstruction
    inputs: list[PteTensor]
    outputs: list[PteTensor]
    blob: XnnpackBlob | None
    frames: list[tuple[str, int]]
    """The stack trace, outermost first, if the program was emitted with them."""


@malformed("an instruction refers to something that is not there")
def read_instructions(data: Any) -> list[PteCall]:
    """Read every method of a file that may be damaged."""
    pte = PteFile(data)
    pte.check_segments()
    found, budget = [], 17 * len(data)
    for table in pte.program["execution_plan"]:
        for call in _calls_of(PteMethod(pte, table)):
            found.append(call)
            # Shared tables could make a small file stand for an endless one.
            budget -= 4 * (1 + len(call.inputs) + len(call.frames))
            if budget < 0:
                raise FormatError("it lists more instructions than it has room for")
    return found


def _calls_of(method: PteMethod) -> Iterator[PteCall]:
    seen = set(method.inputs)
    traces = [trace for chain in method.table["chains"][:1] for trace in chain["stacktrace"]]
    for item in method.instructions:
        args, blob = [] if item.kind == JUMP else item.args, None
        results = args[:1] if item.name.endswith("::et_copy_index") else args[-1:]
        if item.kind == DELEGATE:
            results = [index for index in args if index not in seen]
            if item.name == XNNPACK_BACKEND:
                blob = method.xnnpack_blob(item.delegate)
                external = (v for v in blob.values.values() if v.external_id is not None)
                results = args[len(args) - sum(not value.is_input for value in external) :]
        outputs = method.tensors(*results)
        given = method.tensors(*(index for index in args if index not in results))
        if any(tensor.scalar_type not in SCALAR_TYPES for tensor in (*given, *outputs)):
            raise FormatError("a tensor has an unknown type")
        stack = traces[item.number]["items"] if item.number < len(traces) else []
        frames = [(frame["filename"] or "", frame["lineno"]) for frame in stack]
        seen.update(args if item.name else ())
        inputs = [tensor for tensor in given if tensor not in outputs or item.kind == MOVE]
        yield PteCall(method.name, item, inputs, outputs, blob, frames)
