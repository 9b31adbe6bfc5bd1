"""The base class of quantization schemes."""

from __future__ import annotations

import abc

from torch.fx import GraphModule

from numgap.passes.base import Contract, Pass
from numgap.passes.quantization.annotations import QuantizedLayer
from numgap.results.recipe import Address
from numgap.results.source.provenance import Operator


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
