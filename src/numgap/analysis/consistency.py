"""Checks that recorded tensors can have come from a graph and its inputs.

A dump holds neither weights nor, as a rule, inputs. Other weights or inputs would look like wrong
kernels, so the analysis must not run on them.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch

from numgap.analysis.detect.checks import Check, check_all
from numgap.analysis.detect.tolerance import judge
from numgap.analysis.explain.faults import is_known_fault
from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import subgraph_ending_at
from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.ir.trace import Trace
from numgap.numerics.metrics import measure

# A delegate of unknown precision may lose more than we allow for, but not nearly everything.
_UNRELATED_DB = 10.0


@torch.no_grad()
def first_doubt(
    graph: ReferenceGraph, samples: Sequence[Sequence[Any]], trace: Trace, logged: Container[int]
) -> tuple[int, Op] | None:
    """Finds the first call in which a reader of an unlogged input or buffer looks wrong.

    `logged` are the positions of the inputs that the dump holds.
    """
    unknown = {op.name for op in graph.with_role(Role.INPUT) if op.value not in logged}
    unknown |= {op.name for op in graph.with_role(Role.STATE_READ)}
    if not unknown:
        return None
    measurement = Measurement(graph, samples, trace)
    observed = (name for name in graph.ops if name in measurement.observed)
    subgraphs = (subgraph_ending_at(graph, name, measurement.observed) for name in observed)
    doubts = []
    for subgraph in (subgraph for subgraph in subgraphs if not unknown.isdisjoint(subgraph.inputs)):
        check = Check(
            subgraph, [judge(measurement, subgraph, call) for call in range(len(samples))]
        )
        if check.faulty_calls and not is_known_fault(measurement, check):
            reader = next(filter(traits.computes, subgraph.ops), subgraph.end)
            doubts.append((check.faulty_calls[0], reader))
    return min(doubts, key=lambda doubt: doubt[0], default=None)


@torch.no_grad()
def wrong_with_weights(
    graph: ReferenceGraph, samples: Sequence[Sequence[Any]], trace: Trace
) -> tuple[int, int]:
    """How many of the sites that read weights are wrong without a known cause, out of how many."""
    measurement = Measurement(graph, samples, trace)
    wrong = total = 0
    for name, check in check_all(measurement).items():
        sources = (graph.ops[source] for source in check.subgraph.inputs)
        if not any(op.is_constant and _size(measurement, op) > 1 for op in sources):
            continue
        total += 1
        if check.faulty_calls and not is_known_fault(measurement, check):
            call, kernel = check.faulty_calls[0], measurement.kernel(name)
            pair = measurement.expected[call][name], measurement.actual[call][name]
            is_vague = kernel is not None and kernel.precision is not None
            wrong += not is_vague or measure([pair]).snr_db < _UNRELATED_DB
    return wrong, total


def _size(measurement: Measurement, op: Op) -> int:
    value = measurement.reference[0][op.name]
    return value.numel() if isinstance(value, torch.Tensor) else 0
