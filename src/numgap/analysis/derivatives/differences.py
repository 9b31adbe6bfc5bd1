"""Measures a gradient by central differences, for a forward that autograd cannot follow.

For a random direction u, ⟨g, Ju⟩ from the forward must equal ⟨Jᵀg, u⟩ from the backward.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.analysis.derivatives.forward_pass import Forward
from numgap.numerics.metrics import all_finite, rms

_DIRECTIONS = 8
_STEPS = (1e-6, 3e-3, 3e-2, 3e-4)
_PRECISE = 1e-6
# The most runs of the forward, and elements in all of them, to spend on one whole gradient.
_MOST_COLUMNS, _MOST_ELEMENTS = 4096, 2**28


@dataclass(frozen=True)
class Differences:
    forward: Forward
    value: Tensor
    incoming: Sequence[Tensor]
    step: Tensor
    """For each element."""

    def along(self, direction: Tensor) -> tuple[float, float]:
        """Returns ⟨g, Ju⟩ and its uncertainty, from rounding, curvature and kinks."""
        points = [self._terms(self.value + k * self.step * direction) for k in (-2, -1, 0, 1, 2)]
        far_low, low, middle, high, far_high = map(torch.cat, points)
        near, far = (high - low) / 2, (far_high - far_low) / 4
        # Curvature cancels in this, and a kink at the point itself does not.
        kink = (high + low - 2 * middle) - (far_high + far_low - 2 * middle) / 4
        noise = math.hypot((near - far).norm().item(), kink.norm().item(), (near - far).sum())
        return near.sum().item(), noise

    def whole(self) -> Iterator[Tensor]:
        """Yields the gradient for each guess at which leading dimensions are independent.

        One pair of runs then moves an element of every row at once.
        """
        shape = self.value.shape
        for leading in range(len(shape), -1, -1):
            rows, columns = math.prod(shape[:leading]), math.prod(shape[leading:])
            work = columns * (self.value.numel() + sum(map(Tensor.numel, self.incoming)))
            if columns > _MOST_COLUMNS or work > _MOST_ELEMENTS:
                return
            if all(each.shape[:leading] == shape[:leading] for each in self.incoming):
                slopes = [self._column(rows, columns, at) for at in range(columns)]
                yield torch.stack(slopes, 1).reshape(shape) / self.step

    def _column(self, rows: int, columns: int, at: int) -> Tensor:
        direction = torch.zeros(rows, columns, dtype=torch.float64)
        direction[:, at] = 1
        shift = direction.view(self.value.shape) * self.step
        pairs = zip(self._terms(self.value + shift), self._terms(self.value - shift), strict=True)
        return torch.stack([(high - low).view(rows, -1).sum(1) for high, low in pairs]).sum(0) / 2

    def _terms(self, value: Tensor) -> list[Tensor]:
        pairs = zip(self.forward(value), self.incoming, strict=True)
        # A mask's infinities are the same at every point.
        return [(y.nan_to_num(math.nan, 0, 0) * gradient).flatten() for y, gradient in pairs]


@dataclass(frozen=True)
class Slopes:
    """What differences gave along some directions, which are in units of the step."""

    differences: Differences
    directions: list[Tensor]
    slopes: Tensor
    noise: float

    def miss(self, gradient: Tensor) -> float:
        """The RMS distance of a gradient's slopes from these."""
        return rms(self.slopes - self._slopes_of(gradient))

    def size(self, gradient: Tensor) -> float:
        own = (gradient.nan_to_num(0, 0, 0) * self.differences.step).norm().item()
        return max(rms(self.slopes), own)

    def nearest(self, gradient: Tensor) -> Tensor:
        """Corrects a gradient in the measured directions alone, and in its own."""
        differences = self.differences
        gradient = gradient.nan_to_num(0, 0, 0)
        own = gradient * differences.step
        directions, slopes = list(self.directions), self.slopes.tolist()
        if own.any():
            directions.append(own / rms(own))
            slopes.append(differences.along(directions[-1])[0])
        basis = torch.stack(directions).flatten(1)
        misses = torch.tensor(slopes, dtype=torch.float64) - basis @ own.flatten()
        correction = (torch.linalg.pinv(basis @ basis.T) @ misses) @ basis
        return gradient + correction.view(gradient.shape) / differences.step

    def _slopes_of(self, gradient: Tensor) -> Tensor:
        scaled = gradient * self.differences.step
        return torch.stack([(scaled * direction).sum() for direction in self.directions])


def measure_slopes(
    forwards: Sequence[Forward],
    value: Tensor,
    incoming: Sequence[Tensor],
    given: Tensor,
    *,
    is_quick: bool = False,
) -> Slopes | None:
    """Uses the forward and the step that are least noisy. Returns None if none of them runs.

    A quick measurement takes one direction, and the smallest step.
    """
    random = torch.Generator().manual_seed(0)
    directions = [
        torch.randn(value.shape, generator=random, dtype=torch.float64)
        for _ in range(1 if is_quick else _DIRECTIONS)
    ]
    best, least, first = None, math.inf, (math.nan, math.nan)
    for differences in itertools.islice(_candidates(forwards, value, incoming), is_quick or None):
        try:
            slope, noise = differences.along(directions[0])
        except Exception:
            continue  # The user's code may refuse this format, or these values.
        size = max(abs(slope), (given.nan_to_num(0, 0, 0) * differences.step).norm().item())
        # A step that the forward rounds away gives no slope and no noise either.
        ratio = noise / size if slope else 1.0
        if math.isfinite(slope) and ratio < least:
            best, least, first = differences, ratio, (slope, noise)
        if least <= _PRECISE:
            break
    if best is None:
        return None
    measured = torch.tensor([first, *map(best.along, directions[1:])], dtype=torch.float64)
    if not all_finite(measured):
        return None
    return Slopes(best, directions, measured[:, 0], rms(measured[:, 1]))


def _candidates(
    forwards: Sequence[Forward], value: Tensor, incoming: Sequence[Tensor]
) -> Iterator[Differences]:
    finite = value.nan_to_num(0, 0, 0).abs()
    typical = (finite[finite > 0].median().item() if finite.any() else 0.0) or 1.0
    for forward in forwards:
        # Steps relative to each element keep it within a domain such as the logarithm's.
        for sizes in (finite.clamp(min=typical), finite.where(finite > 0, typical)):
            yield from (Differences(forward, value, incoming, sizes * step) for step in _STEPS)
