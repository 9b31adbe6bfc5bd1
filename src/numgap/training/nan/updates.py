"""Finds a NaN or an infinity that shows first in `.grad`, or that an optimizer's update makes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from numgap.numerics.float_formats import format_name
from numgap.numerics.statistics.passes import Pending
from numgap.numerics.statistics.summary import Summary
from numgap.results.training.rows import GRAD, FirstNan
from numgap.training.loop.parameters import NamedParameter, extremes_of, finished
from numgap.training.loop.updates import Update
from numgap.training.nan.records import Damage

K = TypeVar("K")

# Below this, no square and no product with a learning rate comes near float32's limit.
_LARGE_GRADIENT = 1e15


def gradient_report(step: int, updates: Sequence[Update]) -> FirstNan | None:
    """For gradients that are spoilt although no node of the backward pass was seen to do it."""
    for update in updates:
        if not (damaged := _damaged(update.gradients)):
            continue
        # The backward pass reaches the last layer first.
        parameter, damage = next(reversed(damaged.items()))
        text = (
            f"The gradient of {parameter.path!r} was not finite after the backward pass, and no "
            "operator was seen to make that. Look at an overflow inside its product or its sum "
            "over micro-batches, and at code that changes `.grad`."
        )
        if len(damaged) > 1:
            text += (
                f" The layer is not certain: {len(damaged)} gradients are spoilt, and clipping by "
                "the norm spreads one NaN to all."
            )
        dtype = format_name(parameter.tensor.dtype)
        place = parameter.layer, parameter.label(GRAD)
        return FirstNan(step, *place, "backward", "code", damage.value_name, dtype, None, text)
    return None


def update_report(step: int, updates: Sequence[Update]) -> FirstNan | None:
    """For an update whose gradients were all finite."""
    for update in (update for update in updates if update.optimizer is not None):
        gradients = finished(update.gradients)
        if any(map(Damage.of, gradients.values())):
            return None
        large = [p for p, summary in gradients.items() if _amax(summary) > _LARGE_GRADIENT]
        weights = _damaged(update.weights or extremes_of({p: p.tensor for p in large}))
        narrow = [p for p in update.weights if p.tensor.dtype is torch.float16]
        for parameter in dict.fromkeys([*weights, *large, *narrow]):
            state = update.state_of(parameter)
            found = _damaged(extremes_of(state))
            if parameter in weights or found:
                name, damage = next(iter(found.items()), ("weight", weights.get(parameter)))
                tensor = state.get(name, parameter.tensor)
                amax = _amax(gradients[parameter]) if parameter in gradients else 0
                text = " ".join(_reasons(update, parameter, name, amax, parameter in weights))
                place = parameter.layer, parameter.label(name)
                assert damage is not None
                value, dtype = damage.value_name, format_name(tensor.dtype)
                op = type(update.optimizer).__name__
                return FirstNan(step, *place, "update", "optimizer", value, dtype, None, text, op)
    return None


def _reasons(
    update: Update, parameter: NamedParameter, name: str, amax: float, spoils_weight: bool
) -> Iterator[str]:
    group, dtype = update.group_of(parameter), parameter.tensor.dtype
    optimizer, epsilon, rate = type(update.optimizer).__name__, group.get("eps"), group.get("lr")
    what = repr(parameter.path) if name == "weight" else f"its {name} for {parameter.path!r}"
    yield f"The optimizer {optimizer} spoilt {what}, although every gradient was finite."
    if name != "weight":
        if amax * amax > torch.finfo(update.state_of(parameter)[name].dtype).max:
            yield f"The gradient reached {amax:.3g}, whose square overflows. Clip the gradients."
        if not spoils_weight:
            yield "The weight is still finite, but has stopped learning there."
    elif rate is not None and not abs(float(rate)) < torch.finfo(dtype).max:
        yield f"The learning rate is {float(rate):g}. Look at its schedule."
    elif isinstance(epsilon, float | int) and not torch.tensor(float(epsilon), dtype=dtype):
        yield (
            f"Its epsilon, eps={epsilon:g}, is zero in {format_name(dtype)}, so it divides by zero "
            "wherever a squared gradient is zero too."
        )
        if dtype is torch.float16:
            yield "Keep the weights in float32 and use autocast, or give eps=1e-4."
    elif rate is not None:
        yield f"The gradient reached {amax:.3g}, and the learning rate is {float(rate):g}."


def _damaged(pendings: Mapping[K, Pending]) -> dict[K, Damage]:
    return {key: damage for key, s in finished(pendings).items() if (damage := Damage.of(s))}


def _amax(summary: Summary) -> float:
    return summary.statistic("cur_amax")
