"""Finds values that the model takes out of PyTorch, to branch on them or to compute with them."""

from __future__ import annotations

from numgap.analysis.measurement import Measurement
from numgap.ir.graph import Op, Role
from numgap.numerics.metrics import identical


def first_turn(measurement: Measurement) -> Op | None:
    """Returns the first branch that the target took differently. Later operators may differ."""
    reads = (op for op in differing_reads(measurement) if is_decision(measurement, op))
    turns = filter(None, [next(reads, None), measurement.turn])
    return min(turns, key=lambda op: measurement.graph.position[op.name], default=None)


def way_through(measurement: Measurement, op: Op) -> str:
    """Describes how an error passes through this read by Python."""
    line = op.operator.source
    place = f" at {line.file}:{line.line}" if line else ""
    if is_decision(measurement, op):
        return f"a decision{place} that went another way"
    return f"a value that left PyTorch{place}"


def differing_reads(measurement: Measurement) -> list[Op]:
    runs = list(zip(measurement.actual, measurement.reference, strict=True))

    def differs(name: str) -> bool:
        pairs = ((actual[name], reference[name]) for actual, reference in runs)
        return any(not identical(a, b) if hasattr(a, "shape") else a != b for a, b in pairs)

    calls = measurement.graph.with_role(Role.CALL)
    # An exported graph goes on from such a value itself.
    exits = (op for op in calls if op.reaches_python and not measurement.graph.users[op.name])
    return [op for op in exits if differs(op.name)]


def is_decision(measurement: Measurement, op: Op) -> bool:
    return isinstance(measurement.reference[0][op.name], bool | int)
