"""Converts a partition's Edge graph to a record's plain nodes, so that one matcher serves both."""

from __future__ import annotations

import operator
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from numgap.formats.executorch.etrecord_graph import RecordNode, Value, ValueKind
from numgap.frontend.export.node_provenance import op_name


def plain_nodes(program: ExportedProgram) -> tuple[list[RecordNode], dict[Node, Value]]:
    """Return the nodes in order, and the value that each of the graph's nodes stands for."""
    signature = program.graph_signature
    changed = set(signature.buffers_to_mutate.values())
    nodes: dict[Node, RecordNode] = {}
    values: dict[Node, Value] = {}
    for node in program.graph.nodes:
        example = node.meta.get("val")
        if node.op == "placeholder":
            kind: ValueKind = "input" if node.name in signature.user_inputs else "constant"
            kind = "state" if signature.inputs_to_buffers.get(node.name) in changed else kind
            values[node] = _value(node.name, kind, example)
        elif node.op == "output":
            for result in filter(values.__contains__, node.all_input_nodes):
                values[result].is_output = True
        elif node.target is operator.getitem and node.args[0] in nodes:
            source, number = cast("tuple[Node, int]", node.args)
            if number < len(nodes[source].outputs):
                values[node] = nodes[source].outputs[number]
        elif node.op == "call_function":
            inputs = [values[source] for source in node.all_input_nodes if source in values]
            handle = node.meta.get("debug_handle")
            own = RecordNode(node.name, op_name(node), True, [], handle, None, {}, inputs, None, 0)
            own.returns_list = isinstance(example, list | tuple)
            for item in example if isinstance(example, list | tuple) else [example]:
                own.outputs.append(_value(node.name, "result", item, own))
            for value in inputs:
                value.users.append(own)
            nodes[node] = own
            values |= {} if own.returns_list else {node: own.outputs[0]}
    return list(nodes.values()), values


def _value(name: str, kind: ValueKind, example: Any, producer: RecordNode | None = None) -> Value:
    if not isinstance(example, torch.Tensor):
        return Value(name, kind, producer=producer)
    shape = tuple(size if isinstance(size, int) else None for size in example.shape)
    return Value(name, kind, str(example.dtype).removeprefix("torch."), shape, producer)
