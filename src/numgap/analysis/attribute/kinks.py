"""Finds the backward operators whose gradient takes another way, since rounding moved a value
across a kink. That has no derivative, so the replay treats it as an error of the operator's own.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source
from numgap.ir import traits
from numgap.ir.graph import Op, Values
from numgap.numerics.metrics import identical


def switched_inputs(measurement: Measurement, op: Op, call: int) -> Values:
    """The float model's values of those inputs that decide, where the target has other ones."""
    reference, actual = measurement.reference[call], measurement.actual[call]
    result = actual[op.name]
    if not (op.is_backward and isinstance(result, Tensor) and result.is_floating_point()):
        return {}
    tensors = [name for name in op.inputs if isinstance(actual[name], Tensor)]
    if any(actual[name].shape != reference[name].shape for name in tensors):
        return {}
    deciding = (
        n for n in tensors if n == traits.kink_input(op) or not actual[n].is_floating_point()
    )
    return {n: reference[n] for n in deciding if not identical(reference[n], actual[n])}


def switching_ops(measurement: Measurement, sources: Sequence[Source]) -> dict[Op, int]:
    """Returns each such operator with the index of its source.

    After a fault in the forward pass there are none: what it switches is its own doing.
    """
    if any(s.is_fault and not s.checks[0].subgraph.end.is_backward for s in sources):
        return {}
    calls, found = range(len(measurement.samples)), dict[Op, int]()
    for index, source in enumerate(sources if measurement.graph.gradients else ()):
        for op in (op for check in source.checks for op in check.subgraph.calls):
            if op not in found and any(switched_inputs(measurement, op, call) for call in calls):
                found[op] = index
    return found
