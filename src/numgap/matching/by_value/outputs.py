"""Pairs the other side's outputs with the reference's. Either may have more, in any order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from numgap.matching.by_value.layouts import Layout, Wanted


@dataclass(frozen=True)
class OutputPair:
    own: int
    other: int
    """The positions among each side's flattened outputs."""
    layout: Layout
    last_only: bool = False
    """The other side returns only the last position of a sequence."""

    def reference(self, own: Tensor) -> Tensor:
        return last_position(own) if self.last_only else own

    def arranged(self, other: Tensor, like: Tensor) -> Tensor:
        """An output of another size stays as it is, and so counts as wrong."""
        if other.numel() == like.numel():
            layout = self.layout if math.prod(self.layout.shape) == like.numel() else Layout()
            other = layout.apply(other, like.shape)
        return (
            other.to(like.dtype) if other.is_floating_point() == like.is_floating_point() else other
        )


def last_position(tensor: Tensor) -> Tensor:
    return tensor.select(-2, -1)


def pair_outputs(
    own: Sequence[Tensor], other: Sequence[Tensor], names: tuple[Sequence[str], Sequence[str]]
) -> list[OutputPair]:
    """Returns the pairs in the reference's order. `names` are empty texts for unnamed outputs.

    Equal names decide. So does the position, if the model's outputs have no names and all sizes
    fit. Only the rest goes by value, since that would pass two outputs that are swapped.
    """
    options = {
        (first[0], second[0]): option
        for first, second in itertools.product(enumerate(own), enumerate(other))
        if (option := _option(*first, *second))
    }
    meant = {(a, b) for a, b in options if b < len(names[1]) and names[0][a] == names[1][b] != ""}
    in_order = {(at, at) for at in range(len(own)) if own[at].numel()}
    if not any(names[0]) and len(own) == len(other) and in_order <= options.keys():
        meant = in_order
    pairs: list[OutputPair] = []
    for places in sorted(options, key=lambda places: (places not in meant, options[places][0])):
        pair = options[places][1]
        if all(pair.own != known.own and pair.other != known.other for known in pairs):
            pairs.append(pair)
    if pairs and len(own) == len(other):
        # What is left on both sides was meant to be the same.
        firsts = sorted({*range(len(own))} - {pair.own for pair in pairs})
        seconds = sorted({*range(len(own))} - {pair.other for pair in pairs})
        pairs += [OutputPair(*places, Layout()) for places in zip(firsts, seconds, strict=True)]
    return sorted(pairs, key=lambda pair: pair.own)


def _option(
    first: int, own: Tensor, second: int, other: Tensor
) -> tuple[tuple[float, int], OutputPair] | None:
    last_only = own.dim() > 2 and own.numel() != other.numel() and own.shape[-2] > 1
    own = last_position(own) if last_only else own
    if not own.numel() or own.numel() != other.numel():
        return None
    if own.is_floating_point() != other.is_floating_point():
        return None
    wanted = Wanted(own)
    layout, distance = Layout(), wanted.distance(other)
    # In the same shape, another order of the values is a mistake and no layout.
    if own.squeeze().shape != other.squeeze().shape:
        fit = wanted.fit(other, good_enough=0)
        layout, distance = fit if fit.layout.pairs is None else (layout, distance)
    is_related = distance <= wanted.chance / 2
    if not is_related and (
        last_only or sorted(own.squeeze().shape) != sorted(other.squeeze().shape)
    ):
        return (2.0, abs(first - second)), OutputPair(first, second, layout, last_only)
    rank = distance if is_related else 1.0
    return (rank, abs(first - second)), OutputPair(first, second, layout, last_only)
