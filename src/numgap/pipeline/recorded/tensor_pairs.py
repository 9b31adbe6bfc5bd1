"""Pairs each result that a run logged with the same result of one of the record's graphs."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from numgap.devtools.etdump.link import handles_behind
from numgap.errors import InputError
from numgap.formats.executorch.etrecord import EDGE, EXPORTED
from numgap.formats.executorch.etrecord_graph import Value
from numgap.frontend.export.exporter import buffers_restored, unlift
from numgap.ir.inputs import Inputs
from numgap.pipeline.recorded.analysis import RecordedAnalysis
from numgap.pipeline.recorded.logged_runs import RecordedRun, same_inputs

DebugHandles = tuple[int, ...]


class TensorPair(NamedTuple):
    handles: DebugHandles
    reference: torch.Tensor
    recorded: torch.Tensor


@dataclass
class TensorPairs:
    run: int
    pairs: list[TensorPair]
    reference_names: dict[DebugHandles, list[str]]
    runtime_names: dict[DebugHandles, list[str]]
    stack_traces: dict[str, str | None]


def pair_tensors(analysis: RecordedAnalysis, graph_name: str | None) -> TensorPairs:
    history = _history(analysis)
    run = history[-1][0]
    program, origins, handles = _reference(analysis, graph_name)
    values = _run(program, [flat for _, flat in history])
    names: dict[DebugHandles, list[str]] = defaultdict(list)
    for node in program.graph.nodes:
        if (handle := handles.get(node.name)) is not None:
            names[handle,].append(node.name)
    results = dict(_reference_results(analysis, program, origins, values))
    traces = {node.name: node.meta.get("stack_trace") for node in program.graph.nodes}
    found = TensorPairs(run.number, [], dict(names), {}, traces)
    _add_pairs(found, run, results)
    return found


def _history(analysis: RecordedAnalysis) -> list[tuple[RecordedRun, list[Any]]]:
    """Return the run with the record's own inputs, or else the first, after those it needs."""
    is_own = [any(same_inputs(flat, s) for s in analysis.stored[:1]) for _, flat in analysis.runs]
    last = is_own.index(True) if any(is_own) else 0
    return analysis.runs[0 if analysis.has_state else last : last + 1]


def _reference(
    analysis: RecordedAnalysis, name: str | None
) -> tuple[ExportedProgram, Mapping[Node, str], dict[str, int | None]]:
    """Return the program, its node for each lowered node, and its nodes' debug handles."""
    from numgap.targets.executorch.etrecord.programs import RebuiltGraph

    record, method, lowered = analysis.record, analysis.link.method, analysis.lowered
    if name == EXPORTED and analysis.exported is None:
        raise InputError(f"The record has no exported program that is linked. Use {EDGE}.")
    entry = {
        None: EXPORTED if analysis.exported else method.edge_graph,
        EDGE: method.edge_graph,
    }.get(name, name)
    entry = entry if entry in record.graph_names else f"{entry}/{method.name}"
    if entry not in record.graph_names:
        choices = ", ".join(record.graph_names)
        raise InputError(f"The record has no graph {name!r}. Choose from: {choices}.")
    origins: Mapping[Node, str]
    # A graph that is already partitioned does not show the values inside its delegates.
    if entry == EXPORTED or (entry == method.lowered_graph and lowered.opened.calls):
        program, origins = analysis.reference, analysis.origins
    elif entry == method.lowered_graph:
        program, origins = lowered.program, {node: node.name for node in lowered.node_of.values()}
    else:
        other = RebuiltGraph(record, entry)
        top = {
            own: node for own, node in other.node_of.items() if node.graph is other.program.graph
        }
        last = {own.handle: node.name for own, node in top.items()}
        origins = {
            node: last[own.handle] for own, node in lowered.node_of.items() if own.handle in last
        }
        return other.program, origins, {node.name: own.handle for own, node in top.items()}
    handles = {
        origins[node]: own.handle for own, node in lowered.node_of.items() if node in origins
    }
    return program, origins, handles


