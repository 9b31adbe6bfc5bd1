"""Divides activations by a scale for each channel, so that one range suits all their channels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from numgap.frontend.export.grad_mode_blocks import inline_wrappers
from numgap.frontend.export.node_provenance import op_name
from numgap.frontend.export.recipe_marks import address_of, mark_added
from numgap.numerics.layer_weights import migrated
from numgap.op_traits import LAYERS, base_name
from numgap.passes.base import Contract, Pass
from numgap.passes.constants import add_constant, constant_of, set_operand
from numgap.results.recipe import Change, carried, misfit

_READING_SHAPES = ("sym_size", "_assert_tensor_metadata")
_AFFINE = {"layer_norm": (2, 3), "rms_norm": (2,)}
"""The positions of a norm's gain and bias."""


class ScaleMigration(Pass[GraphModule]):
    """Lets each named operator read and give its tensors divided by the change's scales.

    A layer's weight makes up for that, and any other named operator must pass scales through.
    Where a reader wants other scales than its operand has, the norm before it takes them in, or
    else a float multiplication stands between the two. So any subset of the changes is exact too.
    """

    contract = Contract.EQUIVALENT

    def __init__(self, changes: Sequence[Change]) -> None:
        self._scales = {
            address: {side: torch.tensor(array) for side, array in arrays.items()}
            for address, arrays in carried(changes, "migrate_scales").items()
        }
        self.tensors = {
            f"{address}:{side}": scale
            for address, own in self._scales.items()
            for side, scale in own.items()
        }

    def apply(self, module: GraphModule) -> GraphModule:
        if not self._scales.keys() <= set(map(address_of, module.graph.nodes)):
            inline_wrappers(module)
        self._module, self._held = module, dict[Node, Tensor]()
        self._rescaled: dict[Node, list[tuple[Tensor | None, Node]]] = {}
        for node in list(module.graph.nodes):
            if _kind(node) in _READING_SHAPES or self._follows_layer(node):
                continue
            own = self._own(node)
            for source in node.all_input_nodes:
                self._deliver(source, node)
            if own and _kind(node) in LAYERS:
                self._fold_into_layer(node, own.get("input"), own.get("output"))
            if (scale := own.get("output") if own else self._fold_into_norm(node)) is not None:
                self._held[node] = scale
        module.recompile()
        return module

    def _own(self, node: Node) -> Mapping[str, Tensor]:
        return self._scales.get(address_of(node), {})

    def _wanted(self, source: Node, reader: Node) -> Tensor | None:
        operands = zip(("input", "other"), reader.args, strict=False)
        side = next((side for side, operand in operands if operand is source), "")
        return self._own(reader).get(side)

    def _deliver(self, source: Node, reader: Node) -> None:
        held, wanted = self._held.get(source), self._wanted(source, reader)
        if _same(held, wanted):
            return
        known = self._rescaled.setdefault(source, [])
        if (node := next((node for scale, node in known if _same(scale, wanted)), None)) is None:
            factor = torch.ones(()) if held is None else held
            factor = factor if wanted is None else factor / wanted
            # Delegates that reorder a tensor's dimensions need a constant of the same rank.
            factor = factor[(None,) * (source.meta["val"].dim() - factor.dim())]
            constant = add_constant(self._module, reader, "_channel_scales", factor)
            with self._module.graph.inserting_before(reader):
                node = reader.graph.call_function(torch.ops.aten.mul.Tensor, (source, constant))
            mark_added(node, reader if held is None else source, "keep_float")
            node.meta["val"] = source.meta["val"]
            known.append((wanted, node))
        reader.replace_input_with(source, node)

    def _fold_into_layer(self, layer: Node, inputs: Tensor | None, outputs: Tensor | None) -> None:
        if (weight := constant_of(self._module, layer.args[1])) is None:
            raise misfit(f"the weight of {layer.name} is computed, so it takes no scales")
        set_operand(self._module, layer, 1, migrated(weight, inputs, outputs))
        if outputs is not None:
            self._divide(layer, [2], outputs.flatten())

    def _follows_layer(self, node: Node) -> bool:
        """Passes a layer's scales through its batch norm, which the quantizer is to fold."""
        if _kind(node) != "batch_norm" or _kind(layer := node.all_input_nodes[0]) not in LAYERS:
            return False
        scale, is_training = self._held.get(layer), node.args[5]
        if scale is None or is_training or scale.dim() != layer.meta["val"].dim() - 1:
            return False
        self._divide(node, [2, 3], scale.flatten())
        self._held[node] = scale
        return True

    def _fold_into_norm(self, node: Node) -> Tensor | None:
        """Returns the scales that all readers want, if the node's gain could take them in."""
        readers = [user for user in node.users if _kind(user) not in _READING_SHAPES]
        scale, *others = [self._wanted(node, reader) for reader in readers] or [None]
        if scale is None or not all(_same(scale, other) for other in others):
            return None
        constants = [constant_of(self._module, operand) for operand in node.args]
        positions = _AFFINE.get(_kind(node), ())
        if _kind(node) == "mul":
            positions = tuple(at for at, each in enumerate(constants) if each is not None)[:1]
        given = [at for at in positions if at < len(node.args) and node.args[at] is not None]
        shapes = [getattr(constants[at], "shape", None) for at in given]
        if not given or given[0] != positions[0] or any(shape != scale.shape for shape in shapes):
            return None
        self._divide(node, given, scale)
        return scale

    def _divide(self, node: Node, positions: Sequence[int], scale: Tensor) -> None:
        for at in (at for at in positions if at < len(node.args) and node.args[at] is not None):
            if (value := constant_of(self._module, node.args[at])) is None:
                raise misfit(f"the bias of {node.name} is computed, so it takes no scales")
            set_operand(self._module, node, at, value / scale)


def _kind(node: Node) -> str:
    return base_name(op_name(node)) if node.op == "call_function" else ""


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and one.equal(other))
