"""Matches a built program's values, inside its delegates and outside, to the reference graph."""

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
    match_results,
    symbol_of,
    symbols_by_handle,
)
from numgap.formats.executorch.etrecord_graph import RecordNode, Value
from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_method import PteMethod
from numgap.frontend.export.inlined_graph import delegate_border, is_delegate_call, lowered_module
from numgap.ir.graph import ReferenceGraph, Role
from numgap.ir.trace import Kernel
from numgap.ir.traits import is_quantized_weight
from numgap.op_traits import REARRANGING, base_name
from numgap.targets.coreml.conversion_watch import read_copy
from numgap.targets.coreml.edge_nodes import plain_nodes
from numgap.targets.coreml.kernels import Kernels
from numgap.targets.coreml.partitions import MilPartition, in_float32, read_partitions, with_handles
from numgap.targets.coreml.plan import MilProbe, MilProbePlan, Plans
from numgap.targets.coreml.simulator.method_runner import write_stand_in
from numgap.targets.executorch.probing.dataflow import (
    Dataflow,
    Flow,
    buffer_values,
    instruction_of,
    producer_of,
    short_name,
)
from numgap.targets.executorch.target import BUILT_ELSEWHERE
from numgap.traversal import reachable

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
        return Plans(MilProbePlan(kernels=outputs), notes=(BUILT_ELSEWHERE,))
    dataflow = Dataflow(emitted, graph)
    if dataflow.quantizes_beyond(graph):
        return Plans(MilProbePlan(), quantizes_unseen=True)
    copies = [read_copy(path.parent, partition.blob) for partition in shipped]
    planner, converted = _MilPlanner(pte, emitted, dataflow, graph), in_float32(shipped, copies)
    for index, (_, call) in planner.calls.items():
        if lowered_module(call).backend_id != COREML_BACKEND:
            write_stand_in(path.parent, index, lowered_module(call))
    shipped = list(map(with_handles, shipped, copies))
    notes = () if all(partition.handles for partition in shipped) else (_NO_DEBUG_INFO,)
    return Plans(planner.plan(shipped), planner.plan(converted) if converted else None, notes=notes)


