"""The error at the model's outputs, which the shares divide."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from numgap.analysis.padding import Masks, unpadded
from numgap.numerics.closeness import (
    BandSums,
    bands,
    is_discrete,
    output_sums,
    snr_of,
    worst_outputs,
)
from numgap.numerics.metrics import all_finite, difference

Outputs = Sequence[Tensor]
Score = Callable[[int, Outputs], Tensor]
"""Takes a call's number and outputs, and returns one value."""

_FEW_OUTPUTS = 8
_ZERO = torch.zeros((), dtype=torch.float64)


class OutputError:
    """The error of the worst output. Any that are as bad count too, each relative to its size."""

    def __init__(
        self,
        reference_calls: Sequence[Outputs],
        target_calls: Sequence[Outputs],
        masks: Masks = (),
        ranking: Sequence[BandSums] = (),
    ) -> None:
        """If these calls are a few of many, the sums in `ranking` say which output is worst."""
        self.masks, self._width = masks, len(reference_calls[0])
        self.reference_calls = unpadded(reference_calls, masks)
        target_calls = unpadded(target_calls, masks)
        sums = output_sums(self.reference_calls, target_calls)
        self.snr_db = snr_of(sums)
        self.reference = reference = list(itertools.chain(*self.reference_calls))
        target = list(itertools.chain(*target_calls))
        self.is_comparable = all(a.shape == b.shape for a, b in zip(reference, target, strict=True))
        self._discrete = list(map(is_discrete, reference))
        ranking = ranking if len(ranking) == len(sums) else sums
        self.worst = worst_outputs(ranking)
        # A model's gradients are as large as its weights, and most of them decide nothing.
        is_plain = len(sums) > _FEW_OUTPUTS and all(math.isfinite(s.whole.error) for s in sums)
        self._idle = {*range(len(sums))} - {*self.worst} if is_plain else set()
        self.deltas = list(self._deviations(target)) if self.is_comparable else []
        self.is_finite = is_plain or all(map(all_finite, self.deltas))
        self.has_gradient = not any(self._discrete[i] and sums[i].wrong for i in self.worst)
        self._directions = self.deltas
        if self.is_finite and self.is_comparable:
            self._directions = weighted_errors(reference, self.deltas, ranking)
        self.total: float = sum(map(self._amount, self.deltas, self._directions))

    @property
    def unit(self) -> float:
        """The divisor that keeps `pulls` within float32's range."""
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
        """Returns the tensors to differentiate, each with the gradient that starts its backward
        pass.
        """
        deltas = self._directions[calls.start * self._width : calls.stop * self._width]
        pairs = zip(outputs, deltas, strict=True)
        return [(y, delta / self.unit) for y, delta in pairs if not _is_zeros(delta)]

    def _reached(self, calls: Sequence[Outputs]) -> float:
        own = self._deviations(itertools.chain(*unpadded(calls, self.masks)))
        return sum(map(self._amount, own, self._directions))

    def _deviations(self, outputs: Iterable[Tensor]) -> Iterator[Tensor]:
        """An index that is wrong counts as 1, however far off it is."""
        for position, (right, seen) in enumerate(zip(self.reference, outputs, strict=True)):
            if position % self._width in self._idle:
                yield _zeros(right)
            else:
                delta = difference(right, seen)
                yield delta.ne(0).double() if self._discrete[position] else delta

    def _amount(self, own: Tensor, delta: Tensor) -> float:
        if not self.is_finite:
            return float((~own.isfinite() & ~delta.isfinite()).sum())
        return 0.0 if _is_zeros(own) else (own * delta).sum().item()


def weighted_errors(
    reference: Outputs, deltas: Outputs, ranking: Sequence[BandSums]
) -> list[Tensor]:
    """The outputs' errors, call after call, with zeros wherever they do not decide the SNR."""
    sizes = {index: _size(ranking[index]) or 1.0 for index in worst_outputs(ranking)}
    smallest, weighted = min(sizes.values(), default=1.0), []
    for position, (right, delta) in enumerate(zip(reference, deltas, strict=True)):
        index = position % len(ranking)
        if _is_zeros(delta):
            weighted.append(delta)
            continue
        if _only_ordinary_count(ranking[index]):
            delta = delta * bands(right)[0]
        weighted.append(delta * (smallest / sizes[index] if index in sizes else 0.0))
    return weighted


def _zeros(like: Tensor) -> Tensor:
    """Returns zeros that take no memory."""
    return _ZERO.expand(like.shape)


def _is_zeros(tensor: Tensor) -> bool:
    return tensor.data_ptr() == _ZERO.data_ptr()


def _only_ordinary_count(sums: BandSums) -> bool:
    return sums.is_drowned and sums.ordinary.snr_db < sums.huge.snr_db


def _size(sums: BandSums) -> float:
    measured = sums.ordinary if _only_ordinary_count(sums) else sums.ordinary + sums.huge
    return measured.signal + sums.discrete.count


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
        self._score, self.has_gradient = score, True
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
