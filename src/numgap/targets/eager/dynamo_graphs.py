"""A back end for `torch.compile` that hands each graph to Inductor with the outputs asked for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from numgap.graph.reference import Op
from numgap.graph.tape import Place, Tape
from numgap.results.stack_frames import users_lines


@dataclass
class GraphCall:
    graph: int
    """Its number in the order of compiling."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The exposed nodes' values."""
    tape: Tape | None = None
    results: dict[str, Op] = field(default_factory=dict)
    """The operator on the tape that gives each node's value."""


class Probing:
    def __init__(self, wanted: Mapping[int, Collection[str]], *, is_taped: bool = False) -> None:
        """With `is_taped`, each graph also runs in eager mode, to learn what its nodes are."""
        self.slots: Callable[[], Mapping[str, Tensor]] = dict
        self._wanted, self._is_taped = wanted, is_taped
        self._calls: list[GraphCall] = []
        self._count = 0

    def take_calls(self) -> list[GraphCall]:
        calls, self._calls = self._calls, []
        return calls

    def compile(self, module: GraphModule, example: list[Any]) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        number = self._count
        eager = GraphModule(module, copy.deepcopy(module.graph)) if self._is_taped else None
        exposed = _expose(module, self._wanted.get(number, ()))
        compiled: Any = compile_fx(module, example)
        # Only now, since Dynamo may start over on the same code if compiling raises.
        self._count += 1

        def run(*inputs: Any) -> Any:
            call = GraphCall(number)
            if eager is not None:
                _TapedRun(eager, call).tape_down(inputs, self.slots())
            outputs = compiled(*inputs)
            own = len(outputs) - len(exposed)
            call.tensors = {n: t.cpu() for n, t in zip(exposed, outputs[own:], strict=True)}
            self._calls.append(call)
            return outputs[:own]

        return run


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


class _TapedRun(Interpreter):
    def __init__(self, module: GraphModule, call: GraphCall) -> None:
        super().__init__(module)
        self._call = call
        self._place: Place = ("", ())

    def tape_down(self, inputs: Sequence[Any], slots: Mapping[str, Tensor]) -> None:
        # The graph may write to any of its inputs but a weight.
        copies = {
            id(x): x if isinstance(x, torch.nn.Parameter) else x.detach().clone()
            for x in inputs
            if isinstance(x, Tensor)
        }
        named = {path: copies[id(x)] for path, x in slots.items() if id(x) in copies}
        self._tape = Tape(lambda: self._place, named, keeps_results=False)
        try:
            with self._tape.running():
                self.run(*(copies.get(id(x), x) for x in inputs))
        except Exception:
            # The graph's inside then stays unobserved.
            self._call.results.clear()
        else:
            self._call.tape = self._tape
        finally:
            self._tape.let_go()

    def run_node(self, node: Node) -> Any:
        self._place = ("", users_lines(node.meta.get("stack_trace")))
        result = super().run_node(node)
        if node.op.startswith("call_") and isinstance(result, Tensor) and self._tape.knows(result):
            op = self._tape.ops[self._tape.name_of(result)]
            if op.name in self._tape.fresh and op not in self._call.results.values():
                self._call.results[node.name] = op
        return result
