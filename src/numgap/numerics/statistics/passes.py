"""Starts a pass over a tensor on the best back end for it."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor

from numgap.numerics.statistics import torch_backend
from numgap.numerics.statistics.pending import Pending, finish, ready
from numgap.numerics.statistics.summary import EMPTY, Extras

__all__ = ["Pending", "finish", "ready", "start_extremes", "start_summary"]


def start_summary(tensor: Tensor, names: Collection[str]) -> Pending:
    if tensor.numel() == 0:
        return EMPTY
    pending = torch_backend.summarize(tensor, Extras.needed_for(names))
    return finish([pending])[0] if tensor.is_cpu else pending


def start_extremes(tensor: Tensor) -> Pending:
    if tensor.numel() == 0:
        return EMPTY
    pending = torch_backend.extremes(tensor)
    return finish([pending])[0] if tensor.is_cpu else pending