@torch.no_grad()
def _run(program: ExportedProgram, samples: list[list[Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}

    class Recorder(Interpreter):
        def run_node(self, node: Node) -> Any:
            result = super().run_node(node)
            if node.op == "call_function":
                # A later operator may write to it.
                values[node.name] = pytree.tree_map_only(torch.Tensor, torch.clone, result)
            return result

    with buffers_restored(program):
        module = unlift(program)
        for flat in samples:
            Recorder(module).run(*Inputs(tuple(flat), {}).copy().args, enable_io_processing=False)
    return values


def _reference_results(
    analysis: RecordedAnalysis,
    program: ExportedProgram,
    origins: Mapping[Node, str],
    values: dict[str, Any],
) -> Iterator[tuple[Value, torch.Tensor]]:
    """Yield each value that ends an operator of the reference, with that operator's result."""
    lowered, returned = analysis.lowered, analysis.link.graph.outputs
    ends: dict[str, dict[Value, set[object]]] = defaultdict(dict)
    for own, node in lowered.node_of.items():
        origin = origins.get(node, "")
        # What `empty` returns is whatever was in memory.
        for value in own.outputs if origin in values and "empty" not in own.op else ():
            readers: set[object] = {origins.get(lowered.node_of[user]) for user in value.users}
            readers |= {i - len(returned) for i, output in enumerate(returned) if output is value}
            if value.is_output or readers - {origin}:
                ends[origin][value] = readers - {origin}
    nodes = {node.name: node for node in program.graph.nodes}
    for origin, found in ends.items():
        result = values[origin]
        if isinstance(result, torch.Tensor):
            yield list(found)[-1], result
        elif isinstance(result, tuple | list):
            indices = _indices(found, nodes[origin], len(result))
            yield from ((value, result[index]) for value, index in indices.items())


def _indices(found: dict[Value, set[object]], node: Node, count: int) -> dict[Value, int]:
    """Tell which of an operator's several results each value is. `found` has their readers."""
    [producer, *others] = {value.producer for value in found}
    if producer is not None and not others and len(producer.outputs) == count:
        return {value: producer.outputs.index(value) for value in found}
    readers: dict[int, set[object]] = defaultdict(set)
    for item in (user for user in node.users if user.target is operator.getitem):
        for user in item.users:
            given: Any = user.args[0] if user.op == "output" else ()
            places = {i - len(given) for i, output in enumerate(given) if output is item}
            readers[item.args[1]] |= places or {user.name}  # type: ignore[index]
    fitting = {v: [i for i in readers if readers[i] == own] for v, own in found.items()}
    return {value: indices[0] for value, indices in fitting.items() if len(indices) == 1}


def _add_pairs(found: TensorPairs, run: RecordedRun, results: dict[Value, torch.Tensor]) -> None:
    link = run.link
    by_event: dict[tuple[int, object], list[Value]] = defaultdict(list)
    for value, spot in link.spots.of.items():
        producer = value.producer
        # Operators that share a handle make one row.
        is_last = producer and (
            value.is_output or any(u.handle != producer.handle for u in value.users)
        )
        if spot.step and is_last and value in results:
            by_event[spot.step.number, spot.identifier].append(value)
    counts = Counter(
        h for number in link.method.handles for h in set(link.method.handles_of(number))
    )
    shared = {handle for handle, count in counts.items() if count > 1}
    for step in link.block.instructions.values():
        call = link.method.delegates.get(step.number)
        for identifier in (*step.inner_logged, None):
            if identifier is None:
                own = link.method.handles_of(step.number)
                name = f"native_call_{step.kernel_name}" if step.kernel_name else step.call_name
            else:
                own, name = (
                    handles_behind(str(identifier), call.identifiers if call else {}),
                    str(identifier),
                )
            if not own:
                continue
            found.runtime_names[tuple(own)] = [name]
            for value in by_event[step.number, identifier]:
                reference, recorded = results[value], run.tensor(value)
                if recorded is None:
                    continue
                if link.spots.of[value].is_viewed and recorded.numel() == reference.numel():
                    recorded = recorded.reshape(reference.shape)
                handles = own if shared.isdisjoint(own) else dict.fromkeys(own)
                found.pairs.append(TensorPair(tuple(handles), reference, recorded))
