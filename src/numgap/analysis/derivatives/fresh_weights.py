"""Checks custom backwards again with other values in place of weights that are all ones or zeros.

A backward that forgets a norm's gain is right for a fresh model, and wrong after its first update.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.analysis.derivatives.check import BackwardCheck, Checked, CheckOutcome
from numgap.analysis.derivatives.forward_pass import is_foreign
from numgap.frontend.backward.functions import CustomCall
from numgap.frontend.backward.tracer import JointTracer
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role, Values

_SPREAD = 0.2


def wrong_with_other_weights(
    graph: ReferenceGraph, tracer: JointTracer, sample: Sequence[Any], needed: Collection[str]
) -> Iterator[tuple[CustomCall, int, list[str], Tensor, Checked]]:
    """Yields each call and argument, the weights that hid it, its gradient and the check."""
    trained = {op.attribute for op in graph.gradients}
    uniform = {op.name for op in graph.with_role(Role.CONSTANT) if _is_uniform(op, trained)}
    calls = [call for call in tracer.custom_calls if _follows_its_weights(graph, call)]
    read = [{a.name for a in call.arguments if isinstance(a, Ref)} & uniform for call in calls]
    if not (moved := set().union(*read)):
        return
    random = torch.Generator().manual_seed(0)

    def move(call: int, op: Op, value: Any, values: Values) -> Any:
        if op.name not in moved:
            return value
        noise = _SPREAD * torch.randn(value.shape, generator=random)
        return value + noise * value.where(value != 0, _SPREAD)

    try:
        [values] = graph.run([sample], move, only=needed)
    except (RuntimeError, IndexError):
        return  # The traced sizes followed from the model's own weights.
    for call, names in zip(calls, read, strict=True):
        for position in (at for at, name in call.results.items() if names and name in graph.ops):
            check = BackwardCheck(graph, call, position, values, tracer.dtypes)
            if (found := check.run()).outcome is CheckOutcome.WRONG and found.free is not None:
                weights = sorted(graph.ops[name].attribute for name in names)
                yield call, position, weights, check.given, found


def _is_uniform(op: Op, trained: Collection[str]) -> bool:
    is_weight = op.attribute in trained and isinstance(op.value, Tensor) and op.value.numel() > 0
    return is_weight and op.value.is_floating_point() and bool(op.value.min() == op.value.max())


def _follows_its_weights(graph: ReferenceGraph, call: CustomCall) -> bool:
    """What left PyTorch was traced as a constant, and would not follow other weights."""
    ops = filter(None, map(graph.ops.get, (*call.forward, *call.backward)))
    return all(op.role is Role.CALL and not (is_foreign(op) or op.reaches_python) for op in ops)
