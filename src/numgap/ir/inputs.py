"""The arguments of one call."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from numgap.ir.containers import opened, tensors_in


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self) -> Inputs:
        """With tensors of their own, in the same memory layout: models may write to them."""
        return self.map(_copy)

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
        """A tensor that is given twice stays one tensor, since export then ties the two."""
        done: dict[int, torch.Tensor] = {}

        def once(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in done:
                done[id(tensor)] = function(tensor)
            return done[id(tensor)]

        return self._map_each(once)

    def untied(self) -> Inputs:
        """A copy in which no two inputs are one tensor."""
        return self._map_each(_copy)

    def _map_each(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
        def mapped(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return function(leaf)
            held = {id(tensor): function(tensor) for _, tensor in tensors_in(leaf)}
            return copy.deepcopy(leaf, held) if held else leaf

        return Inputs(*pytree.tree_map(mapped, (self.args, self.kwargs)))


def flat_inputs(sample: Inputs) -> list[Any]:
    return pytree.tree_leaves(opened((sample.args, dict(sorted(sample.kwargs.items())))))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()
