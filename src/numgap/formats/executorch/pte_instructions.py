"""A `.pte` file's instructions as plain data, with the tensors that pass between them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.scalar_types import SCALAR_TYPES
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND, XnnpackBlob
from numgap.formats.flatbuffers.flatbuffer import Table
from numgap.formats.flatbuffers.schema import FormatError

JUMP, MOVE = "jump", "move"


@dataclass(frozen=True)
class PteTensor:
    place: Hashable
    """Equal for a tensor and its views."""
    dtype: str
    shape: tuple[int, ...]


@dataclass
class PteInstruction:
    method: str
    number: int
    name: str
    """An operator such as `aten::add`, or a delegate's back end."""
    inputs: list[PteTensor]
    outputs: list[PteTensor]
    is_delegate: bool = False
    blob: XnnpackBlob | None = None
    frames: list[tuple[str, int]] = field(default_factory=list)
    """Only if the program was emitted with stack traces. Outermost first."""


def read_instructions(data: bytes) -> list[PteInstruction]:
    try:
        pte = PteFile(data)
        pte.check_segments()
        found: list[PteInstruction] = []
        budget = len(data)
        for plan in pte.program["execution_plan"]:
            for instruction in _of_method(pte, plan):
                found.append(instruction)
                # Tables that are shared could make a small file stand for an endless one.
                budget -= 4 * (1 + len(instruction.inputs) + len(instruction.frames))
                if budget < -len(data) * 16:
                    raise FormatError("it lists more instructions than it has room for")
        return found
    except (AttributeError, LookupError, StopIteration, TypeError) as error:
        raise FormatError("an instruction refers to something that is not there") from error


def _of_method(pte: PteFile, plan: Table) -> Iterator[PteInstruction]:
    values = [entry["val"] for entry in plan["values"]]
    operators, delegates = plan["operators"], plan["delegates"]
    method = plan["name"] or ""
    seen = set(plan["inputs"])

    def tensors(index: int) -> list[PteTensor]:
        kind, table = values[index]
        items = table["items"] if kind in ("TensorList", "OptionalTensorList") else [index]
        return [_tensor(i, values[i].table) for i in items if i >= 0 and values[i].kind == "Tensor"]

    for chain in plan["chains"][:1]:
        traces = chain["stacktrace"]
        for number, entry in enumerate(chain["instructions"]):
            kind, call = entry["instr_args"]
            if kind == "JumpFalseCall":
                yield PteInstruction(method, number, JUMP, [], [])
            if kind == "MoveCall":
                moved = tensors(call["move_from"]), tensors(call["move_to"])
                yield PteInstruction(method, number, MOVE, *moved)
            if kind not in ("KernelCall", "DelegateCall"):
                continue
            arguments = call["args"]
            if kind == "KernelCall":
                name = operators[call["op_index"]]["name"] or ""
                item = PteInstruction(method, number, name, [], [])
                results = arguments[:1] if name.endswith("::et_copy_index") else arguments[-1:]
            else:
                delegate = delegates[call["delegate_index"]]
                item = PteInstruction(method, number, delegate["id"] or "", [], [], True)
                results = [index for index in arguments if index not in seen]
                if item.name == XNNPACK_BACKEND:
                    item.blob = XnnpackBlob(pte.delegate_blob(delegate))
                    made = (v for v in item.blob.values.values() if v.external_id is not None)
                    count = sum(not value.is_input for value in made)
                    results = arguments[len(arguments) - count :]
            item.outputs = [tensor for index in results for tensor in tensors(index)]
            given = (
                tensor for index in arguments if index not in results for tensor in tensors(index)
            )
            item.inputs = [tensor for tensor in given if tensor not in item.outputs]
            frames = traces[number]["items"] if number < len(traces) else []
            item.frames = [(frame["filename"] or "", frame["lineno"]) for frame in frames]
            seen.update(arguments)
            yield item


def _tensor(index: int, table: Table) -> PteTensor:
    memory = table["allocation_info"]
    place = index if memory is None else tuple(memory[name] for name in memory.fields)
    return PteTensor(place, SCALAR_TYPES[table["scalar_type"]][0], tuple(table["sizes"]))
