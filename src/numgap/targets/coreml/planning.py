"""Ties a built program's values, inside its delegates and outside, to the reference graph."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from numgap.errors import NumgapError
from numgap.formats.coreml.blob import COREML_BACKEND
from numgap.formats.coreml.mil import Variable
from numgap.formats.coreml.symbols import (
    Output,
    TypeAndShape,
    absorbed_by,
    is_constant,
    symbol_of,
    symbols_by_handle,
    tie_results,
)
from numgap.formats.executorch.etrecord_graph import RecordNode, Value
from numgap.formats.executorch.pte import PteFile
from numgap.frontend.export.inlined_graph import delegate_border, is_delegate_call, lowered_module
from numgap.ir.graph import ReferenceGraph, Role
from numgap.ir.trace import Kernel
from numgap.targets.coreml.conversion_watch import read_copy
from numgap.targets.coreml.edge_nodes import plain_nodes
from numgap.targets.coreml.kernels import Kernels
from numgap.targets.coreml.partitions import MilPartition, in_float32, read_partitions, with_handles
from numgap.targets.coreml.plan import MilProbePlan, Plans
from numgap.targets.coreml.simulator.other_delegates import write_stand_in
from numgap.targets.executorch.probing.dataflow import Dataflow, Flow, producer_of, short_name

_MOVES = ("view", "permute", "squeeze", "unsqueeze", "expand", "clone", "_clone", "_to_", "alias")
_NO_DEBUG_INFO = "A Core ML partition has no debug information, so only its outputs were seen."


def make_plans(path: Path, emitted: ExportedProgram | None, graph: ReferenceGraph) -> Plans:
    """`emitted` is the graph behind the program at `path`, if it is known."""
    pte = PteFile.open(path)
    try:
        shipped = read_partitions(pte)
    except NumgapError:
        # Its nodes can still be listed. Running it fails with the same error.
        return Plans(MilProbePlan())
    if emitted is None:
        outputs = dict.fromkeys((op.name for op in graph.with_role(Role.OUTPUT)), _whole(shipped))
        note = "lower() gave bytes built elsewhere: only outputs were seen."
        return Plans(MilProbePlan(kernels=outputs, notes=[note]))
    dataflow = Dataflow(emitted, graph)
    if dataflow.quantizes_beyond(graph):
        return Plans(MilProbePlan(), quantizes_unseen=True)
    copies = [read_copy(path.parent, partition.blob) for partition in shipped]
    planner, converted = _MilPlanner(pte, emitted, dataflow, graph), in_float32(shipped, copies)
    for index, call in planner.calls.items():
        if lowered_module(call).backend_id != COREML_BACKEND:
            write_stand_in(path.parent, index, lowered_module(call))
    plan = planner.plan(list(map(with_handles, shipped, copies)))
    return Plans(plan, None if converted is None else planner.plan(converted))


class _MilPlanner:
    def __init__(
        self, pte: PteFile, emitted: ExportedProgram, dataflow: Dataflow, graph: ReferenceGraph
    ) -> None:
        self._emitted, self._dataflow, self._graph = emitted, dataflow, graph
        self._method = pte.method("forward")
        self._instructions = [i["instr_args"] for i in self._method["chains"][0]["instructions"]]
        self._operators = [entry["name"] for entry in self._method["operators"]]
        self.calls: dict[int, Node] = {
            self._instructions[number].table["delegate_index"]: call
            for call in filter(is_delegate_call, emitted.graph.nodes)
            if (number := self._instruction(call)) is not None
        }
        """By delegate."""

    def plan(self, partitions: Sequence[MilPartition]) -> MilProbePlan:
        plan = MilProbePlan()
        self._tie_outside(plan)
        self._tie_buffers(plan)
        for partition in partitions:
            if call := self.calls.get(partition.index):
                plan.variables[partition.index] = self._tie_inside(plan, call, partition)
        seen = set[str]().union(*plan.variables.values(), *plan.results.values())
        for op in self._graph.with_role(Role.OUTPUT):
            # An output that is not simply an observed tensor may come from anywhere.
            if not seen.issuperset(op.inputs):
                plan.kernels[op.name] = dataclasses.replace(_whole(partitions), opaque=False)
        return plan

    def _tie_outside(self, plan: MilProbePlan) -> None:
        for node, flow in self._dataflow.outer.items():
            is_item = node.target is operator.getitem
            source = producer_of(node) if is_item else node
            number = self._instruction(source)
            if number is None or flow.name is None or not self._is_wanted(flow):
                continue
            # A rounding shows as codes and again as floats, and the later reading stands.
            place: Any = node.args[1] if is_item else 0
            plan.results.setdefault(number, {})[flow.name] = place
            if flow.call is None or lowered_module(flow.call).backend_id != COREML_BACKEND:
                plan.kernels[flow.name] = Kernel(
                    f"PyTorch {flow.op if flow.call else short_name(source)}"
                )

    def _tie_buffers(self, plan: MilProbePlan) -> None:
        buffers = self._emitted.graph_signature.inputs_to_buffers
        placeholders = self._emitted.graph.find_nodes(op="placeholder")
        specs = {buffers[n.name]: n.meta["spec"] for n in placeholders if n.name in buffers}
        for op in self._graph.with_role(Role.STATE_READ):
            spec = specs.get(op.attribute)
            for index, entry in enumerate(self._method["values"] if spec else ()):
                kind, table = entry["val"]
                place = table["allocation_info"] if kind == "Tensor" else None
                own = place and (place["memory_id"], place["memory_offset_low"], table["sizes"])
                if spec and own == (spec.mem_id, spec.mem_offset, list(spec.shape)):
                    plan.buffers.setdefault(op.name, index)

    def _tie_inside(
        self, plan: MilProbePlan, call: Node, partition: MilPartition
    ) -> dict[str, str]:
        """Describes the partition's kernels, and returns the variables to read."""
        nodes, values = plain_nodes(lowered_module(call).original_module)
        inner = _variables_of(nodes, partition)
        border = dict(zip(delegate_border(call)[1], partition.outputs, strict=False))
        flows = [flow for flow in self._dataflow.flows if flow.call is call]
        tied = {
            flow: variable
            for flow in flows
            if flow.name and flow.node in values and self._is_wanted(flow)
            if (variable := border.get(flow.node) or inner.get(values[flow.node]))
        }
        state = dict(self._state_variables(partition))
        # An output is a cast of the variable that the partition itself goes on with.
        twins = {inner[values[f.node]] for f in tied if values[f.node] in inner}
        observed = {*tied.values(), *twins, *state.values()}
        symbols = symbols_by_handle(partition.handles)
        kernels = Kernels(partition, observed)
        for flow, variable in tied.items():
            value = values[flow.node]
            node, twin = value.producer, inner.get(value, variable)
            assert flow.name is not None and node is not None
            absorbed = list(absorbed_by(node, symbols))
            kernel = kernels.describe(
                [variable, twin],
                fused=any(not other.short_name.startswith(_MOVES) for other in absorbed),
                is_quantized=any(map(_reads_codes, (node, *absorbed))),
                computes=any(not each.short_name.startswith(_MOVES) for each in (node, *absorbed)),
            )
            plan.kernels[flow.name] = dataclasses.replace(kernel, opaque=not partition.handles)
        for name, variable in state.items():
            kernel = kernels.describe([variable], fused=False, is_quantized=False)
            plan.kernels[name] = dataclasses.replace(kernel, name="Core ML state")
        if partition.has_float16:
            for flow in (flow for flow in flows if flow.node in border and flow not in tied):
                self._spread_rounding(plan, flow)
        if not partition.handles and _NO_DEBUG_INFO not in plan.notes:
            plan.notes.append(_NO_DEBUG_INFO)
        return {str(f.name): v for f, v in tied.items() if f.node not in border} | state

    def _state_variables(self, partition: MilPartition) -> Iterator[tuple[str, str]]:
        """What each state holds at the start of a call, and what it is given last."""
        first: dict[str, str | None] = {}
        last: dict[str, str] = {}
        for op in partition.function.operations:
            if op.kind in ("read_state", "write_state"):
                state = _plain(str(op.inputs["input"][0]))
                first.setdefault(state, op.outputs[0].name if op.outputs else None)
                last |= {} if op.outputs else {state: str(op.inputs["data"][0])}
        for role, found in ((Role.STATE_READ, first), (Role.STATE_WRITE, last)):
            ops = self._graph.with_role(role)
            names = [_plain(op.attribute) for op in ops]
            for buffer, name in zip(ops, names, strict=True):
                if names.count(name) == 1 and (variable := found.get(name)):
                    yield buffer.name, variable

    def _spread_rounding(self, plan: MilProbePlan, leaving: Flow) -> None:
        """A partition may end inside an operator, whose result then has its rounding."""
        pending, seen = [leaving], {leaving}
        while pending:
            flow = pending.pop()
            if flow.name:
                kernel = plan.kernels.get(flow.name, Kernel("Core ML"))
                plan.kernels[flow.name] = dataclasses.replace(kernel, precision="float16")
            else:
                pending += (user for user in flow.users if user not in seen)
                seen.update(flow.users)

    def _is_wanted(self, flow: Flow) -> bool:
        """Weights are not read: their kernels' results show what became of them."""
        op = self._graph.ops[str(flow.name)]
        return not (op.is_weight_qdq or (op.is_constant and "quantize" in op.operator.op))

    def _instruction(self, node: Node) -> int | None:
        """After emission a debug handle is an instruction's number, or is left from before."""
        number: Any = node.meta.get("debug_handle")
        if node.op != "call_function" or number not in range(len(self._instructions)):
            return None
        kind, call = self._instructions[number]
        if kind != "KernelCall":
            return number if kind == "DelegateCall" and is_delegate_call(node) else None
        is_own = self._operators[call["op_index"]].endswith(f"::{short_name(node)}")
        return number if is_own and short_name(node) != "copy_" else None


