"""A back end for `torch.compile` that hands each graph to Inductor with the outputs asked for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from numgap.frontend.eager.tracer import CallPlace, EagerTracer
from numgap.ir.graph import Op
from numgap.ir.store import keep
from numgap.passes.keep_fp32.unrounded_values import storage_of
from numgap.results.source.stack_frames import users_lines


@dataclass
class GraphCall:
    graph: int
    """Its number in the order of compiling."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The exposed nodes' values."""
    tracer: EagerTracer | None = None
    results: dict[str, Op] = field(default_factory=dict)
    """The traced operator that gives each node's value."""
    aliased: dict[int, str] = field(default_factory=dict)
    """By position, the outputs that share memory with another tensor, and do not in eager mode."""


class Probing:
    def __init__(
        self,
        wanted: Mapping[int, Collection[str]],
        copied: Collection[tuple[int, int]] = (),
        *,
        is_traced: bool = False,
    ) -> None:
        """With `is_traced`, each graph also runs in eager mode, to learn what its nodes are.

        `copied` are graphs and positions of outputs that get memory of their own.
        """
        self._copied = copied
        self.slots: Callable[[], Mapping[str, Tensor]] = dict
        self._wanted, self._is_traced = wanted, is_traced
        self._calls: list[GraphCall] = []
        self._count = 0

    def take_calls(self) -> list[GraphCall]:
        calls, self._calls = self._calls, []
        return calls

    def compile(self, module: GraphModule, example: list[Any]) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        number = self._count
        eager = GraphModule(module, copy.deepcopy(module.graph)) if self._is_traced else None
        exposed = _expose(module, self._wanted.get(number, ()))
        compiled: Any = compile_fx(module, example)
        # Only now, since Dynamo may start over on the same code if compiling raises.
        self._count += 1

        def run(*inputs: Any) -> Any:
            call = GraphCall(number)
            right = eager and _TracedRun(eager, call).trace(inputs, self.slots())
            outputs = compiled(*inputs)
            if eager is not None and right:
                call.aliased = _newly_aliased(eager, right, _memory_of([*inputs, *outputs]))
            outputs = [
                t.clone() if (number, i) in self._copied else t for i, t in enumerate(outputs)
            ]
            own = len(outputs) - len(exposed)
            call.tensors = {n: keep(t.cpu()) for n, t in zip(exposed, outputs[own:], strict=True)}
            self._calls.append(call)
            return tuple(outputs[:own])

        return run


def _memory_of(values: Sequence[Any]) -> list[int]:
    """For each value, the position of the first one that has the same storage."""
    storages = [storage_of(v) if isinstance(v, Tensor) and v.numel() else None for v in values]
    firsts: dict[int, int] = {}
    return [i if s is None else firsts.setdefault(id(s), i) for i, s in enumerate(storages)]


def _newly_aliased(module: GraphModule, right: list[int], seen: list[int]) -> dict[int, str]:
    """`right` and `seen` are of the inputs and then the outputs. The later node is to blame."""
    results: Any = module.graph.output_node().args[0]
    order = {node: position for position, node in enumerate(module.graph.nodes)}
    start, aliased = len(right) - len(results), {}
    for later, first in enumerate(seen):
        if later >= start and right[later] != right[first]:
            pair = (position - start for position in (first, later) if position >= start)
            index = max(pair, key=lambda index: order[results[index]])
            aliased[index] = results[index].name
    return aliased


def _expose(module: GraphModule, wanted: Collection[str]) -> list[str]:
    graph, output = module.graph, module.graph.output_node()
    nodes = [node for node in graph.nodes if node.name in wanted]
    copies = []
    for node in nodes:
        # A later operator may write to it.
        with graph.inserting_after(node):
            copies.append(graph.call_function(torch.clone, (node,)))
    if nodes:
        results: Any = output.args[0]
        output.args = ((*results, *copies),)
        module.recompile()
    return [node.name for node in nodes]


class _TracedRun(Interpreter):
    def __init__(self, module: GraphModule, call: GraphCall) -> None:
        super().__init__(module)
        self._call = call
        self._place: CallPlace = ("", ())

    def trace(self, inputs: Sequence[Any], slots: Mapping[str, Tensor]) -> list[int] | None:
        """Returns which of the inputs and outputs share memory, as `_memory_of` does."""
        # The graph may write to any of its inputs but a weight.
        copies = {
            id(x): x if isinstance(x, torch.nn.Parameter) else x.detach().clone()
            for x in inputs
            if isinstance(x, Tensor)
        }
        named = {path: copies[id(x)] for path, x in slots.items() if id(x) in copies}
        self._tracer = EagerTracer(lambda: self._place, named, keeps_results=False)
        own = [copies.get(id(x), x) for x in inputs]
        try:
            with self._tracer.running():
                outputs = self.run(*own)
        except Exception:
            # The graph's inside then stays unobserved.
            self._call.results.clear()
            return None
        else:
            self._call.tracer = self._tracer
            return _memory_of([*own, *outputs])

    def run_node(self, node: Node) -> Any:
        self._place = ("", users_lines(node.meta.get("stack_trace")))
        result = super().run_node(node)
        if (
            node.op.startswith("call_")
            and isinstance(result, Tensor)
            and self._tracer.knows(result)
        ):
            op = self._tracer.ops[self._tracer.name_of(result)]
            if op.name in self._tracer.fresh and op not in self._call.results.values():
                self._call.results[node.name] = op
        return result
