"""Keeps the user's weights as the reference, where a quantizer has moved them before rounding."""

from __future__ import annotations

import dataclasses
from collections.abc import Container

from numgap.ir.graph import ReferenceGraph, Role
from numgap.numerics.metrics import identical, rms

_MOST_SCALES = 1.5


def restore_original_weights(
    quantized: ReferenceGraph, floating: ReferenceGraph, folded: Container[str]
) -> None:
    """Makes the move a part of each weight's Q/DQ pair, so that its site has the whole error.

    A weight that has moved by much more than its scale was rescaled, as were the tensors after it.
    Then all stay as the quantizer left them. `folded` are the layers that took in a batch norm.
    """
    originals = {op.attribute: op.value for op in floating.with_role(Role.CONSTANT)}
    moved = []
    for op in quantized.ops.values():
        if not op.is_weight_qdq or any(u.name in folded for u in quantized.users[op.name]):
            continue
        assert op.qdq is not None
        weight = quantized.ops[op.inputs[0]]
        original = originals.get(weight.attribute)
        if (
            original is None
            or original.is_set_to(weight.value)
            or identical(original, weight.value)
        ):
            continue
        if original.shape != weight.value.shape or len(quantized.users[weight.name]) > 1:
            return
        if not rms((weight.value - original) / op.qdq.qparams(original).scale) <= _MOST_SCALES:
            return
        moved.append((op, op.qdq, weight, original))
    for op, qdq, weight, original in moved:
        op.qdq = dataclasses.replace(qdq, refitted=weight.value)
        weight.value = original
