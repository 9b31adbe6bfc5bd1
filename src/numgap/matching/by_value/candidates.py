"""An index of the other side's tensors, which offers a few for each operator without a scan."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from numgap.ir.raw_trace import RawTrace, RawValue
from numgap.ir.store import is_dense
from numgap.matching.by_value.layouts import LEAST_MASK

_NEXT_IN_ORDER, _ALIKE, _LOOKED_AT, _MOST_FORMS = 10, 4, 48, 4
_LARGER_IN_ORDER, _MOST_UNORDERED = 24, 256
_HUGE = 1e15
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


class Moments(NamedTuple):
    """They are the same in every layout."""

    rms: float
    mean: float

    @classmethod
    def of(cls, tensor: Tensor) -> Moments:
        values = tensor.float()
        norm = torch.linalg.vector_norm(values).item()
        # Masks have any large value, and would swamp the rest.
        if not norm < _HUGE or (norm >= -LEAST_MASK and values.min() <= LEAST_MASK / 2):
            values = values.where(values.abs() < -LEAST_MASK / 2, 0)
            norm = torch.linalg.vector_norm(values).item()
        return cls(norm / math.sqrt(values.numel()), values.sum().item() / values.numel())

    def gap(self, other: Moments) -> float:
        size = max(self.rms, other.rms)
        return max(abs(self.rms - other.rms), abs(self.mean - other.mean)) / size if size else 0.0


class Candidates:
    """A value and its rearranged copies count as one candidate, which has several forms."""

    def __init__(self, trace: RawTrace, excluded: Container[RawValue] = ()) -> None:
        self.is_ordered = trace.is_ordered
        self.has_flow = any(value.inputs for value in trace.values)
        self.position = {value: index for index, value in enumerate(trace.values)}
        self.readers: dict[RawValue, list[RawValue]] = defaultdict(list)
        """For each candidate, the values that are computed from any of its forms."""
        self._forms: dict[RawValue, dict[object, RawValue]] = defaultdict(dict)
        for value in trace.values:
            for source in () if value.only_moves or value.is_joined else value.inputs:
                self.readers[source.original].append(value)
            tensor = value.tensor
            if is_comparable(tensor):
                key = (tuple(size for size in tensor.shape if size != 1), tensor.dtype)
                self._forms[value.original].setdefault(key, value)
        self._all = sorted(
            (each for each in self._forms if each not in excluded), key=self.place_of
        )
        self._by_size: dict[tuple[int, bool], list[RawValue]] = defaultdict(list)
        for candidate in self._all:
            self._by_size[_size(self._tensor(candidate))].append(candidate)
        self._by_moments: dict[tuple[int, bool], list[RawValue]] = {}
        self._moments: dict[RawValue, Moments] = {}

    def __len__(self) -> int:
        return len(self._all)

    def forms(self, candidate: RawValue) -> list[RawValue]:
        return list(self._forms.get(candidate, {}).values())[:_MOST_FORMS]

    def place_of(self, candidate: RawValue) -> int:
        return self.position[self.forms(candidate)[0]]

    def moments(self, candidate: RawValue) -> Moments:
        if candidate not in self._moments:
            self._moments[candidate] = Moments.of(self._tensor(candidate))
        return self._moments[candidate]

    def following(self, like: Tensor, after: int, taken: Container[RawValue]) -> Iterator[RawValue]:
        """The free candidates of this size that come next. Without an order, all of them."""
        same = self._by_size.get(_size(like), [])
        start = bisect.bisect_right(same, after, key=self.place_of)
        if self.is_ordered:
            free = (each for each in same[start : start + _LOOKED_AT] if each not in taken)
            return itertools.islice(free, _NEXT_IN_ORDER)
        free = (each for each in (*same[start:], *same[:start]) if each not in taken)
        return itertools.islice(free, _MOST_UNORDERED)

    def alike(self, like: Tensor, moments: Moments, taken: Container[RawValue]) -> list[RawValue]:
        """The free candidates of this size with the nearest moments, wherever they come."""
        if (size := _size(like)) not in self._by_moments:
            self._by_moments[size] = sorted(self._by_size.get(size, []), key=self.moments)
        same = self._by_moments[size]
        middle = bisect.bisect_left(same, moments, key=self.moments)
        near = same[max(middle - _LOOKED_AT // 2, 0) : middle + _LOOKED_AT // 2]
        free = (each for each in near if each not in taken)
        return sorted(free, key=lambda each: moments.gap(self.moments(each)))[:_ALIKE]

    def larger(self, like: Tensor, after: int) -> Iterator[RawValue]:
        """The forms that come next and could hold this tensor as a block."""
        start = bisect.bisect_right(self._all, after, key=self.place_of)
        following = self._all[start : start + _LARGER_IN_ORDER]
        if not self.is_ordered:
            following = [*self._all[start:], *self._all[:start]][:_MOST_UNORDERED]
        for candidate in following:
            count, is_float = _size(self._tensor(candidate))
            if count > like.numel() and is_float == like.is_floating_point():
                yield from self.forms(candidate)

    def _tensor(self, candidate: RawValue) -> Tensor:
        tensor = self.forms(candidate)[0].tensor
        assert tensor is not None
        return tensor


def is_comparable(value: Any) -> TypeGuard[Tensor]:
    """PyTorch has few operators for complex numbers and for floats of one byte."""
    if not is_dense(value) or not value.numel() or value.is_complex():
        return False
    return value.element_size() > 1 if value.is_floating_point() else value.dtype not in _UNSIGNED


def _size(tensor: Tensor) -> tuple[int, bool]:
    return tensor.numel(), tensor.is_floating_point()
