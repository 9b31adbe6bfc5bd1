"""Puts a recipe's fitted weights and biases into a graph that has its Q/DQ pairs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from numgap.frontend.export.node_provenance import op_name
from numgap.frontend.export.recipe_marks import address_of
from numgap.numerics.layer_weights import RoundedWeight
from numgap.op_traits import LAYERS, base_name
from numgap.passes.base import Contract, Pass
from numgap.passes.constants import constant_of, set_operand
from numgap.results.recipe import Change, carried, misfit, named


class FittedLayers(Pass[GraphModule]):
    """Carries out `fit_weights` and `correct_bias`, under any scheme."""

    contract = Contract.APPROXIMATE

    def __init__(self, changes: Sequence[Change]) -> None:
        self._weights = carried(changes, "fit_weights")
        self._biases = carried(changes, "correct_bias")
        self.originals: dict[str, Tensor] = {}
        """By path, the float weights that it has replaced."""

    def apply(self, module: GraphModule) -> GraphModule:
        if not (self._weights or self._biases):
            return module
        for layer in [node for node in module.graph.nodes if base_name(op_name(node)) in LAYERS]:
            if arrays := self._weights.get(address_of(layer)):
                self._fit_weight(module, layer, arrays)
            if arrays := self._biases.get(address_of(layer)):
                bias = constant_of(module, layer.args[2]) if layer.args[2:] else None
                shift = torch.tensor(arrays["shift"])
                set_operand(module, layer, 2, shift if bias is None else bias + shift)
        module.recompile()
        return module

    def _fit_weight(self, module: GraphModule, layer: Node, arrays: Mapping[str, Any]) -> None:
        dequantize: Any = layer.args[1]
        quantize = dequantize.args[0] if "dequantize" in op_name(dequantize) else None
        if quantize is None or (weight := constant_of(module, quantize.args[0])) is None:
            raise _misfit(layer, "has no quantized weight")
        if "scales" not in arrays:
            raise _misfit(layer, "has no `scales` in its change")
        scales = torch.tensor(arrays["scales"])
        names = [argument.name for argument in quantize.target._schema.arguments]
        position = names.index("scale" if "scale" in names else "scales")
        old = constant_of(module, quantize.args[position])
        if scales.numel() != (1 if old is None else old.numel()):
            raise _misfit(layer, "has another number of scales")
        if old is None:
            quantize.update_arg(position, scales.item())
        else:
            # With one reader, the old scales are replaced and not left in the file.
            dequantize.update_arg(position, None)
            set_operand(module, quantize, position, scales.reshape(old.shape).to(old.dtype))
        dequantize.update_arg(position, quantize.args[position])
        if "integers" in arrays:
            values = RoundedWeight(scales, torch.tensor(arrays["integers"])).dequantized()
            self.originals[set_operand(module, quantize, 0, values)] = weight


def _misfit(layer: Node, problem: str) -> Exception:
    return misfit(f"{named(address_of(layer))} {problem}")