def _whole(partitions: Sequence[MilPartition]) -> Kernel:
    """Stands for all the delegates, where nothing more is known."""
    parts = [
        Kernels(partition, ()).describe(partition.outputs, fused=False, is_quantized=False)
        for partition in partitions
    ]
    coarsest = max(parts, key=lambda kernel: kernel.weight_error, default=Kernel(""))
    precision = "float16" if any(kernel.precision for kernel in parts) else None
    return dataclasses.replace(coarsest, name="Core ML", opaque=True, precision=precision)


def _variables_of(nodes: list[RecordNode], partition: MilPartition) -> dict[Value, str]:
    constants = partition.function.constants()
    results: dict[Output, Variable] = {
        Output(symbol_of(op.outputs[0].name, op.kind), number): variable
        for op in partition.function.operations
        for number, variable in enumerate(op.outputs)
        if variable.name not in constants
    }

    def layout_of(output: Output) -> TypeAndShape | None:
        return (results[output].dtype, results[output].shape) if output in results else None

    tied = tie_results(nodes, partition.handles, layout_of)
    return {value: results[output].name for value, output in tied.items()}


def _reads_codes(node: RecordNode) -> bool:
    """It reads a weight that the model itself dequantizes."""
    for value in node.inputs:
        source = value.producer
        while source and "dequantize" not in source.op and len(source.inputs) == 1:
            source = source.inputs[0].producer
        if source and "dequantize" in source.op and is_constant(source):
            return True
    return False


def _plain(name: str) -> str:
    """The converter replaces what is no letter or digit."""
    return re.sub(r"\W", "_", name)
