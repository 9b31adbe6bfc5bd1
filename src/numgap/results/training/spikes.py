"""Finds the steps at which a run's activations, loss or gradients leave their usual size."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numgap.results.training.rows import LOSS, RATE, Row, TrainingEvent, role_of

# A loss falls fast, and its early values would hide a spike for long.
_WINDOW, _LOSS_WINDOW, _SHORT = 64, 32, 10
# How far above the largest of the recent values a spike lies. A short history asks ten times more.
_FORWARD_JUMP, _GRADIENT_JUMP, _LOSS_JUMP = 10, 20, 1.5
_DEVIATIONS, _LEAST_RISE, _NEARLY = 5, 3, 0.75
_FAST_GROWTH, _FAST_STEPS, _SLOW_GROWTH = 100, 100, 1e4
_CALM_STEPS, _RATE_JUMP = 3, 3


class Size(NamedTuple):
    """A tensor's largest magnitude in a step."""

    layer: str
    tensor: str
    value: float
    is_input: bool = False
    """The model's input is a spike's origin, but no spike unless a layer's result has one too."""
    is_sample: bool = False
    """Whether the value is that of some of its elements, and so compares only with its like."""


class _Series:
    """The recent values of something positive."""

    def __init__(self, length: int = _WINDOW) -> None:
        self._steps: deque[int] = deque(maxlen=length)
        self._values: deque[float] = deque(maxlen=length)
        self.first = math.nan
        self.rise = 0.0
        """The latest value over the largest before it, if it has risen."""
        self._jumps = 0

    @property
    def is_short(self) -> bool:
        return len(self._values) < _SHORT

    def jumps(self, step: int, value: float, factor: float, floor: float = 0) -> bool:
        """Adds the value. Returns whether it is far above the recent ones, and above `floor`."""
        values, self.rise = self._values, 0.0
        if not 0 < value < math.inf:
            return False
        if values and value > _LOSS_JUMP * values[-1]:
            self.rise = value / max(values)
        factor *= 10 if self.is_short else 1
        is_jump = value > floor and self.rise > factor and self._is_outlier()
        self._jumps = self._jumps + 1 if is_jump else 0
        if self._jumps > _CALM_STEPS:
            # A level that stays becomes the usual one.
            self._steps.clear()
            values.clear()
        # A spike that passes must not hide the next one.
        if not is_jump or not values:
            self.first = self.first if values else value
            self._steps.append(step)
            values.append(value)
        return is_jump

    @property
    def is_falling(self) -> bool:
        return min([*self._values][-_SHORT:], default=math.nan) < self.first

    def has_grown(self, step: int, *, is_slow_only: bool) -> bool:
        """Returns whether the last two values have left the earlier ones far behind.

        Growth below 100 does not count, since that is how a layer that starts at zero learns.
        """
        values = self._values
        if len(values) < 2 or (value := min(values[-1], values[-2])) <= _FAST_GROWTH:
            return False
        is_fast = not is_slow_only and value > _FAST_GROWTH * self.before(step)
        return is_fast or value > _SLOW_GROWTH * max(self.first, 1)

    def before(self, step: int) -> float:
        """Returns the usual value at the start of the recent steps."""
        pairs = zip(self._steps, self._values, strict=True)
        recent = [size for at, size in pairs if at >= step - _FAST_STEPS]
        return statistics.median(recent[: max(1, min(_SHORT, len(recent) // 3))] or [math.nan])

    def _is_outlier(self) -> bool:
        """What has always varied by orders of magnitude may do so again."""
        logs = [math.log(size) for size in self._values]
        # Differences between neighbours measure the noise without the trend.
        squares = [(after - before) ** 2 for before, after in itertools.pairwise(logs)]
        noise = math.sqrt(statistics.fmean(squares or [0]) / 2)
        # A few values may happen to lie close together.
        doubt = 1.5 if _SHORT <= len(logs) < 2 * _SHORT else 1
        return math.log(self.rise) > _DEVIATIONS * doubt * noise


class SpikeFinder:
    """Takes each step's sizes in turn. Spikes that follow each other closely are one event."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str, bool], _Series] = {}
        self._loss, self._gradient = _Series(_LOSS_WINDOW), _Series()
        self._losses: dict[int, _Series] = {}
        self._last_jump = -math.inf
        self._has_grown = False
        self._rate, self._rate_jump = _Series(), (-math.inf, "")

    def observe(
        self,
        step: int,
        forward: Sequence[Size],
        loss: float | None = None,
        gradients: Sequence[Size] = (),
        passes: int = 1,
        rate: float | None = None,
    ) -> tuple[TrainingEvent, list[Size]] | None:
        """Returns the step's event, with the forward tensors that show it.

        Both kinds of sizes come in the order of the forward pass, one for each tensor. The loss is
        the sum over the step's backward passes, so it compares only with steps that have as many.
        `rate` is the largest learning rate of the step's update.
        """
        found = self._event(step, forward, loss, gradients, passes)
        # An update shows only in the steps after it. A warm-up's first steps are no jump.
        if rate and self._rate.jumps(step, rate, _RATE_JUMP) and not self._rate.is_short:
            text = f"At step {step} the learning rate {_rose(rate, self._rate.rise)}."
            self._rate_jump = step, f"{text} Check the schedule."
        return found

    def _event(
        self,
        step: int,
        forward: Sequence[Size],
        loss: float | None,
        gradients: Sequence[Size],
        passes: int,
    ) -> tuple[TrainingEvent, list[Size]] | None:
        if loss is not None:
            self._loss = self._losses.setdefault(passes, _Series(_LOSS_WINDOW))
        is_learning = loss is not None and loss < self._loss.first
        jumped = [size for size in forward if self._jumps(step, size, _FORWARD_JUMP, 1)]
        # In its first steps, a model's results rush towards the size of its targets.
        if all(s.is_input or (is_learning and self._of(s).is_short) for s in jumped):
            jumped = []
        loss_text = self._loss_jump(step, loss)
        gradient = self._gradient_jump(step, gradients)
        if jumped or loss_text or gradient:
            is_new = step > self._last_jump + _CALM_STEPS
            self._last_jump = step
            if is_new:
                rises = [self._of(size).rise for size in forward]
                risen = _leading(forward, rises, enough=_FORWARD_JUMP)
                if loss and loss_text and all(_is_loss(size, loss, passes) for size in risen):
                    risen = []
                return self._jump_event(step, risen, loss_text, gradient, bool(forward)), risen
        if self._has_grown:
            return None
        return self._growth(step, [size for size in forward if not size.is_input])

    def _of(self, size: Size) -> _Series:
        key = size.layer, size.tensor, size.is_sample
        return self._series.get(key) or self._series.setdefault(key, _Series())

    def _jumps(self, step: int, size: Size, factor: float, floor: float = 0) -> bool:
        return self._of(size).jumps(step, size.value, factor, floor)

    def _loss_jump(self, step: int, loss: float | None) -> str:
        # Near its minimum a loss swings by large factors, which mean nothing.
        series = self._loss
        if loss is None or not series.jumps(step, loss, _LOSS_JUMP):
            return ""
        is_large = loss - loss / series.rise > 0.1 * series.first
        return f"The loss {_rose(loss, series.rise)}." if is_large else ""

    def _gradient_jump(self, step: int, gradients: Sequence[Size]) -> Size | None:
        """Returns the gradient at which the backward pass first jumped, if the largest did."""
        jumped = [size for size in gradients if self._jumps(step, size, _GRADIENT_JUMP)]
        largest = max((size.value for size in gradients), default=0)
        floor = 0 if math.isnan(self._gradient.first) else 3 * self._gradient.first
        is_spike = self._gradient.jumps(step, largest, _GRADIENT_JUMP, floor)
        return jumped[-1] if is_spike and jumped else None

    def _jump_event(
        self, step: int, jumped: list[Size], loss: str, gradient: Size | None, has_forward: bool
    ) -> TrainingEvent:
        at, schedule = self._rate_jump
        schedule = schedule if step <= at + _CALM_STEPS else ""
        if first := next(iter(jumped), gradient if not loss else None):
            rose = _rose(first.value, self._of(first).rise)
            if first.is_input:
                cause = "It came in with the model's input. Check this batch."
            elif jumped:
                advice = schedule or "Look at the last update of its weights, and at this batch."
                cause = f"No tensor before it in the forward pass jumped. {advice}"
            else:
                cause = f"That is before any clipping. The forward pass was ordinary. {schedule}"
            text = f"{_largest(first)} {rose}. {cause.rstrip()} {loss}"
            return TrainingEvent("spike", step, first.layer, first.tensor, text.rstrip())
        advice = "Look at this batch's labels, and at the last update." * has_forward
        parts = [loss, "No activation jumped." * has_forward, schedule or advice]
        return TrainingEvent("spike", step, "", LOSS, " ".join(filter(None, parts)))

    def _growth(self, step: int, sizes: list[Size]) -> tuple[TrainingEvent, list[Size]] | None:
        is_learning = self._loss.is_falling
        # A model that learns may need results as large as its targets, which its first loss bounds.
        large = [size for size in sizes if not (is_learning and size.value < self._loss.first)]
        if not any(self._of(size).has_grown(step, is_slow_only=is_learning) for size in large):
            return None
        self._has_grown = True
        factors = [size.value / self._of(size).first for size in sizes]
        grown = _leading(sizes, factors) or sizes
        first, start = grown[0], self._of(grown[0]).first
        text = (
            f"{_largest(first)} has grown step by step to {first.value:.3g}, from {start:.3g}. "
            "The run may be diverging: look at the learning rate."
        )
        event = TrainingEvent("spike", step, first.layer, first.tensor, text)
        return event, grown


def spikes_in(rows: Iterable[Row]) -> list[TrainingEvent]:
    """Returns the spikes that show in a log's rows, for a run that did not look for them."""
    finder, events = SpikeFinder(), []
    for step, own in itertools.groupby(rows, key=lambda row: row.step):
        logged = {(row.layer, row.tensor, row.stat): row.value for row in own if row.rank is None}
        forward = [
            Size(layer, tensor, value)
            for (layer, tensor, stat), value in logged.items()
            if role_of(tensor) in ("activation", "output")
            and stat == ("cur_amax" if (layer, tensor, "cur_amax") in logged else "max")
        ]
        loss, rate = (logged.get(("", tensor, "value")) for tensor in (LOSS, RATE))
        if found := finder.observe(step, forward, loss, rate=rate):
            events.append(found[0])
    return events


def _leading(
    sizes: Sequence[Size], factors: Sequence[float], enough: float = math.inf
) -> list[Size]:
    """Returns those that have risen too. It may begin, less steeply, before the steepest."""
    steepest = max((factor for factor in factors if factor < math.inf), default=0)
    least = max(_LEAST_RISE, min(steepest ** (1 / 3), enough))
    # An earlier tensor may fall just short of the bar, and still be the origin.
    least = min(least, _NEARLY * next((factor for factor in factors if factor > least), math.inf))
    return [size for size, factor in zip(sizes, factors, strict=True) if factor > least]


def _is_loss(size: Size, loss: float, passes: int) -> bool:
    """Whether the model returns its own loss, which a step of several passes sums or averages."""
    return not (size.layer or size.is_input) and 0.99 / passes < size.value / loss < 1.01 * passes


def _largest(size: Size) -> str:
    return "The largest magnitude" + " in a sample of its elements" * size.is_sample


def _rose(value: float, rise: float) -> str:
    return f"jumped to {value:.3g}, {rise:.3g} times the peak of the recent steps"
