"""Decides where in a built program each of the reference graph's tensors can be read."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from executorch.exir.tensor import scalar_type_enum
from torch.export import ExportedProgram
from torch.fx import Node

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND, XnnpackBlob
from numgap.formats.flatbuffers.flatbuffer import Table
from numgap.formats.flatbuffers.schema import FormatError
from numgap.frontend.export.inlined_graph import is_delegate_call, lowered_module
from numgap.ir.graph import ReferenceGraph, Role
from numgap.ir.trace import Kernel
from numgap.targets.executorch.probing.dataflow import (
    Dataflow,
    Flow,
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
        self.pte, self.emitted, self.dataflow, self.graph = pte, emitted, dataflow, graph
        self.plan = ProbePlan()
        self.closed_backends: set[str] = set()
        self.method = pte.method("forward")
        self.values = [entry["val"] for entry in self.method["values"]]
        self.instructions = [i["instr_args"] for i in self.method["chains"][0]["instructions"]]
        operators = [entry["name"] for entry in self.method["operators"]]
        self.kernel_names = [
            operators[call["op_index"]] if kind == "KernelCall" else kind
            for kind, call in self.instructions
        ]
        self.planned = {
            _placement(tensor): index
            for index, (kind, tensor) in enumerate(self.values)
            if kind == "Tensor" and tensor["allocation_info"]
        }

    def probe_inputs_and_state(self) -> None:
        inputs = self.method["inputs"]
        for op in self.graph.with_role(Role.INPUT):
            if len(inputs) == len(self.graph.with_role(Role.INPUT)):
                self._copy(op.name, inputs[op.value], 0)
        buffers = self.emitted.graph_signature.inputs_to_buffers
        placeholders = self.emitted.graph.find_nodes(op="placeholder")
        nodes = {buffers[node.name]: node for node in placeholders if node.name in buffers}
        for role, before in ((Role.STATE_READ, 0), (Role.STATE_WRITE, len(self.instructions))):
            for op in self.graph.with_role(role):
                if op.attribute in nodes:
                    self._copy(op.name, self._planned_value(nodes[op.attribute]), before)

    def probe_instructions(self) -> None:
        resized_views = self._resized_views()
        position = 0
        located = set(self.emitted.graph.find_nodes(op="placeholder"))
        for node in self.emitted.graph.nodes:
            index = resized_views.get(node, self._instruction(node))
            if index is not None:
                position = index + 1
            if is_delegate_call(node):
                if index is not None:
                    self._probe_delegate(node, index)
                continue
            if index is not None:
                value = self.instructions[index].table["args"][-1]
            elif node.target is operator.getitem:
                value = self._list_item(node)
            elif short_name(node) == "view" and node.args[0] in located:
                value = self._planned_value(node)
            else:
                continue
            if value is not None:
                located.add(node)
                self._probe_outer(node, value, position)

    def list_closed(self, cuts: Sequence[str]) -> None:
        """The user's passes may leave an operator no node, so any unseen tensor counts."""
        if self.closed_backends:
            self.plan.closed = [name for name in cuts if name not in self.plan.probes]
        for flow in self.dataflow.flows:
            backend = flow.call and lowered_module(flow.call).backend_id
            if flow.name and backend in self.closed_backends:
                self.plan.kernels.setdefault(flow.name, Kernel(f"{backend} delegate", opaque=True))

    def _probe_outer(self, node: Node, value: int, position: int) -> None:
        flow = self.dataflow.outer.get(node)
        if flow is None or flow.name is None:
            return
        known = self.plan.probes.get(flow.name)
        # A rounding shows as codes and again as floats. The floats are what later operators use.
        if known is None or not flow.op.startswith("quantize_"):
            self._copy(flow.name, value, position)
        if flow.call is not None:
            backend = lowered_module(flow.call).backend_id
            kernel = Kernel(f"{backend} delegate", opaque=backend != XNNPACK_BACKEND)
        else:
            source = producer_of(node) if node.target is operator.getitem else node
            kernel = Kernel(f"ExecuTorch {short_name(source)}")
        self._describe(flow, kernel)

    def _probe_delegate(self, call: Node, index: int) -> None:
        instruction = self.instructions[index].table
        delegate = self.method["delegates"][instruction["delegate_index"]]
        if delegate["id"] != XNNPACK_BACKEND:
            self.closed_backends.add(delegate["id"])
            return
        try:
            blob = XnnpackBlob(self.pte.delegate_blob(delegate))
        except (FormatError, KeyError) as error:
            note = f"The inside of {delegate['id']} was not observed: {error}."
            self.plan.notes += [note] if note not in self.plan.notes else []
            return
        can_edit = len(instruction["args"]) == blob.external_count
        flows = [flow for flow in self.dataflow.flows if flow.call is call]
        for reading in read_values(blob, flows, call):
            name, value = reading.flow.name, reading.value
            if name is None:
                continue
            if value.range_dims is not None:
                self.plan.range_dims[name] = value.range_dims
                continue
            # Blockwise weights keep their scales in bfloat16.
            coarse = any(blob.values[i].datatype == "qbint4" for i in reading.node.inputs)
            kernel = Kernel(
                f"XNNPACK {reading.node.kind}", reading.fused, False, "bfloat16" if coarse else None
            )
            self._describe(reading.flow, kernel)
            # The blob gives a scalar one dimension, and the runtime may or may not.
            is_scalar = getattr(reading.flow.node.meta.get("val"), "ndim", 0) == 0
            is_inner = value.external_id is None and value.datatype in EXPOSABLE and not is_scalar
            if can_edit and is_inner and self._is_wanted(name) and name not in self.plan.probes:
                self.plan.probes[name] = Probe(
                    value.id, index, True, reading.channels_last, value.scale, value.zero_point
                )

    def _describe(self, flow: Flow, last: Kernel) -> None:
        assert flow.name is not None
        self.plan.kernels.setdefault(flow.name, self.dataflow.kernel_of(flow, last))

    def _copy(self, name: str, value: int | None, before: int) -> None:
        if value is None or self.values[value].kind != "Tensor" or not self._is_wanted(name):
            return
        # The schema has no names for the complex types, which the analysis does not judge.
        if not self.values[value].table.enum_name("scalar_type").isdecimal():
            self.plan.probes[name] = Probe(value, before)

    def _is_wanted(self, name: str) -> bool:
        """Weights are left alone: copies of them would double the program's memory."""
        op = self.graph.ops[name]
        return not (op.is_weight_qdq or (op.is_constant and "quantize" in op.operator.op))

    def _instruction(self, node: Node) -> int | None:
        """After emission a debug handle is an instruction's number, or is left from before."""
        index: Any = node.meta.get("debug_handle")
        if node.op != "call_function" or index not in range(len(self.instructions)):
            return None
        expected = "DelegateCall" if is_delegate_call(node) else f"::{short_name(node)}"
        is_own = short_name(node) != "copy_" and self.kernel_names[index].endswith(expected)
        return index if is_own else None

    def _resized_views(self) -> dict[Node, int]:
        """A view has an instruction only if its size or place is not known in advance."""
        views = [
            node
            for node in self.emitted.graph.nodes
            if short_name(node) == "view"
            and not (node.meta["spec"].is_static_shape_tensor and node.meta["spec"].mem_id)
        ]
        indices = [i for i, name in enumerate(self.kernel_names) if name.endswith("::et_view")]
        return dict(zip(views, indices, strict=True)) if len(views) == len(indices) else {}

    def _list_item(self, getitem: Node) -> int | None:
        producer = producer_of(getitem)
        index = self._instruction(producer)
        if index is None:
            return None
        arguments = self.instructions[index].table["args"]
        if is_delegate_call(producer):
            results = arguments[len(producer.args) - 1 :]
        else:
            kind, last = self.values[arguments[-1]]
            results = last["items"] if kind == "TensorList" else []
        item: Any = getitem.args[1]
        return results[item] if item < len(results) else None

    def _planned_value(self, node: Node) -> int | None:
        """Any value with the node's place in memory, shape and type stands for it."""
        spec = node.meta["spec"]
        if spec.mem_id is None or not spec.is_static_shape_tensor:
            return None
        layout = (scalar_type_enum(spec.dtype), *spec.shape, *spec.dim_order)
        return self.planned.get((spec.mem_id, spec.mem_offset, *layout))


def _placement(tensor: Table) -> tuple[int, ...]:
    place = tensor["allocation_info"]
    offset = place["memory_offset_high"] << 32 | place["memory_offset_low"]
    layout = (tensor["scalar_type"], *tensor["sizes"], *tensor["dim_order"])
    return (place["memory_id"], offset, *layout)
