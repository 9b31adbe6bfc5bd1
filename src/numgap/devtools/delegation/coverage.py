"""Counts a lowered program's nodes, and ranks the lines that keep some out of its delegates."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from numgap.results.delegation import (
    FORMAT,
    Delegation,
    DelegationNode,
    LeftOutLine,
    Lowered,
    OperatorCount,
    Reason,
)
from numgap.results.source.provenance import SourceLine

RankBy = Literal["time", "splits"]
_Name = tuple[str, str]
"""A method and one of its nodes."""


def report(lowered: Lowered, model: str, target: str | None, rank: RankBy) -> Delegation:
    nodes, partitions = lowered.nodes, lowered.partitions
    left = [node for node in nodes if node.delegated is False]
    delegated = sum(node.delegated is True for node in nodes)
    _describe_partitions(lowered)
    is_known = delegated + len(left) == len(nodes) and all(p.is_open for p in partitions)
    left_out_ms, inside_ms = _time(left), _sum(p.time_ms for p in partitions)
    is_timed = left_out_ms is not None or inside_ms is not None
    return Delegation(
        format=FORMAT,
        model=model,
        target=target,
        coverage=(delegated / len(nodes) if nodes else 1.0) if is_known else None,
        delegated=delegated,
        left_out=len(left),
        time_ms=_sum([left_out_ms, inside_ms]),
        left_out_ms=(left_out_ms or 0.0) if is_timed else None,
        lines=_lines(lowered, left, rank),
        operators=_operators(nodes),
        partitions=partitions,
        nodes=nodes,
        notes=lowered.notes,
    )


def _describe_partitions(lowered: Lowered) -> None:
    members: dict[int | None, list[DelegationNode]] = defaultdict(list)
    for node in lowered.nodes:
        members[node.partition].append(node)
    names = {(node.method, node.name) for node in lowered.nodes}
    for number, partition in enumerate(lowered.partitions):
        own = {node.name for node in members[number]}
        read = (name for node in members[number] for name in node.inputs if name not in own)
        outer = (name for name in read if (partition.method, name) in names)
        partition.nodes = len(own)
        partition.inputs = partition.inputs or list(dict.fromkeys(outer))


def _operators(nodes: list[DelegationNode]) -> list[OperatorCount]:
    groups: dict[str, list[DelegationNode]] = defaultdict(list)
    for node in nodes:
        groups[node.op].append(node)
    counts = []
    for op, group in groups.items():
        left = [node for node in group if node.delegated is False]
        counts.append(
            OperatorCount(op, sum(n.delegated is True for n in group), len(left), _time(left))
        )
    return sorted(counts, key=lambda count: (-count.left_out, -count.delegated, count.op))


def _lines(lowered: Lowered, left: list[DelegationNode], rank: RankBy) -> list[LeftOutLine]:
    between = _between(lowered)
    groups: dict[SourceLine | str, list[DelegationNode]] = defaultdict(list)
    for node in left:
        groups[node.lines[0] if node.lines else node.op].append(node)
    lines = []
    for source, group in groups.items():
        reasons = Counter((node.op, node.reason or "") for node in group)
        lines.append(
            LeftOutLine(
                source=source if isinstance(source, SourceLine) else None,
                modules=list(dict.fromkeys(node.module for node in group)),
                nodes=len(group),
                time_ms=_time(group),
                splits=len({between[key] for n in group if (key := (n.method, n.name)) in between}),
                reasons=[Reason(*reason, count) for reason, count in reasons.most_common()],
            )
        )
    if rank == "splits":
        return sorted(lines, key=lambda line: (-line.splits, -(line.time_ms or 0), -line.nodes))
    return sorted(lines, key=lambda line: (-(line.time_ms or 0), -line.splits, -line.nodes))


def _between(lowered: Lowered) -> dict[_Name, int]:
    """Map each node between two partitions to the first partition that it feeds."""
    inside = {(n.method, n.name) for n in lowered.nodes if n.delegated}
    inside |= {(p.method, f"partition {i}") for i, p in enumerate(lowered.partitions)}
    left = [node for node in lowered.nodes if node.delegated is False]
    fed: set[_Name] = set()
    for node in left:
        sources = ((node.method, name) for name in node.inputs)
        if any(source in inside or source in fed for source in sources):
            fed.add((node.method, node.name))
    feeds: dict[_Name, int] = {}
    for number, partition in enumerate(lowered.partitions):
        for name in partition.inputs:
            feeds.setdefault((partition.method, name), number)
    for node in reversed(left):
        if (first := feeds.get((node.method, node.name))) is not None:
            for source in ((node.method, name) for name in node.inputs):
                feeds[source] = min(feeds.get(source, first), first)
    return {name: feeds[name] for name in fed if name in feeds}


def _time(nodes: Iterable[DelegationNode]) -> float | None:
    return _sum(node.time_ms for node in nodes)


def _sum(times: Iterable[float | None]) -> float | None:
    known = [time for time in times if time is not None]
    return sum(known) if known else None
