"""Finds and evaluates the subgraphs between observed tensors."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from numgap.analysis.measurement import Measurement
from numgap.ir.graph import Compute, Op, ReferenceGraph, Role, Values, evaluate_ops
from numgap.ir.raw_trace import Counterpart

_LEAVES = (Role.INPUT, Role.CONSTANT, Role.STATE_READ)


@dataclass(frozen=True)
class Subgraph:
    ops: tuple[Op, ...]
    """The operators in execution order. Only the last is observed."""
    inputs: tuple[str, ...]

    @property
    def end(self) -> Op:
        return self.ops[-1]

    @property
    def calls(self) -> list[Op]:
        return [op for op in self.ops if op.role is Role.CALL]


def subgraph_ending_at(
    graph: ReferenceGraph, name: str, observed: Container[str], without: Container[str] = ()
) -> Subgraph:
    members, pending = {name}, [graph.ops[name]]
    inputs: dict[str, None] = {}
    while pending:
        op = pending.pop()
        for source in () if op.is_size else map(graph.ops.__getitem__, op.inputs):
            is_observed = source.name in observed and source.name not in without
            if is_observed or source.role in _LEAVES or source.is_weight_qdq:
                inputs[source.name] = None
            elif source.name not in members:
                members.add(source.name)
                pending.append(source)
    ordered = sorted(members, key=graph.position.__getitem__)
    return Subgraph(tuple(graph.ops[member] for member in ordered), tuple(inputs))


def next_observed(graph: ReferenceGraph, names: set[str], observed: set[str]) -> set[str]:
    """The observed operators that read `names`, directly or through unobserved ones."""
    visited, pending = set(names), list(names)
    while pending:
        for user in graph.users[pending.pop()]:
            if user.name not in visited and not user.is_size:
                visited.add(user.name)
                pending += [] if user.name in observed else [user.name]
    return (visited - names) & observed


def counterpart_of(measurement: Measurement, subgraph: Subgraph) -> Counterpart | None:
    """Where a second implementation computes the subgraph, with any matches that were given up."""
    known = measurement.trace.counterparts
    if subgraph.end.name not in known:
        return None
    earlier = (known[op.name] for op in subgraph.ops[:-1] if op.name in known and not op.qdq)
    steps = [step for part in (*earlier, known[subgraph.end.name]) for step in part.steps]
    return Counterpart(tuple(dict.fromkeys(steps)))


def evaluate(
    measurement: Measurement,
    subgraph: Subgraph,
    call: int,
    step: Compute | None = None,
    inputs: Values | None = None,
) -> Values:
    """Runs the subgraph on the target's inputs. A Q/DQ pair at its end is not applied."""
    actual = measurement.actual[call]
    values = {name: actual[name] for name in subgraph.inputs} | (inputs or {})

    def compute(op: Op, values: Values) -> Any:
        if op.role in _LEAVES:
            return measurement.expected[call][op.name]
        if op.is_size:
            return actual[op.name]
        if op.qdq is not None and op is subgraph.end:
            return op.apply(values)
        result = plain_step(measurement, op, values) if step is None else step(op, values)
        return actual[op.name] if measurement.has_other_size(call, op, result) else result

    return evaluate_ops(subgraph.ops, values, compute, measurement.graph.ops)


def plain_step(measurement: Measurement, op: Op, values: Values) -> Any:
    result = op.apply(values)
    return result if op.qdq is None else measurement.round(op, result)
