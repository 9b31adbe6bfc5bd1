"""Finds which layer or function of the model a node came from, at any stage."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.passes.utils.source_matcher_utils import SourcePartition

from numgap.errors import InputError
from numgap.frontend.export.inlined_graph import (
    OpenedGraph,
    is_delegate_call,
    lowered_module,
    programs_of,
)
from numgap.frontend.export.node_provenance import describe, op_name, recorded_stack
from numgap.results.source.inherited_places import is_quantizer_op
from numgap.results.source.provenance import Operator

SourceFn = tuple[str, Any]

_LAYERS = re.compile(r"torch\.(ao\.)?nn\.(?!modules\.(container|module)\.)")
# Non-strict export runs a branch through generated code, whose lines stay in the stack trace.
_HIGHER_ORDER_CALL = re.compile(r"(\w+) = torch\.ops\.higher_order\.(\w+)\(")
_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"} | {
    name: name for name in ("add", "sub", "mul", "div", "pow", "matmul", "and", "or", "xor")
}
# With their reflected and in-place forms.
_OPERATOR_NAMES = {f"{form}{a}": b for a, b in _OPERATORS.items() for form in ("", "r", "i")}


def provenance(node: Node, program: Any = None) -> Operator:
    """The node's operator, module path, function and source line.

    With `program`, a node inside a branch that has no place of its own gets that of the branch.
    """
    found = describe(_checked(node))
    for parent in reversed(_parents(node, program)):
        outer = describe(parent)
        found = replace(found, module=found.module or outer.module)
        found = replace(found, source=found.source or outer.source)
    return found


def source_fn_stack(node: Node, program: Any = None) -> list[SourceFn]:
    """Pairs of a call's name and its layer class, function or method name, outermost first.

    Where export recorded none, they are derived. Each `cond` or `map` around the node adds a pair:
    it is found in `program` if that is given, and otherwise in the node's stack trace.
    """
    parents = None if program is None else _parents(_checked(node), program)
    return _stack(_checked(node), parents)


def source_partitions(program: Any, sources: Iterable[Any]) -> dict[Any, list[SourcePartition]]:
    """For each module class, function or function name: the nodes of each of its calls.

    `program` may be at any stage. Delegates and branches are searched too.
    """
    is_single = isinstance(sources, str) or not isinstance(sources, Iterable)
    found: dict[Any, list[SourcePartition]] = {}
    wanted = [sources] if is_single else list(dict.fromkeys(sources))
    for method in programs_of(program).values():
        graph = OpenedGraph(getattr(method, "graph", method))
        inner = (lowered_module(call).original_module for call in graph.calls)
        weights = {node for own in (method, *inner) for node in _lifted_weights(own)}
        for source in wanted:
            calls: dict[object, list[Node]] = {}
            for node, nesting in graph.nodes.items():
                if (name := _call_name(node, source)) is not None:
                    calls.setdefault((nesting.parents, _body(node, nesting), name), []).append(node)
            if calls:
                found.setdefault(source, [])
                found[source] += [
                    _partition(graph, nodes, source, weights) for nodes in calls.values()
                ]
    return found


def _checked(node: Node) -> Node:
    if not isinstance(node, Node):
        raise InputError(f"The node is of type {type(node).__name__}. Give a torch.fx.Node.")
    return node


def _parents(node: Node, program: Any) -> tuple[Node, ...]:
    for method in programs_of(program).values() if program is not None else ():
        graph = getattr(method, "graph", method)
        if node.graph is graph:
            return ()
        for other, nesting in OpenedGraph(graph).nodes.items():
            if other.graph is node.graph:
                return nesting.parents
    if program is not None:
        raise InputError(f"The node {node.name} is not in that program. Give its own, or none.")
    return ()


def _body(node: Node, nesting: Any) -> object:
    """Two branches number their calls alike."""
    return (nesting.call or node).graph if nesting.parents else None


def _stack(node: Node, parents: tuple[Node, ...] | None) -> list[SourceFn]:
    if not node.op.startswith("call_"):
        return []
    own = [] if is_delegate_call(node) else recorded_stack(node)
    own = own or [_derived(node)]
    if len(own) > 1:
        return own
    if parents is not None:
        return [*((parent.name, parent.target) for parent in parents), *own]
    around = _HIGHER_ORDER_CALL.findall(node.meta.get("stack_trace") or "")
    entries = [(name, getattr(torch.ops.higher_order, op, op)) for name, op in around]
    # A higher-order operator is the last line of its own trace.
    is_own = isinstance(own[0][1], torch._ops.HigherOrderOperator)
    return [*(entries[:-1] if is_own else entries), *own]


def _derived(node: Node) -> SourceFn:
    if node.op == "call_module" and node.graph.owning_module is not None:
        return node.name, type(node.graph.owning_module.get_submodule(str(node.target)))
    if is_delegate_call(node) or is_quantizer_op(op_name(node)) or not node.meta.get("torch_fn"):
        return node.name, node.target
    name, called = node.meta["torch_fn"]
    modules = _modules(node)
    if modules and _LAYERS.match(_class_name(modules[-1][1])) and _is_called_by_layer(node):
        return name, _class(modules[-1][1])
    kind, _, function = called.partition(".")
    if kind in ("method_descriptor", "wrapper_descriptor"):
        return name, function
    homes = [torch, torch.nn.functional, torch.linalg, torch.fft, torch.special]
    homes = [torch.nn.functional, *homes] if kind == "function" else homes
    is_python = kind in ("function", "builtin_function_or_method")
    homes = homes if is_python else [torch.ops.higher_order]
    fallback = function if is_python else node.target
    return name, next((getattr(h, function) for h in homes if hasattr(h, function)), fallback)


def _is_called_by_layer(node: Node) -> bool:
    """A hook, or an activation given to a layer, runs the user's code inside torch's module."""
    frames = re.findall(r'File "(.*)", line', node.meta.get("stack_trace") or "")
    return not frames or "torch" in re.split(r"[/\\]", frames[-1])


def _modules(node: Node) -> list[tuple[str, Any]]:
    """The key of each module call around the node, with the module's class."""
    stack = node.meta.get("nn_module_stack") or {}
    return [(key, kind) for key, (_, kind) in stack.items()]


