"""Recognises the Q/DQ pairs of the quantized model that the built program does not apply."""

from __future__ import annotations

import functools
from collections.abc import Set
from typing import Any

from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import Subgraph, evaluate, plain_step, subgraph_ending_at
from numgap.ir.graph import Op, Values
from numgap.numerics.metrics import difference, energy

_LEFT_OVER = 0.25
"""Leaving out a dropped pair leaves at most this part of the squared error."""


def find_dropped_pairs(measurement: Measurement) -> None:
    """Takes such pairs out of the measurement.

    Else each would be a site, whose error the next kernel seems to undo with one of its own.
    """
    graph, observed = measurement.graph, measurement.observed
    dropping = {name for name, kernel in measurement.trace.kernels.items() if kernel.drops_pairs}
    dropped, applied = set[Op](), set[Op]()
    for name in observed if dropping else ():
        subgraph = subgraph_ending_at(graph, name, observed)
        pairs = [op for op in subgraph.ops[:-1] if op.qdq and op not in measurement.dropped]
        nearby = (*subgraph.inputs, *(op.name for op in subgraph.ops))
        missing = _missing(measurement, subgraph, pairs) if dropping & {*nearby} else set()
        dropped |= missing
        applied |= set(pairs) - missing
    if unused := dropped - applied:
        measurement.drop(unused)


def _missing(measurement: Measurement, subgraph: Subgraph, pairs: list[Op]) -> set[Op]:
    """Returns the pairs without which the subgraph gives the target's tensor."""
    name = subgraph.end.name
    calls = zip(measurement.actual, measurement.expected, strict=True)
    if not pairs or any(seen[name].shape != right[name].shape for seen, right in calls):
        return set()
    error_without = functools.partial(_error_without, measurement, subgraph)
    # Pairs in a row hide one another, so all are left out first.
    missing, least = set(pairs), error_without(set(pairs))
    for pair in pairs:
        if (error := error_without(missing - {pair})) <= least:
            missing, least = missing - {pair}, error
    return missing if least < _LEFT_OVER * error_without(set()) else set()


def _error_without(measurement: Measurement, subgraph: Subgraph, pairs: Set[Op]) -> float:
    def step(op: Op, values: Values) -> Any:
        return op.apply(values) if op in pairs else plain_step(measurement, op, values)

    end, error = subgraph.end, 0.0
    for call, actual in enumerate(measurement.actual):
        result = evaluate(measurement, subgraph, call, step)[end.name]
        result = measurement.round(end, result) if end.qdq else result
        error += energy(difference(result, actual[end.name]))
    return error
