"""The model as a list of steps, with its in-place operators as it wrote them.

A reference graph is pure, and a fault of state or aliasing does not survive that.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from numgap.frontend.export.graph_builder import attribute
from numgap.frontend.export.node_provenance import describe
from numgap.ir.functional_ops import OnCopies, Zeroed, read_view, write_view
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role
from numgap.passes.program import Program
from numgap.results.source.provenance import Operator

aten = torch.ops.aten
OpKind = Literal["input", "parameter", "buffer", "state"]


def rebind(state: Tensor, value: Tensor) -> Tensor:
    """Stands for `self.state = value`."""
    return value


@dataclass(frozen=True, eq=False)
class ListedOp:
    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    operator: Operator

    @functools.cached_property
    def inputs(self) -> list[str]:
        found: list[Any] = []
        map_aggregate((self.args, dict(self.kwargs)), found.append)
        return list(dict.fromkeys(item.name for item in found if isinstance(item, Ref)))

    @property
    def schema(self) -> Any:
        return (
            None if isinstance(self.function, OnCopies) else getattr(self.function, "_schema", None)
        )

    @property
    def label(self) -> str:
        return self.schema.name.replace("::", ".") if self.schema else self.operator.op

    @property
    def is_item(self) -> bool:
        return self.function is operator.getitem

    @property
    def writes(self) -> bool:
        return self.function is rebind or bool(self.schema and self.schema.is_mutable)

    @property
    def aliases(self) -> bool:
        """Whether its result may share memory with its first input."""
        returns = self.schema.returns if self.schema else ()
        shares = self.is_item or self.writes or any(result.alias_info for result in returns)
        return shares and bool(self.inputs)

    def named(self) -> dict[str, Any]:
        names = [parameter.name for parameter in self.schema.arguments] if self.schema else []
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)

    def mapped(self, replace: Callable[[str], Any]) -> ListedOp:
        """Returns a copy with `replace(name)` for each reference."""
        args, kwargs = map_aggregate(
            (self.args, dict(self.kwargs)), lambda a: replace(a.name) if isinstance(a, Ref) else a
        )
        return ListedOp(self.name, self.function, args, kwargs, self.operator)

    def apply(self, values: Mapping[str, Any]) -> Any:
        given = self.mapped(values.__getitem__)
        return self.function(*given.args, **given.kwargs)


@dataclass(frozen=True)
class Leaf:
    kind: OpKind
    value: Any
    """A tensor, or an input's position."""
    attribute: str = ""


@dataclass
class OpListing:
    leaves: dict[str, Leaf] = field(default_factory=dict)
    steps: dict[str, ListedOp] = field(default_factory=dict)
    dynamic_dims: dict[str, list[int]] = field(default_factory=dict)
    symbolic: set[str] = field(default_factory=set)
    """The numbers that export left open."""

    def root(self, name: str) -> str:
        """Returns the tensor whose memory `name` may share."""
        while name in self.steps and self.steps[name].aliases:
            name = self.steps[name].inputs[0]
        return name

    def is_data(self, number: str) -> bool:
        """Returns whether a number is an input, or comes from a tensor's values and not from sizes
        alone.
        """
        if (step := self.steps.get(number)) is None:
            return True
        if step.schema:
            return not step.label.startswith("aten.sym_")
        return any(map(self.is_data, step.inputs))


def list_program(program: Program, taken: Mapping[str, bool]) -> OpListing:
    """Lists the program's operators.

    Each `cond` in `taken` gives way to that branch, whose steps are named `cond.step`.
    """
    listing = OpListing()
    state = {op.attribute for op in program.graph.with_role(Role.STATE_WRITE)}
    _list_nodes(listing, program.module, "", None, state, taken)
    return listing


def _list_nodes(
    listing: OpListing,
    module: GraphModule,
    prefix: str,
    operands: Iterator[Any] | None,
    state: Container[str],
    taken: Mapping[str, bool],
) -> Any:
    held: dict[str, Ref] = {}
    refs: dict[Node, Any] = {}
    for node in module.graph.nodes:
        name = prefix + node.name
        refs[node] = Ref(name)
        args, kwargs = map_arg((node.args, dict(node.kwargs)), refs.__getitem__)
        if node.op == "output":
            return args[0]
        if node.op == "placeholder" and operands is not None:
            refs[node] = next(operands)
        elif name in taken:
            branch = attribute(module, node.args[1 if taken[name] else 2].target)
            refs[node] = _list_nodes(listing, branch, f"{name}.", iter(args[3]), (), taken)
        elif node.target is operator.getitem and not isinstance(args[0], Ref):
            refs[node] = args[0][args[1]]
        elif node.op == "placeholder":
            position = sum(leaf.kind == "input" for leaf in listing.leaves.values())
            listing.leaves[name] = Leaf("input", position)
        elif node.op == "get_attr":
            refs[node] = held.setdefault(node.target, Ref(name))
            value = attribute(module, node.target)
            kind: OpKind = "parameter" if isinstance(value, torch.nn.Parameter) else "buffer"
            kind = "state" if node.target in state else kind
            listing.leaves[refs[node].name] = Leaf(kind, value, node.target)
        elif node.op == "call_function" and not _only_asserts(node.target):
            listing.steps[name] = ListedOp(name, node.target, args, kwargs, describe(node))
        fake = node.meta.get("val")
        if isinstance(fake, Tensor):
            listing.dynamic_dims[name] = [d for d, n in enumerate(fake.shape) if _is_open(n)]
        elif _is_open(fake):
            listing.symbolic.add(name)
    return None


def list_eager_graph(graph: ReferenceGraph, model: torch.nn.Module) -> OpListing:
    listing, parameters = OpListing(), dict(model.named_parameters())
    names = {name: name for name in graph.ops}
    for name, op in graph.ops.items():
        step = ListedOp(name, op.function, op.args, op.kwargs, op.operator)
        step = step.mapped(lambda source: Ref(names[source]))
        if op.role is Role.INPUT:
            listing.leaves[name] = Leaf("input", op.value)
        elif op.role in (Role.CONSTANT, Role.STATE_READ):
            kind: OpKind = "parameter" if op.attribute in parameters else "buffer"
            kind = "state" if op.role is Role.STATE_READ else kind
            listing.leaves[name] = Leaf(kind, op.value, op.attribute)
        elif op.function is write_view:
            # The in-place operator before it has done this write.
            names[name] = step.args[0].name
        elif op.function is read_view:
            base, _, part = step.args
            args = (base, list(part.size), list(part.stride), part.offset)
            listing.steps[name] = ListedOp(name, aten.as_strided.default, args, {}, op.operator)
        elif op.role is Role.CALL:
            listing.steps[name] = ListedOp(
                name, _as_written(op), step.args, step.kwargs, op.operator
            )
        elif op.role is Role.STATE_WRITE:
            read = next((n for n, x in listing.leaves.items() if x.attribute == op.attribute), None)
            if read and listing.root(step.inputs[0]) != read:
                listing.steps[name] = ListedOp(
                    name, rebind, (Ref(read), *step.args), {}, op.operator
                )
    return listing


def _as_written(op: Op) -> Any:
    function = op.function
    if isinstance(function, OnCopies) and function.returns_copies:
        return function
    if isinstance(function, OnCopies | Zeroed):
        return function.function
    if op.operator.op == "aten.view" and function is aten.reshape.default:
        return aten.view.default
    return aten.copy.default if op.operator.op == "aten.copy" else function


def _only_asserts(function: Any) -> bool:
    schema = getattr(function, "_schema", None)
    return schema is not None and not schema.returns and not schema.is_mutable


def _is_open(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number
