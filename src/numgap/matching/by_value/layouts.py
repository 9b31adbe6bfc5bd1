"""The ways in which another implementation may hold the same tensor, and the search among them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from numgap.numerics.closeness import MASK

Shape = tuple[int, ...]

LEAST_MASK = -9.9e3
"""Any value up to this does the work of a mask."""
_SAMPLED, _FIRST_LOOK, _SHORT_LIST = 256, 24, 3
_MOST_DIMENSIONS, _MOST_OFFSETS, _SMALLEST_BLOCK, _MOST_BLOCKS = 5, 2**16, 16, 64
_SMALLEST_HEAD, _LARGEST_HEAD = 4, 512


@dataclass(frozen=True)
class Layout:
    """How the other side's tensor becomes the reference's. The steps apply in the fields' order."""

    start: Shape | None = None
    """Where the tensor begins, if it is a block of a larger one, such as a fused projection."""
    shape: Shape = (-1,)
    order: Shape = (0,)
    """The tensor is viewed in `shape`, and its dimensions are put in this order."""
    pairs: tuple[int, int] | None = None
    """Each run of this many rows and columns is transposed, to reorder a head's rotary pairs."""

    def apply(self, tensor: Tensor, like: Sequence[int]) -> Tensor:
        if self.start is not None:
            sizes = _padded(like, len(self.start))
            block = tuple(slice(at, at + size) for at, size in zip(self.start, sizes, strict=True))
            tensor = tensor.reshape(_padded(tensor.shape, len(sizes)))[block]
        if len(self.order) > 1:
            tensor = tensor.reshape(self.shape).permute(self.order)
        if self.pairs:
            tensor = tensor.reshape(-1, *self.pairs).transpose(1, 2)
        return tensor.reshape(like)


class LayoutFit(NamedTuple):
    layout: Layout
    distance: float
    """The mean relative difference of an element, each counted as 1 at most."""


NO_FIT = LayoutFit(Layout(), math.inf)


