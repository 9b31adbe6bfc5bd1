"""Opens the sub-graphs that export makes of `torch.no_grad()` and of autocast switched off.

Lowering opens them too, but gives every operator inside the wrapper's history and no source line.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from numgap.frontend.export.node_provenance import op_name


def inline_wrappers(module: GraphModule) -> bool:
    """Returns whether there were any."""
    found = False
    while wrapper := next(filter(_changes_no_result, module.graph.nodes), None):
        inline_call(module, wrapper)
        found = True
    if found:
        module.recompile()
    return found


def is_wrapper(node: Node) -> bool:
    return op_name(node) in ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def _changes_no_result(node: Node) -> bool:
    return is_wrapper(node) and not (op_name(node) == "wrap_with_autocast" and node.args[2])


def inline_call(module: GraphModule, wrapper: Node) -> None:
    """The first node among the arguments names the body, and the rest are its inputs."""
    graph = module.graph
    start = next(i for i, argument in enumerate(wrapper.args) if isinstance(argument, Node))
    body, *operands = wrapper.args[start:]
    assert isinstance(body, Node)
    inner: Any = module.get_submodule(str(body.target)).graph
    copies: dict[Node, Any] = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(wrapper):
        for node in inner.nodes:
            if node.op == "get_attr":
                copies[node] = graph.get_attr(f"{body.target}.{node.target}")
            elif node.op == "call_function":
                copies[node] = graph.node_copy(node, copies.__getitem__)
    results = map_arg(inner.output_node().args[0], copies.__getitem__)
    if isinstance(results, Node):
        wrapper.replace_all_uses_with(results)
    for getitem in list(wrapper.users):
        getitem.replace_all_uses_with(results[getitem.args[1]])
        graph.erase_node(getitem)
    graph.erase_node(wrapper)
    if not body.users:
        graph.erase_node(body)
