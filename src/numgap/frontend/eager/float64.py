"""Makes a traced graph compute in float64. The model's own code need not be able to."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from numgap.frontend.eager.control_flow import ControlFlowPath
from numgap.ir.functional_ops import Wrapped
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.ir.store import is_dense, keep
from numgap.numerics.float_formats import LOW_PRECISION

_WIDER = dict.fromkeys((torch.float32, *LOW_PRECISION), torch.float64) | {
    torch.complex64: torch.complex128
}


@dataclass(frozen=True)
class Widened(Wrapped):
    """An operator on float64 tensors. One that cannot take them runs in its traced formats."""

    formats: tuple[torch.dtype | None, ...]
    """Those of its tensor arguments."""
    reads_bits: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.reads_bits:
            try:
                return widened_value(self.function(*args, **kwargs))
            except (RuntimeError, TypeError, ValueError, AssertionError):
                pass
        formats = iter(self.formats)
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda tensor: tensor.to(next(formats, None) or tensor.dtype), (args, kwargs)
        )
        return widened_value(self.function(*args, **kwargs))


def widened_value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(widened_value, value)) if type(value) in (tuple, list) else value
    return value.to(_WIDER[value.dtype]) if is_dense(value) and value.dtype in _WIDER else value


def widened_path(flow: ControlFlowPath) -> ControlFlowPath:
    """Returns the same path in float64. Its calls keep the outputs that they had."""
    dtypes = flow.calls[0].tracer.dtypes
    ops = [_widened_op(op, dtypes) for op in flow.graph.ops.values()]
    inputs = [[keep(widened_value(value)) for value in own] for own in flow.inputs]
    return dataclasses.replace(flow, graph=ReferenceGraph(ops, {}), inputs=inputs)


def _widened_op(op: Op, dtypes: dict[str, torch.dtype]) -> Op:
    if op.role in (Role.CONSTANT, Role.STATE_READ):
        return dataclasses.replace(op, value=keep(widened_value(op.value)))
    if op.role is not Role.CALL or not hasattr(op.function, "_schema"):
        return op
    traced = pytree.tree_leaves(op.arguments({name: _Format(name) for name in op.inputs}))
    formats = tuple(dtypes[x.name] for x in traced if isinstance(x, _Format) and x.name in dtypes)
    if op.function is torch.ops.aten.view.dtype or any(each.is_complex for each in formats):
        is_bits = op.function is torch.ops.aten.view.dtype
        return dataclasses.replace(op, function=Widened(op.function, formats, is_bits))

    def wider(argument: Any) -> Any:
        return _WIDER.get(argument, argument) if isinstance(argument, torch.dtype) else argument

    args, kwargs = map_aggregate((op.args, dict(op.kwargs)), wider)
    # Such as `arange` or `full`, which would take the default format.
    is_open = any(p.name == "dtype" and p.kwarg_only for p in op.parameters) and not op.inputs
    if is_open and kwargs.get("dtype") is None and dtypes.get(op.name) in _WIDER:
        kwargs = {**kwargs, "dtype": _WIDER[dtypes[op.name]]}
    function = Widened(op.function, formats, False)
    return dataclasses.replace(op, function=function, args=args, kwargs=kwargs)


@dataclass(frozen=True)
class _Format:
    name: str
