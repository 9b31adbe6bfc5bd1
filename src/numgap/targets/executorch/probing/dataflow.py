"""Opens an emitted graph's delegates, and matches its nodes to operators and to instructions."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from executorch.exir.tensor import scalar_type_enum
from torch.export import ExportedProgram
from torch.fx import Node

from numgap.formats.executorch.pte_method import DELEGATE, PteInstruction, PteMethod
from numgap.frontend.export.inlined_graph import delegate_border, is_delegate_call, lowered_module
from numgap.frontend.export.node_provenance import op_name
from numgap.frontend.export.origins import origin_of
from numgap.ir import traits
from numgap.ir.graph import ReferenceGraph
from numgap.ir.trace import Kernel
from numgap.matching.by_origin import name_nodes
from numgap.matching.result import chain_label
from numgap.op_traits import BOOKKEEPING, REARRANGING, base_name

_MOVES = REARRANGING | BOOKKEEPING | {"select"}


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
        return base_name(self.op) in _MOVES or "quantize_" in self.op


def short_name(node: Node) -> str:
    """Return `relu` for `aten.relu.default`."""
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
        flows = {flow.node: flow for flow in self.flows}
        for node, name in name_nodes(
            flows,
            graph,
            origins=lambda node: flows[node].origin,
            users=lambda node: (user.node for user in flows[node].users),
            ends=("output", "aten.copy_"),
        ).items():
            flows[node].name = self._with_folded_norm(graph, name)

    def _with_folded_norm(self, graph: ReferenceGraph, name: str) -> str:
        """A pass may fold a batch norm into its layer, whose node then holds the norm's result."""
        users = graph.users[name]
        is_norm = list(map(traits.short_name, users)) == ["batch_norm"]
        return users[0].name if is_norm and users[0].name not in self.by_origin else name

    def quantizes_beyond(self, graph: ReferenceGraph) -> bool:
        """Tell whether the lowering has added Q/DQ pairs to a float model."""
        is_float = not any(op.qdq or "quantize" in op.operator.op for op in graph.ops.values())
        return is_float and any("quantize_" in flow.op for flow in self.flows)

    def kernel_of(self, flow: Flow, last: Kernel) -> Kernel:
        """Return the last kernel, renamed if the operator was decomposed into several."""
        steps = [step for step in self.by_origin[flow.origin] if not step.only_moves]
        if last.opaque or last.fused or len(steps) <= (0 if flow.only_moves else 1):
            return last
        is_portable = not all(step.call for step in steps)
        runtime, label = "ExecuTorch" if is_portable else "XNNPACK", [step.op for step in steps]
        return replace(last, name=f"{runtime} {chain_label(label)}", is_portable=is_portable)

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


def producer_of(getitem: Node) -> Node:
    """An operator that returns a list fills an allocation, and its results are read from that."""
    source: Any = getitem.args[0]
    if short_name(source) != "alloc":
        return source
    return next((user for user in source.users if user.target is not operator.getitem), source)


def instruction_of(node: Node, method: PteMethod) -> PteInstruction | None:
    """After emission a debug handle is an instruction's number, or is left from before."""
    number: Any = node.meta.get("debug_handle")
    if node.op != "call_function" or number not in range(len(method.instructions)):
        return None
    item, name = method.instructions[number], short_name(node)
    is_own = item.kind == DELEGATE if is_delegate_call(node) else item.name.endswith(f"::{name}")
    return item if is_own and name != "copy_" else None


def planned_value(node: Node, method: PteMethod) -> int | None:
    """Find a value with the node's place in memory, type and layout."""
    spec = node.meta["spec"]
    if spec.mem_id is None or not spec.is_static_shape_tensor:
        return None
    layout = scalar_type_enum(spec.dtype), tuple(spec.shape), tuple(spec.dim_order)
    return method.planned.get(((spec.mem_id, spec.mem_offset), *layout))


def buffer_values(emitted: ExportedProgram, method: PteMethod) -> dict[str, int | None]:
    """Map each buffer's path to the value that holds it."""
    buffers = emitted.graph_signature.inputs_to_buffers
    nodes = (node for node in emitted.graph.find_nodes(op="placeholder") if node.name in buffers)
    return {buffers[node.name]: planned_value(node, method) for node in nodes}
