"""Decides where in a built program each of the reference graph's tensors can be read."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_method import PteInstruction, PteMethod
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND, scale_precision
from numgap.formats.flatbuffers.schema import FormatError
from numgap.frontend.export.inlined_graph import is_delegate_call, lowered_module
from numgap.ir.graph import ReferenceGraph, Role
from numgap.ir.trace import Kernel
from numgap.ir.traits import is_quantized_weight
from numgap.targets.executorch.probing.dataflow import (
    Dataflow,
    Flow,
    buffer_values,
    instruction_of,
    planned_value,
    producer_of,
    short_name,
)
from numgap.targets.executorch.probing.instrument import EXPOSABLE, Probe, ProbePlan
from numgap.targets.executorch.probing.xnnpack_values import read_values


def plan_probes(
    pte: PteFile,
    emitted: ExportedProgram,
    dataflow: Dataflow,
    graph: ReferenceGraph,
    cuts: Sequence[str] = (),
) -> ProbePlan:
    """`cuts` are the tensors that a second build could return."""
    planner = _ProbePlanner(pte, emitted, dataflow, graph)
    planner.probe_inputs_and_state()
    planner.probe_instructions()
    planner.list_closed(cuts)
    return planner.plan


class _ProbePlanner:
    def __init__(
        self, pte: PteFile, emitted: ExportedProgram, dataflow: Dataflow, graph: ReferenceGraph
    ) -> None:
        self.emitted, self.dataflow, self.graph = emitted, dataflow, graph
        self.method = PteMethod(pte)
        self.plan = ProbePlan()
        self.closed_backends: set[str] = set()

    def probe_inputs_and_state(self) -> None:
        inputs = self.method.inputs
        for op in self.graph.with_role(Role.INPUT):
            if len(inputs) == len(self.graph.with_role(Role.INPUT)):
                self._copy(op.name, inputs[op.value], 0)
        buffers, end = buffer_values(self.emitted, self.method), len(self.method.instructions)
        for role, before in ((Role.STATE_READ, 0), (Role.STATE_WRITE, end)):
            for op in self.graph.with_role(role):
                self._copy(op.name, buffers.get(op.attribute), before)

    def probe_instructions(self) -> None:
        resized_views = self._resized_views()
        position = 0
        located = set(self.emitted.graph.find_nodes(op="placeholder"))
        for node in self.emitted.graph.nodes:
            value = None
            if instruction := resized_views.get(node) or instruction_of(node, self.method):
                position = instruction.number + 1
                if is_delegate_call(node):
                    self._probe_delegate(node, instruction)
                else:
                    value = instruction.args[-1]
            elif node.target is operator.getitem:
                value = self._list_item(node)
            elif short_name(node) == "view" and node.args[0] in located:
                value = planned_value(node, self.method)
            if value is not None:
                located.add(node)
                self._probe_outer(node, value, position)

    def list_closed(self, cuts: Sequence[str]) -> None:
        """The user's passes may leave an operator no node, so any unseen tensor counts."""
        if self.closed_backends:
            self.plan.closed = [name for name in cuts if name not in self.plan.probes]
        lost: set[str] = set()
        for flow in self.dataflow.flows if self.closed_backends else ():
            # An operator that is only partly in a closed delegate still has that one's rounding.
            steps = [step for step in self.dataflow.by_origin[flow.origin] if not step.only_moves]
            name = flow.name or flow.origin or ""
            known = self.plan.kernels.get(name)
            calls = [
                step.call for step in ([*steps, flow] if known is None else steps) if step.call
            ]
            backends = self.closed_backends & {lowered_module(call).backend_id for call in calls}
            if name in self.graph.ops and backends and not (known and known.opaque):
                self.plan.kernels[name] = Kernel(f"{min(backends)} delegate", opaque=True)
            elif backends and flow.origin is None:
                lost |= backends
        # A back end's own passes may leave no sign of where their nodes came from.
        for op in self.graph.with_role(Role.CALL) if lost else ():
            self.plan.kernels.setdefault(op.name, Kernel(f"{min(lost)} delegate", opaque=True))

    def _probe_outer(self, node: Node, value: int, position: int) -> None:
        flow = self.dataflow.outer.get(node)
        if flow is None or flow.name is None:
            return
        known = self.plan.probes.get(flow.name)
        # A Q/DQ pair shows as integers and again as floats, which later operators use.
        if known is None or not flow.op.startswith("quantize_"):
            self._copy(flow.name, value, position)
        if flow.call is not None:
            backend = lowered_module(flow.call).backend_id
            kernel = Kernel(f"{backend} delegate", opaque=backend != XNNPACK_BACKEND)
        else:
            source = producer_of(node) if node.target is operator.getitem else node
            kernel = Kernel(f"ExecuTorch {short_name(source)}", is_portable=True)
        self._describe(flow, kernel)

    def _probe_delegate(self, call: Node, instruction: PteInstruction) -> None:
        if instruction.name != XNNPACK_BACKEND:
            self.closed_backends.add(instruction.name)
            return
        try:
            blob = self.method.xnnpack_blob(instruction.delegate)
        except (FormatError, KeyError) as error:
            note = f"The inside of {instruction.name} was not observed: {error}."
            self.plan.notes += [note] if note not in self.plan.notes else []
            return
        index, can_edit = instruction.number, len(instruction.args) == blob.external_count
        flows = [flow for flow in self.dataflow.flows if flow.call is call]
        for reading in read_values(blob, flows, call):
            name, value = reading.flow.name, reading.value
            if name is None:
                continue
            if value.range_dims is not None:
                self.plan.range_dims[name] = value.range_dims
                continue
            precision = scale_precision(blob.values[i].datatype for i in reading.node.inputs)
            kernel = Kernel(f"XNNPACK {reading.node.kind}", reading.fused, precision=precision)
            self._describe(reading.flow, kernel)
            # The blob gives a scalar one dimension, and the runtime may or may not.
            is_scalar = getattr(reading.flow.node.meta.get("val"), "ndim", 0) == 0
            is_inner = value.external_id is None and value.datatype in EXPOSABLE and not is_scalar
            is_wanted = name not in self.plan.probes and not is_quantized_weight(
                self.graph.ops[name]
            )
            if can_edit and is_inner and is_wanted:
                self.plan.probes[name] = Probe(
                    value.id, index, True, reading.channels_last, value.scale, value.zero_point
                )

    def _describe(self, flow: Flow, last: Kernel) -> None:
        assert flow.name is not None
        self.plan.kernels.setdefault(flow.name, self.dataflow.kernel_of(flow, last))

    def _copy(self, name: str, value: int | None, before: int) -> None:
        tensor = None if value is None else self.method.tensor(value)
        # The analysis does not judge complex tensors.
        if (
            tensor
            and "complex" not in tensor.dtype
            and not is_quantized_weight(self.graph.ops[name])
        ):
            self.plan.probes[name] = Probe(tensor.index, before)

    def _resized_views(self) -> dict[Node, PteInstruction]:
        """A view has an instruction only if its size or place is not known in advance."""
        views = [
            node
            for node in self.emitted.graph.nodes
            if short_name(node) == "view"
            and not (node.meta["spec"].is_static_shape_tensor and node.meta["spec"].mem_id)
        ]
        found = [item for item in self.method.instructions if item.name.endswith("::et_view")]
        return dict(zip(views, found, strict=True)) if len(views) == len(found) else {}

    def _list_item(self, getitem: Node) -> int | None:
        producer = producer_of(getitem)
        instruction = instruction_of(producer, self.method)
        if instruction is None:
            return None
        if is_delegate_call(producer):
            results = instruction.args[len(producer.args) - 1 :]
        else:
            kind, last = self.method.values[instruction.args[-1]]
            results = last["items"] if kind == "TensorList" else []
        item: Any = getitem.args[1]
        return results[item] if item < len(results) else None
