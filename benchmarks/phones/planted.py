"""What a planted fault is, and when it is large enough to count."""

from typing import NamedTuple

import torch

SMALLEST = 10
"""In noise floors, as in the location benchmark."""
FAULTS_IN_A_MODEL = 7


class Fault(NamedTuple):
    kind: str
    modules: frozenset[str]
    """The modules whose work the changed operator does."""
    size: float


def size_of(right, wrong, *, step=0.0, relative=0.0):
    """In noise floors: the larger of rounding to `step`, and a `relative` part of the result."""
    right, wrong = (torch.as_tensor(x).double() for x in (right, wrong))
    if right.shape != wrong.shape or not wrong.isfinite().all():
        return 0.0
    floor = max(step / 12**0.5, relative * right.square().mean().sqrt().item())
    return (right - wrong).square().mean().sqrt().item() / (floor or float("inf"))
