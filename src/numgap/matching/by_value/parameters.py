"""Pairs the other side's parameters with the model's, by name and else by value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.ir.raw_trace import RawValue
from numgap.matching.by_value.candidates import Moments
from numgap.matching.by_value.layouts import Layout, Wanted
from numgap.numerics.metrics import measure, rms

_SAME = 0.01
"""The distance of a weight from itself in bfloat16, and some more."""
_MOST_STACKED = 256

_Cut = Callable[..., Tensor]


@dataclass(frozen=True)
class ParameterPair:
    positions: tuple[int, ...]
    """Those of the other side's leaves that hold the parameter."""
    arrange: Callable[[Sequence[Tensor]], Tensor]
    """Takes a tensor for each of them, and returns one in the parameter's layout."""


def pair_parameters(
    own: Mapping[str, tuple[Tensor, Tensor]], leaves: Sequence[RawValue]
) -> dict[str, ParameterPair]:
    """`own` has each parameter's value and gradient. Gradients tell equal values apart."""
    values = [leaf.tensor for leaf in leaves if leaf.tensor is not None]
    names = {leaf.name: at for at, leaf in enumerate(leaves)}
    namesakes = {name: _namesake(name, names) for name in own}
    pairs: dict[str, ParameterPair] = {}

    def take(name: str, at: int, layout: Layout) -> None:
        shape = own[name][0].shape
        pairs[name] = ParameterPair((at,), lambda given: layout.apply(given[0], shape))

    def free() -> list[int]:
        taken = {at for pair in pairs.values() for at in pair.positions}
        return [at for at in range(len(leaves)) if at not in taken]

    for name, (value, _) in own.items():
        at = namesakes[name]
        if at is not None and value.shape == values[at].shape and _holds(values[at], value):
            take(name, at, Layout())
    rest = {name: pair for name, pair in own.items() if name not in pairs and pair[0].numel()}
    for _, name, at, layout in sorted(_options(rest, leaves, free()), key=lambda each: each[0]):
        if name not in pairs and at in free():
            take(name, at, layout)
    unpaired = free()
    for name in (name for name in rest if name not in pairs):
        if pair := _within(*own[name], leaves, unpaired) or _of_blocks(*own[name], leaves, free()):
            pairs[name] = pair
        elif (at := namesakes[name]) is not None and own[name][0].shape == values[at].shape:
            # Its other values are a fault of the forward pass.
            take(name, at, Layout())
    return pairs


def _namesake(name: str, names: Mapping[str, int]) -> int | None:
    """A wrapper puts its own path before the names."""
    longer = [at for other, at in names.items() if other.endswith(f".{name}")]
    return names.get(name, longer[0] if len(longer) == 1 else None)


def _holds(given: Tensor, value: Tensor) -> bool:
    return not value.numel() or Wanted(value).distance(given) <= _SAME


def _gradient(leaf: RawValue) -> Tensor:
    return leaf.gradients[0] if len(leaf.gradients) == 1 else torch.stack(leaf.gradients).mean(0)


def _options(
    own: Mapping[str, tuple[Tensor, Tensor]], leaves: Sequence[RawValue], free: list[int]
) -> Iterator[tuple[float, str, int, Layout]]:
    """Yields the leaves with a parameter's values, in order. Related gradients rank first."""
    moments = {
        at: Moments.of(t) for at in free if (t := leaves[at].tensor) is not None and t.numel()
    }
    for name, (value, gradient) in own.items():
        wanted, its = Wanted(value), Moments.of(value)
        for at in (at for at in moments if its.gap(moments[at]) <= _SAME):
            tensor, seen = leaves[at].tensor, _gradient(leaves[at])
            if tensor is None or tensor.numel() != value.numel():
                continue
            # Where all values are equal, as in a layer that starts from zeros, they show no layout.
            fit = wanted.fit(tensor, 1e-6) if wanted.chance else Wanted(gradient).fit(seen, _SAME)
            layout = fit.layout if wanted.chance or fit.distance < 0.1 else Layout()
            if wanted.distance(tensor, layout) <= _SAME:
                yield _unlikeness(gradient, layout.apply(seen, value.shape)), name, at, layout


