"""Writes on each node why the partitioners left it out, while a lowering runs or after it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from executorch.exir import memory
from executorch.exir.backend.canonical_partitioners.config_partitioner import (
    ConfigerationBasedPartitioner,
)
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.dialects._ops import ops
from torch.fx import Graph, Node

from numgap.frontend.export.inlined_graph import OpenedGraph
from numgap.frontend.export.node_provenance import lowered_from, op_name
from numgap.frontend.export.origins import origin_of
from numgap.targets.executorch.delegation import refusals
from numgap.targets.executorch.delegation.coreml_refusals import coreml_reasons
from numgap.targets.executorch.delegation.refusals import Why
from numgap.targets.executorch.delegation.undelegation import is_kept_out

_KEY = "numgap_refusals"


def noted_refusal(node: Node) -> Why | None:
    """Return what the partitioners of a watched lowering said. Later passes carry it along."""
    noted = [Why(*item) for item in node.meta.get(_KEY, ())]
    return Why(noted[-1].cause, " ".join(why.text for why in noted)) if noted else None


@contextlib.contextmanager
def partitioners_watched() -> Iterator[list[Any]]:
    """Yield the partitioners that ran. It changes none of their decisions."""
    ran: list[Any] = []
    decomposed: dict[str | None, Why] = {}
    partition = Partitioner.__call__
    ops_to_keep = ConfigerationBasedPartitioner.ops_to_not_decompose

    def watched_partition(partitioner: Any, program: Any) -> Any:
        with refusals.logged_reasons() as logged, coreml_reasons() as heard:
            result = partition(partitioner, program)
        ran.append(partitioner)
        _note(partitioner, result.tagged_exported_program, logged, heard, decomposed)
        return result

    def watched_ops_to_keep(partitioner: Any, program: Any) -> Any:
        kept, is_kept = ops_to_keep(partitioner, program)

        def watched(node: Node) -> bool:
            answer = is_kept(node)
            if not answer and node.target in kept and origin_of(node):
                decomposed[origin_of(node)] = _why_decomposed(partitioner, node, program)
            return answer

        return kept, is_kept and watched

    with (
        patch.object(Partitioner, "__call__", watched_partition),
        patch.object(ConfigerationBasedPartitioner, "ops_to_not_decompose", watched_ops_to_keep),
    ):
        yield ran


def ask_afterwards(program: Any) -> Callable[[Node], Why | None]:
    """Return a function that tells what XNNPACK's default partitioner has against a node."""
    partitioner, graph = refusals.default_partitioner(), getattr(program, "graph", program)
    # Asking leaves marks on nodes, and needs Edge operators.
    copies: dict[Node, Node] = {}
    shadow = Graph()
    shadow.output(shadow.graph_copy(graph, copies))
    for copy in copies.values():
        _undo_emission(copy)
        _make_positional(copy)

    def ask(node: Node) -> Why | None:
        if node not in copies:
            return refusals.in_branch(partitioner)
        why = refusals.why_not(partitioner, copies[node], program)
        return why and _with_whole(partitioner, node, why)

    return ask


def _note(
    partitioner: Any,
    program: Any,
    logged: dict[Node, list[str]],
    heard: dict[Node, Why],
    decomposed: dict[str | None, Why],
) -> None:
    backend = refusals.backend_name(partitioner)
    for node, nesting in OpenedGraph(program.graph).nodes.items():
        if nesting.call or node.meta.get("delegation_tag") or node.target is operator.getitem:
            continue
        why: Why | None
        if is_kept_out(node):
            why = Why("constraint", "The recipe keeps it out of delegates.")
        elif node in heard:
            why = heard[node]
        elif refusals.configs_of(partitioner) is None:
            why = Why("unknown", f"{backend} did not take it, and gave no reason.")
            why = Why("constraint", f"{backend}: {logged[node][0]}") if node in logged else why
        elif nesting.parents:
            why = refusals.in_branch(partitioner)
        else:
            why = refusals.why_not(partitioner, node, program)
            why = decomposed.get(origin_of(node)) or (why and _with_whole(partitioner, node, why))
        why = why or Why("neighbour", f"{backend} accepts it, but it ended up in no partition.")
        node.meta[_KEY] = (*node.meta.get(_KEY, ()), tuple(why))


def _with_whole(partitioner: Any, node: Node, why: Why) -> Why:
    """Add a hint if the node is part of an operator that the partitioner could take whole."""
    originals = (
        config.get_original_aten() for config in (refusals.configs_of(partitioner) or {}).values()
    )
    whole = {str(original.overloadpacket) for original in originals if original is not None}
    if op := next((op for op in lowered_from(node) if op in whole), None):
        text = (
            f"It is a part of {op}, which to_edge_transform_and_lower keeps whole if "
            f"{refusals.backend_name(partitioner)} takes it; to_edge always decomposes it."
        )
        return Why(why.cause, f"{why.text} {text}")
    return why


def _why_decomposed(partitioner: Any, node: Node, program: Any) -> Why:
    configs = (refusals.configs_of(partitioner) or {}).values()
    config = next(config for config in configs if config.get_original_aten() is node.target)
    backend = refusals.backend_name(partitioner)
    why = refusals.broken_constraint(backend, config, node, program)
    why = why or Why("unknown", f"{backend} refuses this {op_name(node)}.")
    return Why(why.cause, f"{why.text} So it was decomposed, and this part is not taken either.")


def _undo_emission(node: Node) -> None:
    """Turn an out variant back into the Edge operator that it came from."""
    if node.target is memory.view:
        node.target = ops.edge.aten.view_copy.default
    if not isinstance(node.target, torch._ops.OpOverload):
        return
    outs = {argument.name for argument in node.target._schema.arguments if argument.is_out}

    def signature(op: Any) -> list[tuple[str, str]]:
        return [
            (a.name, str(a.type)) for a in op._schema.arguments if not (a.is_out or a.kwarg_only)
        ]

    packet = node.target.overloadpacket
    for name in packet.overloads() if outs else ():
        other = getattr(packet, name)
        if not other._schema.is_mutable and signature(other) == signature(node.target):
            space = getattr(ops.edge, node.target.namespace)
            node.target = getattr(getattr(space, packet.__name__), name)
            node.kwargs = {key: value for key, value in node.kwargs.items() if key not in outs}
            return


def _make_positional(node: Node) -> None:
    """A stored graph comes back with keywords, where the partitioner looks at positions."""
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", [])[len(node.args) :]
    left = [argument for argument in arguments if not argument.kwarg_only]
    given = [index for index, argument in enumerate(left, start=1) if argument.name in node.kwargs]
    moved = {
        a.name: node.kwargs.get(a.name, a.default_value) for a in left[: max(given, default=0)]
    }
    node.args = (*node.args, *moved.values())
    node.kwargs = {name: value for name, value in node.kwargs.items() if name not in moved}
