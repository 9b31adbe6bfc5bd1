"""Matches a block of runs to one method of a record, and collects evidence against the pair."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from numgap.devtools.etdump import coreml_events, xnnpack_kernels
from numgap.devtools.etdump.blocks import Block, Instruction
from numgap.devtools.etdump.logged_tensors import TensorSpots, may_be_result
from numgap.devtools.etdump.placement import InstructionMap, is_fused, may_run_as, plain_name
from numgap.devtools.etdump.xnnpack_kernels import rules_out
from numgap.formats.coreml.blob import COREML_BACKEND
from numgap.formats.executorch.etrecord import Method
from numgap.formats.executorch.etrecord_graph import RecordGraph, RecordNode
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND
from numgap.results.source.inherited_places import borrow_places
from numgap.results.source.provenance import Operator, module_path
from numgap.results.source.stack_frames import innermost_line

# Kernels that are added after the record's graph is taken.
ADDED_LATE = {"copy", "clone", "et_view", "et_copy_index", "h2d_copy", "d2h_copy"}


def operators_of(graph: RecordGraph) -> dict[RecordNode, Operator]:
    operators: dict[RecordNode, Operator] = {}
    for node in graph.nodes:
        module, source = module_path(node.module_stack), innermost_line(node.stack_trace)
        if node.parent is not None:
            outer = operators[node.parent]
            module, source = module or outer.module, source or outer.source
        operators[node] = Operator(node.name, node.op, module, node.short_name, source)
    return borrow_places(operators, lambda n: [v.producer for v in n.inputs if v.producer])


class MethodGraph:
    """Holds what all blocks of one method share."""

    def __init__(self, method: Method, graph: RecordGraph) -> None:
        self.method, self.graph = method, graph
        self.operators = operators_of(graph)
        self.nested = [node for node in graph.nodes if node.parent is not None]
        self._placements: dict[frozenset[tuple[int, str]], InstructionMap] = {}

    def placement(self, block: Block) -> InstructionMap:
        kernels = kernels_of(block, self.method)
        key = frozenset(kernels.items())
        if key not in self._placements:
            self._placements[key] = InstructionMap(
                self.graph, self.method, kernels, fits=functools.partial(may_be_result, block)
            )
        return self._placements[key]


def kernels_of(block: Block, method: Method) -> dict[int, str]:
    steps = (step for step in block.instructions.values() if step.number in method.handles)
    return {step.number: step.kernel_name for step in steps if step.kernel_name}


class Link:
    def __init__(self, block: Block, shared: MethodGraph) -> None:
        self.block, self.method, self.graph = block, shared.method, shared.graph
        self.operators, self._nested = shared.operators, shared.nested
        self.placement = shared.placement(block)
        self._inner: dict[int, dict[int | str, list[RecordNode]] | None] = {}

    def backend(self, step: Instruction) -> str | None:
        call = self.method.delegates.get(step.number)
        return call.backend if call else None

    def nodes(self, step: Instruction) -> list[RecordNode]:
        """Return the nodes that the instruction runs, or may run."""
        if step.number in self.method.handles:
            if members := self.placement.members(step.number):
                return members
            handles = set(self.method.handles_of(step.number))
            return [node for node in self.graph.nodes if node.handle in handles]
        # A record lists no instruction inside a branch, and none that a late pass has rewritten.
        name = plain_name(step.kernel_name)
        unlisted = [*self._nested, *self.placement.members(None)]
        alike = [node for node in unlisted if plain_name(node.short_name) == name]
        if not alike and is_fused(step.kernel_name):
            alike = [node for node in unlisted if plain_name(node.short_name) in name.split("_")]
        return [] if name in ADDED_LATE else alike

    def inner_nodes(self, step: Instruction, identifier: int | str) -> list[RecordNode]:
        """Return the nodes behind one of a delegate's own events, if they are certain."""
        return (self._inner_of(step) or {}).get(identifier, [])

    @functools.cached_property
    def spots(self) -> TensorSpots:
        return TensorSpots(
            self.block, self.graph, self.placement, self.inner_nodes, self.method.delegates
        )

    @functools.cached_property
    def conflict(self) -> str | None:
        """The first sign that the runs are not of this method."""
        return next(self._conflicts(), None)

    def _inner_of(self, step: Instruction) -> dict[int | str, list[RecordNode]] | None:
        if step.number not in self._inner:
            self._inner[step.number] = self._match_inner(step)
        return self._inner[step.number]

    def _match_inner(self, step: Instruction) -> dict[int | str, list[RecordNode]] | None:
        call = self.method.delegates.get(step.number)
        if call is None or not (step.inner or step.inner_logged):
            return {}
        members = self.nodes(step)
        if call.backend == XNNPACK_BACKEND and not call.identifiers:
            names = [str(name) for name in step.inner]
            if not names:
                return {}
            matched = xnnpack_kernels.match_kernels(names, members, self.placement.is_certain)
            if matched is None:
                return None
            return {name: [node] for name, node in zip(step.inner, matched, strict=True) if node}
        if call.backend == COREML_BACKEND:
            return coreml_events.nodes_by_symbol(members, call.identifiers)
        by_event = {}
        for identifier in (*step.inner, *step.inner_logged):
            handles = handles_behind(str(identifier), call.identifiers)
            by_event[identifier] = [node for node in members if node.handle in handles]
        return by_event

    def _conflicts(self) -> Iterator[str]:
        steps, listed = self.block.instructions, self.method.handles
        if any(step.call for step in steps.values()):
            # Operators and delegates are profiled together, or not at all.
            for number in sorted(listed.keys() - steps.keys()):
                yield f"the record has an instruction {number}, which never ran"
        for step in steps.values():
            if found := self._conflict_at(step):
                yield f"instruction {step.number} {found}"
        yield from self.spots.conflicts

    def _rules_out(self, step: Instruction, nodes: list[RecordNode]) -> bool:
        is_sure = self.placement.is_certain
        sure = [
            n.short_name
            for n in nodes
            if is_sure(n) and any(v.kind != "constant" for v in n.inputs)
        ]
        return rules_out(list(map(str, step.inner)), [node.short_name for node in nodes], sure)

    def _stray_symbol(self, step: Instruction) -> int | str | None:
        """Tensors are logged only under known symbols. Timed operations may have no handle."""
        known = self.method.delegates[step.number].identifiers
        is_unknown = known and len(step.inner) > 2 and known.keys().isdisjoint(step.inner)
        events = (*step.inner_logged, *(step.inner if is_unknown else ()))
        return next((symbol for symbol in events if symbol not in known), None)

    def _conflict_at(self, step: Instruction) -> str | None:
        backend = self.backend(step)
        ran = "a delegate" if step.is_delegate else step.kernel_name or "an operator"
        if step.number not in self.method.handles:
            is_added = not step.is_delegate and plain_name(step.kernel_name) in {"", *ADDED_LATE}
            is_added = is_added or is_fused(step.kernel_name) or bool(self.nodes(step))
            is_nested = self._nested and (self.block.has_jumps or not step.timed)
            return None if is_added or is_nested else f"ran {ran}, and the record has nothing there"
        nodes = self.nodes(step)
        if step.is_delegate != bool(backend) and step.timed:
            return f"ran {ran}, and the record has {backend or _names(nodes)} there"
        if step.kernel_name and nodes and not any(may_run_as(n, step.kernel_name) for n in nodes):
            return f"ran {ran}, and the record has {_names(nodes)} there"
        if backend == COREML_BACKEND and (stray := self._stray_symbol(step)):
            return f"logged {stray}, which the record's Core ML program does not have"
        is_xnnpack = backend == XNNPACK_BACKEND and step.inner
        if is_xnnpack and (self._inner_of(step) is None or self._rules_out(step, nodes)):
            return f"ran kernels in XNNPACK that the record's {_names(nodes)} cannot give"
        return None


def handles_behind(identifier: str, known: dict[str, list[int]]) -> list[int]:
    """Some delegates add to a name when they log it, as in `aten_add:OpId_7 (cycles)`."""
    if identifier in known:
        return known[identifier]
    found = [
        name
        for name in known
        if not name.isdecimal() and identifier.startswith(name)
        if not (identifier[len(name)].isalnum() or identifier[len(name)] == "_")
    ]
    return known[max(found, key=len)] if found else []


def _names(nodes: list[RecordNode]) -> str:
    names = list(dict.fromkeys(node.op for node in nodes))
    return ", ".join(names[:4]) + ", ..." * (len(names) > 4) or "another operator"
