"""The loss of a step: what `backward()` is called on, without a loss scaler's factor."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.numerics.statistics.passes import finish, start_extremes
from numgap.results.source.provenance import SourceLine
from numgap.training import shards
from numgap.training.nan.loss_origin import LossOrigin, loss_origin
from numgap.training.nan.node_places import ThreadPlaces
from numgap.training.nan.records import Damage, call_site
from numgap.training.readings import Scalar, as_floats


@dataclass
class Loss:
    value: Scalar
    dtype: torch.dtype
    site: SourceLine | None
    """The line that computed it, or else the one that called `backward()`."""
    is_product: bool
    """Whether its last operator multiplies, as an unknown loss scaler's would."""
    origin: LossOrigin | None = None


@dataclass
class StepLosses:
    losses: list[Loss] = field(default_factory=list)
    passes: int = 0
    scale: Scalar | None = None

    @property
    def total(self) -> float | None:
        """The sum over the micro-batches, which is the function whose gradient they accumulate."""
        return sum(float(loss.value) for loss in self.losses) if self.losses else None


class LossReader:
    def __init__(self) -> None:
        self.step = StepLosses()
        self._scaled: list[tuple[weakref.ref[Tensor], Tensor]] = []
        """Each scaled loss that awaits its backward pass, with the plain one."""

    def note_scaling(self, scaler: Any, loss: Any, scaled: Any) -> None:
        if isinstance(scaled, Tensor) and scaler.is_enabled():
            # `update()` changes the scale in place.
            self.step.scale = scaler._scale.clone()
            self._scaled = [*self._scaled[-7:], (weakref.ref(scaled), loss.detach())]

    def read(self, roots: Sequence[Any], places: ThreadPlaces, *, may_wait: bool) -> None:
        """`may_wait` allows it to wait for a device, which it takes to find a NaN's operator."""
        self.step.passes += 1
        for root in roots:
            if isinstance(root, Tensor) and root.numel() == 1 and root.grad_fn is not None:
                self._read_one(root, places, may_wait)

    def fold(self) -> None:
        """Adds up the losses so far. Once one is not finite, that one is all that matters."""
        losses = self.step.losses
        values = as_floats(loss.value for loss in losses)
        bad = [loss for loss, x in zip(losses, values, strict=True) if not math.isfinite(x)]
        losses[:] = bad[:1] or [dataclasses.replace(x, value=sum(values)) for x in losses[:1]]

    def take(self) -> StepLosses:
        """Ends the step, and returns its values as floats."""
        step, self.step, self._scaled = self.step, StepLosses(), []
        *values, scale = as_floats([*(loss.value for loss in step.losses), _or_zero(step.scale)])
        for loss, value in zip(step.losses, values, strict=True):
            loss.value = value
        step.scale = scale or None
        return step

    def _read_one(self, root: Tensor, places: ThreadPlaces, may_wait: bool) -> None:
        plain = next((loss for scaled, loss in self._scaled if scaled() is root), None)
        value = shards.readable(shards.local_part(root.detach() if plain is None else plain)[0])
        if value is None:
            return
        value = value.reshape(()).clone()
        if plain is None and self.step.scale is not None:
            value = value / self.step.scale
        node: Any = root.grad_fn if plain is None else root.grad_fn.next_functions[0][0]  # type: ignore[union-attr]
        site = places.line(node._sequence_nr()) or call_site()
        is_product = plain is None and type(node).__name__.startswith("MulBackward")
        loss = Loss(value, value.dtype, site, is_product)
        self.step.losses.append(loss)
        if (value.is_cpu or may_wait) and Damage.of(finish([start_extremes(value)])[0]):
            loss.origin = loss_origin(node, places)


def _or_zero(scale: Scalar | None) -> Scalar:
    return 0.0 if scale is None else scale
