"""The base class of quantization schemes, which keep the user's weights as the reference."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Container, Mapping

from torch import Tensor
from torch.fx import GraphModule

from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.numerics.metrics import identical, rms
from numgap.passes.base import Contract, Pass
from numgap.passes.quantization.annotations import QuantizedLayer
from numgap.results.recipe import Address
from numgap.results.source.provenance import Operator

_MOST_SCALES = 1.5


class Quantization(Pass[GraphModule]):
    """Inserts Q/DQ pairs, and leaves the float weights in the graph for the reference."""

    contract = Contract.APPROXIMATE

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.folded: dict[str, Operator] = {}
        """The batch norms that were folded away, by the node before each."""
        self.layers: dict[Address, QuantizedLayer] = {}
        """What the quantizer asked for, before a recipe changed it."""

    @abc.abstractmethod
    def fold_weights(self, module: GraphModule) -> None:
        """Replaces the float weights of the quantized module by their integer values."""


def restore_original_weights(
    quantized: ReferenceGraph,
    floating: ReferenceGraph,
    folded: Container[str],
    known: Mapping[str, Tensor],
) -> None:
    """Undoes a quantizer's refitting of weights, such as GPTQ's, in the reference.

    The move becomes a part of each weight's Q/DQ pair, so that its site has the whole error.
    A weight that has moved by much more than its scale was rescaled, as were the tensors after it.
    Then all stay as the quantizer left them. `folded` are the layers that took in a batch norm.
    `known` has the originals of the weights that a recipe refitted, by path.
    """
    originals = {op.attribute: op.value for op in floating.with_role(Role.CONSTANT)}
    weights = {op: quantized.ops[op.inputs[0]] for op in quantized.ops.values() if op.is_weight_qdq}
    for op, weight in weights.items():
        if weight.attribute in known:
            _restore(op, weight, known[weight.attribute])
    moved = []
    for op, weight in weights.items():
        if weight.attribute in known or any(u.name in folded for u in quantized.users[op.name]):
            continue
        assert op.qdq is not None
        original = originals.get(weight.attribute)
        if (
            original is None
            or original.is_set_to(weight.value)
            or identical(original, weight.value)
        ):
            continue
        if original.shape != weight.value.shape or len(quantized.users[weight.name]) > 1:
            return
        if not rms((weight.value - original) / op.qdq.qparams(original).scale) <= _MOST_SCALES:
            return
        moved.append((op, weight, original))
    for op, weight, original in moved:
        _restore(op, weight, original)


def _restore(op: Op, weight: Op, original: Tensor) -> None:
    assert op.qdq is not None
    op.qdq = dataclasses.replace(op.qdq, refitted=weight.value)
    weight.value = original
