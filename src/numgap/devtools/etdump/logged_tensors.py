"""Says which value of a record's graph each logged tensor is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from numgap.devtools.etdump.blocks import Block, Columns, Instruction
from numgap.devtools.etdump.placement import InstructionMap, is_fused, is_view
from numgap.formats.coreml.blob import COREML_BACKEND
from numgap.formats.coreml.symbols import Output, TypeAndShape, match_results, operator_of
from numgap.formats.executorch.etdump import LoggedTensor
from numgap.formats.executorch.etrecord import DelegateCall
from numgap.formats.executorch.etrecord_graph import RecordGraph, RecordNode, Value
from numgap.traversal import reachable


@dataclass(frozen=True)
class Spot:
    column: int
    item: int
    """Its place in the event's list of tensors."""
    step: Instruction | None
    """None for one of the run's outputs."""
    identifier: int | str | None = None
    is_viewed: bool = False
    """The value is a view of the logged tensor, with a shape of its own."""

    def tensor(self, block: Block, run: int) -> LoggedTensor | None:
        tensors = block.tensors(self.column, run)
        return tensors[self.item] if self.item < len(tensors) else None


_Found = list[tuple[Spot, LoggedTensor]]


class TensorSpots:
    def __init__(
        self,
        block: Block,
        graph: RecordGraph,
        placement: InstructionMap,
        inner_nodes: Callable[[Instruction, int | str], list[RecordNode]],
        delegates: Mapping[int, DelegateCall],
    ) -> None:
        self._block, self._placement = block, placement
        self.of: dict[Value, Spot] = {}
        """Results, in execution order."""
        self.inputs: dict[Value, list[Spot]] = {}
        """For each of the model's inputs that a delegate logged: the tensors that it may be."""
        self.outputs: list[Spot | None] = [None] * len(graph.outputs)
        self.handovers: list[tuple[Spot, list[Spot]]] = []
        """A result, and the logged arguments of a delegate that reads it."""
        self.conflicts: list[str] = []
        self.unmatched: list[str] = []
        for step in block.instructions.values():
            members = placement.members(step.number)
            call = delegates.get(step.number)
            if call and call.backend == COREML_BACKEND and step.inner_logged:
                self._match_symbols(step, members, call)
            else:
                for identifier, columns in step.inner_logged.items():
                    self._match_inner(step, identifier, columns, inner_nodes(step, identifier))
            if not (members and step.logged):
                continue
            if not all(map(placement.is_certain, members)):
                if any(_ends_operator(value) for node in members for value in node.outputs):
                    self.unmatched.append(f"instruction {step.number}: its nodes are not certain")
            elif members[0].call is not None or step.is_delegate or len(members) > 1:
                self._match_call(step, members)
            else:
                self._match_kernel(step, members[0])
        self._match_outputs(graph.outputs)
        self._follow_views(placement.nodes)

    def _found(self, step: Instruction | None, columns: Columns) -> _Found:
        return [
            (Spot(column, item, step), tensor)
            for column in columns
            for item, tensor in enumerate(self._block.tensors(column))
        ]

    def _match_kernel(self, step: Instruction, node: RecordNode) -> None:
        values, found = _tensors(node.outputs), self._found(step, step.logged)
        # A fused kernel has the handle of one of its operators and the result of another.
        if is_fused(step.kernel_name):
            self.unmatched.append(f"instruction {step.number}: {step.kernel_name} is fused")
        elif _all_fit(values, found):
            self.of |= {value: spot for value, (spot, _) in zip(values, found, strict=True)}
        else:
            self._disagree(f"instruction {step.number}", values, found, len(values) == len(found))

    def _match_call(self, step: Instruction, members: list[RecordNode]) -> None:
        """The runtime logs a delegate's arguments: its inputs, and then its outputs."""
        inside = set(members)
        produced = (value for node in members for value in _tensors(node.outputs))
        results = [v for v in produced if v.is_output or not inside.issuperset(v.users)]
        found = self._found(step, step.logged)
        given, returned = found[: len(found) - len(results)], found[len(found) - len(results) :]
        if not _all_fit(results, returned):
            is_absent = any(not any(fits(v, tensor) for _, tensor in found) for v in results)
            self._disagree(f"instruction {step.number}", results, returned, is_absent)
            return
        for value, (spot, tensor) in zip(results, returned, strict=True):
            rivals = (other for other in results if other is not value and fits(other, tensor))
            if all(_has_fixed_order(value, other, inside) for other in rivals):
                self.of[value] = spot
        read = dict.fromkeys(value for node in members for value in _tensors(node.inputs))
        arguments = [spot for spot, _ in given]
        for value in (value for value in read if value.producer not in inside and arguments):
            if value in self.of:
                self.handovers.append((self.of[value], arguments))
            # The order of the inputs differs between releases of torch, and so only shapes tell.
            alike = [
                spot for spot, tensor in given if value.kind == "input" and fits(value, tensor)
            ]
            if alike and len(alike) < len(self.inputs.get(value, [*alike, None])):
                self.inputs[value] = alike

    def _match_inner(
        self, step: Instruction, identifier: int | str, columns: Columns, nodes: list[RecordNode]
    ) -> None:
        found = self._found(step, columns)
        values = _tensors(nodes[-1].outputs)[: len(found)] if nodes else []
        if not _all_fit(values, found, any_float=True):
            self.unmatched.append(f"{identifier} in instruction {step.number}: it fits no node")
            return
        # Of the steps that one operator was split into, the last has its result.
        for value, (spot, _) in zip(values, found, strict=True):
            self.of[value] = replace(spot, identifier=identifier)

    def _match_symbols(
        self, step: Instruction, members: list[RecordNode], call: DelegateCall
    ) -> None:
        """Core ML logs the first output of one operation for each handle, in no fixed order."""
        found = {
            Output(str(symbol)): item
            for symbol, columns in step.inner_logged.items()
            for item in self._found(step, columns)[:1]
        }

        def layout_of(output: Output) -> TypeAndShape | None:
            return (found[output][1].dtype, found[output][1].shape) if output in found else None

        inside = set(members)
        nodes = [node for node in self._placement.nodes if node in inside]
        matched = match_results(nodes, call.identifiers, layout_of)
        for value, output in matched.items():
            if value.producer and self._placement.is_certain(value.producer):
                self.of[value] = replace(found[output][0], identifier=output.symbol)
        self.unmatched += [
            f"{symbol} in instruction {step.number}: it is not known to be a result of the model"
            for symbol, _ in sorted(found.keys() - set(matched.values()))
            if operator_of(symbol) != "cast"
        ]

    def _match_outputs(self, outputs: list[Value | None]) -> None:
        wanted = [(i, v) for i, v in enumerate(outputs) if v is not None and v.shape is not None]
        found = self._found(None, self._block.outputs)
        if found and len(found) < len(wanted):
            self.conflicts.append(f"a run returns {len(found)} tensors, not {len(wanted)}")
            return
        # Inputs that the model changes are returned ahead of its own outputs.
        for (index, value), own in zip(reversed(wanted), reversed(found), strict=False):
            if fits(value, own[1]):
                self.outputs[index] = own[0]
            else:
                self._disagree(f"output {index}", [value], [own], True)

    def _follow_views(self, nodes: list[RecordNode]) -> None:
        for node in nodes:
            if is_view(node) and self._placement.choices[node] == {None} and node.inputs:
                spot = self.of.get(node.inputs[0])
                if spot and node.inputs[0].kind == "result" and node.outputs:
                    self.of[node.outputs[0]] = replace(spot, is_viewed=True)

    def _disagree(self, place: str, values: list[Value], found: _Found, is_proof: bool) -> None:
        logged, wanted = _describe([tensor for _, tensor in found]), _describe(values)
        text = f"{place} logged {logged}, and the record has {wanted}"
        (self.conflicts if is_proof else self.unmatched).append(text)


