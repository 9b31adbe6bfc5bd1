"""Starts both sides' backward passes from the same numbers, however their outputs are laid out."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from numgap.frontend.backward.step import random_projection
from numgap.matching.by_value.outputs import OutputPair, pair_outputs


class SharedProjection:
    """A random projection of the outputs that both sides have, without the padded positions."""

    def __init__(self, unpadded: Callable[[int, list[Tensor]], list[Tensor]]) -> None:
        """`unpadded` takes a sample's number and tensors, and puts zeros at its padding."""
        self._unpadded = unpadded
        self._outputs: dict[int, list[Tensor]] = {}
        self._pairs: list[OutputPair] | None = None

    @property
    def is_partial(self) -> bool:
        """Whether the other side has turned out to lack some of what the model returns."""
        floats = {
            at for at, y in enumerate(self._outputs[0]) if y.is_floating_point() and y.numel()
        }
        whole = {pair.own for pair in self._pairs or () if not pair.last_only}
        return self._pairs is not None and not floats <= whole

    def for_model(self, number: int, outputs: list[Tensor]) -> list[Tensor | None]:
        self._outputs[number] = [output.cpu() for output in outputs]
        drawn = self._drawn(number)
        if self._pairs is None:
            return drawn
        cotangents: list[Tensor | None] = [None] * len(drawn)
        for pair in self._pairs:
            if (whole := drawn[pair.own]) is not None:
                cotangents[pair.own] = own = torch.zeros_like(whole)
                pair.reference(own).copy_(pair.reference(whole))
        return cotangents

    def for_other(self, number: int, outputs: list[Tensor]) -> Sequence[Tensor | None]:
        if self._pairs is None:
            own, other = self._outputs[number], [output.cpu() for output in outputs]
            self._pairs = pair_outputs(own, other, ([""] * len(own), []))
        drawn = self._drawn(number)
        cotangents: list[Tensor | None] = [None] * len(outputs)
        for pair in self._pairs:
            whole, output = drawn[pair.own], outputs[pair.other]
            if whole is not None and (part := pair.reference(whole)).numel() == output.numel():
                places = torch.arange(output.numel()).view(output.shape)
                order = pair.arranged(places, part).flatten().argsort()
                cotangents[pair.other] = part.flatten()[order].view(output.shape)
        return cotangents

    def _drawn(self, number: int) -> list[Tensor | None]:
        drawn = random_projection(number, self._outputs[number])
        return [None if own is None else self._unpadded(number, [own])[0] for own in drawn]
