"""Extends an overflow's repair to the other layers that run the same lines.

Which of them overflows depends on the input, so a few samples find only some. The evidence against
a layer is that its values stay far within the format.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.ir.graph import Op, Role, Values
from numgap.numerics.closeness import MASK
from numgap.pipeline.capture import Capture
from numgap.repair.remedies import Remedy, as_changes
from numgap.results.recipe import Change

_LARGEST = torch.finfo(torch.float16).max
_MANY_SAMPLES, _HEADROOM_OF_FEW, _HEADROOM_OF_MANY = 8, 64, 16
_REASON = "It runs the same line as a layer that overflows, and other inputs may overflow here."


@torch.no_grad()
def sibling_changes(run: Capture, cures: Sequence[Change]) -> Remedy:
    """`cures` have removed overflows. Returns `keep_fp32` for the operators that they leave out."""
    graph = run.program.graph
    kept = {address for change in cures if change.action == "keep_fp32" for address in change.ops}
    calls = [op for op in graph.with_role(Role.CALL) if op.address and op.operator.source]
    lines = {_line_of(op) for op in calls if op.address in kept}
    siblings = [op for op in calls if _line_of(op) in lines and op.address not in kept]
    if not siblings:
        return ()
    headroom = _HEADROOM_OF_MANY if len(run.samples) >= _MANY_SAMPLES else _HEADROOM_OF_FEW
    near = set[str]()

    def note(call: int, op: Op, value: Any, _: Values) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and not op.is_constant:
            # A mask is as large on every input.
            is_near = (value.abs() * headroom > _LARGEST) & (value > MASK) & value.isfinite()
            near.update([op.name] if is_near.any() else [])
        return value

    graph.outputs_for([sample.flat for sample in run.samples], note)
    exposed = (op.address for op in siblings if not near.isdisjoint((op.name, *op.inputs)))
    return as_changes("keep_fp32", exposed, _REASON)


def _line_of(op: Op) -> Hashable:
    assert op.address is not None
    return op.operator.source, op.address.op, op.address.nth, op.address.count
