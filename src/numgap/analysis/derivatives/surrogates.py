"""Recognises a Function whose backward is not meant to be the derivative of its forward."""

from __future__ import annotations

import torch
from torch import Tensor

from numgap.analysis.derivatives.forward_pass import Forward

_POINTS = 8


def passes_on(forward: Forward, value: Tensor) -> bool:
    """Whether it returns its input whatever that is, and so exists only to change the gradient."""
    noise = torch.randn(value.shape, generator=torch.Generator().manual_seed(0))
    others = (value, (noise * 100).round().to(value.dtype))
    return all(any(y.shape == x.shape and y.equal(x) for y in forward(x)) for x in others)


def has_jumps(forward: Forward, value: Tensor, step: float) -> bool:
    """Whether its outputs move in jumps, as after a rounding: its slopes do not add up to that.

    The path leads to a mix of the input's own values, which stays inside most domains.
    """
    random = torch.Generator().manual_seed(0)
    shuffled = value.flatten()[torch.randperm(value.numel(), generator=random)].view(value.shape)
    way = (shuffled - value).nan_to_num(0, 0, 0) / 2
    way = way if way.any() else value / 4

    def at(position: float) -> Tensor:
        return torch.cat([y.flatten() for y in forward(value + position * way)])

    # Each stretch is judged alone, since a curve is nearly straight on it.
    ends = [at(index / _POINTS) for index in range(_POINTS + 1)]
    misses = []
    for index in range(_POINTS):
        middle = (index + 0.5) / _POINTS
        slope = (at(middle + step) - at(middle - step)) / (2 * step * _POINTS)
        change = ends[index + 1] - ends[index]
        moved = change.abs() > change.nan_to_num(0, 0, 0).abs().max() / 20
        misses.append(((change - slope) / change)[moved].abs())
    finite = (joined := torch.cat(misses))[joined.isfinite()]
    return bool(finite.numel()) and finite.median().item() > 0.5
