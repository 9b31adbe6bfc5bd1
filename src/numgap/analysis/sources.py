"""Divides the graph into sources of error, each of which becomes a site."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from numgap.analysis.detect.checks import Check
from numgap.analysis.measurement import Measurement
from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.results.comparison import SiteKind

_KINDS: dict[Role, SiteKind] = {
    Role.INPUT: "input",
    Role.STATE_READ: "state",
    Role.STATE_WRITE: "state",
    Role.OUTPUT: "output",
}


@dataclass(eq=False)
class Source:
    name: str
    kind: SiteKind
    owner: Op
    """The operator whose module and line stand for it."""
    checks: list[Check] = field(default_factory=list)
    """The source owns the error at the end of each check's subgraph."""
    qdqs: list[Op] = field(default_factory=list)
    operand: str = "output"
    """Which of the owner's tensors is rounded."""

    @property
    def is_fault(self) -> bool:
        return any(check.faulty_calls for check in self.checks)


def find_sources(measurement: Measurement, checks: dict[str, Check]) -> list[Source]:
    """Returns the sources in execution order, with unique names."""
    graph = measurement.graph
    sources = qdq_sources(graph)
    by_qdq = {op.name: source for source in sources for op in source.qdqs}
    for name, check in checks.items():
        end, calls = check.subgraph.end, check.subgraph.calls
        is_plain = not calls and not check.faulty_calls
        if is_plain and end.role is Role.QDQ:
            by_qdq[name].checks.append(check)
        elif not (is_plain and end.role in (Role.INPUT, Role.OUTPUT) and check.excess == 0):
            sources.append(_kernel_source(check))
    ends = {s: s.qdqs[0] if s.qdqs else s.checks[0].subgraph.end for s in sources}
    sources.sort(key=lambda s: (graph.position[ends[s].name], bool(s.qdqs)))
    return _numbered(sources)


def qdq_sources(graph: ReferenceGraph) -> list[Source]:
    return _numbered([*_weight_sources(graph), *_activation_sources(graph)])


def _numbered(sources: list[Source]) -> list[Source]:
    taken: dict[str, int] = {}
    for source in sources:
        count = taken[source.name] = taken.get(source.name, 0) + 1
        source.name += f"#{count}" if count > 1 else ""
    return sources


def _kernel_source(check: Check) -> Source:
    end, calls = check.subgraph.end, check.subgraph.calls
    if end.role in (Role.STATE_READ, Role.STATE_WRITE) or not calls:
        return Source(end.name, _KINDS.get(end.role, "kernel"), end, [check])
    visible = [op for op in calls if not traits.is_bookkeeping(op)] or calls
    owner = ([op for op in calls if traits.computes(op)] or visible)[-1]
    return Source(owner.name if end.role is not Role.CALL else end.name, "kernel", owner, [check])


def _weight_sources(graph: ReferenceGraph) -> Iterator[Source]:
    for op in graph.ops.values():
        if op.is_weight_qdq:
            weight = graph.ops[op.inputs[0]]
            name = f"{weight.attribute or weight.name}:weight"
            yield Source(name, "weight", _first_consumer(graph, op), [], [op], "weight")


def _activation_sources(graph: ReferenceGraph) -> Iterator[Source]:
    """Q/DQ pairs on one tensor, or joined by operators, are one source if they share qparams."""
    groups: dict[Op, list[Op]] = {}
    mergers: dict[Op, Op] = {}
    for op in graph.with_role(Role.QDQ):
        if op.is_constant:
            continue
        assert op.qdq is not None
        group = groups[op] = [op]
        before, merger = _qdqs_before(graph, op)
        siblings = graph.users[op.inputs[0]]
        sharing = [
            other
            for other in (*before, *siblings)
            if other in groups and other.qdq and other.qdq.shares_range_with(op.qdq)
        ]
        if merger is not None and len({id(groups[o]) for o in sharing if o in before}) > 1:
            mergers[op] = merger
        for other in sharing:
            if groups[other] is not group:
                group += groups[other]
                groups |= dict.fromkeys(group, group)
    for group in {id(group): group for group in groups.values()}.values():
        group.sort(key=lambda op: graph.position[op.name])
        merging = [mergers[op] for op in group if op in mergers]
        owner = merging[0] if merging else _producer(graph, group[0])
        is_input = graph.position[owner.name] > graph.position[group[0].name] and not merging
        operand = "input" if is_input else "output"
        yield Source(f"{owner.name}:{operand}", "activation", owner, [], group, operand)


def _qdqs_before(graph: ReferenceGraph, rounding: Op) -> tuple[list[Op], Op | None]:
    """Returns the nearest Q/DQ pairs upstream, and the operator that joins several of them."""
    op = graph.ops[rounding.inputs[0]]
    while op.role is Role.CALL:
        sources = [graph.ops[name] for name in op.inputs]
        sources = [s for s in sources if not s.is_constant and not s.is_size]
        if len(sources) != 1:
            return [source for source in sources if source.role is Role.QDQ], op
        op = sources[0]
    return [op] if op.role is Role.QDQ else [], None


def _producer(graph: ReferenceGraph, rounding: Op) -> Op:
    op = rounding
    while op.inputs and (op.role is Role.QDQ or traits.only_rearranges(op)):
        op = graph.ops[op.inputs[0]]
    return op if op.role is Role.CALL else _first_consumer(graph, rounding)


def quantized_reader(graph: ReferenceGraph, source: Source) -> Op | None:
    """Returns the operator that an activation is quantized for, if its producer is in float."""
    if source.kind != "activation" or source.operand != "output":
        return None
    if any(graph.ops[name].role is Role.QDQ for name in source.owner.inputs):
        return None
    reader = _first_consumer(graph, source.qdqs[0])
    return reader if reader.role is Role.CALL else None


def _first_consumer(graph: ReferenceGraph, op: Op) -> Op:
    while not traits.computes(op):
        users = [user for user in graph.users[op.name] if not user.is_size]
        if not users or users[0].role not in (Role.CALL, Role.QDQ):
            break
        op = users[0]
    return op
