"""Lists the nodes of a lowered program that is in memory."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from numgap.frontend.export.inlined_graph import OpenedGraph, lowered_module
from numgap.frontend.export.node_provenance import describe, lowered_from, op_name
from numgap.results.delegation import DelegationNode, Lowered, Partition, Refusal, is_bookkeeping
from numgap.targets.executorch.delegation.refusals import WRITE_BACK, Why
from numgap.targets.executorch.probing.dataflow import producer_of


def list_nodes(
    lowered: Lowered,
    method: str,
    program: Any,
    why_not: Callable[[Node], Why | None],
    otherwise: tuple[Refusal, str],
) -> dict[Node, DelegationNode]:
    """Adds the method's nodes and partitions to `lowered`."""
    graph = OpenedGraph(getattr(program, "graph", program))
    numbers = {call: len(lowered.partitions) + index for index, call in enumerate(graph.calls)}
    lowered.partitions += [
        Partition(lowered_module(call).backend_id, method) for call in graph.calls
    ]
    listed: dict[Node, DelegationNode] = {}
    taken: set[str] = set()

    def sources(node: Node) -> list[str]:
        if node in listed:
            return [listed[node].name]
        if node.target is operator.getitem and (producer := producer_of(node)) in listed:
            return [listed[producer].name]
        return [node.name] if node.op == "placeholder" else []

    for node, nesting in graph.nodes.items():
        op = "aten.view_copy" if op_name(node) == "view" else op_name(node)
        values = pytree.tree_leaves(node.meta.get("val"))
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        # Passes do not give every node that they add a value.
        is_size = not tensors and any(value is not None for value in values)
        is_python = getattr(node.target, "__module__", "") in ("_operator", "math", "builtins")
        if is_bookkeeping(op, returns_tensor=not (is_size or is_python)):
            continue
        # A delegate's nodes are named without regard to those outside it.
        name = f"{node.name}#{len(listed)}" if node.name in taken else node.name
        taken.add(name)
        place = describe(node)
        item = DelegationNode(
            name=name,
            op=op,
            delegated=nesting.call is not None,
            inputs=list(dict.fromkeys(n for given in graph.inputs(node) for n in sources(given))),
            result=", ".join(
                f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors
            ),
            method=method,
            module=place.module,
            lowered_from=[other for other in lowered_from(node) if other != op],
            lines=[place.source] if place.source else [],
            partition=numbers.get(nesting.call) if nesting.call else None,
            inside=listed[nesting.parents[-1]].name if nesting.parents else None,
        )
        if nesting.call is None and not nesting.parents and _is_emitted_kernel(node):
            item.instruction = node.meta.get("debug_handle")
        if nesting.call is None:
            item.cause, item.reason = (
                WRITE_BACK if op == "aten.copy_" else why_not(node) or otherwise
            )
        listed[node] = item
    lowered.nodes += listed.values()
    return listed


def _is_emitted_kernel(node: Node) -> bool:
    """Emitting replaces the debug handle of an out variant by its instruction's number."""
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
    return "spec" in node.meta and any(argument.is_out for argument in arguments)
