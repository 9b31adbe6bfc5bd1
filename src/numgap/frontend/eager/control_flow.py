"""Builds reference graphs from eager traces, for targets that export nothing.

Samples that take the same control-flow path share one graph. Sizes and Python numbers that differ
between them become further inputs of that graph.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from numgap.frontend.eager.traced_calls import TracedCall
from numgap.frontend.export.graph_builder import live_ops, place_passive_ops
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role
from numgap.numerics.metrics import identical


@dataclass
class ControlFlowPath:
    graph: ReferenceGraph
    numbers: list[int]
    """The numbers of the samples that take this path."""
    calls: list[TracedCall]
    inputs: list[list[Any]]
    """The graph's inputs for each of those samples."""
    borrowed: set[str]
    """Tensors that the graph takes from the float run, since it cannot tell how they were made."""


def find_flows(calls: Sequence[TracedCall]) -> list[ControlFlowPath]:
    groups: list[list[int]] = []
    if any(op.role is Role.STATE_READ for call in calls for op in call.tracer.ops.values()):
        # A graph carries state only from one of its own calls to the next.
        runs = itertools.groupby(range(len(calls)), lambda number: _outline(calls[number]))
        groups = [list(numbers) for _, numbers in runs]
    else:
        by_outline: dict[Hashable, list[int]] = {}
        for number, call in enumerate(calls):
            by_outline.setdefault(_outline(call), []).append(number)
        groups = list(by_outline.values())
    return [_flow(numbers, [calls[number] for number in numbers]) for numbers in groups]


def leave_parameters(model: torch.nn.Module, flows: Sequence[ControlFlowPath]) -> bool:
    """Whether no call writes to a parameter, so that copies of the model can share them."""
    written = {op.attribute for flow in flows for op in flow.graph.with_role(Role.STATE_WRITE)}
    return written.isdisjoint(dict(model.named_parameters()))


def plain_arguments(op: Op) -> list[Any]:
    """Returns the operator's arguments, flattened, with tensors as references."""
    leaves: list[Any] = []
    map_aggregate((op.args, dict(op.kwargs)), leaves.append)
    return leaves


def _outline(call: TracedCall) -> Hashable:
    def shape_of(op: Op) -> str:
        blank = map_aggregate((op.args, dict(op.kwargs)), lambda a: isinstance(a, Ref) and a.name)
        return repr(blank)

    return tuple(
        (op.operator, op.role, op.function, op.attribute, shape_of(op))
        for op in call.tracer.ops.values()
    )


def _flow(numbers: list[int], calls: list[TracedCall]) -> ControlFlowPath:
    inputs = [list(call.inputs) for call in calls]
    ops: dict[str, Op] = {}
    borrowed = made_outside(calls[0].tracer.ops)

    def add_input(name: str, like: Op, values: Sequence[Any]) -> Ref:
        operator = dataclasses.replace(like.operator, name=name, op="input")
        ops[name] = Op(name, Role.INPUT, operator, value=len(inputs[0]))
        for own, value in zip(inputs, values, strict=True):
            own.append(value)
        return Ref(name)

    for name, first in live_ops(calls[0].tracer.ops, with_python_reads=True).items():
        twins = [call.tracer.ops[name] for call in calls]
        if first.role is Role.CONSTANT and not all(_same(first.value, t.value) for t in twins):
            add_input(name, first, [_trainable(twin.value) for twin in twins])
            ops[name].is_drawn, ops[name].is_backward = first.is_drawn, first.is_backward
            borrowed |= set() if first.is_drawn else {name}
            continue
        arguments = [
            values[0]
            if all(_same(values[0], value) for value in values)
            else add_input(f"{name}[{index}]", first, values)
            for index, values in enumerate(zip(*map(plain_arguments, twins), strict=True))
        ]
        ops[name] = op = _with_arguments(first, arguments)
        # The backward pass starts from a constant, and is no work that a target could fold.
        is_foldable = op.role in (Role.CONSTANT, Role.CALL) and not op.is_backward
        op.is_constant = is_foldable and all(ops[source].is_constant for source in op.inputs)
    graph = ReferenceGraph(list(ops.values()), {})
    place_passive_ops(graph)
    return ControlFlowPath(graph, numbers, calls, inputs, borrowed & ops.keys())


def made_outside(ops: Mapping[str, Op]) -> set[str]:
    """Tensors of no known origin that appear after values have left PyTorch."""
    later = itertools.dropwhile(lambda op: not op.reaches_python, ops.values())
    return {op.name for op in later if op.role is Role.CONSTANT and not op.attribute}


def _with_arguments(op: Op, arguments: list[Any]) -> Op:
    remaining = iter(arguments)
    args, kwargs = map_aggregate((op.args, dict(op.kwargs)), lambda _: next(remaining))
    inputs = tuple(dict.fromkeys(a.name for a in arguments if isinstance(a, Ref)))
    value = _trainable(op.value)
    return dataclasses.replace(op, args=args, kwargs=kwargs, inputs=inputs, value=value)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        is_shared = first.layout is torch.strided and first.is_set_to(second)
        return first is second or is_shared or identical(first, second)
    return type(first) is type(second) and (first == second or repr(first) == repr(second))


def _trainable(value: Any) -> Any:
    """Shares need gradients, which no tensor made in inference mode can take part in."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value
