"""Keeps a build's nodes with the build.

A cached build outlives edits that only move lines, so each node is stored with its origin, and
gets its module and line from the model as it is now.
"""

from __future__ import annotations

import operator
from pathlib import Path

from torch.export import ExportedProgram
from torch.fx import GraphModule

from numgap.frontend.export.inlined_graph import OpenedGraph
from numgap.frontend.export.node_provenance import describe
from numgap.frontend.export.origins import origin_of
from numgap.results.delegation import Lowered
from numgap.targets.plan_file import load_plan, store_plan


def store_nodes(folder: Path, emitted: ExportedProgram, was_partitioned: bool) -> None:
    from numgap.targets.executorch.delegation.graph_nodes import list_nodes
    from numgap.targets.executorch.delegation.partition_watch import noted_refusal
    from numgap.targets.executorch.delegation.refusals import NO_PARTITIONER, Why

    added = Why("runtime", "A pass added it after partitioning.")
    unseen = added if was_partitioned else NO_PARTITIONER
    lowered = Lowered()
    listed = list_nodes(lowered, "forward", emitted, noted_refusal, unseen)
    lowered.origins = list(map(origin_of, listed))
    store_plan(folder, lowered)


def load_nodes(folder: Path, module: GraphModule) -> Lowered:
    lowered = load_plan(folder, Lowered)
    written = (n for n in OpenedGraph(module.graph).nodes if n.target is not operator.getitem)
    places = {origin: describe(node) for node in written if (origin := origin_of(node))}
    for node, origin in zip(lowered.nodes, lowered.origins, strict=True):
        if origin in places:
            place = places[origin]
            node.module, node.lines = place.module, [place.source] if place.source else []
    return lowered
