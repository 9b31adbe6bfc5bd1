"""A comparison as a graph and node data, in the JSON formats that Model Explorer opens."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from typing import Any

from numgap.render.text import file_name, short_place
from numgap.results.comparison import Comparison, Site
from numgap.results.report.graph_summary import GraphSummary, SummaryNode

_PALE, _STRONG = {"bgColor": "#ffffff"}, {"bgColor": "#e8802a"}
# It takes only finite numbers, and an exact result must not stretch the scale.
_BEST_DB, _WORST_DB = 160.0, -40.0


def files(result: Comparison, outline: GraphSummary) -> dict[str, bytes]:
    sites: dict[str, list[Site]] = defaultdict(list)
    for site in result.sites:
        if site.name in outline.placements:
            sites[outline.placements[site.name].node].append(site)
    shares = {name: 100 * sum(site.share for site in own) for name, own in sites.items()}
    local = {name: min(_bounded(s.local.snr_db) for s in own) for name, own in sites.items()}
    total = {name: _bounded(own[-1].accumulated.snr_db) for name, own in sites.items()}
    graph = {
        "id": "graph",
        "nodes": [_node(node, sites.get(node.name, [])) for node in outline.nodes],
    }
    mark = " (simulated)" * result.simulated
    documents = {
        "graph.json": {"label": file_name(result.model), "graphs": [graph]},
        "share.json": _node_data(f"share, %{mark}", shares, _PALE, _STRONG),
        "local-snr.json": _snr_data(f"local SNR, dB{mark}", local),
        "accumulated-snr.json": _snr_data(f"accumulated SNR, dB{mark}", total),
    }
    return {name: json.dumps(each, allow_nan=False).encode() for name, each in documents.items()}


def _node(node: SummaryNode, sites: list[Site]) -> dict[str, Any]:
    facts = [("line", short_place(line)) for line in node.stack[:1]]
    facts += [(s.name, f"{s.local.snr_db:.1f} dB{', a fault' * s.fault}") for s in sites]
    return {
        "id": node.name,
        "label": node.op,
        "namespace": node.module.replace(".", "/"),
        "attrs": [{"key": key, "value": value} for key, value in facts],
        "incomingEdges": [
            {"sourceNodeId": name, "sourceNodeOutputId": "0", "targetNodeInputId": str(index)}
            for index, name in enumerate(node.inputs)
        ],
    }


def _node_data(
    name: str, values: dict[str, float], least: dict[str, str], most: dict[str, str]
) -> dict[str, Any]:
    results = {node: {"value": round(x, 1)} for node, x in values.items() if math.isfinite(x)}
    return {"name": name, "results": results, "gradient": [{"stop": 0} | least, {"stop": 1} | most]}


def _snr_data(name: str, values: dict[str, float]) -> dict[str, Any]:
    """Decibels do not add up, so their sums are hidden."""
    hidden = {"hideAggregatedStats": ["sum", "avg"], "hideInChildrenStatsTable": True}
    return _node_data(name, values, _STRONG, _PALE) | hidden


def _bounded(snr_db: float) -> float:
    return _WORST_DB if math.isnan(snr_db) else min(max(snr_db, _WORST_DB), _BEST_DB)
