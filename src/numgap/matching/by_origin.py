"""Matches a transformed graph's nodes to the reference graph by the origins that they carry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable

import torch
from torch.fx import Node

from numgap.frontend.export.node_provenance import op_name
from numgap.frontend.export.origins import origin_of, result_index
from numgap.ir.graph import OriginResult, ReferenceGraph

_Leaving = list[tuple[Node, frozenset[str]]]
"""The nodes whose results leave an origin, each with the origins that read it."""


def name_nodes(
    nodes: Iterable[Node],
    graph: ReferenceGraph,
    origins: Callable[[Node], str | None] = origin_of,
    users: Callable[[Node], Iterable[Node]] = lambda node: node.users,
    ends: Container[str] = ("output",),
) -> dict[Node, str]:
    """Name, in order, each node whose result a reference operator has too.

    Several nodes may get one name, as a Q/DQ pair's do, so a target picks among them for its
    `Matching`. `ends` are the operators that count as the graph's output.
    """

    def readers(node: Node) -> set[str]:
        found: set[str] = set()
        for user in users(node):
            if op_name(user) in ends:
                found.add("")
            elif not op_name(user).endswith("sym_size"):
                # Passes make some nodes without an origin, and those are looked through.
                found |= {origin} if (origin := origins(user)) else readers(user)
        return found

    nodes = list(nodes)
    leaving: dict[str, _Leaving] = defaultdict(list)
    for node in sorted(filter(_is_tensor, nodes), key=result_index):
        if (origin := origins(node)) and (others := readers(node) - {origin}):
            leaving[origin].append((node, frozenset(others)))
    names = {
        node: name
        for origin, found in leaving.items()
        for node, name in _pair_results(found, graph.results.get(origin, []))
    }
    return {node: names[node] for node in nodes if node in names}


def _pair_results(found: _Leaving, wanted: list[OriginResult]) -> list[tuple[Node, str]]:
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


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) or hasattr(node.meta.get("spec"), "dtype")