def _class_name(kind: Any) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"


def _class(kind: Any) -> Any:
    """Export stores a class by its name. One that is not imported stays a name."""
    parts = kind.split(".") if isinstance(kind, str) else []
    for split in range(len(parts) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(parts[:split]))
        for part in parts[split:]:
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type):
            return found
    return kind


def _call_name(node: Node, source: Any) -> str | None:
    """Returns a name for this call of `source`, or None if the node is in no such call."""
    if is_quantizer_op(op_name(node)):
        return node.name if _function_name(op_name(node)) == _function_name(source) else None
    if isinstance(source, type):
        for key, kind in _modules(node):
            found = _class(kind)
            is_subclass = isinstance(found, type) and issubclass(found, source)
            if is_subclass or _class_name(kind) == _class_name(source):
                return key
    name, function = _stack(node, ())[-1]
    if isinstance(source, type):
        function = _class(function)
        return name if isinstance(function, type) and issubclass(function, source) else None
    names = {_function_name(function)}
    if called := node.meta.get("torch_fn"):
        name = called[0]
        names.add(_function_name(called[1].partition(".")[2]))
    return name if _function_name(source) in names else None


def _function_name(function: Any) -> str:
    """The same for `torch.add`, `Tensor.add`, `operator.add`, `aten.add.Tensor` and "add"."""
    name = getattr(function, "__name__", str(function))
    name = re.sub(r"^(aten|quantized_decomposed|torchao)\.", "", name).partition(".")[0]
    name = name.strip("_").removeprefix("linalg_")
    return _OPERATOR_NAMES.get(name, name)


def _partition(
    graph: OpenedGraph, nodes: list[Node], source: Any, weights: set[Node]
) -> SourcePartition:
    members = set(nodes)
    read = dict.fromkeys(n for node in nodes for n in graph.inputs(node) if n not in members)
    needed = [n for n in read if op_name(n) != "alloc"]
    params = [node for node in needed if node.op == "get_attr" or node in weights]
    outputs = [node for node in nodes if not members.issuperset(graph.users(node))]
    return SourcePartition(nodes, source, [n for n in needed if n not in params], outputs, params)


def _lifted_weights(program: Any) -> list[Node]:
    """The placeholders of parameters, buffers and constants. A bare graph does not tell."""
    specs = getattr(getattr(program, "graph_signature", None), "input_specs", ())
    names = {spec.arg.name for spec in specs if spec.kind.name != "USER_INPUT"}
    return (
        [n for n in program.graph.find_nodes(op="placeholder") if n.name in names] if names else []
    )
