"""Pairs the other side's parameters with the model's, by name where that holds and else by value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.ir.raw_trace import RawValue
from numgap.matching.by_value.candidates import Moments
from numgap.matching.by_value.layouts import Layout, Wanted
from numgap.numerics.metrics import measure

_SAME = 0.01
"""The distance of a weight from itself in bfloat16, and some more."""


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
                cosine = abs(measure([(gradient, layout.apply(seen, value.shape))]).cosine)
                yield (1 - cosine if cosine > 0.7 else 1.0), name, at, layout


def _block(
    part: tuple[Tensor, Tensor], whole: tuple[Tensor, Tensor]
) -> Callable[[Tensor], Tensor] | None:
    """Returns what cuts the part out of the whole. Each is given by its values and gradient."""
    for is_turned in (False, True)[: 1 + (whole[0].dim() == 2)]:
        value, gradient = (each.T if is_turned else each for each in whole)
        wanted = Wanted(part[0])
        fit = wanted.fit_block(value) if wanted.chance else Wanted(part[1]).fit_block(gradient)
        if fit.distance <= (_SAME if wanted.chance else 0.1):

            def cut(tensor: Tensor, layout: Layout = fit.layout, turns: bool = is_turned) -> Tensor:
                return layout.apply(tensor.T if turns else tensor, part[0].shape)

            if _holds(cut(whole[0]), part[0]):
                return cut
    return None


def _within(
    value: Tensor, gradient: Tensor, leaves: Sequence[RawValue], free: list[int]
) -> ParameterPair | None:
    """Finds the parameter in a fused one."""
    for at in free:
        whole = leaves[at].tensor
        if whole is not None and (cut := _block((value, gradient), (whole, _gradient(leaves[at])))):
            return _from_one(at, cut)
    return None


def _from_one(at: int, cut: Callable[[Tensor], Tensor]) -> ParameterPair:
    return ParameterPair((at,), lambda given: cut(given[0]))


def _of_blocks(
    value: Tensor, gradient: Tensor, leaves: Sequence[RawValue], free: list[int]
) -> ParameterPair | None:
    """Puts the parameter together from several, such as separate projections or shards."""
    places = torch.arange(value.numel()).view(value.shape)
    is_covered, found = torch.zeros(value.numel(), dtype=torch.bool), dict[int, Tensor]()
    for at in free:
        part = leaves[at].tensor
        if part is None or not 0 < part.numel() < value.numel():
            continue
        cut = _block((part, _gradient(leaves[at])), (value, gradient))
        if cut and not is_covered[own := cut(places).flatten()].any():
            found[at], is_covered[own] = own, True
    if not is_covered.all():
        return None
    order = torch.cat(list(found.values())).argsort().view(value.shape)
    return ParameterPair(tuple(found), lambda given: torch.cat([t.flatten() for t in given])[order])
