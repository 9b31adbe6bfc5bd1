"""Builds the reference graph from an unlifted `GraphModule`."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from numgap.errors import InputError, summarize
from numgap.frontend.export.exporter import unlift
from numgap.frontend.export.grad_mode_blocks import is_wrapper
from numgap.frontend.export.inplace_ops import writes, writes_are_local
from numgap.frontend.export.node_provenance import describe, op_name
from numgap.frontend.export.origins import origin_of, result_index
from numgap.frontend.export.recipe_marks import address_of
from numgap.ir.functional_ops import OnCopies
from numgap.ir.graph import Op, OriginResult, Ref, ReferenceGraph, Role, as_output
from numgap.ir.qdq import qdq_at
from numgap.results.source.provenance import Operator

aten = torch.ops.aten


def _choose(predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _copy(destination: torch.Tensor, source: torch.Tensor, *_: Any) -> torch.Tensor:
    return source.to(destination.dtype).expand(destination.shape).clone()


# A target's tensors come back with strides of their own, which `view` may refuse. Eager `cond`
# compiles its branches on each call, and `copy` has no derivative.
STAND_INS: dict[Any, Callable[..., Any]] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
    aten.copy.default: _copy,
    torch.ops.higher_order.cond: _choose,
}


def build_graph(
    module: GraphModule,
    operators: Mapping[str, Operator],
    export_again: Callable[[GraphModule], ExportedProgram],
) -> ReferenceGraph:
    """`operators` is what `mark_origins` returned for the module."""
    writers = _writers(module)
    if any(map(is_wrapper, module.graph.nodes)) or not writes_are_local(module.graph):
        exported = export_again(module)
        try:
            module = unlift(exported.run_decompositions({}))
        except Exception as error:
            raise InputError(
                f"torch cannot express the model's in-place updates: {summarize(error)}\n"
                "Keep each tensor that forward() changes in a buffer, with register_buffer."
            ) from error
    return _GraphBuilder(module, operators, writers).graph()


def attribute(module: torch.nn.Module, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module)


def _operator_of(node: Node, operators: Mapping[str, Operator]) -> Operator:
    return operators.get(origin_of(node) or "") or describe(node)


def _writers(module: GraphModule) -> dict[str, Node]:
    """The last operator that changes each buffer or input. Functionalization forgets it."""
    writers = {}
    for node in filter(writes, module.graph.nodes):
        written = node
        while written.op == "call_function" and written.all_input_nodes:
            schema = getattr(written.target, "_schema", None)
            if schema is not None and not any(result.alias_info for result in schema.returns):
                break
            written = written.all_input_nodes[0]
        if written.op == "get_attr":
            writers[str(written.target)] = node
        elif written.op == "placeholder":
            writers[input_slot(module.graph.find_nodes(op="placeholder").index(written))] = node
    return writers


def input_slot(position: int) -> str:
    """Returns the name that stands for a buffer's path where the model writes to an input."""
    return f"input {position}"


