"""Finds the gradients that are zero but for rounding, as that of a bias before a batch norm is."""

from __future__ import annotations

from typing import Any

import torch

from numgap.frontend.eager.control_flow import ControlFlowPath
from numgap.frontend.eager.float64 import widened_path
from numgap.ir import traits
from numgap.ir.graph import Op, Values
from numgap.ir.store import is_dense
from numgap.numerics.float_formats import LOW_PRECISION
from numgap.numerics.metrics import difference, rms

_UNIT = torch.finfo(torch.float32).eps / 2
# A gradient that is no more than this many times float32's noise has under two digits.
_MOST_NOISES = 50


@torch.no_grad()
def cancelling_sizes(flow: ControlFlowPath) -> dict[str, float]:
    """Returns the size of the values that cancel in each such gradient, by its name."""
    if not set(LOW_PRECISION).isdisjoint(flow.calls[0].tracer.dtypes.values()):
        flow = widened_path(flow)
    graph, random = flow.graph, torch.Generator().manual_seed(0)

    def shaken(call: int, op: Op, value: Any, values: Values) -> Any:
        if not (op.is_backward and is_dense(value) and value.is_floating_point()):
            return value
        if op.inputs and traits.is_exact(op) and traits.short_name(op) != "getitem":
            return value
        noise = torch.rand(value.shape, generator=random).sub_(0.5).mul_(8 * _UNIT)
        return value.addcmul(value, noise.to(value.dtype))

    names = [op.name for op in graph.gradients]
    plain, noisy = (graph.run(flow.inputs, adjust, only=names) for adjust in (None, shaken))
    sizes = {}
    for op in graph.gradients:
        pairs = [(a[op.name], b[op.name]) for a, b in zip(plain, noisy, strict=True)]
        noise = max(rms(difference(*pair)) for pair in pairs)
        if max(rms(own) for own, _ in pairs) < _MOST_NOISES * noise < torch.inf:
            sizes[op.attribute] = noise / _UNIT
    return sizes
