"""torchao's 4-bit scheme for linear layers, applied to the graph so that the float weights stay.

It writes the operators that `quantize_` with `Int8DynamicActivationIntxWeightConfig` exports.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from numgap.errors import require
from numgap.frontend.export.grad_mode_blocks import inline_wrappers
from numgap.frontend.export.graph_builder import attribute
from numgap.frontend.export.recipe_marks import actions_of
from numgap.passes.quantization.scheme import Quantization

_TOKEN_RANGE, _WEIGHT_RANGE = (torch.int8, -128, 127), (torch.int8, -8, 7)
_WIDE_RANGE = (torch.int8, -127, 127)
_GROUP_SIZE = 32


class Int4Weights(Quantization):
    """Quantizes weights to 4 bits in groups, and activations to 8 bits for each token.

    A layer that a recipe widens gets int8 weights by channel.
    """

    def apply(self, module: GraphModule) -> GraphModule:
        require("torchao", extra="executorch", purpose="Quantization")
        # It registers the operators.
        import torchao.quantization.quant_primitives  # noqa: F401

        inline_wrappers(module)
        left = 0
        for layer in module.graph.find_nodes(
            op="call_function", target=torch.ops.aten.linear.default
        ):
            activation, weight = layer.args[:2]
            assert isinstance(activation, Node) and isinstance(weight, Node)
            if weight.op != "get_attr" or weight.meta["val"].shape[-1] % _GROUP_SIZE:
                left += 1
                continue
            if "keep_float" in (actions := actions_of(layer)):
                continue
            with module.graph.inserting_before(layer):
                layer.update_arg(0, _qdq_by_token(module, activation))
                layer.update_arg(
                    1, _weight_qdq(module, weight, layer.name, "widen_weights" in actions)
                )
        module.recompile()
        reason = f"they have no weights in groups of {_GROUP_SIZE}"
        self.notes += [f"{left} linear layers stay in float: {reason}."] * bool(left)
        return module

    def fold_weights(self, module: GraphModule) -> None:
        fold_affine_weights(module)


def _weight_qdq(module: GraphModule, weight: Node, name: str, is_wide: bool) -> Node:
    value = attribute(module, str(weight.target)).detach()
    block = [1, value.shape[1] if is_wide else _GROUP_SIZE]
    range_ = _WIDE_RANGE if is_wide else _WEIGHT_RANGE
    chosen = torch.ops.torchao.choose_qparams_affine.default(
        value, "SYMMETRIC", block, *range_, None, None, torch.int8
    )
    constants = []
    for kind, tensor in zip(("scale", "zero_point"), chosen, strict=True):
        module.register_buffer(f"_{name}_{kind}", tensor.reshape(len(value), -1))
        constants.append(module.graph.get_attr(f"_{name}_{kind}"))
    return _qdq(module, weight, block, *constants, *range_)


def fold_affine_weights(module: GraphModule) -> None:
    """Stores weights as integers, one at a time. torchao's folding leaves these operators alone."""
    function = torch.ops.torchao.quantize_affine.default
    for node in module.graph.find_nodes(op="call_function", target=function):
        given = node.all_input_nodes
        if all(each.op == "get_attr" for each in given):
            arguments = map_arg(node.args, lambda n: attribute(module, str(n.target)).detach())
            module.register_buffer(f"_{node.name}", function(*arguments, **node.kwargs))
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.get_attr(f"_{node.name}"))
            for unused in (node, *given):
                if not unused.users:
                    module.graph.erase_node(unused)
    module.graph.eliminate_dead_code()
    module.recompile()


def _qdq_by_token(module: GraphModule, tensor: Node) -> Node:
    *leading, width = tensor.meta["val"].shape
    block = [*[1] * len(leading), int(width)]
    arguments = (tensor, "ASYMMETRIC", block, *_TOKEN_RANGE, None, None, torch.int8)
    chosen = module.graph.call_function(torch.ops.torchao.choose_qparams_affine.default, arguments)
    range_ = (module.graph.call_function(operator.getitem, (chosen, index)) for index in (0, 1))
    return _qdq(module, tensor, block, *range_, *_TOKEN_RANGE)


def _qdq(module: GraphModule, tensor: Node, *how: Any) -> Node:
    values = module.graph.call_function(torch.ops.torchao.quantize_affine.default, (tensor, *how))
    return module.graph.call_function(torch.ops.torchao.dequantize_affine.default, (values, *how))
