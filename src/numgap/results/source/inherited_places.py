"""Gives nodes that the user did not write the module and line of a neighbour that they did."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from numgap.results.delegation import DelegationNode
from numgap.results.source.provenance import Operator

AnyNode = TypeVar("AnyNode", bound=Hashable)


def is_quantizer_op(op: str) -> bool:
    name = op.rpartition(".")[2]
    return name.startswith(("quantize_", "dequantize_", "choose_qparams"))


def earlier_ops(op: str, targets: Iterable[str]) -> list[str]:
    """Returns the operators among the `targets` of a node's ancestors. Q/DQ nodes have none."""
    found = (re.search(r"\baten\.\w+", target) for target in targets)
    ops = dict.fromkeys(match[0] for match in found if match)
    return [] if is_quantizer_op(op) else [other for other in ops if other != op]


def borrow_places(
    operators: Mapping[AnyNode, Operator], inputs: Callable[[AnyNode], Iterable[AnyNode]]
) -> dict[AnyNode, Operator]:
    """Returns the operators, which are in execution order, each with a module and a line.

    A Q/DQ pair belongs to the operator whose result it rounds, and otherwise to one that reads it.
    """
    placed = dict(operators)
    lost = {n for n, o in operators.items() if o.source is None or is_quantizer_op(o.op)}

    def lend(lender: AnyNode, node: AnyNode) -> None:
        source = placed[lender]
        placed[node] = replace(placed[node], module=source.module, source=source.source)
        lost.remove(node)

    for node in operators:
        if node in lost:
            lender = next((n for n in inputs(node) if n in placed and n not in lost), None)
            if lender is not None:
                lend(lender, node)
    for lender in reversed(list(operators)):
        for node in () if lender in lost else [n for n in inputs(lender) if n in lost]:
            if node in lost:
                lend(lender, node)
    return placed


def place_nodes(nodes: list[DelegationNode]) -> None:
    """Gives each node a module and a line.

    One inside a branch gets the branch's, if it has none.
    """
    named = {(node.method, node.name): node for node in nodes}
    operators = {}
    for key, node in named.items():
        if outer := named.get((node.method, node.inside or "")):
            node.module, node.lines = node.module or outer.module, node.lines or outer.lines
        operators[key] = Operator(node.name, node.op, node.module, "", next(iter(node.lines), None))
    placed = borrow_places(operators, lambda key: [(key[0], name) for name in named[key].inputs])
    for key, operator in placed.items():
        named[key].module = operator.module
        named[key].lines = [operator.source] if operator.source else []
