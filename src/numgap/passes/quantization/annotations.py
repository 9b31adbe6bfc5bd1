"""Reads a quantizer's annotations as layers: the operators that are quantized together."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from numgap.frontend.export.recipe_marks import address_of
from numgap.results.recipe import Address, Side

ANNOTATION = "quantization_annotation"


@dataclass(frozen=True)
class QuantizedLayer:
    """What the quantizer asked for at one operator."""

    layer: Address
    """The operator whose change takes this one along."""
    rounds_inputs: bool
    rounds_output: bool
    observers: dict[Side, int] = field(default_factory=dict)
    """Tensors with the same number share one range."""


def leaders(graph: Graph) -> dict[Node, Node]:
    """Maps each annotated operator to the first of its layer.

    A layer takes in a fused activation, and the views and poolings that only inherit its range.
    """
    found: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs, output = specs_of(node)
        if node.op != "call_function" or not (inputs or output):
            continue
        source = next(iter(inputs or node.all_input_nodes), None)
        found[node] = node
        if source in found:
            is_fused = not inputs and specs_of(source)[1] is None and len(source.users) == 1
            inherits = len(inputs) == 1 and getattr(inputs[source], "edge_or_node", None) is source
            if is_fused or inherits:
                found[node] = found[source]
    return found


def describe_layers(graph: Graph) -> dict[Address, QuantizedLayer]:
    described = {}
    for node, leader in leaders(graph).items():
        inputs, output = specs_of(node)
        if (address := address_of(node)) and (layer := address_of(leader)):
            described[address] = QuantizedLayer(layer, bool(inputs), output is not None)
    return described


def side_of(place: Node | tuple[Node, Node]) -> tuple[Address | None, Side] | None:
    """Returns how a recipe names a node's output, or the edge from one node to another."""
    if isinstance(place, Node):
        return address_of(place), "output"
    source, node = place
    sides: tuple[Side, ...] = ("input", "other")
    found = (side for side, operand in zip(sides, node.args, strict=False) if operand is source)
    return next(((address_of(node), side) for side in found), None)


def specs_of(node: Node) -> tuple[dict[Node, Any], Any]:
    """Returns how the node's inputs and its output are to be quantized."""
    if (annotation := node.meta.get(ANNOTATION)) is None:
        return {}, None
    inputs = {source: spec for source, spec in (annotation.input_qspec_map or {}).items() if spec}
    return inputs, annotation.output_qspec
