"""Explains the loss of a kernel that adds many terms in a low-precision format."""

from __future__ import annotations

import torch
from torch import Tensor

from numgap.analysis.detect.conditioning import normalised_rows, summed_terms
from numgap.analysis.detect.low_precision import InnerLoss, largest_in
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import Subgraph, evaluate
from numgap.ir import traits
from numgap.ir.graph import Op, Values
from numgap.numerics.float_formats import format_name

_FEWEST_TERMS, _LEAST_TIMES = 256, 4
# These divide a sum by its length. The sum is that length times this power of the result.
_AVERAGES = {"adaptive_avg_pool1d": 1, "adaptive_avg_pool2d": 1, "mean": 1, "std": 2, "var": 1}
_NORMS = ("linalg_norm", "linalg_vector_norm", "norm")
_BEYOND_ROUNDING = 0.05


def explain_long_sum(
    measurement: Measurement, subgraph: Subgraph, dtype: torch.dtype, loss: InnerLoss
) -> Explanation | None:
    """Explains a long sum that loses far more than the rounding of its operands and result."""
    if not loss.times > _LEAST_TIMES:
        return None
    values = evaluate(measurement, subgraph, loss.call)
    sums = [(op, n) for op in subgraph.calls if (n := _terms(op, values)) >= _FEWEST_TERMS]
    if len(sums) != 1:
        return None
    [(op, terms)], info, name = sums, torch.finfo(dtype), format_name(dtype)
    total = _largest_sum(op, values, terms)
    if total > info.max and loss.relative > _BEYOND_ROUNDING:
        text = (
            f"The {traits.short_name(op)} adds {terms:,.0f} terms, whose sum reaches {total:.3g}, "
            f"and {name} ends at {info.max:.5g}."
        )
        evidence = {"terms": terms, "max_abs": total, "format_max": info.max}
        return Explanation("overflow", text, evidence, op)
    text = (
        f"It loses {loss.times:.0f} times as much as rounding its inputs and result to {name} "
        f"does. That is the loss of a kernel that adds its {terms:,.0f} terms in {name} too."
    )
    return Explanation("rounding", text, {"terms": terms}, op)


def _terms(op: Op, values: Values) -> float:
    """Counts the terms that the operator adds for one element of its result."""
    name = traits.short_name(op)
    if traits.is_product(op):
        operands = [values[each] for each in op.inputs if _is_matrix(values[each])]
        if not operands:
            return 1
        return summed_terms(op, operands, None) if "conv" in name else operands[0].shape[-1]
    if name in (*_AVERAGES, *_NORMS, "sum"):
        return values[op.inputs[0]].numel() / max(values[op.name].numel(), 1)
    rows = _squared_rows(op, values)
    return 1 if rows is None else rows.shape[-1]


def _largest_sum(op: Op, values: Values, terms: float) -> float:
    """Returns the largest sum that the operator makes and does not return, or 0 if not known."""
    name, result = traits.short_name(op), largest_in(values[op.name])
    if name in _AVERAGES:
        return terms * result ** _AVERAGES[name]
    if name in _NORMS:
        given = op.named_arguments()
        return result**2 if given.get("ord", given.get("p")) in (2, "fro", None) else 0.0
    rows = _squared_rows(op, values)
    return 0.0 if rows is None else largest_in(rows.square().sum(-1))


def _squared_rows(op: Op, values: Values) -> Tensor | None:
    """Returns the rows whose squares a normalization adds."""
    if not traits.squares_input(op):
        return None
    given: Tensor = values[op.inputs[0]].float()
    if traits.short_name(op) == "rms_norm":
        return given.flatten(-len(op.args[1]))
    rows = normalised_rows(op, given)
    return None if rows is None else rows - rows.mean(-1, keepdim=True)


def _is_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1
