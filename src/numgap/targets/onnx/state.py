"""Says what becomes of a model's in-place updates. An ONNX model keeps nothing between calls."""

from __future__ import annotations

from torch import Tensor

from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.traversal import reachable


def frozen_state(graph: ReferenceGraph) -> dict[str, Tensor]:
    """The exporter stores a changing buffer as a constant, so it always holds its first values."""
    first = _buffers_that_matter(graph)
    ops = (*graph.with_role(Role.STATE_READ), *graph.with_role(Role.STATE_WRITE))
    return {op.name: first[op.attribute] for op in ops if op.attribute in first}


def state_notes(graph: ReferenceGraph) -> list[str]:
    notes = []
    mattering = _buffers_that_matter(graph)
    idle = [
        op.attribute for op in graph.with_role(Role.STATE_WRITE) if op.attribute not in mattering
    ]
    if mattering:
        notes.append(
            f"torch.onnx.export drops the updates of {', '.join(mattering)}, so every call starts "
            "from the first values. Pass the state in as an input, and return its new value."
        )
    if idle:
        notes.append(
            f"torch.onnx.export drops the updates of {', '.join(idle)}, on which no output depends."
        )
    return notes


def _buffers_that_matter(graph: ReferenceGraph) -> dict[str, Tensor]:
    """Return the first values of the buffers that reach an output, in this call or a later one."""
    writes = {op.attribute: op for op in graph.with_role(Role.STATE_WRITE)}

    def sources(op: Op) -> list[Op]:
        if op.role is Role.STATE_READ:
            return [writes[op.attribute]]
        return [] if op.is_size else [graph.ops[name] for name in op.inputs]

    reached = set(reachable(graph.with_role(Role.OUTPUT), sources))
    return {op.attribute: op.value for op in graph.with_role(Role.STATE_READ) if op in reached}
