"""Values that the model takes out of PyTorch, to branch on them or to compute with them."""

from __future__ import annotations

from numgap.analysis.explanation import Explanation
from numgap.analysis.measurement import Measurement
from numgap.graph.reference import Op, Role
from numgap.numerics.metrics import identical


def first_turn(measurement: Measurement) -> Op | None:
    """The first decision that the target took otherwise. Its later operators may be other ones."""
    return next((op for op in _differing(measurement) if _is_decision(measurement, op)), None)


def explain_return(measurement: Measurement, end: Op) -> Explanation | None:
    """For a site that is far off without being at fault, if such a value can be the reason."""
    position = measurement.graph.position
    earlier = [op for op in _differing(measurement) if position[op.name] < position[end.name]]
    if not earlier:
        return None
    op = next((op for op in earlier if _is_decision(measurement, op)), earlier[-1])
    line = op.operator.source
    place = f" at {line.file}:{line.line}" if line else ""
    if _is_decision(measurement, op):
        return Explanation("unknown", f"It comes after a decision{place} that went another way.")
    return Explanation("unknown", f"It comes after a value that left PyTorch{place}, and differs.")


def _differing(measurement: Measurement) -> list[Op]:
    runs = list(zip(measurement.actual, measurement.reference, strict=True))

    def differs(name: str) -> bool:
        pairs = ((actual[name], reference[name]) for actual, reference in runs)
        return any(not identical(a, b) if hasattr(a, "shape") else a != b for a, b in pairs)

    calls = measurement.graph.with_role(Role.CALL)
    # An exported graph goes on from such a value itself.
    exits = (op for op in calls if op.is_exit and not measurement.graph.users[op.name])
    return [op for op in exits if differs(op.name)]


def _is_decision(measurement: Measurement, op: Op) -> bool:
    return isinstance(measurement.reference[0][op.name], bool | int)
