"""Notices 16-bit weights that stand still because each update rounds away."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from numgap.numerics.float_formats import LOW_PRECISION, format_name
from numgap.results.training.rows import UPDATE, TrainingEvent
from numgap.training.loop.parameters import NamedParameter, local_values, sample_of
from numgap.training.loop.updates import Update
from numgap.training.readings import Scalar, as_floats
from numgap.training.shards import local_part

_SPAN = 8
_MOST_STUCK, _FEWEST_ELEMENTS = 0.75, 16
# Such optimizers keep or make up for what rounding drops, so a weight may wait for its turn.
_KEEPS_REMAINDERS = re.compile("kahan|compensat|master|stochastic|_sr|shift|remainder", re.I)


@dataclass
class _Span:
    """A run of updates, with samples of the weights and the gradients at its start."""

    rate: Scalar
    weights: dict[NamedParameter, Tensor] = field(default_factory=dict)
    pulled: dict[NamedParameter, Tensor] = field(default_factory=dict)
    updates: int = 0


class LostUpdates:
    def __init__(self) -> None:
        self._spans: dict[int, _Span] = {}
        self._highest_rates: dict[int, float] = {}
        self._is_reported = False

    def before(self, update: Update) -> None:
        key = id(update.optimizer)
        if self._is_reported or key in self._spans:
            return
        span = self._spans[key] = _Span(_rate(update.optimizer))
        for parameter in (p for p in update.parameters if p.tensor.dtype in LOW_PRECISION):
            weight, gradient = local_values(parameter.tensor), local_values(parameter.tensor.grad)
            if weight is not None and gradient is not None:
                span.weights[parameter] = sample_of(weight)
                span.pulled[parameter] = sample_of(gradient) != 0

    def event(self, step: int, update: Update) -> TrainingEvent | None:
        """Call it when the step ends, for each of its updates."""
        key = id(update.optimizer)
        if (span := self._spans.get(key)) is None:
            return None
        span.updates += 1
        if span.updates < _SPAN:
            return None
        del self._spans[key]
        first, rate = as_floats([span.rate, _rate(update.optimizer)])
        self._highest_rates[key] = max(self._highest_rates.get(key, 0), first, rate)
        # A warm-up begins with updates that are too small, and a decay ends with them.
        is_working_rate = 0 < rate <= first and rate > self._highest_rates[key] / 2
        if not span.weights or not is_working_rate or _keeps_remainders(update):
            return None
        return self._judged(step, span, rate)

    def _judged(self, step: int, span: _Span, rate: float) -> TrainingEvent | None:
        counts = []
        for parameter, before in span.weights.items():
            now, pulled = sample_of(local_part(parameter.tensor)[0]), span.pulled[parameter]
            counts += [((now == before) & pulled).sum(), pulled.sum()]
        numbers = as_floats(counts)
        pairs = zip(span.weights, numbers[::2], numbers[1::2], strict=True)
        shares = {p: stuck / pulled for p, stuck, pulled in pairs if pulled >= _FEWEST_ELEMENTS}
        if not (stuck := [p for p, share in shares.items() if share > _MOST_STUCK]):
            return None
        self._is_reported = True
        largest = max(stuck, key=lambda parameter: parameter.tensor.numel())
        others = f" {len(stuck) - 1} more of {len(shares)} parameters are stuck too."
        text = (
            f"Updates are lost in {format_name(largest.tensor.dtype)}: {shares[largest]:.0%} of "
            f"{largest.path!r} did not change in {_SPAN} updates, despite a gradient. At the "
            f"learning rate {rate:g}, each update rounds away.{others * (len(stuck) > 1)} Keep the "
            "weights in float32 and use autocast, or use an optimizer with Kahan summation."
        )
        return TrainingEvent("lost_updates", step, largest.layer, largest.label(UPDATE), text)


def _rate(optimizer: Any) -> Scalar:
    rate = next((group["lr"] for group in optimizer.param_groups if group.get("lr") is not None), 0)
    return rate.detach().clone().reshape(()) if isinstance(rate, Tensor) else float(rate)


def _keeps_remainders(update: Update) -> bool:
    optimizer = update.optimizer
    settings = vars(optimizer) | optimizer.param_groups[0]
    names = [type(optimizer).__name__, *(name for name, on in settings.items() if on is True)]
    names += [name for parameter in update.parameters for name in update.state_of(parameter)]
    return any(_KEEPS_REMAINDERS.search(name) for name in names)
