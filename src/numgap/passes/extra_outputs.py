"""Gives an exported program further outputs, where they break as few fusions as can be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.utils import _pytree as pytree

from numgap.frontend.export.exporter import copy_program
from numgap.frontend.export.inplace_ops import writes
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.matching.by_origin import name_nodes


def exposable(exported: ExportedProgram, graph: ReferenceGraph) -> list[str]:
    """Returns the reference operators whose result is worth an output, in execution order."""
    nodes = _nodes_by_name(exported, graph)
    return [
        name
        for name, op in graph.ops.items()
        if name in nodes and not op.is_constant and _is_cut(graph, op)
        if not (nodes[name].meta["val"].is_complex() or _is_view(nodes[name]))
    ]


def with_outputs(
    exported: ExportedProgram, graph: ReferenceGraph, names: Sequence[str]
) -> ExportedProgram:
    """Returns a copy whose flattened outputs are followed by these operators' results."""
    probed = copy_program(exported)
    nodes, output = _nodes_by_name(probed, graph), probed.graph.output_node()
    has_writes = any(map(writes, probed.graph.nodes))
    added = []
    for name in names:
        if graph.ops[name].role is Role.QDQ:
            # A back end may not keep the integers, and may want a dequantize node for each reader.
            with probed.graph.inserting_after(nodes[name]):
                added.append(probed.graph.node_copy(nodes[name]))
        else:
            added.append(_copied(nodes[name]) if has_writes else nodes[name])
    output.args = ((*output.args[0], *added),)
    specs = probed.graph_signature.output_specs
    specs += [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in added]
    count = sum(spec.kind is OutputKind.USER_OUTPUT for spec in specs)
    signature = probed.module_call_graph[0].signature
    assert signature is not None
    signature.out_spec = pytree.tree_structure((0,) * count)
    probed.graph_module.recompile()
    return probed


def _nodes_by_name(exported: ExportedProgram, graph: ReferenceGraph) -> dict[str, Node]:
    """Returns each operator's node. That of a Q/DQ pair is the dequantize node."""
    return {name: node for node, name in name_nodes(exported.graph.nodes, graph).items()}


def _is_cut(graph: ReferenceGraph, op: Op) -> bool:
    """Returns whether an output may go here. All between static Q/DQ pairs is one kernel."""

    def is_static(other: Op) -> bool:
        return bool(other.qdq and not other.qdq.is_dynamic and not other.is_constant)

    users = graph.users[op.name]
    if op.role is Role.QDQ:
        return is_static(op)
    neighbours = [*users, *(graph.ops[name] for name in op.inputs)]
    is_returned = any(user.role is Role.OUTPUT for user in users)
    return op.role is Role.CALL and not is_returned and not any(map(is_static, neighbours))


def _is_view(node: Node) -> bool:
    returned = _schema(node).returns if _schema(node) else []
    is_alias = any(result.alias_info and not result.alias_info.is_write for result in returned)
    source = node.all_input_nodes[0].meta.get("val") if node.all_input_nodes else None
    return is_alias and getattr(source, "dtype", None) == node.meta["val"].dtype


def _copied(node: Node) -> Node:
    """Returns a clone of the node's value, taken before anything writes to it."""
    with node.graph.inserting_after(node):
        clone = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    clone.meta = {key: value for key, value in node.meta.items() if key != "from_node"}
    return clone


def _schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)
