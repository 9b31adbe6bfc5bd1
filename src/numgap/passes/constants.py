"""Reads and replaces the constants of a graph, without writing to the model's own tensors."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from numgap.frontend.export.graph_builder import attribute
from numgap.frontend.export.inplace_ops import writes
from numgap.ir.store import keep


def constant_of(module: GraphModule, operand: Any) -> Tensor | None:
    """Returns the operand's value, if it is a weight or a buffer that no operator writes to."""
    if not isinstance(operand, Node) or operand.op != "get_attr":
        return None
    if any(writes(user) and user.args[0] is operand for user in operand.users):
        return None
    value = attribute(module, str(operand.target))
    return value.detach() if isinstance(value, Tensor) else None


def add_constant(module: GraphModule, reader: Node, path: str, value: Tensor) -> Node:
    """Returns a new node before `reader`. Its path is `path`, with a number if that is taken."""
    parent, _, stem = path.rpartition(".")
    owner = module.get_submodule(parent)
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
    name = next(name for name in names if not hasattr(owner, name))
    owner.register_parameter(name, torch.nn.Parameter(keep(value.contiguous()), False))
    with module.graph.inserting_before(reader):
        node = module.graph.get_attr(f"{parent}.{name}".lstrip("."))
    node.meta["val"] = value.to("meta")
    return node


def set_operand(module: GraphModule, reader: Node, position: int, value: Tensor) -> str:
    """Gives one reader another constant, and returns its path. A tied weight is untied."""
    old = reader.args[position] if position < len(reader.args) else None
    path = str(old.target) if isinstance(old, Node) else f"_{reader.name}_{position}"
    twins = [node for node in module.graph.find_nodes(op="get_attr") if node.target == path]
    if isinstance(old, Node) and sum(len(twin.users) for twin in twins) == 1:
        parent, _, name = path.rpartition(".")
        fresh = keep(value.contiguous())
        is_weight = isinstance(attribute(module, path), torch.nn.Parameter)
        kept = torch.nn.Parameter(fresh, False) if is_weight else fresh
        setattr(module.get_submodule(parent), name, kept)
        return path
    new = add_constant(module, reader, path, value)
    reader.args = (*reader.args[:position], new, *reader.args[position + 1 :])
    return str(new.target)