def _cuts(part: Tensor, whole: Tensor) -> Iterator[_Cut]:
    """Yields the ways to cut out of the whole a tensor that holds the part's values."""
    wanted, count = Wanted(part), whole.numel() // part.numel()
    is_even = whole.numel() % part.numel() == 0 and 1 < count <= _MOST_STACKED
    for at in range(count) if is_even else ():
        # A stack's layers may each be laid out in another way.
        shape = whole.shape[1:] if len(whole) == count else (-1,)
        fit = wanted.fit(whole.reshape(count, *shape)[at], 1e-6)
        if fit.distance <= _SAME:
            yield lambda t, at=at, own=fit.layout: own.apply(t.reshape(count, -1)[at], part.shape)
    if is_even and whole.dim() > 1 and whole.shape[-1] == count * part.shape[-1]:
        for at in range(count):
            if _holds(whole.chunk(count, -1)[at], part):
                yield lambda t, at=at: t.chunk(count, -1)[at].reshape(part.shape)
    for turns in (False, True)[: 1 + (whole.dim() == 2)] if wanted.chance else ():
        fit = wanted.fit_block(whole.T if turns else whole)
        if fit.distance <= _SAME:
            yield lambda t, turns=turns, own=fit.layout: own.apply(t.T if turns else t, part.shape)
    for at in _starts(part, whole) if not wanted.chance and part.dim() == whole.dim() == 1 else ():
        if _holds(whole[at : at + len(part)], part):
            yield lambda t, at=at: t[at : at + len(part)]


def _starts(part: Tensor, whole: Tensor) -> range:
    """Where a bias may begin in a fused one whose parts differ in size."""
    step = math.gcd(len(part), len(whole))
    return range(0, len(whole) - len(part) + 1, step)[:_MOST_STACKED]


def _unlikeness(gradient: Tensor, seen: Tensor) -> float:
    """Ranks related gradients first, whatever their scale, and then those of the nearest size."""
    cosine = abs(measure([(gradient, seen)]).cosine)
    if cosine > 0.7 and gradient.any():
        return 1 - cosine
    sizes = rms(gradient), rms(seen)
    return 1 + math.atan(abs(sizes[0] - sizes[1])) if math.isfinite(sum(sizes)) else 3.0


def _within(
    value: Tensor, gradient: Tensor, leaves: Sequence[RawValue], free: list[int]
) -> ParameterPair | None:
    """Finds the parameter in a fused one."""
    wholes = {at: t for at in free if (t := leaves[at].tensor) is not None}
    found = (
        (at, cut)
        for at, whole in wholes.items()
        if whole.numel() > value.numel()
        for cut in _cuts(value, whole)
    )
    if Wanted(value).chance:
        best = next(found, None)
    else:
        best = min(
            found, key=lambda o: _unlikeness(gradient, o[1](_gradient(leaves[o[0]]))), default=None
        )
    return best and _from_one(*best)


def _from_one(at: int, cut: _Cut) -> ParameterPair:
    return ParameterPair((at,), lambda given: cut(given[0]))


def _of_blocks(
    value: Tensor, gradient: Tensor, leaves: Sequence[RawValue], free: list[int]
) -> ParameterPair | None:
    """Puts the parameter together from several, such as separate projections or shards."""
    places = torch.arange(value.numel()).view(value.shape)
    is_covered, found = torch.zeros(value.numel(), dtype=torch.bool), dict[int, Tensor]()
    options = [
        (_unlikeness(cut(gradient), _gradient(leaves[at])), at, cut)
        for at in free
        if (part := leaves[at].tensor) is not None and 0 < part.numel() < value.numel()
        for cut in _cuts(part, value)
    ]
    for _, at, cut in sorted(options, key=lambda option: option[0]):
        if at not in found and not is_covered[own := cut(places).flatten()].any():
            found[at], is_covered[own] = own, True
    if not is_covered.all():
        return None
    order = torch.cat(list(found.values())).argsort().view(value.shape)
    return ParameterPair(tuple(found), lambda given: torch.cat([t.flatten() for t in given])[order])