class _GraphBuilder:
    def __init__(
        self, module: GraphModule, operators: Mapping[str, Operator], writers: dict[str, Node]
    ) -> None:
        self.module = module
        self.operators = operators
        self.writers = writers
        self.ops: dict[str, Op] = {}
        self.names: dict[Node, str] = {}
        self._written_inputs: dict[int, str] = {}
        self._taken = {node.name for node in module.graph.nodes}
        self.state = {
            node.args[0].target
            for node in module.graph.nodes
            if node.target is aten.copy_.default and node.args[0].op == "get_attr"
        }

    def graph(self) -> ReferenceGraph:
        for node in self.module.graph.nodes:
            if node not in self.names:
                self.names[node] = node.name
                self._add_node(node)
        self.ops = live_ops(self.ops)
        graph = ReferenceGraph(list(self.ops.values()), self._results())
        place_passive_ops(graph)
        returned = {name for op in graph.with_role(Role.OUTPUT) for name in op.inputs}
        graph.input_writers = {
            position: _operator_of(self.writers[input_slot(position)], self.operators)
            for position, name in self._written_inputs.items()
            if name not in returned and input_slot(position) in self.writers
        }
        return graph

    def _add_node(self, node: Node) -> None:
        if node.op == "placeholder":
            position = sum(op.role is Role.INPUT for op in self.ops.values())
            self._add(node.name, Role.INPUT, node, value=position)
        elif node.op == "get_attr":
            value = self._fetch(node)
            if node.target in self.state:
                role, value = Role.STATE_READ, value.clone()
            else:
                role = Role.CONSTANT
            self._add(node.name, role, node, value=value, attribute=node.target)
        elif node.op == "output":
            for index, result in enumerate(node.args[0]):  # type: ignore[arg-type]
                self._add(f"output[{index}]", Role.OUTPUT, node, (result,), function=as_output)
        elif node.target is aten.copy_.default:
            # Functionalization leaves these last: one for each changed buffer or input.
            destination: Any = node.args[0]
            if destination.op == "get_attr":
                name, path = f"{destination.name}[write]", destination.target
                op = self._add(name, Role.STATE_WRITE, node, node.args[1:2], attribute=path)
                if writer := self.writers.get(path):
                    described = _operator_of(writer, self.operators)
                    op.operator = dataclasses.replace(described, name=name)
                    op.address = address_of(writer)
            elif destination.op == "placeholder":
                self._written_inputs[self.ops[destination.name].value] = self.names[node.args[1]]  # type: ignore[index]
            self.names[node] = self.names[node.args[1]]  # type: ignore[index]
        elif rounding := qdq_at(node, self._fetch):
            self._add(node.name, Role.QDQ, node, node.args[:1], qdq=rounding)
            self.names |= dict.fromkeys(node.users, node.name)
        elif writes(node):
            function: Any = OnCopies(node.target, returns_copies=False)
            self.names[node] = name = self._out_of_place_name(node)
            op = self._add(name, Role.CALL, node, node.args, node.kwargs, function=function)
            op.operator = dataclasses.replace(op.operator, op=op.operator.op.removesuffix("_"))
        elif node.op == "call_function":
            function = STAND_INS.get(node.target, node.target)
            self._add(node.name, Role.CALL, node, node.args, node.kwargs, function=function)

    def _add(
        self, name: str, role: Role, node: Node, args: Any = (), kwargs: Any = None, **rest: Any
    ) -> Op:
        inputs: dict[str, None] = {}

        def refer(argument: Node) -> Any:
            inputs[self.names[argument]] = None
            return Ref(self.names[argument])

        args, kwargs = map_arg((args, dict(kwargs or {})), refer)
        source = _operator_of(node, self.operators)
        label = op_name(node) if role is Role.CALL else role.name.lower()
        described = dataclasses.replace(source, name=name, op=label)
        op = Op(name, role, described, args=args, kwargs=kwargs, inputs=tuple(inputs), **rest)
        op.is_constant = role in (Role.CONSTANT, Role.CALL, Role.QDQ) and all(
            self.ops[name].is_constant for name in inputs
        )
        op.address = address_of(node) if role is Role.CALL else None
        self.ops[name] = op
        return op

    def _out_of_place_name(self, node: Node) -> str:
        """`relu_1` for `relu__1`, as functionalization would have it, if that name is free."""
        name = re.sub(r"_(_\d+)?$", r"\1", node.name)
        return node.name if name in self._taken or name in self.ops else name

    def _fetch(self, node: Node) -> Any:
        value = attribute(self.module, str(node.target))
        return value.detach() if isinstance(value, torch.Tensor) else value

    def _results(self) -> dict[str, list[OriginResult]]:
        def is_live(node: Node) -> bool:
            is_end = node.op == "output" or node.target is aten.copy_.default
            return is_end or self.names[node] in self.ops

        results: dict[str, list[OriginResult]] = {}
        for node in sorted(self.module.graph.nodes, key=result_index):
            origin, op = origin_of(node), self.ops.get(self.names[node])
            if origin is None or op is None or node.target is aten.copy_.default:
                continue
            consumers = {origin_of(user) or "" for user in node.users if is_live(user)} - {origin}
            is_tensor = op.role is Role.QDQ or isinstance(node.meta.get("val"), torch.Tensor)
            if consumers and is_tensor:
                results.setdefault(origin, []).append(OriginResult(op.name, frozenset(consumers)))
        return results


def live_ops(ops: Mapping[str, Op], *, with_python_reads: bool = False) -> dict[str, Op]:
    live = set()
    for op in reversed(list(ops.values())):
        is_end = op.role in (Role.INPUT, Role.OUTPUT, Role.STATE_WRITE)
        if op.name in live or is_end or (with_python_reads and op.reaches_python):
            live |= {op.name, *op.inputs}
    return {name: op for name, op in ops.items() if name in live}


def place_passive_ops(graph: ReferenceGraph) -> None:
    """Give operators that the user did not write the place of a neighbour that they did."""

    def producer(op: Op) -> Op | None:
        while op.role in (Role.QDQ, Role.OUTPUT) and op.inputs:
            op = graph.ops[op.inputs[0]]
        return op if op.role is Role.CALL and not op.is_constant else None

    def consumer(op: Op) -> Op | None:
        for user in graph.users[op.name]:
            if user.role is Role.QDQ:
                return consumer(user)
            if user.role is not Role.OUTPUT and not user.is_size:
                return user
        return None

    for op in graph.ops.values():
        if op.role not in (Role.CALL, Role.STATE_WRITE) and (
            placed := producer(op) or consumer(op)
        ):
            op.operator = dataclasses.replace(placed.operator, name=op.name, op=op.operator.op)
