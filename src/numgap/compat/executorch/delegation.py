"""The stock views of a delegated graph. `numgap.delegation` tells more."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numgap.compat.executorch.data_frames import data_frame
from numgap.errors import InputError

_COLUMNS = ("op_type", "occurrences_in_delegated_graphs", "occurrences_in_non_delegated_graphs")


@dataclass
class DelegationBreakdown:
    op_type: str = ""
    delegated: int = 0
    non_delegated: int = 0


@dataclass
class DelegationInfo:
    num_delegated_subgraphs: int
    num_delegated_nodes: int
    num_non_delegated_nodes: int
    delegation_by_operator: dict[str, DelegationBreakdown]

    def get_summary(self) -> str:
        return (
            f"Total delegated subgraphs: {self.num_delegated_subgraphs}\n"
            f"Number of delegated nodes: {self.num_delegated_nodes}\n"
            f"Number of non-delegated nodes: {self.num_non_delegated_nodes}\n"
        )

    def get_operator_delegation_dataframe(self) -> Any:
        return data_frame(self._rows())

    def _rows(self) -> list[dict[str, Any]]:
        counts = self.delegation_by_operator.values()
        rows = sorted((count.op_type, count.delegated, count.non_delegated) for count in counts)
        rows.append(("Total", self.num_delegated_nodes, self.num_non_delegated_nodes))
        return [dict(zip(_COLUMNS, row, strict=True)) for row in rows]


def get_delegation_info(graph_module: Any) -> DelegationInfo:
    from numgap.frontend.export.inlined_graph import OpenedGraph

    graph = OpenedGraph(_graph_of(graph_module))
    placed = {node: nesting.call is not None for node, nesting in graph.nodes.items()}
    placed |= {user: False for call in graph.calls for user in call.users if user.op != "output"}
    counts: dict[str, DelegationBreakdown] = {}
    for node, is_delegated in placed.items():
        kind = re.sub(r"_\d+$", "", node.name)
        count = counts.setdefault(kind, DelegationBreakdown(kind))
        count.delegated += is_delegated
        count.non_delegated += not is_delegated
    delegated = sum(placed.values())
    return DelegationInfo(len(graph.calls), delegated, len(placed) - delegated, counts)


def print_delegation_info(graph_module: Any) -> None:
    import sys

    from numgap.render.text import print_rows

    info = get_delegation_info(graph_module)
    print(info.get_summary())
    print_rows(info._rows(), sys.stdout)


def format_delegated_graph(graph_module: Any) -> str:
    return "".join(f"{line}\n" for line in ("graph():", *_lines(_graph_of(graph_module), 1)))


def print_delegated_graph(graph_module: Any) -> None:
    print(format_delegated_graph(graph_module))


def _graph_of(program: Any) -> Any:
    from numgap.frontend.export.inlined_graph import programs_of

    programs = programs_of(program)
    if len(programs) > 1:
        raise InputError(
            "The program has several methods. Give exported_program(name).graph_module."
        )
    [only] = programs.values()
    return getattr(only, "graph", only)


def _lines(graph: Any, depth: int) -> Iterator[str]:
    from numgap.frontend.export.inlined_graph import OpenedGraph

    indent = "  " * depth
    for node in graph.nodes:
        yield f"{indent}{node.format_node()}"
        held: Any = (
            getattr(graph.owning_module, node.target, None) if node.op == "get_attr" else None
        )
        if hasattr(held, "backend_id"):
            yield f"{indent}  backend_id: {held.backend_id}"
            yield f"{indent}  lowered graph():"
            yield from _lines(held.original_module.graph, depth + 2)
        elif hasattr(held, "graph") and OpenedGraph(held.graph).calls:
            yield f"{indent}  branch graph():"
            yield from _lines(held.graph, depth + 2)
