"""Rounds a layer's weight under its scales, and picks the layers that gain most from int8."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from numgap.ir.store import keep
from numgap.numerics.layer_weights import (
    RoundedWeight,
    WeightFormat,
    least_error_scales,
    migrated,
    round_to_nearest,
    round_with_feedback,
)
from numgap.repair.fitting.fit import Fit
from numgap.repair.fitting.layers import WeightedLayer
from numgap.repair.fitting.statistics import Statistics

_SMALLEST_SCALE = 2.0**-40
# Static kernels hold the bias as an int32, in steps of the input's scale times the weight's.
_LARGEST_BIAS = 2.0**28


class FittedWeight(NamedTuple):
    rounded: RoundedWeight
    loss: float | None
    """What is left of its cost. None if it was rounded to the nearest values."""


def fit_weight(
    layer: WeightedLayer,
    fit: Fit,
    statistics: Statistics,
    gram: Tensor | None = None,
    format_: WeightFormat | None = None,
) -> FittedWeight:
    """With a `gram` of the layer's inputs, it feeds each column's error back."""
    format_, (inputs, outputs) = format_ or layer.format, fit.scales_of(layer)
    weight = migrated(layer.weight, inputs, outputs)
    importance, smallest = torch.ones(()), torch.full((len(weight),), _SMALLEST_SCALE)
    if sums := statistics.channels.get(layer.source):
        divisor = torch.ones(()) if inputs is None else inputs
        squares = (sums.mean_squares / divisor.square()).expand(weight.shape[1] * layer.groups)
        # A channel that was silent in the calibration need not stay so.
        importance = layer.by_column(squares + squares.median() / 10 + 1e-30)
        step = (sums.peaks.records.sum(0) / divisor).max() / 256
        if layer.bias is not None and step > 0:
            bias = layer.bias if outputs is None else layer.bias / outputs
            smallest = smallest.maximum(bias.abs() / step / _LARGEST_BIAS)
    scales = least_error_scales(weight, format_, importance, smallest)
    if gram is None:
        return FittedWeight(_kept(round_to_nearest(weight, scales, format_)), None)
    if inputs is not None:
        columns = inputs.view(layer.groups, -1).repeat_interleave(weight[0, 0].numel(), 1)
        gram = gram / columns[:, None] / columns[:, :, None]
    rounded, lost = round_with_feedback(weight, scales, format_, gram)
    sensitive = statistics.rows[layer] * (1 if outputs is None else outputs.square())
    return FittedWeight(_kept(rounded), float(sensitive @ lost))


def wide_format(layer: WeightedLayer) -> WeightFormat:
    return WeightFormat(-127, 127, layer.weight[0].numel())


def added_bytes(layer: WeightedLayer) -> int:
    return wide_format(layer).bytes_of(layer.weight) - layer.format.bytes_of(layer.weight)


def worth_widening(losses: Mapping[WeightedLayer, float], budget: float) -> Iterator[WeightedLayer]:
    """Yields the layers that fit into so many more bytes, those that gain most for theirs first."""
    narrow = [layer for layer in losses if layer.format.bits < 8]
    for layer in sorted(narrow, key=lambda each: -losses[each] / max(added_bytes(each), 1)):
        if added_bytes(layer) <= budget:
            budget -= added_bytes(layer)
            yield layer


def _kept(rounded: RoundedWeight) -> RoundedWeight:
    return RoundedWeight(keep(rounded.scales), keep(rounded.integers))
