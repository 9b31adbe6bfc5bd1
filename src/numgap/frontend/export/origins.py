"""Marks nodes, so that whatever they are later decomposed into can be traced back to them.

A mark is a root of torch's `from_node` chain, which functionalization, ExecuTorch's passes and
its partitioners all carry along.
"""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.traceback import NodeSource

from numgap.frontend.export.node_provenance import describe
from numgap.results.source.provenance import Operator

_PREFIX = "numgap:"


def mark_origins(module: GraphModule, prefix: str = "") -> dict[str, Operator]:
    """Make each node its own origin, and say where each came from in the user's model."""
    operators = {}
    for path, submodule in module.named_modules():
        if not isinstance(submodule, GraphModule):
            continue
        for node in submodule.graph.nodes:
            name = prefix + (f"{path}.{node.name}" if path else node.name)
            node.meta.pop("from_node", None)
            source = NodeSource(node)
            assert source.node_info is not None
            source.node_info.name = _PREFIX + name
            node.meta["from_node"] = [source]
            operators[name] = describe(node)
    return operators


def origin_of(node: Node) -> str | None:
    if node.op != "call_function":
        return None
    # Passes make these anew and give them no history, or their neighbour's.
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        return origin_of(node.args[0])
    pending = list(reversed(node.meta.get("from_node") or ()))
    while pending:
        source = pending.pop()
        if source.name.startswith(_PREFIX):
            return source.name.removeprefix(_PREFIX)
        pending.extend(reversed(source.from_node))
    return None


def result_index(node: Node) -> Any:
    """Returns a key that sorts an origin's results alike before and after lowering."""
    return node.args[1] if node.target is operator.getitem else -1
