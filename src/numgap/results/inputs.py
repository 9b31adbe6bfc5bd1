"""The arguments of one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self) -> Inputs:
        """With tensors of their own, in the same memory layout: models may write to them."""
        return self.map(_copy)

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
        return Inputs(*pytree.tree_map_only(torch.Tensor, function, (self.args, self.kwargs)))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()