class _MilPlanner:
    def __init__(
        self, pte: PteFile, emitted: ExportedProgram, dataflow: Dataflow, graph: ReferenceGraph
    ) -> None:
        self._emitted, self._dataflow, self._graph = emitted, dataflow, graph
        self._method = PteMethod(pte)
        self.calls: dict[int, tuple[int, Node]] = {
            instruction.delegate: (instruction.number, call)
            for call in filter(is_delegate_call, emitted.graph.nodes)
            if (instruction := instruction_of(call, self._method))
        }
        """The instruction number and the node of each delegate."""

    def plan(self, partitions: Sequence[MilPartition]) -> MilProbePlan:
        plan, buffers = MilProbePlan(), buffer_values(self._emitted, self._method)
        outer, inner = list(self._match_outside(plan)), []
        for partition in (partition for partition in partitions if partition.index in self.calls):
            number, call = self.calls[partition.index]
            for name, variable in self._match_inside(plan, call, partition).items():
                inner.append((number, name, MilProbe("variable", partition.index, variable)))
        # A Q/DQ pair shows as integers and again as floats, and the later reading stands.
        readings = sorted([*inner, *outer], key=lambda reading: reading[0])
        seen = plan.probes = {name: probe for _, name, probe in readings}
        for op in self._graph.with_role(Role.STATE_READ):
            if (index := buffers.get(op.attribute)) is not None:
                plan.probes = {op.name: MilProbe("buffer", index)} | plan.probes
        for op in self._graph.with_role(Role.OUTPUT):
            # An output that is not simply an observed tensor may come from anywhere.
            if not seen.keys() >= set(op.inputs):
                plan.kernels[op.name] = dataclasses.replace(_whole(partitions), opaque=False)
        return plan

    def _match_outside(self, plan: MilProbePlan) -> Iterator[tuple[int, str, MilProbe]]:
        """Describe the kernels outside Core ML, and yield each instruction's probes."""
        for node, flow in self._dataflow.outer.items():
            is_item = node.target is operator.getitem
            source = producer_of(node) if is_item else node
            instruction = instruction_of(source, self._method)
            if instruction is None or flow.name is None or not self._is_wanted(flow):
                continue
            place: Any = node.args[1] if is_item else 0
            yield instruction.number, flow.name, MilProbe("result", instruction.number, "", place)
            if flow.call is None or lowered_module(flow.call).backend_id != COREML_BACKEND:
                plan.kernels[flow.name] = Kernel(
                    f"PyTorch {flow.op if flow.call else short_name(source)}"
                )

    def _match_inside(
        self, plan: MilProbePlan, call: Node, partition: MilPartition
    ) -> dict[str, str]:
        """Describe the partition's kernels, and return the variables to read."""
        nodes, values = plain_nodes(lowered_module(call).original_module)
        inner = _variables_of(nodes, partition)
        border = dict(zip(delegate_border(call)[1], partition.outputs, strict=False))
        flows = [flow for flow in self._dataflow.flows if flow.call is call]
        matched = {
            flow: variable
            for flow in flows
            if flow.name and flow.node in values and self._is_wanted(flow)
            if (variable := border.get(flow.node) or inner.get(values[flow.node]))
        }
        state = dict(self._state_variables(partition))
        # An output is a cast of the variable that the partition itself goes on with.
        twins = {inner[values[f.node]] for f in matched if values[f.node] in inner}
        observed = {*matched.values(), *twins, *state.values()}
        symbols = symbols_by_handle(partition.handles)
        kernels = Kernels(partition, observed)
        for flow, variable in matched.items():
            value = values[flow.node]
            node, twin = value.producer, inner.get(value, variable)
            assert flow.name is not None and node is not None
            absorbed = list(absorbed_by(node, symbols))
            kernel = kernels.describe(
                [variable, twin],
                fused=any(map(_computes, absorbed)),
                is_quantized=any(map(_reads_quantized_weight, (node, *absorbed))),
                computes=any(map(_computes, (node, *absorbed))),
            )
            plan.kernels[flow.name] = dataclasses.replace(kernel, opaque=not partition.handles)
        for name, variable in state.items():
            kernel = kernels.describe([variable], fused=False, is_quantized=False)
            plan.kernels[name] = dataclasses.replace(kernel, name="Core ML state")
        if partition.has_float16:
            for flow in (flow for flow in flows if flow.node in border and flow not in matched):
                self._spread_rounding(plan, flow)
        return {str(f.name): v for f, v in matched.items() if f.node not in border} | state

    def _state_variables(self, partition: MilPartition) -> Iterator[tuple[str, str]]:
        """Yield the variables that each state holds at the start of a call and is given last."""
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
        for flow in reachable([leaving], lambda flow: () if flow.name else flow.users):
            if flow.name:
                kernel = plan.kernels.get(flow.name, Kernel("Core ML"))
                plan.kernels[flow.name] = dataclasses.replace(kernel, precision="float16")

    def _is_wanted(self, flow: Flow) -> bool:
        return not is_quantized_weight(self._graph.ops[str(flow.name)])


def _computes(node: RecordNode) -> bool:
    return base_name(node.op) not in REARRANGING


def _whole(partitions: Sequence[MilPartition]) -> Kernel:
    """Describe all the delegates as one kernel, for where nothing more is known."""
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

    matched = match_results(nodes, partition.handles, layout_of)
    return {value: results[output].name for value, output in matched.items()}


def _reads_quantized_weight(node: RecordNode) -> bool:
    """It reads a weight that the model itself dequantizes."""
    for value in node.inputs:
        source = value.producer
        while source and "dequantize" not in source.op and len(source.inputs) == 1:
            source = source.inputs[0].producer
        if source and "dequantize" in source.op and is_constant(source):
            return True
    return False


def _plain(name: str) -> str:
    """Spell a name as the converter does, which replaces what is no letter or digit."""
    return re.sub(r"\W", "_", name)
