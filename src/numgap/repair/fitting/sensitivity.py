"""Runs the float model forward and backward, to learn how strongly the output feels each tensor.

The gradients are those of a random direction of the output. Squared, they estimate the Fisher
information: a small error e in a tensor with the gradient g costs about the sum of (g e)².
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numgap.analysis.attribute.alone import random_direction
from numgap.analysis.padding import unpadded
from numgap.ir.graph import Op, ReferenceGraph, Values
from numgap.ir.store import saving_for_backward
from numgap.pipeline.export.check import Sample
from numgap.repair.search.simulation import differentiable

CallSequence = Sequence[Sample]
"""Calls that follow one another, from the model's first state."""


class WithGradient(NamedTuple):
    value: Tensor
    gradient: Tensor


class Sensitivity:
    def __init__(
        self, graph: ReferenceGraph, rounded: Collection[str], results: Collection[str], by_kl: bool
    ) -> None:
        """It watches the `rounded` tensors, as their Q/DQ pairs read them, and the `results`."""
        self._graph, self._by_kl = differentiable(graph), by_kl
        self._rounded, self._results = set(rounded), set(results)

    def calls(
        self, runs: Sequence[CallSequence]
    ) -> Iterator[tuple[dict[str, WithGradient], dict[str, WithGradient]]]:
        """Yields for each call the rounded tensors and the results, by name."""
        for run in runs:
            yield from self._calls_of(run)

    def _calls_of(
        self, run: CallSequence
    ) -> list[tuple[dict[str, WithGradient], dict[str, WithGradient]]]:
        watched: dict[tuple[int, int, str], Tensor] = {}

        def adjust(call: int, op: Op, value: Any, _: Values) -> Any:
            if op.qdq and op.inputs[0] in self._rounded:
                key = call, 0, op.inputs[0]
            elif op.name in self._results:
                key = call, 1, op.name
            else:
                return value
            if key not in watched:
                own = value.view_as(value) if value.requires_grad else value.detach()
                watched[key] = own.requires_grad_()
            return watched[key]

        with torch.enable_grad(), saving_for_backward():
            outputs = self._graph.outputs_for([sample.flat for sample in run], adjust)
        gradients: Sequence[Tensor | None] = [None] * len(watched)
        if pairs := [pair for pair in self._directions(run, outputs) if pair[0].requires_grad]:
            ends, directions = zip(*pairs, strict=True)
            try:
                inputs = list(watched.values())
                gradients = torch.autograd.grad(ends, inputs, directions, allow_unused=True)
            except RuntimeError:
                pass  # Not every operator has a derivative.
        found: list[tuple[dict[str, WithGradient], dict[str, WithGradient]]] = [
            ({}, {}) for _ in run
        ]
        for ((call, kind, name), tensor), gradient in zip(watched.items(), gradients, strict=True):
            value = tensor.detach()
            if gradient is None:
                # Then each tensor counts by its own relative error.
                gradient = torch.full_like(value, 1 / (value.norm().item() or 1))
            found[call][kind][name] = WithGradient(value, gradient.nan_to_num(0, 0, 0))
        return found

    def _directions(
        self, run: CallSequence, calls: list[list[Tensor]]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for sample, outputs in zip(run, calls, strict=True):
            floats = [y for y in (outputs[:1] if self._by_kl else outputs) if y.is_floating_point()]
            drawn = [random_direction(y.detach(), by_kl=self._by_kl) for y in floats]
            yield from zip(floats, unpadded([drawn], [sample.mask])[0], strict=True)
