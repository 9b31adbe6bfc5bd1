"""Takes what a backward pass computes a second time from the forward pass.

Activation checkpointing repeats whole blocks. A target that shows only gradients shows none of the
repeats, so they would make one large site of each block.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from numgap.frontend.eager.control_flow import ControlFlowPath
from numgap.frontend.export.graph_builder import live_ops
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.numerics.metrics import identical


def without_recomputation(flow: ControlFlowPath) -> ControlFlowPath:
    ops: dict[str, Op] = {}
    first: dict[Hashable, str] = {}
    renamed: dict[str, str] = {}
    sources: dict[str, str] = {}
    draws: dict[torch.Size, list[Op]] = defaultdict(list)

    def values(op: Op) -> list[Any]:
        return [own[op.value] for own in flow.inputs] if op.role is Role.INPUT else [op.value]

    for op in flow.graph.ops.values():
        op = _reading(op, renamed)
        same = None
        if op.is_drawn:
            known = draws[values(op)[0].shape]
            same = next((o.name for o in known if all(map(identical, values(o), values(op)))), None)
            known += [] if same else [op]
            same = None if op.is_backward else same
        elif op.function is torch.ops.aten.alias.default:
            sources[op.name] = sources.get(op.inputs[0], op.inputs[0])
        elif op.role is Role.CALL:
            plain = op.reading(sources)
            key = op.function, repr((plain.args, plain.kwargs))
            if op.is_backward:
                same = first.get(key)
            else:
                first.setdefault(key, op.name)
        renamed |= {op.name: same} if same else {}
        ops[op.name] = op
    graph = ReferenceGraph(list(live_ops(ops, with_python_reads=True).values()), {})
    return dataclasses.replace(flow, graph=graph)


def _reading(op: Op, renamed: dict[str, str]) -> Op:
    return dataclasses.replace(op.reading(renamed), forward=renamed.get(op.forward, op.forward))
