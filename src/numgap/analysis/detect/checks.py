"""Judges every observed tensor, after discarding those that were misread."""

from __future__ import annotations

from dataclasses import dataclass, replace

from numgap.analysis.detect.control_flow import first_turn
from numgap.analysis.detect.dropped_pairs import find_dropped_pairs
from numgap.analysis.detect.hidden_formats import find_hidden_formats
from numgap.analysis.detect.tolerance import Judgement, judge
from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import Subgraph, next_observed, subgraph_ending_at
from numgap.ir.graph import Role
from numgap.numerics.float_formats import LOW_PRECISION

SUSPECT = 0.5
"""A right second implementation stays below this part of the bar for a fault."""
_LONGEST_MISREAD_RUN = 6


@dataclass(frozen=True)
class Check:
    subgraph: Subgraph
    judgements: list[Judgement]
    """One for each call."""

    @property
    def excess(self) -> float:
        return max(judgement.excess for judgement in self.judgements)

    @property
    def faulty_calls(self) -> list[int]:
        return [call for call, judgement in enumerate(self.judgements) if judgement.is_fault]

    def excused(self) -> Check:
        return Check(self.subgraph, [replace(each, is_excused=True) for each in self.judgements])


def check_all(measurement: Measurement) -> dict[str, Check]:
    """A check for each observed operator, in execution order."""
    graph = measurement.graph
    find_dropped_pairs(measurement)
    while True:
        checks = {
            name: check_of(measurement, subgraph_ending_at(graph, name, measurement.observed))
            for name in graph.ops
            if name in measurement.observed
        }
        if measurement.trace.counterparts:
            # A site that rounds inside is no sign that its tensor was misread.
            checks = _excused(measurement, checks)
        wrong = [(c.subgraph, c.faulty_calls[0]) for c in checks.values() if c.faulty_calls]
        if find_hidden_formats(measurement, wrong):
            continue
        misread: set[str] = set()
        faulty = [subgraph.end.name for subgraph, _ in wrong]
        for name, check in checks.items():
            # Inputs, outputs and buffers are found by their position, which leaves no doubt.
            is_inner = check.subgraph.end.role in (Role.CALL, Role.QDQ)
            if check.faulty_calls and is_inner and name not in misread:
                misread |= _misread_run(measurement, checks, name, faulty[-1])
        if not misread:
            return _excused(measurement, checks)
        measurement.discard(
            sorted(misread, key=graph.position.__getitem__),
            "differs from the reference, but the operators that read it are right",
        )


def check_of(measurement: Measurement, subgraph: Subgraph) -> Check:
    return Check(
        subgraph, [judge(measurement, subgraph, call) for call in range(len(measurement.samples))]
    )


def _excused(measurement: Measurement, checks: dict[str, Check]) -> dict[str, Check]:
    position, turn = measurement.graph.position, first_turn(measurement)
    for name, check in checks.items():
        kernel = measurement.kernel(name)
        is_after_turn = turn and position[name] > position[turn.name]
        if (kernel and kernel.is_trusted) or is_after_turn or _is_borrowed(measurement, check):
            checks[name] = check.excused()
    return checks


def _is_borrowed(measurement: Measurement, check: Check) -> bool:
    """A gradient that the float run made outside PyTorch lacks a narrow run's earlier errors."""
    inputs = map(measurement.graph.ops.__getitem__, check.subgraph.inputs)
    return any(
        op.is_backward and op.role is not Role.CALL and not op.is_drawn for op in inputs
    ) and (measurement.format_of(check.subgraph.ops) in LOW_PRECISION)


def _misread_run(
    measurement: Measurement, checks: dict[str, Check], first: str, last_fault: str
) -> set[str]:
    """Returns the tensors from `first` on that the target cannot have used as they were read.

    A real fault is passed on: what follows is right only given the wrong tensor. If what follows is
    as right without it, the tensor was matched to the wrong operator or layout, or is harmless.
    """
    graph, observed = measurement.graph, measurement.observed
    run = {first}
    # Matching by value has looked further ahead already.
    longest = 2 if measurement.trace.counterparts else _LONGEST_MISREAD_RUN
    for _ in range(longest if first != last_fault else 1):
        readers = next_observed(graph, run, observed)
        without = {
            name: check_of(measurement, subgraph_ending_at(graph, name, observed, without=run))
            for name in readers
        }
        # A longer subgraph has more noise, in which a port's real mistake could pass.
        bar = SUSPECT if measurement.trace.counterparts else 1
        wrong = {name for name, check in without.items() if check.excess > bar}
        if not wrong:
            cancels = any(checks[name].faulty_calls for name in (readers | run) - {first})
            explains = any(without[name].excess > 2 * checks[name].excess for name in readers)
            return run if cancels or (len(run) == 1 and readers and not explains) else set()
        if any(graph.ops[name].role in (Role.OUTPUT, Role.STATE_WRITE) for name in wrong):
            break
        run |= wrong
    return set()
