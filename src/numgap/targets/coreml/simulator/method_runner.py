"""Carries out a `.pte` method's instructions, with PyTorch's kernels in place of ExecuTorch's.

Tensors lie in arenas where the memory plan puts them, so views and changing buffers behave as
they do in the runtime.
"""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from numgap.errors import TargetError, summarize
from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.scalar_types import SCALAR_TYPES
from numgap.formats.flatbuffers.flatbuffer import Table
from numgap.ir.store import keep

# Importing these registers ExecuTorch's own operators with torch.
_REGISTRIES = {
    "executorch_prim": "executorch.exir.passes.executorch_prim_ops_registry",
    "dim_order_ops": "executorch.exir.passes.dim_order_ops_registry",
    "quantized_decomposed": "executorch.kernels.quantized",
}


class Delegate(NamedTuple):
    input_count: int
    call: Callable[[list[Any]], list[Tensor]]


class MethodRunner:
    def __init__(self, pte: PteFile, delegates: Mapping[int, Delegate]) -> None:
        self._pte, self._delegates = pte, delegates
        self._plan = pte.method("forward")
        self._entries = [entry["val"] for entry in self._plan["values"]]
        self._instructions = [i["instr_args"] for i in self._plan["chains"][0]["instructions"]]
        self._operators = [(op["name"], op["overload"]) for op in self._plan["operators"]]
        # numpy's zeros take no memory until they are written, and dynamic bounds may be huge.
        sizes = self._plan["non_const_buffer_sizes"]
        self._arenas = [torch.from_numpy(np.zeros(size, np.uint8)) for size in sizes]
        self._values: dict[int, Any] = {}
        for index, (kind, table) in enumerate(self._entries):
            if kind == "Tensor" and table["data_buffer_idx"] and table["allocation_info"]:
                self.read(index).copy_(self._stored(table))

    def run(
        self, sample: Sequence[Any], watch: Callable[[int, list[Any]], None] = lambda *_: None
    ) -> list[Any]:
        """`watch` gets each instruction's number and results, which later ones may overwrite."""
        if len(sample) != len(self._plan["inputs"]):
            raise TargetError(
                f"The program takes {len(self._plan['inputs'])} inputs, and the model "
                f"{len(sample)}. Make lower() keep the model's inputs.",
                "run",
            )
        activity, number = "take its inputs", 0
        try:
            for index, value in zip(self._plan["inputs"], sample, strict=True):
                self._write(index, value.clone() if isinstance(value, Tensor) else value)
            while number < len(self._instructions):
                kind, call = self._instructions[number]
                name = self._operators[call["op_index"]][0] if kind == "KernelCall" else kind
                activity = f"run {name}, its instruction {number}"
                if kind == "JumpFalseCall":
                    goes_on = torch.as_tensor(self.read(call["cond_value_index"])).all()
                    number = number + 1 if goes_on else call["destination_instruction"]
                    continue
                watch(number, [self.read(index) for index in self._execute(kind, call)])
                number += 1
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise TargetError(
                f"Outside Core ML, the program cannot {activity}: {summarize(error)}", "run"
            ) from error
        outputs = map(self.read, self._plan["outputs"])
        return keep(list(outputs), copy=True)

    def read(self, index: int) -> Any:
        if index in self._values:
            return self._values[index]
        kind, table = self._entries[index]
        if kind == "Tensor":
            is_planned = table["allocation_info"] is not None
            tensor = (
                self._planned(table, table["sizes"]) if is_planned else keep(self._stored(table))
            )
            return self._values.setdefault(index, tensor)
        if kind in ("IntList", "TensorList", "OptionalTensorList"):
            return [None if item < 0 else self.read(item) for item in table["items"]]
        return None if kind == "Null" else table[next(iter(table.fields))]

    def _execute(self, kind: str, call: Table) -> list[int]:
        """Returns the values that hold the results."""
        if kind == "MoveCall":
            self._values[call["move_to"]] = self.read(call["move_from"])
        if kind == "KernelCall":
            return self._call_kernel(self._operators[call["op_index"]], call["args"])
        if kind != "DelegateCall":
            return []
        delegate, arguments = self._delegates[call["delegate_index"]], call["args"]
        given, made = arguments[: delegate.input_count], arguments[delegate.input_count :]
        for index, result in zip(made, delegate.call(list(map(self.read, given))), strict=True):
            is_scalar = not self._entries[index].table["sizes"] and result.numel() == 1
            self._write(index, result.reshape(()) if is_scalar else result)
        return made

    def _call_kernel(self, kernel: tuple[str, str], arguments: list[int]) -> list[int]:
        (namespace, _, short_name), overload = kernel[0].partition("::"), kernel[1]
        if short_name == "et_view":
            self._values[arguments[2]] = self.read(arguments[0]).reshape(self.read(arguments[1]))
            return arguments[2:3]
        if short_name == "et_copy_index":
            self.read(arguments[0])[self.read(arguments[2])] = self.read(arguments[1])
            return []
        if namespace in _REGISTRIES:
            with contextlib.suppress(ImportError):
                importlib.import_module(_REGISTRIES[namespace])
        op = getattr(getattr(getattr(torch.ops, namespace), short_name), overload or "default")
        positional: list[Any] = []
        keywords: dict[str, Any] = {}
        outs: dict[int, Tensor] = {}
        for parameter, index in zip(op._schema.arguments, arguments, strict=False):
            if parameter.is_out:
                kind, table = self._entries[index]
                fresh = {
                    i: self._blank(i) for i in ([index] if kind == "Tensor" else table["items"])
                }
                outs |= fresh
                keywords[parameter.name] = fresh.get(index, list(fresh.values()))
            elif parameter.kwarg_only:
                keywords[parameter.name] = self.read(index)
            else:
                positional.append(self.read(index))
        result = op(*positional, **keywords)
        if not outs and op._schema.returns:
            self._values[arguments[-1]] = result
            return arguments[-1:]
        for index, tensor in outs.items():
            self._write(index, tensor)
        return list(outs)

    def _blank(self, index: int) -> Tensor:
        table = self._entries[index].table
        return torch.empty(0 if table["shape_dynamism"] else table["sizes"], dtype=_dtype(table))

    def _write(self, index: int, value: Any) -> None:
        kind, table = self._entries[index]
        if kind == "Tensor":
            bounds, sizes = table["sizes"], list(value.shape)
            is_within = len(sizes) == len(bounds) and math.prod(sizes) <= math.prod(bounds)
            if sizes != bounds and not (table["shape_dynamism"] and is_within):
                raise ValueError(f"a tensor is {sizes}, where the program was built for {bounds}")
            is_planned = table["allocation_info"] is not None
            value = (self._planned(table, sizes).copy_ if is_planned else torch.clone)(
                value.to(_dtype(table))
            )
        self._values[index] = value

    def _planned(self, table: Table, sizes: list[int]) -> Tensor:
        place = table["allocation_info"]
        offset = place["memory_offset_high"] << 32 | place["memory_offset_low"]
        return _laid_out(self._arenas[place["memory_id"]][offset:], table, sizes)

    def _stored(self, table: Table) -> Tensor:
        """A constant, or a buffer's first content."""
        program, extra = self._pte.program, table["extra_tensor_info"]
        if extra and extra["location"]:
            raise ValueError("its constants are in a separate file; lower without external ones")
        if not table["data_buffer_idx"]:
            return torch.zeros(table["sizes"], dtype=_dtype(table))
        part = program["constant_segment"]
        if table["allocation_info"]:
            part = program["mutable_data_segments"][
                extra["mutable_data_segments_idx"] if extra else 0
            ]
        size = math.prod(table["sizes"]) * _dtype(table).itemsize
        data = self._pte.segment(part["segment_index"])[part["offsets"][table["data_buffer_idx"]] :]
        return _laid_out(torch.tensor(np.frombuffer(data[:size], np.uint8)), table, table["sizes"])


def _dtype(table: Table) -> torch.dtype:
    return getattr(torch, SCALAR_TYPES[table["scalar_type"]][0])


def _laid_out(memory: Tensor, table: Table, sizes: list[int]) -> Tensor:
    dtype, order = _dtype(table), table["dim_order"] or list(range(len(sizes)))
    if not math.prod(sizes):
        return torch.empty(sizes, dtype=dtype)
    elements = memory[: math.prod(sizes) * dtype.itemsize].view(dtype)
    stored = elements.view([sizes[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(sizes))])