def may_be_result(block: Block, node: RecordNode, instruction: int) -> bool:
    step = block.instructions.get(instruction)
    logged = [
        tensor for column in (step.logged if step else ()) for tensor in block.tensors(column)
    ]
    values = _tensors(node.outputs)
    return not logged or (len(values) == len(logged) and all(map(fits, values, logged)))


def fits(value: Value, tensor: LoggedTensor, *, any_float: bool = False) -> bool:
    """`any_float` is for a delegate's own tensors, whose numbers may be of another width."""
    both_float = any_float and "float" in tensor.dtype and "float" in (value.dtype or "")
    is_narrowed = any_float and (value.dtype, tensor.dtype) == ("int64", "int32")
    has_dtype = value.dtype in (None, tensor.dtype) or both_float or is_narrowed
    return has_dtype and value.has_shape(tensor.shape)


def _ends_operator(value: Value) -> bool:
    handle = value.producer.handle if value.producer else None
    return value.is_output or any(user.handle != handle for user in value.users)


def _has_fixed_order(first: Value, second: Value, inside: set[RecordNode]) -> bool:
    """A record gives the order of a delegate's handles, but not of the nodes that share one."""
    a, b = first.producer, second.producer
    assert a is not None and b is not None
    if a.handle != b.handle or a.inputs == b.inputs:
        return True

    def sources(node: RecordNode) -> list[RecordNode]:
        return [v.producer for v in node.inputs if v.producer and v.producer in inside]

    return a in reachable([b], sources) or b in reachable([a], sources)


def _all_fit(values: list[Value], found: _Found, *, any_float: bool = False) -> bool:
    return len(values) == len(found) and all(
        fits(value, tensor, any_float=any_float)
        for value, (_, tensor) in zip(values, found, strict=True)
    )


def _tensors(values: list[Value]) -> list[Value]:
    return [value for value in values if value.shape is not None]


def _describe(tensors: Sequence[Value | LoggedTensor]) -> str:
    shapes = (str(list(tensor.shape or ())).replace("None", "?") for tensor in tensors[:3])
    return ", ".join(f"{t.dtype}{s}" for t, s in zip(tensors, shapes, strict=False)) or "no tensor"
