"""Recognises a choice, such as top-k, that takes another of several equal values than PyTorch."""

from __future__ import annotations

from torch import Tensor

from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source
from numgap.ir import traits
from numgap.ir.graph import Role
from numgap.numerics.metrics import identical


def explain_ties(measurement: Measurement, source: Source) -> Explanation | None:
    """Explains a choice among values that are equal in the float model too."""
    for check in source.checks:
        end = chooser = check.subgraph.end
        while chooser.inputs and (chooser.role is Role.OUTPUT or chooser.operator.op == "getitem"):
            chooser = measurement.graph.ops[chooser.inputs[0]]
        if chooser not in check.subgraph.calls or not traits.chooses(chooser):
            continue
        defaults = {parameter.name: parameter.default_value for parameter in chooser.parameters}
        dim = (defaults | chooser.named_arguments()).get("dim")
        for call, reference in enumerate(measurement.reference):
            right, seen = (
                run[call][end.name] for run in (measurement.expected, measurement.actual)
            )
            if right.is_floating_point() or right.shape != seen.shape or identical(right, seen):
                continue
            if _pick_the_same(reference[chooser.inputs[0]], right, seen, dim):
                text = (
                    f"The {traits.short_name(chooser)} meets values that are exactly equal, and "
                    f"the target takes other ones than PyTorch in {int((right != seen).sum()):,} "
                    f"of {right.numel():,} places. Break the ties in the model."
                )
                return Explanation("ties", text, {"first_sample": call}, chooser)
    return None


def _pick_the_same(values: Tensor, right: Tensor, seen: Tensor, dim: int | None) -> bool:
    try:
        return identical(_chosen(values, right, dim), _chosen(values, seen, dim))
    except (RuntimeError, IndexError):
        # A faulty kernel may give indices that lie outside the tensor.
        return False


def _chosen(values: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return values.flatten()[indices]
    return values.gather(dim, indices if indices.dim() == values.dim() else indices.unsqueeze(dim))
