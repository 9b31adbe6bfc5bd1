"""What the HTP's correct kernels lose. docs/qualcomm.md says how it was measured."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import torch

from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.ir.trace import Trace
from numgap.op_traits import CLAMPS, LAYERS
from numgap.traversal import reachable

_NAME = "QNN HTP"
# Its 8-bit kernels are off by up to 3 steps, and its 16-bit tables by half an 8-bit step.
_STEPS, _STEPS_OF_TABLES, _LEEWAY = 3.0, 128.0, 2e-3
# In float16 its layers add in a wider format, and its reductions do not.
_LEEWAY_OF_LAYERS = 5e-3
_FUSED = {*CLAMPS, "hardswish"}
_WITHOUT_TABLE = {*CLAMPS, "add", "batch_norm", "mul", "sub"}


def describe(graph: ReferenceGraph, trace: Trace, names: Sequence[str]) -> None:
    """The HTP computes in float16 whatever is not quantized."""
    own = trace.kernels[names[0]]
    # Lowering folds the Q/DQ pairs into the operators, and only the HTP's then apply them.
    for name in [name for name, kernel in trace.kernels.items() if kernel.is_portable]:
        trace.kernels[name] = dataclasses.replace(trace.kernels[name], drops_pairs=True)
    # Lowering leaves some operators no node of their own.
    for name in {*names, *(graph.ops.keys() - trace.kernels.keys())}:
        op, kernel = graph.ops[name], trace.kernels.get(name, own)
        if traits.is_recurrent(op):
            kernel = dataclasses.replace(kernel, precision="float16", drops_pairs=True)
            after = reachable([op], lambda each: _passing_on(graph, each))
            for pair, call in itertools.product([x for x in after if x.qdq], trace.calls):
                call.tensors.pop(pair.name, None)
        elif op.qdq or any(graph.ops[each].qdq for each in op.inputs):
            steps = _steps_for(graph, op)
            # A fused activation does not read the rounded tensor that the dump shows before it.
            is_fused = bool(op.qdq) and traits.short_name(graph.ops[op.inputs[0]]) in _FUSED
            kernel = dataclasses.replace(
                kernel, steps=steps, leeway=_LEEWAY, reads_unrounded=is_fused
            )
        elif traits.short_name(op) in LAYERS or traits.short_name(op) == "batch_norm":
            kernel = dataclasses.replace(
                kernel, precision="float16", sums_widely=True, leeway=_LEEWAY_OF_LAYERS
            )
        else:
            kernel = dataclasses.replace(kernel, precision="float16")
        trace.kernels[name] = dataclasses.replace(kernel, name=_NAME)


def _passing_on(graph: ReferenceGraph, op: Op) -> list[Op]:
    return [user for user in graph.users[op.name] if user.qdq or traits.only_rearranges(user)]


def is_fused_away(graph: ReferenceGraph, name: str) -> bool:
    """In float16 it fuses these with the layer before, and is then less exact than without."""
    readers = [traits.short_name(user) for user in graph.users[name]]
    return traits.is_product(graph.ops[name]) and readers in (["sigmoid"], ["tanh"])


def _steps_for(graph: ReferenceGraph, op: Op) -> float:
    if not (op.qdq and op.qdq.kind == "per_tensor" and not op.qdq.is_dynamic):
        return _STEPS
    maker = graph.ops[op.inputs[0]]
    name = traits.short_name(maker)
    if op.qdq.qparams(torch.zeros(1)).levels <= 256:
        return _STEPS
    is_plain = maker.role is not Role.CALL or traits.is_exact(maker) or traits.is_product(maker)
    return _STEPS if is_plain or name in _WITHOUT_TABLE else _STEPS_OF_TABLES
