"""Lists the nodes of an ETRecord, as far as its maps tell where each went."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable

from numgap.devtools.etdump.clock import Clock
from numgap.devtools.etdump.link import Link, kernels_of, operators_of
from numgap.devtools.etdump.placement import InstructionMap, is_view
from numgap.devtools.profile.node_times import median_time
from numgap.formats.executorch.etrecord import Method, Record
from numgap.formats.executorch.etrecord_graph import RecordNode, Value
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND
from numgap.pipeline.delegation.timing import Timer
from numgap.results.delegation import DelegationNode, Lowered, Partition, Refusal, is_bookkeeping
from numgap.results.source.inherited_places import earlier_ops
from numgap.targets.executorch.delegation.leftovers import (
    ACCEPTED,
    ASKED_AFTERWARDS,
    without_partitioner,
)

_Ask = Callable[[RecordNode], tuple[Refusal, str] | None]


def list_record_nodes(record: Record, timer: Timer, *, for_xnnpack: bool) -> Lowered:
    links = timer.links(record)
    lowered = Lowered()
    # A damaged graph is refused before ExecuTorch is imported.
    for method in record.methods.values():
        record.graph(method.lowered_graph)
    backends = {call.backend for m in record.methods.values() for call in m.delegates.values()}
    can_ask = for_xnnpack or XNNPACK_BACKEND in backends
    if can_ask and importlib.util.find_spec("executorch") is None:
        can_ask = False
        lowered.notes.append('Reasons need ExecuTorch: pip install ".[executorch]".')
    elif can_ask:
        lowered.notes.append(ASKED_AFTERWARDS)
    for method in record.methods.values():
        ask = _asking(record, method) if can_ask else None
        own = [link for link in links if link.method is method]
        kernels = {i: name for link in own for i, name in kernels_of(link.block, method).items()}
        listed = _add_method(lowered, record, method, kernels, ask, backends)
        for link in own:
            _add_times(lowered, listed, link, timer.clock)
    lowered.notes.append(timer.note)
    if unknown := sum(node.delegated is None for node in lowered.nodes):
        lowered.notes.append(f"The record does not tell where {unknown} nodes run. A dump may.")
    return lowered


def _asking(record: Record, method: Method) -> _Ask:
    from numgap.targets.executorch.delegation.partition_watch import ask_afterwards
    from numgap.targets.executorch.etrecord.programs import RebuiltGraph

    rebuilt = RebuiltGraph(record, method.lowered_graph)
    ask = ask_afterwards(rebuilt.program)
    return lambda node: ask(rebuilt.node_of[node])


def _add_method(
    lowered: Lowered,
    record: Record,
    method: Method,
    kernels: dict[int, str],
    ask: _Ask | None,
    backends: set[str],
) -> dict[RecordNode, DelegationNode]:
    graph = record.graph(method.lowered_graph)
    operators = operators_of(graph)
    counted = [n for n in graph.nodes if not is_bookkeeping(n.op, returns_tensor=_has_tensor(n))]
    refusals = {node: ask(node) for node in counted if ask and node.call is None}
    only_xnnpack = backends <= {XNNPACK_BACKEND}

    def is_delegable(node: RecordNode) -> bool | None:
        why = refusals.get(node)
        # Options widen the types that XNNPACK takes, and a Q/DQ pair goes with its neighbour.
        is_firm = why and why[0] in ("operator", "dtype", "constraint")
        is_bf16 = any(value.dtype == "bfloat16" for value in (*node.inputs, *node.outputs))
        return False if only_xnnpack and is_firm and not is_bf16 else None

    placement = InstructionMap(graph, method, kernels, is_delegable)
    # Another release or other options may have taken what the default partitioner refuses.
    if any(placement.choices.get(node) == {None} and not is_view(node) for node in counted):
        placement = InstructionMap(graph, method, kernels)
    numbers = {i: len(lowered.partitions) + n for n, i in enumerate(sorted(method.delegates))}
    lowered.partitions += [Partition(method.delegates[i].backend, method.name, i) for i in numbers]
    names: dict[RecordNode | None, str] = {}
    taken: set[str] = set()
    listed = {}
    for node in counted:
        names[node] = f"{node.name}#{len(names)}" if node.name in taken else node.name
        taken.add(names[node])
        choices = placement.choices.get(node, set())
        answers: set[bool | None] = {choice in numbers for choice in choices}
        # A record lists no instruction inside a branch, where XNNPACK takes nothing.
        answers = answers or {False if only_xnnpack else None}
        [only] = choices if len(choices) == 1 else [None]
        sources = (names.get(v.producer) if v.producer else v.name for v in node.inputs)
        place = operators[node]
        item = DelegationNode(
            name=names[node],
            op=node.op,
            delegated=node.call is not None or (answers.pop() if len(answers) == 1 else None),
            inputs=list(dict.fromkeys(name for name in sources if name)),
            result=", ".join(map(_describe, node.outputs)),
            method=method.name,
            module=place.module,
            lowered_from=earlier_ops(node.op, node.ancestors),
            lines=[place.source] if place.source else [],
            partition=numbers.get(only) if only is not None else None,
            inside=names.get(node.parent),
            instruction=None if only in numbers else only,
        )
        if item.delegated is False:
            why = (refusals.get(node) or ACCEPTED) if ask else without_partitioner(bool(backends))
            item.cause, item.reason = why
        listed[node] = item
    lowered.nodes += listed.values()
    return listed


def _add_times(
    lowered: Lowered, listed: dict[RecordNode, DelegationNode], link: Link, clock: Clock
) -> None:
    """Nodes that an instruction may equally be share its time. One without any takes none."""
    calls = {p.instruction: p for p in lowered.partitions if p.method == link.method.name}
    times = {node: 0.0 for node in listed if link.placement.choices.get(node) == {None}}
    for step in (step for step in link.block.instructions.values() if step.timed):
        time = median_time(link.block, step, clock)
        if step.number in calls:
            calls[step.number].time_ms = time
            continue
        nodes = [node for node in link.nodes(step) if node in listed]
        for node in nodes:
            times[node] = times.get(node, 0.0) + time / len(nodes)
    for node, time in times.items():
        listed[node].time_ms = time


def _has_tensor(node: RecordNode) -> bool:
    return any(value.shape is not None for value in node.outputs)


def _describe(value: Value) -> str:
    return f"{value.dtype or ''}{list(value.shape or ())}".replace("None", "?")
