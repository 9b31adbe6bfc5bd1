"""Chooses a channel group's scales, by the loss that its tensors and its layers would have."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from numgap.repair.fitting.channels import ChannelGroup
from numgap.repair.fitting.layers import WeightedLayer
from numgap.repair.fitting.statistics import ChannelSums, Statistics
from numgap.repair.fitting.tensors import RoundedActivation

_POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)
_LEFT_BY_FEEDBACK = 0.5
"""The part of a weight's loss that is expected to remain once its integers are fitted."""
_FILLED = (0.5, 0.8, 0.95)
"""The parts of the channels that a candidate leaves as the weights would have them."""
_BELOW_ZERO = (0.5, 0.02, 0.05, 0.15, 0.3, 0.7, 0.85)
_WIDEST_SPREAD, _MOST_ROWS = 1024, 256
_HEADROOM, _MOST_HEADROOM = 0.1, 2
"""The part of a tensor's loss that may buy room for unseen values, and the most for one channel."""


class ScaleChoice:
    """Losses are in the units of `sensitivity`: rounding noise, weighted by squared gradients."""

    def __init__(
        self, group: ChannelGroup, tensors: Mapping[str, RoundedActivation], statistics: Statistics
    ) -> None:
        self._group, self._statistics = group, statistics
        own = (tensor for tensor in tensors.values() if tensor.group is group)
        self._sums = {t: statistics.channels[t.name] for t in own if t.name in statistics.channels}
        self._reach = {
            tensor: sums.peaks.reach(tensor.levels) if tensor.is_static else sums.peaks.records
            for tensor, sums in self._sums.items()
        }
        self._rows = {
            tensor: [torch.cat(parts) for parts in zip(*sums.rows, strict=True)]
            for tensor, sums in self._sums.items()
            if sums.rows
        }
        self._readers = [layer for layer in group.readers if layer.source in statistics.channels]
        self.scales = torch.ones(group.count)
        self.before = self.after = self._loss(self.scales)
        for scales in self._candidates() if self._sums else ():
            if (loss := self._loss(scales)) < self.after:
                self.scales, self.after = scales, loss

    def _candidates(self) -> Iterator[Tensor]:
        """A channel's extent suits the activations, and its balance the weights that read it."""
        extent = self._extent()
        balance = torch.ones(self._group.count)
        if self._readers:
            squares = self._statistics.channels[self._readers[0].source].mean_squares
            columns = torch.stack([self._columns(layer) for layer in self._readers]).sum(0)
            balance = _floored(squares.sqrt()) / _floored(columns.sqrt())
        pairs = itertools.product(_POWERS, _POWERS[:3] if self._readers else [0])
        options = [
            extent**first * balance**second for first, second in pairs if 0 < first + second <= 1
        ]
        # Or only the channels that stretch the range give way, and the others suit the weights.
        for power, part in itertools.product(_POWERS[:3:2], _FILLED) if self._readers else ():
            base = balance**power
            options.append(base.maximum(extent / (extent / base).quantile(part)))
        for option in options:
            scales = self._with_headroom(_floored(option))
            yield scales / scales.median()

    def _extent(self) -> Tensor:
        """The scales under which each channel just fills the range, for the best zero point."""

        def filling(below_zero: float) -> Tensor:
            sides = (
                (up / (1 - below_zero), down / below_zero) for up, down in self._reach.values()
            )
            own = (_floored(high.maximum(low)) for high, low in sides)
            return torch.stack([each / each.max() for each in own]).amax(0)

        return min(map(filling, _BELOW_ZERO), key=self._activations_loss)

    def _with_headroom(self, scales: Tensor) -> Tensor:
        """A channel that costs little gets a larger scale, since other samples may fill it more."""
        sensitive = [sums.sensitivity for tensor, sums in self._sums.items() if tensor.is_static]
        if not sensitive or not (sensitivity := torch.stack(sensitive).sum(0)).any():
            return scales
        spare = _HEADROOM * (sensitivity * scales.square()).mean() / sensitivity
        most = (_MOST_HEADROOM * scales).clamp(max=scales.max())
        return (scales.square() + spare).sqrt().minimum(most)

    def _columns(self, layer: WeightedLayer) -> Tensor:
        """Each input channel's squared weights, weighted by their rows' sensitivity."""
        squares = layer.weight.square().flatten(2).mean(2) if layer.dim < -1 else layer.weight**2
        rows = self._statistics.rows[layer].view(layer.groups, 1, -1)
        return (rows @ squares.unflatten(0, (layer.groups, -1))).flatten()

    def dynamic_losses(self, *, is_applied: bool) -> dict[str, float]:
        """What each tensor costs whose range is chosen at run time."""
        scales = self.scales if is_applied else torch.ones(self._group.count)
        dynamic = ((tensor, sums) for tensor, sums in self._sums.items() if not tensor.is_static)
        return {t.name: self._activation_loss(t, sums, scales) for t, sums in dynamic}

    def _loss(self, scales: Tensor) -> float:
        loss = self._activations_loss(scales)
        weights = (weight_loss(layer, self._statistics, scales) for layer in self._readers)
        loss += _LEFT_BY_FEEDBACK * sum(weights)
        # Scales for each row make up for any scale of the outputs.
        coarse = (layer for layer in self._group.writers if layer.format.block is None)
        return loss + sum(weight_loss(layer, self._statistics, None, scales) for layer in coarse)

    def _activations_loss(self, scales: Tensor) -> float:
        return sum(self._activation_loss(*pair, scales) for pair in self._sums.items())

    def _activation_loss(
        self, tensor: RoundedActivation, sums: ChannelSums, scales: Tensor
    ) -> float:
        width = (self._reach[tensor] / scales).amax(1).sum().square()
        if tensor in self._rows:
            rows, weights = self._rows[tensor]
            low, high = (rows / scales).aminmax(dim=1)
            width = (high - low).square() @ weights / weights.sum().clamp(min=1e-30)
        return float(width / (tensor.levels - 1) ** 2 / 12 * (sums.sensitivity @ scales.square()))


def weight_loss(
    layer: WeightedLayer,
    statistics: Statistics,
    inputs: Tensor | None,
    outputs: Tensor | None = None,
) -> float:
    """What rounding the weight to the nearest values would cost, under these scales."""
    if layer.source not in statistics.channels or layer not in statistics.rows:
        return 0.0
    squares, sensitive = statistics.channels[layer.source].mean_squares, statistics.rows[layer]
    squares = squares.expand(layer.weight.shape[1] * layer.groups)
    stride = 1 + len(sensitive) // _MOST_ROWS if layer.groups == 1 and layer.format.block else 1
    weight, part = (
        layer.weight[::stride],
        sensitive.sum() / sensitive[::stride].sum().clamp(min=1e-30),
    )
    if inputs is not None:
        weight, squares = weight * layer.by_column(inputs), squares / inputs.square()
    if outputs is not None:
        weight, sensitive = weight / layer.by_row(outputs[::stride]), sensitive * outputs.square()
    counts = layer.by_row(sensitive[::stride]) * layer.by_column(squares).expand(weight.shape)
    steps = layer.format.widest_scales(weight)
    return float(part * (steps.square() * layer.format.blocks(counts).sum(-1)).sum() / 12)


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=(sizes.max().item() or 1) / _WIDEST_SPREAD)
