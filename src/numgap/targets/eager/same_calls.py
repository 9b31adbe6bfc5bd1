"""Says which operators of a half-precision run had the same arguments as in float32."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from numgap.frontend.eager.control_flow import plain_arguments
from numgap.frontend.eager.tracer import EagerTracer
from numgap.ir import traits
from numgap.ir.graph import Op, Ref, Role


def same_calls(reference: EagerTracer, narrow: EagerTracer, twins: Mapping[Op, Op]) -> set[Op]:
    """The low-precision run's operators that differ from their twins in nothing but formats.

    Code may branch on the dtype, or take a constant from it. Such an operator's result then differs
    through no fault of its kernel.
    """
    same: set[Op] = set()

    def is_same_argument(own: object, other: object) -> bool:
        if not (isinstance(own, Ref) and isinstance(other, Ref)):
            return isinstance(own, torch.dtype | torch.device) or repr(own) == repr(other)
        source, twin = _before_casts(narrow, own.name), _before_casts(reference, other.name)
        if source.role is not Role.CALL:
            return twin.role is not Role.CALL and _is_same_leaf(source, twin)
        return twins.get(source) is twin and (source.name in narrow.results or source in same)

    for op, twin in twins.items():
        own, other = plain_arguments(op), plain_arguments(twin)
        if len(own) == len(other) and all(map(is_same_argument, own, other)):
            same.add(op)
    return same


def _before_casts(tracer: EagerTracer, name: str) -> Op:
    op = tracer.ops[name]
    while traits.is_cast(op) and all(
        tracer.dtypes.get(each, torch.bool).is_floating_point for each in (op.name, op.inputs[0])
    ):
        op = tracer.ops[op.inputs[0]]
    return op


def _is_same_leaf(own: Op, twin: Op) -> bool:
    if own.attribute or twin.attribute:
        return own.attribute == twin.attribute
    if not (isinstance(own.value, Tensor) and isinstance(twin.value, Tensor)):
        return own.role is twin.role is Role.INPUT and own.value == twin.value
    return own.value.cpu().equal(twin.value.to(own.value.dtype))
