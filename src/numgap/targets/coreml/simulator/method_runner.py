"""Carries out a `.pte` method's instructions, with PyTorch's kernels in place of ExecuTorch's.

Tensors lie in arenas where the memory plan puts them, so views and changing buffers behave as
they do in the runtime, and a tensor's memory is reused after its last reader.
"""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from numgap.errors import InputError, TargetError, summarize
from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_method import (
    DELEGATE,
    JUMP,
    KERNEL,
    MOVE,
    PteInstruction,
    PteMethod,
    PteTensor,
)
from numgap.formats.executorch.raw_tensors import tensor_from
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
    def __init__(self, method: PteMethod, delegates: Mapping[int, Delegate]) -> None:
        self._method, self._delegates = method, delegates
        # numpy's zeros take no memory until they are written, and dynamic bounds may be huge.
        self._arenas = [np.zeros(size, np.uint8) for size in method.table["non_const_buffer_sizes"]]
        self._values: dict[int, Any] = {}
        for tensor in filter(None, map(method.tensor, range(len(method.values)))):
            if tensor.table["data_buffer_idx"] and isinstance(tensor.place, tuple):
                self.read(tensor.index).copy_(self._stored(tensor))

    def run(
        self, sample: Sequence[Any], watch: Callable[[int, list[Any]], None] = lambda *_: None
    ) -> list[Any]:
        """`watch` gets each instruction's number and results, which later ones may overwrite."""
        method = self._method
        if len(sample) != len(method.inputs):
            raise TargetError(
                f"The program takes {len(method.inputs)} inputs, and the model "
                f"{len(sample)}. Make lower() keep the model's inputs.",
                "run",
            )
        activity, number = "take its inputs", 0
        try:
            for index, value in zip(method.inputs, sample, strict=True):
                self._write(index, value)
            while number < len(method.instructions):
                item = method.instructions[number]
                name = item.name if item.kind == KERNEL else item.kind
                activity = f"run {name}, its instruction {number}"
                watch(number, [self.read(index) for index in self._execute(item)])
                jumps = item.kind == JUMP and not torch.as_tensor(self.read(item.args[0])).all()
                number = item.destination if jumps else number + 1
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise TargetError(
                f"Outside Core ML, the program cannot {activity}: {summarize(error)}", "run"
            ) from error
        return keep([self.read(index) for index in method.outputs], copy=True)

    def read(self, index: int) -> Any:
        if index not in self._values:
            if (tensor := self._method.tensor(index)) is None:
                return self._method.argument(index, self.read)
            is_planned = isinstance(tensor.place, tuple)
            self._values[index] = self._memory(tensor) if is_planned else self._stored(tensor)
        return self._values[index]

    def _execute(self, item: PteInstruction) -> list[int]:
        """Run an instruction, and return the values that hold its results."""
        if item.kind == MOVE:
            self._values[item.args[1]] = self.read(item.args[0])
        if item.kind != DELEGATE:
            return self._call_kernel(item) if item.kind == KERNEL else []
        count, call = self._delegates[item.delegate]
        given, made = item.args[:count], item.args[count:]
        for tensor, result in zip(
            self._method.tensors(*made), call(list(map(self.read, given))), strict=True
        ):
            is_scalar = not tensor.shape and result.numel() == 1
            self._write(tensor.index, result.reshape(()) if is_scalar else result)
        return made

    def _call_kernel(self, item: PteInstruction) -> list[int]:
        (namespace, _, short_name), arguments = item.name.partition("::"), item.args
        if short_name == "et_view":
            self._values[arguments[2]] = self.read(arguments[0]).reshape(self.read(arguments[1]))
            return arguments[2:3]
        if short_name == "et_copy_index":
            self.read(arguments[0])[self.read(arguments[2])] = self.read(arguments[1])
            return []
        if namespace in _REGISTRIES:
            with contextlib.suppress(ImportError):
                importlib.import_module(_REGISTRIES[namespace])
        op = getattr(getattr(getattr(torch.ops, namespace), short_name), item.overload or "default")
        positional: list[Any] = []
        keywords: dict[str, Any] = {}
        outs: dict[int, Tensor] = {}
        for parameter, index in zip(op._schema.arguments, arguments, strict=False):
            if parameter.is_out:
                fresh = {tensor.index: _blank(tensor) for tensor in self._method.tensors(index)}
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

    def _write(self, index: int, value: Any) -> None:
        if tensor := self._method.tensor(index):
            bounds, sizes = list(tensor.shape), list(value.shape)
            is_within = len(sizes) == len(bounds) and math.prod(sizes) <= math.prod(bounds)
            if sizes != bounds and not (tensor.is_dynamic and is_within):
                raise ValueError(f"a tensor is {sizes}, where the program was built for {bounds}")
            value = value.to(getattr(torch, tensor.dtype), copy=True)
            if isinstance(tensor.place, tuple):
                value = self._memory(tensor, sizes).copy_(value)
        self._values[index] = value

    def _memory(self, tensor: PteTensor, sizes: list[int] | None = None) -> Tensor:
        """Return a view of the tensor's place in its arena."""
        assert isinstance(tensor.place, tuple)
        data = self._arenas[tensor.place[0]][tensor.place[1] :]
        return tensor_from(data, tensor.dtype, sizes or tensor.shape, tensor.dim_order)

    def _stored(self, tensor: PteTensor) -> Tensor:
        """Return a constant, or a buffer's initial content."""
        content = self._method.pte.content(tensor.table)
        if isinstance(content, str):
            raise ValueError("its constants are in a separate file; lower without external ones")
        if content is None:
            return torch.zeros(tensor.shape, dtype=getattr(torch, tensor.dtype))
        return keep(tensor_from(content, tensor.dtype, tensor.shape, tensor.dim_order))


def _blank(tensor: PteTensor) -> Tensor:
    return torch.empty(
        (0,) if tensor.is_dynamic else tensor.shape, dtype=getattr(torch, tensor.dtype)
    )


def write_stand_in(folder: Path, index: int, lowered: Any) -> None:
    """Emit the graph of a delegate other than Core ML as a program that a `MethodRunner` can run.

    Nothing is written if it holds an operator that ExecuTorch does not have.
    """
    from executorch.exir import EdgeCompileConfig, EdgeProgramManager

    from numgap.frontend.export.exporter import copy_program

    try:
        config = EdgeCompileConfig(_check_ir_validity=False)
        edge = EdgeProgramManager(copy_program(lowered.original_module), compile_config=config)
        data = edge.to_executorch().buffer
    except Exception:
        return
    _stand_in_path(folder, index).write_bytes(data)


def load_stand_in(folder: Path, index: int, backend: str) -> Delegate:
    if not _stand_in_path(folder, index).exists():
        raise InputError(
            f"lower() gives a part of the model to {backend}, which the target coreml cannot run. "
            "Keep only the CoreMLPartitioner; what it leaves runs in PyTorch."
        )
    method = PteMethod(PteFile.open(_stand_in_path(folder, index)))
    return Delegate(len(method.inputs), MethodRunner(method, {}).run)


def _stand_in_path(folder: Path, index: int) -> Path:
    return folder / f"delegate-{index}.pte"
