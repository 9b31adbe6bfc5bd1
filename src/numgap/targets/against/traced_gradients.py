"""Gives the raw values of a traced call their gradients."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from numgap.frontend.backward.functions import last_line_of_backward
from numgap.frontend.backward.tracer import JointTracer
from numgap.ir.graph import Op, Role
from numgap.ir.raw_trace import RawValue


def add_gradients(tracer: JointTracer, values: Mapping[str, RawValue]) -> None:
    """A value that autograd should have reached, and did not, gets a gradient of zeros."""
    for name, value in values.items():
        op, tensor = tracer.ops[name], value.tensor
        if op.role is not Role.CALL:
            continue
        value.stops_gradient = op.stops_gradient
        if kind := tracer.inside.get(name):
            value.backward_source = last_line_of_backward(kind)
        is_tracked = name in tracer.tracked
        follows_stop = op.stops_gradient or any(each.is_untracked for each in value.inputs)
        value.is_untracked = follows_stop and not is_tracked
        if tensor is None or not tensor.is_floating_point():
            continue
        if value.only_moves:
            # Its form is another, but what counts is the gradient of the whole tensor.
            value.gradients = _moved(op, value.inputs[0].gradients)
        elif name in tracer.gradients:
            value.gradients = (tracer.gradients[name],)
        elif (is_tracked or value.is_untracked) and kind is None:
            value.gradients = (torch.zeros(()).expand(tensor.shape),)


def _moved(op: Op, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    try:
        return tuple(op.apply(dict.fromkeys(op.inputs, each)) for each in gradients)
    except (RuntimeError, TypeError):
        return ()
