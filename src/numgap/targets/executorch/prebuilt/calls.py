"""Lists the calls that one of the model's operators can be lowered to, at every depth."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from numgap.ir.graph import Op, Values

Roots = frozenset[Any]
"""The site's varying inputs that a tensor is computed from."""


@dataclass(eq=False)
class Operand:
    tensor: Tensor
    roots: Roots


@dataclass(eq=False)
class LoweredCall:
    name: str
    arguments: dict[str, Any]
    """They are in the schema's order, with its defaults. Tensors are `Operand`s."""
    defaults: dict[str, Any] = field(default_factory=dict)
    parts: list[LoweredCall] = field(default_factory=list)
    result: Any = None

    @property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Operand)]

    @property
    def roots(self) -> Roots:
        return frozenset().union(*(operand.roots for operand in self.operands))

    def walk(self) -> Iterator[LoweredCall]:
        yield self
        for part in self.parts:
            yield from part.walk()


def calls_of(op: Op, values: Values, roots: Mapping[str, Roots]) -> LoweredCall:
    assert op.function is not None
    recorder = _Recorder()
    for name in op.inputs:
        recorder.note(values[name], roots[name])
    args, kwargs = op.arguments(values)
    whole = recorder.describe(op.function, args, kwargs)
    recorder.open = [whole]
    # Export takes some operators apart in Python, and otherwise than eager PyTorch.
    with enable_python_dispatcher(), recorder:
        whole.result = op.function(*args, **kwargs)
    return whole


@functools.cache
def _decompositions() -> Mapping[Any, Any]:
    return torch.export.default_decompositions()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.open: list[LoweredCall] = []
        self._known: dict[int, Operand] = {}

    def note(self, value: Any, roots: Roots) -> None:
        for tensor in pytree.tree_leaves(value):
            if isinstance(tensor, Tensor):
                self._known[id(tensor)] = Operand(tensor, roots)

    def describe(self, function: Any, args: Any, kwargs: Any) -> LoweredCall:
        def operand(tensor: Tensor) -> Operand:
            return self._known.get(id(tensor)) or Operand(tensor, frozenset())

        args, kwargs = pytree.tree_map_only(Tensor, operand, (args, dict(kwargs)))
        if not hasattr(function, "_schema"):
            return LoweredCall("", {"": args})
        parameters = function._schema.arguments
        defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}
        given = defaults | dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        name = function._schema.name.rpartition("::")[2].removesuffix("_")
        return LoweredCall(name, {p.name: given.get(p.name) for p in parameters}, defaults)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = self.describe(func, args, kwargs or {})
        self.open[-1].parts.append(call)
        if func in _decompositions() and all(outer.name != call.name for outer in self.open[1:]):
            self.open.append(call)
            try:
                with self:
                    call.result = _decompositions()[func](*args, **(kwargs or {}))
            except (AssertionError, NotImplementedError, RuntimeError, TypeError):
                call.result = NotImplemented
            finally:
                self.open.pop()
        if call.result is None or call.result is NotImplemented:
            call.parts, call.result = [], func(*args, **(kwargs or {}))
            self.note(call.result, call.roots)
        return call.result
