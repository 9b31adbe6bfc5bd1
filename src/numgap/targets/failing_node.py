"""Finds the operator of the user's model that another library's error is about."""

from __future__ import annotations

import re
import traceback

from torch.fx import Graph, Node

from numgap.frontend.export.node_provenance import describe, op_name
from numgap.results.source.provenance import Operator


def causes(error: BaseException) -> list[BaseException]:
    """Return the error, and then each that led to it."""
    return [error, *(causes(error.__cause__) if error.__cause__ else ())]


def node_at_work(error: BaseException, package: str | tuple[str, ...]) -> Node | None:
    """Errors print a node without its source, but the package's frames still hold it."""
    found = None
    for cause in causes(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if frame.f_globals.get("__name__", "").startswith(package):
                held = (frame.f_locals.get(name) for name in ("node", "n"))
                found = next((node for node in held if isinstance(node, Node)), found)
    return found


def failing_operator(error: BaseException, graph: Graph) -> Operator | None:
    """Return the operator that the error names, or else the one that was being worked on."""
    text = " ".join(map(str, causes(error)))
    named = {f"{space}.{name}" for space, name in re.findall(r"(?=\b(\w+)(?:::|\.)(\w+))", text)}
    at_work = node_at_work(error, ("executorch", "torch.fx", "torch._export", "coremltools"))
    graphs = [at_work.graph, graph] if at_work else [graph]
    nodes = [node for own in graphs for node in own.nodes if op_name(node) in named]
    if at_work is not None and (at_work in nodes or not nodes):
        nodes.insert(0, at_work)
    operators = (describe(node) for node in nodes if node.op == "call_function")
    return next((operator for operator in operators if operator.source), None)