class Wanted:
    """An operator's result, by a fixed sample of its elements. Comparing costs no full pass."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)
        self._sample = _taken(tensor, _positions(tensor.numel()))
        is_ordinary = numpy.isfinite(self._sample) & (self._sample != 0) & (self._sample > MASK)
        sizes = numpy.sort(abs(self._sample[is_ordinary]))
        # Relative to each element, or a mask's huge values would hide all others.
        self._sizes = abs(self._sample) + (sizes[len(sizes) // 4] if len(sizes) else 1e-30)
        self._is_float = tensor.is_floating_point()

    @functools.cached_property
    def chance(self) -> float:
        """The distance of an unrelated tensor with the same distribution. 0 for a uniform one."""
        return float(self._distances(numpy.roll(self._sample, 1)))

    def distance(self, tensor: Tensor, layout: Layout | None = None) -> float:
        if layout is None and tensor.numel() != self.tensor.numel():
            return math.inf
        indices = _indices(layout or Layout(), self.shape, tuple(tensor.shape))
        return float(self._distances(_taken(tensor, indices)))

    def fit(self, tensor: Tensor, good_enough: float) -> LayoutFit:
        """Finds the nearest layout of a tensor with as many elements. Simpler ones go first."""
        best = NO_FIT
        for stage in range(3):
            layouts, indices = _layouts(self.shape, tuple(tensor.shape), stage)
            if best.distance <= good_enough or not layouts:
                continue
            if len(layouts) > _SHORT_LIST:
                rough = self._distances(_taken(tensor, indices[:, :_FIRST_LOOK]))
                chosen = numpy.argsort(rough, kind="stable")[:_SHORT_LIST]
                layouts, indices = [layouts[index] for index in chosen], indices[chosen]
            distances = self._distances(_taken(tensor, indices))
            # Among many layouts, one is a little nearer by chance.
            if distances.min() < 0.9 * best.distance:
                best = LayoutFit(layouts[distances.argmin()], float(distances.min()))
        return best

    def fit_block(self, tensor: Tensor) -> LayoutFit:
        """Finds the nearest block of a larger tensor."""
        rank = max(len(self.shape), tensor.dim())
        own, whole = _padded(self.shape, rank), _padded(tensor.shape, rank)
        room = [outer - inner + 1 for inner, outer in zip(own, whole, strict=True)]
        if (
            self.tensor.numel() < max(_SMALLEST_BLOCK, tensor.numel() / _MOST_BLOCKS)
            or min(room) < 1
            or not 1 < math.prod(room) <= _MOST_OFFSETS
        ):
            return NO_FIT
        starts = numpy.indices(room).reshape(rank, -1)
        offsets = numpy.asarray(numpy.ravel_multi_index(tuple(starts), whole))[:, None]
        first = _indices(Layout((0,) * rank), self.shape, whole)
        rough = self._distances(_taken(tensor, offsets + first[: _FIRST_LOOK // 3]))
        chosen = numpy.argsort(rough, kind="stable")[:_SHORT_LIST]
        distances = self._distances(_taken(tensor, offsets[chosen] + first))
        start = tuple(starts[:, chosen[distances.argmin()]].tolist())
        return LayoutFit(Layout(start), float(distances.min()))

    def _distances(self, seen: Any) -> Any:
        right, sizes = self._sample[: seen.shape[-1]], self._sizes[: seen.shape[-1]]
        differs = (seen != right) & ((seen == seen) | (right == right))
        if not self._is_float:
            return differs.mean(-1)
        differs &= ~((right <= MASK) & (seen <= LEAST_MASK))
        with numpy.errstate(all="ignore"):
            return numpy.where(differs, numpy.fmin(abs(seen - right) / sizes, 1), 0).mean(-1)


def layouts_by_shape(wanted: Sequence[int], given: Sequence[int]) -> list[Layout]:
    """The layouts that the shapes alone suggest, for a tensor whose values give no hint."""
    wanted, given = _squeezed(wanted), _squeezed(given)
    orders = (order for order in _other_orders(given) if tuple(given[d] for d in order) == wanted)
    turned = [Layout(None, given, order) for order in orders]
    return turned if turned and wanted != given else [Layout(), *turned]


@functools.lru_cache(512)
def _layouts(wanted: Shape, given: Shape, stage: int) -> tuple[list[Layout], Any]:
    """The layouts of a stage: as it is; permuted; with rotary pairs. Each with its indices."""
    layouts = [Layout()] if stage == 0 else list(_permutations(wanted, given))
    if stage == 2:
        keeping_rows = [each for each in layouts if each.order[-1] == len(each.order) - 1]
        layouts = [
            replace(layout, pairs=pairs)
            for layout in (Layout(), *keeping_rows)
            for pairs in _rotary_pairs(wanted[-1] if wanted else 1)
        ]
    indices = [_indices(layout, wanted, given) for layout in layouts]
    return layouts, numpy.stack(indices) if indices else None


def _permutations(wanted: Shape, given: Shape) -> Iterator[Layout]:
    """Either side may be the one whose dimensions are split, so both shapes are permuted."""
    wanted, given = _squeezed(wanted), _squeezed(given)
    for order in _other_orders(given):
        yield Layout(None, given, order)
    for order in _other_orders(wanted):
        stored = tuple(wanted[dim] for dim in order)
        if stored != given:
            yield Layout(None, stored, tuple(order.index(dim) for dim in range(len(order))))


def _other_orders(shape: Shape) -> Iterator[Shape]:
    count = len(shape) if len(shape) <= _MOST_DIMENSIONS else 0
    return itertools.islice(itertools.permutations(range(count)), 1, None)


def _rotary_pairs(width: int) -> Iterator[tuple[int, int]]:
    for head in range(_SMALLEST_HEAD, min(width, _LARGEST_HEAD) + 1, 2):
        yield from {(head // 2, 2), (2, head // 2)} if width % head == 0 else ()


def _indices(layout: Layout, wanted: Shape, given: Shape) -> Any:
    """Where the sampled elements lie in the other side's flattened tensor."""
    flat = _positions(math.prod(wanted))
    if layout.pairs:
        rows, columns = layout.pairs
        inner = flat % (rows * columns)
        flat = flat - inner + inner % rows * columns + inner // rows
    if len(layout.order) > 1:
        places = numpy.unravel_index(flat, [layout.shape[dim] for dim in layout.order])
        stored = tuple(places[layout.order.index(dim)] for dim in range(len(places)))
        flat = numpy.ravel_multi_index(stored, layout.shape)
    if layout.start is not None:
        places = numpy.unravel_index(flat, _padded(wanted, len(layout.start)))
        moved = tuple(place + at for place, at in zip(places, layout.start, strict=True))
        flat = numpy.ravel_multi_index(moved, _padded(given, len(layout.start)))
    return flat


@functools.lru_cache(512)
def _positions(count: int) -> Any:
    return numpy.random.default_rng(0).choice(count, min(count, _SAMPLED), replace=False)


def _taken(tensor: Tensor, indices: Any) -> Any:
    return tensor.take(torch.from_numpy(indices)).double().numpy()


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def _padded(shape: Sequence[int], rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)
