"""A back end for `torch.compile` that hands each graph to Inductor with the outputs asked for."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from numgap.frontend.backward.step import GradientPass
from numgap.frontend.backward.tracer import JointTracer
from numgap.frontend.eager.tracer import CallPlace, EagerTracer
from numgap.ir import traits
from numgap.ir.graph import Op
from numgap.ir.store import keep
from numgap.passes.keep_fp32.unrounded_values import storage_of
from numgap.results.source.stack_frames import users_lines
from numgap.targets.eager.gradient_taps import GradientTaps, detached_copy

GRADIENT = "gradient of "
"""With a node's name, it names the probe of that node's gradient."""


@dataclass
class GraphCall:
    graph: int
    """Its number in the order of compiling."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The exposed nodes' values."""
    tracer: EagerTracer | None = None
    results: dict[str, Op] = field(default_factory=dict)
    """The traced operator that gives each node's value."""
    tappable: set[str] = field(default_factory=set)
    """The nodes that give a new tensor with a gradient."""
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
        self.backward: GradientPass | None = None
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
        wanted = self._wanted.get(number, ())
        exposed = _expose(module, wanted, detaches=self.backward is not None)
        tapped = [node for node in module.graph.nodes if GRADIENT + node.name in wanted]
        taps = GradientTaps(module, tapped)
        compiled: Any = compile_fx(module, example)
        # Only now, since Dynamo may start over on the same code if compiling raises.
        self._count += 1

        def run(*inputs: Any) -> Any:
            call = GraphCall(number)
            right = eager and _TracedRun(eager, call).trace(inputs, self.slots(), self.backward)
            outputs = compiled(*inputs)
            if eager is not None and right:
                call.aliased = _newly_aliased(eager, right, _memory_of([*inputs, *outputs]))
            outputs = [
                t.clone() if (number, i) in self._copied else t for i, t in enumerate(outputs)
            ]
            own = len(outputs) - len(exposed)
            call.tensors |= {n: keep(t.cpu()) for n, t in zip(exposed, outputs[own:], strict=True)}
            taps.send_to(lambda node, t: call.tensors.update({GRADIENT + node: t}), outputs)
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


def _expose(module: GraphModule, wanted: Collection[str], *, detaches: bool) -> list[str]:
    graph, output = module.graph, module.graph.output_node()
    nodes = [node for node in graph.nodes if node.name in wanted]
    copies = []
    for node in nodes:
        # A later operator may write to it.
        with graph.inserting_after(node):
            copies.append(graph.call_function(detached_copy if detaches else torch.clone, (node,)))
    if nodes:
        results: Any = output.args[0]
        output.args = ((*results, *copies),)
        module.recompile()
    return [node.name for node in nodes]


def _copy_of(tensor: Tensor) -> Tensor:
    """With gradients, some functions take other operators than without."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


class _TracedRun(Interpreter):
    def __init__(self, module: GraphModule, call: GraphCall) -> None:
        super().__init__(module)
        self._call = call
        self._place: CallPlace = ("", ())

    def trace(
        self, inputs: Sequence[Any], slots: Mapping[str, Tensor], backward: GradientPass | None
    ) -> list[int] | None:
        """Returns which of the inputs and outputs share memory, as `_memory_of` does."""
        # The graph may write to any of its inputs but a weight.
        copies = {
            id(x): x if isinstance(x, torch.nn.Parameter) else _copy_of(x)
            for x in inputs
            if isinstance(x, Tensor)
        }
        named = {path: copies[id(x)] for path, x in slots.items() if id(x) in copies}
        self._tracer: EagerTracer = EagerTracer(lambda: self._place, named, keeps_results=False)
        self._has_gradients = backward is not None
        if backward is not None:
            self._tracer = JointTracer(lambda: self._place, named, backward, keeps_results=False)
        own = [copies.get(id(x), x) for x in inputs]
        try:
            with torch.random.fork_rng(devices=[]), self._tracer.running():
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
        last = next(reversed(self._tracer.ops), "")
        result = super().run_node(node)
        if (
            node.op.startswith("call_")
            and isinstance(result, Tensor)
            and self._tracer.knows(result)
        ):
            op = self._tracer.ops[self._tracer.name_of(result)]
            is_new = op.name in self._tracer.fresh or self._is_new_view(op, last)
            if is_new and op not in self._call.results.values():
                self._call.results[node.name] = op
                given = (self.env[source] for source in node.all_input_nodes)
                if result.requires_grad and not any(result is each for each in given):
                    self._call.tappable.add(node.name)
        return result

    def _is_new_view(self, op: Op, last: str) -> bool:
        """With gradients, a function such as `linear` ends in a view of the tensor that it made."""
        ops = self._tracer.ops
        made = set(itertools.takewhile(lambda name: name != last, reversed(ops)))
        while op.name in made and op.name not in self._tracer.fresh and traits.only_rearranges(op):
            op = ops[op.inputs[0]]
        return self._has_gradients and op.name in made and op.name in self._tracer.fresh
