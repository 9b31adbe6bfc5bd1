"""The emitted graph with its delegates opened, and its tensors named as in the reference graph."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from numgap.frontend.export.inlined_graph import delegate_border, is_delegate_call, lowered_module
from numgap.frontend.export.node_provenance import op_name
from numgap.frontend.export.origins import origin_of, result_index
from numgap.ir.graph import ReferenceGraph
from numgap.ir.trace import Kernel
from numgap.matching.by_origin import pair_results

_MOVES = {
    *("view", "view_copy", "permute_copy", "squeeze_copy", "unsqueeze_copy", "t_copy"),
    *("transpose_copy", "expand_copy", "select_copy", "clone", "getitem", "sym_size"),
    *("_clone_dim_order", "_to_dim_order_copy"),
}


@dataclass(eq=False)
class Flow:
    """One node, inside or outside a delegate."""

    node: Node
    origin: str | None
    call: Node | None
    """The delegate call that it is part of."""
    users: list[Flow] = field(default_factory=list)
    name: str | None = None
    """The reference operator that has the same result."""

    @property
    def op(self) -> str:
        return short_name(self.node)

    @property
    def only_moves(self) -> bool:
        """It changes a tensor's shape, layout or number format."""
        return self.op in _MOVES or "quantize_" in self.op


def short_name(node: Node) -> str:
    """`relu` for `aten.relu.default`."""
    return op_name(node).rpartition(".")[2]


class Dataflow:
    def __init__(
        self,
        emitted: ExportedProgram,
        graph: ReferenceGraph,
        origins: Callable[[Node], str | None] = origin_of,
    ) -> None:
        self.flows: list[Flow] = []
        self.by_origin: dict[str | None, list[Flow]] = defaultdict(list)
        self.outer: dict[Node, Flow] = {}
        """For each node outside the delegates, the flow that computes its value."""
        self._origins = origins
        delegate_results: dict[Node, list[Flow | None]] = {}
        for node in emitted.graph.nodes:
            if is_delegate_call(node):
                delegate_results[node] = self._open(node)
            elif node.target is operator.getitem and node.args[0] in delegate_results:
                if flow := delegate_results[node.args[0]][node.args[1]]:
                    self.outer[node] = flow
            elif short_name(node) != "alloc":
                self._add(node, self.outer, None)
        self._name_results(graph)

    def quantizes_beyond(self, graph: ReferenceGraph) -> bool:
        """The lowering has added roundings to a float model."""
        is_float = not any(op.qdq or "quantize" in op.operator.op for op in graph.ops.values())
        return is_float and any("quantize_" in flow.op for flow in self.flows)

    def kernel_of(self, flow: Flow, last: Kernel) -> Kernel:
        """The last kernel does not stand for an operator that was decomposed into several."""
        steps = [step for step in self.by_origin[flow.origin] if not step.only_moves]
        if last.opaque or last.fused or len(steps) <= (0 if flow.only_moves else 1):
            return last
        runtime = "XNNPACK" if all(step.call for step in steps) else "ExecuTorch"
        names = list(dict.fromkeys(step.op for step in steps))
        listed = " + ".join(names) if len(names) <= 3 else f"(a chain of {len(steps)} kernels)"
        return replace(last, name=f"{runtime} {listed}")

    def _open(self, call: Node) -> list[Flow | None]:
        arguments, results = delegate_border(call)
        scope = {
            node: self.outer[given] for node, given in arguments.items() if given in self.outer
        }
        for node in lowered_module(call).original_module.graph.nodes:
            if node.op == "call_function":
                self._add(node, scope, call)
        return [scope.get(node) for node in results]

    def _add(self, node: Node, scope: dict[Node, Flow], call: Node | None) -> None:
        sources = [source for source in node.all_input_nodes if source in scope]
        origin = self._origins(node)
        if node.target is operator.getitem and not sources:
            sources = [source for source in [producer_of(node)] if source in scope]
            origin = scope[sources[0]].origin if sources else None
        scope[node] = flow = Flow(node, origin, call)
        self.flows.append(flow)
        self.by_origin[origin].append(flow)
        for source in sources:
            scope[source].users.append(flow)

    def _name_results(self, graph: ReferenceGraph) -> None:
        leaving: dict[str, list[tuple[Flow, frozenset[str]]]] = defaultdict(list)
        for flow in sorted(self.flows, key=lambda flow: result_index(flow.node)):
            consumers = frozenset(_consumers(flow) - {flow.origin})
            if flow.origin and consumers and _is_tensor(flow.node):
                leaving[flow.origin].append((flow, consumers))
        for origin, found in leaving.items():
            for flow, name in pair_results(found, graph.results.get(origin, [])):
                flow.name = name


def producer_of(getitem: Node) -> Node:
    """An operator that returns a list fills an allocation, and its results are read from that."""
    source: Any = getitem.args[0]
    if short_name(source) != "alloc":
        return source
    return next((user for user in source.users if user.target is not operator.getitem), source)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) or hasattr(node.meta.get("spec"), "dtype")


def _consumers(flow: Flow) -> set[Any]:
    """The origins that read a flow, looking through nodes that passes made without one."""
    found: set[Any] = set()
    for user in flow.users:
        if user.op in ("output", "copy_"):
            found.add("")
        elif user.op != "sym_size":
            found |= {user.origin} if user.origin else _consumers(user)
    return found
