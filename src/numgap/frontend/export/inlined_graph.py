"""A graph at any stage, with its delegates and its branches opened."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node

from numgap.errors import InputError
from numgap.frontend.export.node_provenance import op_name


@dataclass(frozen=True)
class Nesting:
    call: Node | None
    """The delegate call that a node is inside of."""
    parents: tuple[Node, ...]
    """The `cond`, `map` and other higher-order operators around it, outermost first."""


class OpenedGraph:
    def __init__(self, graph: Graph) -> None:
        self.nodes: dict[Node, Nesting] = {}
        """In execution order, without the delegate calls and the `getitem`s of their results."""
        self.calls: list[Node] = []
        self._stands_for: dict[Node, Node] = {}
        self._users: dict[Node, list[Node]] = defaultdict(list)
        self._open(graph, Nesting(None, ()))

    def inputs(self, node: Node) -> list[Node]:
        """Its input nodes, looking through the borders of delegates."""
        return list(dict.fromkeys(self._stands_for.get(n, n) for n in node.all_input_nodes))

    def users(self, node: Node) -> list[Node]:
        return self._users[node]

    def _open(self, graph: Graph, nesting: Nesting, *, is_delegate: bool = False) -> None:
        for node in graph.nodes:
            if is_delegate_call(node):
                self._open_delegate(node, nesting)
            elif node.op.startswith("call_") and node not in self._stands_for:
                self.nodes[node] = nesting
                self._note_user(node)
                for body in _bodies(node):
                    self._open(body.graph, Nesting(nesting.call, (*nesting.parents, node)))
            elif node.op == "output" and not is_delegate:
                self._note_user(node)

    def _open_delegate(self, call: Node, nesting: Nesting) -> None:
        self.calls.append(call)
        arguments, results = delegate_border(call)
        self._stands_for |= {i: self._stands_for.get(a, a) for i, a in arguments.items()}
        inner = lowered_module(call).original_module.graph
        self._open(inner, Nesting(call, nesting.parents), is_delegate=True)
        for user in call.users:
            if user.target is operator.getitem:
                result = results[user.args[1]]
                self._stands_for[user] = self._stands_for.get(result, result)

    def _note_user(self, node: Node) -> None:
        for source in self.inputs(node):
            self._users[source].append(node)


def is_delegate_call(node: Any) -> bool:
    return isinstance(node, Node) and op_name(node) == "executorch_call_delegate"


def lowered_module(call: Node) -> Any:
    return getattr(call.graph.owning_module, str(call.all_input_nodes[0].target))


def delegate_border(call: Node) -> tuple[dict[Node, Node], Any]:
    """The argument that each inner placeholder stands for, and the list of inner results."""
    inner = lowered_module(call).original_module
    signature = inner.graph_signature
    placeholders = zip(inner.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    inputs = [node for node, spec in placeholders if spec.kind.name == "USER_INPUT"]
    given = zip(inputs, call.args[1:], strict=False)
    results = zip(inner.graph.output_node().args[0], signature.output_specs, strict=True)
    return (
        {node: argument for node, argument in given if isinstance(argument, Node)},
        [node for node, spec in results if spec.kind.name == "USER_OUTPUT"],
    )


def programs_of(program: Any) -> dict[str, Any]:
    """By method: an exported program, a graph module or a graph."""
    if hasattr(program, "exported_program") and hasattr(program, "methods"):
        return {name: program.exported_program(name) for name in sorted(program.methods)}
    program = getattr(program, "original_module", program)
    if not isinstance(getattr(program, "graph", program), Graph):
        raise InputError(
            f"A value of type {type(program).__name__} has no graph. Give an ExportedProgram, a "
            "GraphModule, or what to_edge_transform_and_lower or to_executorch returns."
        )
    return {"forward": program}


def _bodies(node: Node) -> list[GraphModule]:
    owner = node.graph.owning_module
    names = (str(source.target) for source in node.all_input_nodes if source.op == "get_attr")
    found = (functools.reduce(getattr, name.split("."), owner) for name in names if owner)
    return [module for module in found if isinstance(module, GraphModule)]
