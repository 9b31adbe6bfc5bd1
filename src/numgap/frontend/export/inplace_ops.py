"""Recognises graphs whose in-place operators, such as `relu_`, only save memory.

Those need no functionalization, which takes as long as the export.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

import torch
from torch.fx import Graph, Node

from numgap.ir.functional_ops import written_by


def writes(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def writes_are_local(graph: Graph) -> bool:
    """Whether each write is to a whole inner tensor with no view and no later reader."""
    sharing: dict[int, list[Node]] = defaultdict(list)
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            sharing[value.untyped_storage()._cdata].append(node)
        elif writes(node):
            return False
    return all(
        nodes[0].op == "call_function"
        and not writes(nodes[0])
        and all(
            _overwrites(node, old) and max(map(position.__getitem__, old.users)) == position[node]
            for old, node in itertools.pairwise(nodes)
        )
        for nodes in sharing.values()
        if any(map(writes, nodes))
    )


def _overwrites(node: Node, old: Node) -> bool:
    if not writes(node) or node.target is torch.ops.aten.copy_.default:
        return False
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda n: n.meta.get("val"))
    is_single = len(written_by(node.target, args, dict(kwargs))) == 1
    return is_single and node.args[:1] == (old,)
