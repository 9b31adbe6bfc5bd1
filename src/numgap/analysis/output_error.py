"""The error at the model's outputs, which the shares divide."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from numgap.analysis.padding import Masks, unpadded
from numgap.numerics.closeness import output_snr
from numgap.numerics.metrics import all_finite, difference, energy

Outputs = Sequence[Tensor]
Score = Callable[[int, Outputs], Tensor]
"""From a call's number and outputs to one value."""


class OutputError:
    def __init__(
        self, reference_calls: Sequence[Outputs], target_calls: Sequence[Outputs], masks: Masks = ()
    ) -> None:
        self.masks, self._width = masks, len(reference_calls[0])
        self.reference_calls = unpadded(reference_calls, masks)
        target_calls = unpadded(target_calls, masks)
        self.snr_db = output_snr(self.reference_calls, target_calls)
        self.reference = reference = list(itertools.chain(*self.reference_calls))
        target = list(itertools.chain(*target_calls))
        self.is_comparable = all(a.shape == b.shape for a, b in zip(reference, target, strict=True))
        self.deltas = list(map(difference, reference, target)) if self.is_comparable else []
        self.is_finite = all(map(all_finite, self.deltas))
        self.total: float = sum(map(self._amount, self.deltas, self.deltas))

    @property
    def unit(self) -> float:
        """Of `pulls`, which must stay within float32's range."""
        return self.total or 1.0

    def by_call(self, outputs: Outputs) -> list[list[Tensor]]:
        starts = range(0, len(outputs), self._width or 1)
        return [list(outputs[start : start + self._width]) for start in starts]

    def fraction(self, outputs: Outputs) -> float:
        """How much of the error these outputs have: 0 for the reference, 1 for the target.

        Where the target's outputs are not finite, it counts the elements that are not.
        """
        shapes = [output.shape for output in outputs]
        if not self.total or shapes != [delta.shape for delta in self.deltas]:
            return math.nan
        return self._reached(self.by_call(outputs)) / self.total

    def pulls(self, outputs: Outputs, calls: range) -> list[tuple[Tensor, Tensor]]:
        """Tensors made of these calls' outputs, and how much each element adds to the error."""
        deltas = self.deltas[calls.start * self._width : calls.stop * self._width]
        return [(y, delta / self.unit) for y, delta in zip(outputs, deltas, strict=True)]

    def _reached(self, calls: Sequence[Outputs]) -> float:
        own = map(difference, self.reference, itertools.chain(*unpadded(calls, self.masks)))
        return sum(map(self._amount, own, self.deltas))

    def _amount(self, own: Tensor, delta: Tensor) -> float:
        if not self.is_finite:
            return float((~own.isfinite() & ~delta.isfinite()).sum())
        return energy(delta) if own is delta else (own * delta).sum().item()


class MetricError(OutputError):
    """How far a score moves, from the float model's outputs to the target's."""

    def __init__(
        self,
        reference_calls: Sequence[Outputs],
        target_calls: Sequence[Outputs],
        masks: Masks,
        score: Score,
    ) -> None:
        super().__init__(reference_calls, target_calls, masks)
        self._score = score
        self._unharmed = self._sum(reference_calls)
        self.total = self._reached(target_calls)

    def pulls(self, outputs: Outputs, calls: range) -> list[tuple[Tensor, Tensor]]:
        scores = list(map(self._score, calls, self.by_call(outputs)))
        if any(y.requires_grad for y in outputs) and not any(s.requires_grad for s in scores):
            raise RuntimeError("the metric has no gradient")
        return [(score, torch.tensor(1 / self.unit)) for score in scores]

    def _reached(self, calls: Sequence[Outputs]) -> float:
        return self._sum(calls) - self._unharmed

    def _sum(self, calls: Sequence[Outputs]) -> float:
        return sum(self._score(call, outputs).item() for call, outputs in enumerate(calls))
