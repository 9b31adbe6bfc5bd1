"""Reads a node's module, function and source line from what export recorded."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from numgap.results.source.inherited_places import earlier_ops
from numgap.results.source.provenance import Operator, module_path
from numgap.results.source.stack_frames import users_lines


def describe(node: Node) -> Operator:
    module = module_path(node.meta.get("nn_module_stack") or {})
    lines = users_lines(node.meta.get("stack_trace"))
    source = lines[0] if lines else None
    return Operator(node.name, op_name(node), module, _function(node), source, lines[1:])


def op_name(node: Node) -> str:
    """`aten.linear` for `aten.linear.default`, in any dialect."""
    if node.op != "call_function":
        return node.op
    if schema := getattr(node.target, "_schema", None):
        return schema.name.replace("::", ".")
    return getattr(node.target, "__name__", str(node.target))


def lowered_from(node: Node) -> list[str]:
    targets, pending = [], list(node.meta.get("from_node") or ())
    while pending:
        source = pending.pop()
        targets.append(str(source.target))
        pending += source.from_node
    return earlier_ops(op_name(node), targets)


def recorded_stack(node: Node) -> list[tuple[str, Any]]:
    """What strict export left. Older releases kept one pair, under `source_fn`."""
    older = [node.meta["source_fn"]] if node.meta.get("source_fn") else []
    return list(node.meta.get("source_fn_stack") or older)


def _function(node: Node) -> str:
    if stack := recorded_stack(node):
        function = stack[-1][1]
        return getattr(function, "__name__", str(function)).rpartition(".")[2]
    if recorded := node.meta.get("torch_fn"):
        return recorded[1].rpartition(".")[2]
    return op_name(node).rpartition(".")[2]
