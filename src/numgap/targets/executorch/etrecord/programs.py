"""Rebuilds an ETRecord's graphs as programs that can run, and links their nodes."""

from __future__ import annotations

import base64
import io
import json
import operator
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir.serde.export_serialize import SerializedArtifact
from executorch.exir.serde.serialize import deserialize
from torch.export import ExportedProgram
from torch.fx import Node

from numgap.errors import InputError, summarize
from numgap.formats import program_json
from numgap.formats.executorch import etrecord_graph
from numgap.formats.executorch.etrecord import Record
from numgap.formats.executorch.etrecord_graph import RecordNode, Value
from numgap.frontend.export.exporter import dynamic_shapes_of, unlift
from numgap.frontend.export.grad_mode_blocks import inline_call
from numgap.frontend.export.inlined_graph import OpenedGraph, is_delegate_call, lowered_module
from numgap.frontend.export.origins import mark_origins, origin_of
from numgap.ir.inputs import Inputs
from numgap.loading.pt2 import only_weights, register_quantized_operators


def load_program(record: Record, entry: str, *, flat: bool = True) -> ExportedProgram:
    """A `flat` program takes and returns plain tuples."""
    document = record.document(entry)
    with record.reading():
        if flat:
            program_json.flatten_signature(document)
        _check(record, document)
    weights, constants = (record.tensors(f"{entry}_{p}") or {} for p in ("state_dict", "constants"))
    example = None if flat else record.tensors(f"{entry}_example_inputs")
    register_quantized_operators()
    try:
        with only_weights():
            text = json.dumps(document).encode()
            return deserialize(SerializedArtifact(text, weights, constants, example or b""))
    except Exception as error:
        raise InputError(
            f"ExecuTorch cannot rebuild {entry} of {record.name} ({summarize(error)}). "
            "If another release wrote it, use that one; if it has custom operators, import them."
        ) from error


def _check(record: Record, document: Any) -> None:
    program_json.check_expressions(document)
    program_json.check_names(document)
    graphs = [document["graph_module"]["graph"]]
    while graphs:
        for node in graphs.pop()["nodes"]:
            arguments = (item["arg"] for item in node["inputs"])
            graphs += [a["as_graph"]["graph"] for a in arguments if "as_graph" in a]
            if (lowered := etrecord_graph.lowered_module(node)) is not None:
                _check(record, lowered["original_module"])
                for part in ("original_state_dict", "original_constants"):
                    record.check_inflation(io.BytesIO(base64.b64decode(lowered[part])))


class RebuiltGraph:
    """One graph of a record, both as plain nodes and as a program."""

    def __init__(self, record: Record, entry: str) -> None:
        self._record, self._entry = record, entry
        self.program = load_program(record, entry)
        self.opened = OpenedGraph(self.program.graph)
        rebuilt = [node for node in self.opened.nodes if node.target is not operator.getitem]
        plain = record.graph(entry).nodes
        if len(plain) != len(rebuilt):
            raise InputError(
                f"ExecuTorch rebuilt {len(rebuilt)} of the {len(plain)} nodes of {entry} in "
                f"{record.name}. Use the release that wrote the record."
            )
        self.node_of: dict[RecordNode, Node] = dict(zip(plain, rebuilt, strict=True))
        self.value_of: dict[Node, Value] = {}
        for own, node in self.node_of.items():
            items = [user for user in node.users if user.target is operator.getitem]
            self.value_of |= {item: own.outputs[item.args[1]] for item in items}  # type: ignore[index]
            if own.outputs and not own.returns_list:
                self.value_of[node] = own.outputs[0]

    def origins_in(self, exported: RebuiltGraph, graph_id: object) -> dict[Node, str]:
        """Map each node to the node of the ATen program that it was lowered from."""
        names = {own.name: node.name for own, node in exported.node_of.items() if not own.parent}
        origins = {}
        for node in self.node_of.values():
            pending = list(node.meta.get("from_node") or ())
            while pending and node not in origins:
                source = pending.pop()
                if source.graph_id == graph_id and str(source.name) in names:
                    origins[node] = names[source.name]
                pending += source.from_node
        return origins

    def as_aten(self, inputs: Sequence[Any]) -> tuple[ExportedProgram, dict[Node, str]]:
        """Return the graph without delegates or Edge operators, and each node's name in it."""
        own = RebuiltGraph(self._record, self._entry)
        mark_origins(own.program.graph_module)
        for number, call in enumerate(own.opened.calls):
            mark_origins(lowered_module(call).original_module.graph_module, f"{number}:")
        try:
            module = unlift(own.program)
            for call in list(filter(is_delegate_call, module.graph.nodes)):
                name = str(call.all_input_nodes[0].target)
                setattr(module, name, _unlifted_delegate(lowered_module(call).original_module))
                inline_call(module, call)
            module.recompile()
            example = Inputs(tuple(inputs), {}).copy()
            shapes = dynamic_shapes_of(self.program, example)
            exported = torch.export.export(module, *example, dynamic_shapes=shapes)
        except Exception as error:
            raise InputError(
                f"The record's Edge program cannot be run ({summarize(error)}). Make the record "
                "with generate_etrecord=True, so that it also holds the exported program."
            ) from error
        kept = (node for node in exported.graph.nodes if node.target is not operator.getitem)
        names = {origin_of(node): node.name for node in kept}
        marks = {self.node_of[plain]: origin_of(node) for plain, node in own.node_of.items()}
        return exported, {node: names[mark] for node, mark in marks.items() if mark in names}

    def transposed_weights(self) -> dict[Value, torch.Tensor]:
        """Return the results that only permute a parameter, which no kernel can round."""
        parameters = self.program.graph_signature.inputs_to_parameters
        return {
            own.outputs[0]: self.program.state_dict[parameters[source.name]].detach().permute(dims)
            for own, node in self.node_of.items()
            if own.short_name == "permute_copy" and node.graph is self.program.graph
            for source, dims in [node.args[:2]]
            if isinstance(source, Node) and source.name in parameters
        }

    def scales(self) -> dict[Value, float]:
        """Return the scale of each dequantized result, of which it can only be a multiple."""
        return {
            own.outputs[0]: node.args[1]
            for own, node in self.node_of.items()
            if own.short_name == "dequantize_per_tensor" and isinstance(node.args[1], float)
        }


def _unlifted_delegate(inner: ExportedProgram) -> torch.nn.Module:
    """A delegate's program has no call signature, which `module()` needs."""
    module, signature = inner.graph_module, inner.graph_signature
    held = inner.state_dict | inner.constants
    for node, spec in zip(
        module.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
    ):
        if spec.target in held:
            module.register_buffer(node.name, held[spec.target].detach())
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.get_attr(node.name))
            module.graph.erase_node(node)
    return module
