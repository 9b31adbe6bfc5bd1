"""Names the tensors of a transformed graph as the reference graph does."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeVar

import torch
from torch.fx import Graph, Node

from numgap.frontend.export.origins import origin_of, result_index
from numgap.ir.graph import OriginResult, ReferenceGraph

T = TypeVar("T")


def name_nodes(transformed: Graph, graph: ReferenceGraph) -> dict[Node, str]:
    """In execution order: the nodes whose result a reference operator has too, with its name."""
    leaving: dict[str, list[tuple[Node, frozenset[str]]]] = defaultdict(list)
    for node in sorted(transformed.nodes, key=result_index):
        origin = origin_of(node)
        readers = frozenset(_readers(node) - {origin})
        if origin and readers and isinstance(node.meta.get("val"), torch.Tensor):
            leaving[origin].append((node, readers))
    names = {
        node: name
        for origin, found in leaving.items()
        for node, name in pair_results(found, graph.results.get(origin, []))
    }
    return {node: names[node] for node in transformed.nodes if node in names}


def pair_results(
    found: list[tuple[T, frozenset[str]]], wanted: list[OriginResult]
) -> list[tuple[T, str]]:
    """Tell an origin's several results apart by who reads them, or else by their order."""
    if len(wanted) == 1:
        return [(found[-1][0], wanted[0].name)]
    if len(wanted) != len(found):
        return []
    by_readers = sorted(found, key=lambda item: sorted(item[1]))
    results = sorted(wanted, key=lambda result: sorted(result.consumers))
    if [readers for _, readers in by_readers] == [result.consumers for result in results]:
        found, wanted = by_readers, results
    return [(item, result.name) for (item, _), result in zip(found, wanted, strict=True)]


def _readers(node: Node) -> set[str]:
    """The origins that read a node, looking through nodes that passes made without one."""
    found: set[str] = set()
    for user in node.users:
        if user.op == "output":
            found.add("")
        elif "sym_size" not in str(user.target):
            found |= {origin} if (origin := origin_of(user)) else _readers(user)
    return found
