"""Runs a MIL function in torch. Each operator computes in float32 and stores its declared type."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numgap.errors import TargetError, summarize
from numgap.formats.coreml.mil import PACKED_BITS, Literal, MilFunction, Operation, Variable
from numgap.ir.store import keep
from numgap.targets.coreml.simulator.ops import OPERATORS

_OWN = ("const", "read_state", "write_state")
# An operator need not take these, since types are declared and indices are always checked.
_UNUSED = ("dtype", "output_dtype", "output_indices_dtype", "validate_indices")
# torch has few kernels for these, so they are held in a wider type.
_WIDER = {"uint16": torch.int32, "uint32": torch.int64}


def require_operators(functions: Iterable[MilFunction]) -> None:
    used = {op.kind for function in functions for op in function.operations}
    if missing := sorted(used - OPERATORS.keys() - set(_OWN)):
        raise TargetError(
            f"numgap's simulation of Core ML lacks these MIL operators: {', '.join(missing)}. "
            "Keep what converts to them out of the delegate with skip_ops_for_coreml_delegation, "
            "or run numgap on macOS.",
            "run",
        )


class Interpreter:
    """One loaded program, whose state starts as zeros and carries over from call to call."""

    def __init__(self, function: MilFunction, *, widen: bool = False) -> None:
        """With `widen`, float16 results are kept in float32. Constants stay as they were stored."""
        require_operators([function])
        self._function, self._widen = function, widen
        self._state = {
            variable.name: self._stored(torch.zeros(_sizes(variable)), variable.dtype)
            for variable in function.inputs
            if variable.is_state
        }
        self._misdeclared: set[str] = set()
        constants = function.constants()
        self.constants: dict[str, Any] = {}
        self._steps = []
        for op in function.operations:
            if op.outputs and op.outputs[0].name in constants:
                self._execute(op, self.constants, constants)
            else:
                self._steps.append(op)
        self._last_use = {name: op for op in self._steps for name in op.sources}

    def run(self, inputs: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
        """Return the variables in `wanted`. Every other value is freed after its last reader."""
        values = dict(self.constants)
        for variable in self._function.inputs:
            if not variable.is_state:
                values[variable.name] = self._stored(inputs[variable.name], variable.dtype)
        for op in self._steps:
            self._execute(op, values, wanted)
            for name in (*op.sources, *(result.name for result in op.outputs)):
                if self._last_use.get(name, op) is op and name not in wanted:
                    values.pop(name, None)
        return {name: values[name] for name in wanted}

    def _execute(self, op: Operation, values: dict[str, Any], kept: Collection[str]) -> None:
        try:
            for variable, result in zip(op.outputs, self._results(op, values), strict=True):
                if isinstance(result, Tensor):
                    result = self._stored(result, variable.dtype)
                    self._check_shape(op, result, variable)
                values[variable.name] = keep(result) if variable.name in kept else result
        except (LookupError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            place = f" that gives {op.outputs[0].name}" if op.outputs else ""
            raise TargetError(
                f"numgap's simulation of Core ML cannot run the {op.kind}{place}: "
                f"{summarize(error)}\nCheck that the inputs fit the model, or keep that operator "
                "out of the delegate with skip_ops_for_coreml_delegation.",
                "run",
            ) from error

    def _results(self, op: Operation, values: Mapping[str, Any]) -> list[Any]:
        if op.kind == "read_state":
            return [self._state[op.sources[0]]]
        if op.kind == "write_state":
            [state], [data] = op.inputs["input"], op.inputs["data"]
            self._state[str(state)] = _fetch(data, values)
            return []
        if op.kind == "const":
            return [_fetch(op.inputs["val"][0], values)]
        function = OPERATORS[op.kind]
        kinds = _annotations(function)
        arguments = {
            name: _argument([_fetch(item, values) for item in items], kinds.get(name, "Tensor"))
            for name, items in op.inputs.items()
            if name in kinds or name not in _UNUSED
        }
        results = function(**arguments)
        return results if isinstance(results, list) else [results]

    def _check_shape(self, op: Operation, result: Tensor, variable: Variable) -> None:
        """Another shape means that an operator was misread, so nothing after it would hold."""
        if variable.shape is None or _fits(result, variable.shape):
            return
        # The converter leaves a dynamic condition out of the shape that it gives a select.
        if op.kind != "select" and self._misdeclared.isdisjoint(op.sources):
            shapes = f"{list(result.shape)}, and the program has {list(variable.shape)}"
            raise ValueError(f"its shape is {shapes}")
        self._misdeclared.add(variable.name)

    def _stored(self, tensor: Tensor, dtype: str) -> Tensor:
        if dtype in _WIDER:
            return (tensor.long() % 2 ** int(dtype.removeprefix("uint"))).to(_WIDER[dtype])
        if dtype in PACKED_BITS:
            return tensor.to(torch.int8)
        return tensor.to(getattr(torch, "float32" if self._widen and dtype == "float16" else dtype))


def evaluate_constants(function: MilFunction) -> dict[str, Any]:
    constants = function.constants()
    ops = [op for op in function.operations if op.outputs and op.outputs[0].name in constants]
    return Interpreter(MilFunction([], ops, [])).constants


def tensor_of(literal: Literal) -> Any:
    """Text stays text."""
    array = literal.array()
    if literal.dtype == "string":
        return array.tolist()
    return torch.from_numpy(np.array(array, np.int64 if literal.dtype in _WIDER else None))


def _fetch(item: str | Literal, values: Mapping[str, Any]) -> Any:
    return values[item] if isinstance(item, str) else tensor_of(item)


@functools.cache
def _annotations(function: Callable[..., Any]) -> dict[str, str]:
    return {
        n: kind.removesuffix(" | None") for n, kind in inspect.get_annotations(function).items()
    }


def _argument(items: list[Any], kind: str) -> Any:
    if kind == "list[Tensor]":
        return [_computable(item) for item in items]
    [item] = items
    if kind == "Tensor":
        return _computable(item)
    if kind.startswith("list"):
        return item.reshape(-1).tolist()
    return item if kind == "str" else item.item()


def _computable(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():
        return tensor.float()
    return tensor if tensor.dtype == torch.bool else tensor.long()


def _sizes(variable: Variable) -> list[int]:
    return [size or 0 for size in variable.shape or ()]


def _fits(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    sizes = zip(shape, tensor.shape, strict=False)
    return len(shape) == tensor.dim() and all(size in (None, own) for size, own in sizes)
