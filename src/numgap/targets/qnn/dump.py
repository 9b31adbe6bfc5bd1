"""Matches the tensors of the back end's own dump to the reference graph, and reads them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from numgap.ir.graph import ReferenceGraph
from numgap.ir.trace import Trace
from numgap.matching.result import Matching, RawCall
from numgap.targets.child import Child
from numgap.targets.executorch.probing.observe import own_outputs, request_for
from numgap.targets.tensor_file import map_values

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from numgap.targets.qnn.lowering import HtpTensor, NodeKey

# The runtime also logs the arguments of each instruction, and aligns every tensor.
_BUFFER_FACTOR, _BUFFER_BASE = 3, 1 << 20


@dataclass(frozen=True)
class DumpProbe:
    instruction: int
    name: str
    shape: tuple[int, ...]
    axis_order: tuple[int, ...]
    scale: float | None
    zero_point: int

    def as_reference(self, tensor: Tensor) -> Tensor:
        if self.scale is not None:
            tensor = (tensor.float() - self.zero_point) * self.scale
        if len(order := self.axis_order) == tensor.dim():
            tensor = tensor.permute([order.index(dim) for dim in range(len(order))])
        # The back end gives a scalar one dimension.
        return (
            tensor.reshape(self.shape) if tensor.numel() == 1 == math.prod(self.shape) else tensor
        )


@dataclass
class DumpPlan(Matching[DumpProbe]):
    buffer_size: int = 0


def plan_dump(
    emitted: ExportedProgram, noted: Mapping[NodeKey, HtpTensor], graph: ReferenceGraph
) -> DumpPlan:
    from numgap.targets.executorch.probing.dataflow import Dataflow
    from numgap.targets.qnn.lowering import key_of

    plan = DumpPlan()
    for flow in Dataflow(emitted, graph).flows:
        value = flow.node.meta.get("val")
        values = value if isinstance(value, list | tuple) else [value]
        if flow.name and graph.ops[flow.name].is_constant:
            continue
        plan.buffer_size += sum(4 * x.numel() + 64 for x in values if isinstance(x, Tensor))
        tensor = noted.get(key_of(flow.node))
        if not (flow.call and flow.name and tensor and isinstance(value, Tensor)):
            continue
        name = (
            flow.name
            if tensor.scale is None
            else _rounding_of(graph, flow.name, torch.empty(value.shape), tensor.scale)
        )
        if name is not None and (tensor.scale is not None or not graph.ops[name].qdq):
            # After emission, a delegate call's debug handle is its instruction's number.
            place = flow.call.meta["debug_handle"], tensor.name, tuple(value.shape)
            plan.probes[name] = DumpProbe(
                *place, tensor.axis_order, tensor.scale, tensor.zero_point
            )
    plan.buffer_size = _BUFFER_FACTOR * plan.buffer_size + _BUFFER_BASE
    return plan


def read_dump(
    child: Child,
    program: Path,
    plan: DumpPlan,
    samples: Sequence[Sequence[Any]],
    output_count: int,
    timeout: float,
) -> Trace:
    probes, results = list(dict.fromkeys(plan.probes.values())), program.with_name("outputs.bin")
    wanted = {
        "dumped": [(p.instruction, p.name) for p in probes],
        "buffer_size": plan.buffer_size * len(samples),
    }
    request = request_for(program, samples) | wanted | {"outputs": str(results)}
    calls = []
    for values in map_values(results, child.request(request, timeout)):
        outputs, tensors = RawCall.split(values, probes)
        logged = {probe: tensor for probe, tensor in tensors.items() if tensor is not None}
        calls.append(RawCall(outputs[own_outputs(len(outputs), output_count)], logged))
    return plan.trace(calls, DumpProbe.as_reference)


def _rounding_of(graph: ReferenceGraph, name: str, value: Tensor, scale: float) -> str | None:
    """Returns the Q/DQ pair that the back end has folded into the operator."""
    for op in (graph.ops[name], *graph.users[name]):
        own = op.qdq.qparams(value).scale if op.qdq and not op.qdq.is_dynamic else None
        if own is not None and own.numel() == 1 and math.isclose(own, scale, rel_tol=1e-5):
            return op.name
    return None
