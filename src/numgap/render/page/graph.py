"""A run's operators, with where they run and how long they take, as the page reads them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from numgap.render.page.lines import Lines
from numgap.render.page.numbers import short
from numgap.results.delegation import Delegation, DelegationNode, methods_of
from numgap.results.profile import MethodProfile
from numgap.results.report.contents import ReportRun
from numgap.results.report.graph_summary import SummaryNode


def graph_data(run: ReportRun, lines: Lines) -> dict[str, Any]:
    outline, delegation = run.comparison and run.comparison._outline, run.delegation
    parts: dict[str | None, list[DelegationNode]] = defaultdict(list)
    nodes: list[SummaryNode] = []
    if outline:
        nodes = outline.nodes
        lowered = delegation.nodes if delegation else []
        for origin, part in zip(outline.lowered_origins, lowered, strict=False):
            parts[origin].append(part)
    elif delegation:
        for node, part in _lowered_nodes(delegation):
            nodes.append(node)
            parts[node.origin].append(part)
    numbers = {node.name: number for number, node in enumerate(nodes)}
    method = main_method(run)
    times = _event_times(method, nodes) if method else {}
    entries = [
        {
            "name": node.name,
            "op": node.op,
            "module": node.module,
            "inputs": [numbers[name] for name in node.inputs if name in numbers],
            "stack": [lines[line] for line in node.stack],
        }
        # Functionalization can make several operators of one origin, whose time counts once.
        | _placed(parts.get(node.origin, []), is_timed=node.origin == node.name)
        | ({"time": short(times[node.name])} if node.name in times else {})
        for node in nodes
    ]
    return {
        "nodes": entries,
        "partitions": list(_partitions(delegation)) if delegation else [],
        "moduleTimes": [[module, short(time)] for module, time in _module_times(run).items()],
        "timeUnit": run.profile.unit if run.profile else "ms",
    }


def main_method(run: ReportRun) -> MethodProfile | None:
    return max(run.profile.methods, key=lambda m: m.runs, default=None) if run.profile else None


def _lowered_nodes(delegation: Delegation) -> Iterator[tuple[SummaryNode, DelegationNode]]:
    has_several = len(methods_of(delegation.nodes, delegation.partitions)) > 1
    for part in delegation.nodes:
        prefix = f"{part.method}." * has_several
        inputs = [prefix + name for name in part.inputs]
        name, module = prefix + part.name, (prefix + part.module).removesuffix(".")
        yield SummaryNode(name, part.op, module, inputs, part.lines[:1], name), part


def _placed(parts: list[DelegationNode], *, is_timed: bool) -> dict[str, Any]:
    """`parts` are what one operator was lowered to."""
    if not parts or any(part.delegated is None for part in parts):
        return {}
    left = [part for part in parts if not part.delegated]
    partitions = {part.partition for part in parts}
    entry: dict[str, Any] = {"leftOut": len(left) / len(parts)}
    if not left and len(partitions) == 1 and None not in partitions:
        entry["partition"] = partitions.pop()
    if reasons := dict.fromkeys(part.reason for part in left if part.reason):
        entry["reason"] = " ".join(reasons)
    if is_timed and (times := [part.time_ms for part in left if part.time_ms is not None]):
        entry["time"] = short(sum(times))
    return entry


def _partitions(delegation: Delegation) -> Iterator[str]:
    for number, partition in enumerate(delegation.partitions):
        time = "" if partition.time_ms is None else f", {partition.time_ms:.3g} ms"
        yield f"{partition.backend.removesuffix('Backend')} partition {number}{time}"


def _event_times(method: MethodProfile, nodes: list[SummaryNode]) -> dict[str, float]:
    """Returns the times of those operators that are alone at their module and line."""
    places = Counter((node.module, *node.stack[:1]) for node in nodes)
    alone = {key: n.name for n in nodes if places[key := (n.module, *n.stack[:1])] == 1}
    events = (e for e in method.events if e.kind in ("operator", "inner") and not e.estimated)
    found = ((alone.get((e.module or "", *e.lines)), e.time.p50) for e in events if e.lines)
    return _added((name, time) for name, time in found if name)


def _module_times(run: ReportRun) -> dict[str, float]:
    """Returns each module's own time, without that of the modules in it."""
    if method := main_method(run):
        rows = (row for row in method.by_module if not row.name.startswith("("))
        return {row.name: row.time.p50 for row in rows}
    if run.delegation is None:
        return {}
    timed = _lowered_nodes(run.delegation)
    return _added((node.module, part.time_ms) for node, part in timed if part.time_ms is not None)


def _added(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for name, time in pairs:
        sums[name] += time
    return sums
