"""What the search keeps of the calibration samples: sums for each channel and each layer."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from numgap.ir.store import keep
from numgap.repair.fitting.layers import WeightedLayer
from numgap.repair.fitting.peaks import Peaks
from numgap.repair.fitting.sensitivity import WithGradient
from numgap.repair.fitting.tensors import RoundedActivation

# Smooth inputs are rounded alike at neighbouring positions, and those errors add up in step.
_COHERENCE = 0.1
_MOST_ROWS, _WIDEST_GRAM = 192, 16384


@dataclass
class ChannelSums:
    """Of one rounded tensor. Without a dimension for channels, it counts as one channel."""

    peaks: Peaks
    sensitivity: Tensor
    squares: Tensor
    """The sum of each channel's squares, with the `position_weights`."""
    weight: float = 0.0
    loss: float = 0.0
    """What its present fixed range costs."""
    rows: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """For a range that is chosen by row: some rows, and how much each counts."""

    @property
    def mean_squares(self) -> Tensor:
        return self.squares / (self.weight or 1)


class Statistics:
    def __init__(
        self, tensors: Mapping[str, RoundedActivation], layers: Sequence[WeightedLayer], calls: int
    ) -> None:
        self._tensors, self._layers = tensors, layers
        self._rows_in_call = math.ceil(_MOST_ROWS / calls)
        self.channels: dict[str, ChannelSums] = {}
        self.rows: dict[WeightedLayer, Tensor] = {}
        """The sensitivity of each layer's output channels."""

    def add(self, rounded: Mapping[str, WithGradient], results: Mapping[str, WithGradient]) -> None:
        for name, watched in rounded.items():
            if watched.value.numel():
                self._add_tensor(self._tensors[name], watched)
        for layer in (layer for layer in self._layers if layer.op.name in results):
            squares = as_rows(results[layer.op.name].gradient, layer.dim).square().sum(0)
            self.rows[layer] = self.rows.get(layer, 0) + squares

    def _add_tensor(self, tensor: RoundedActivation, watched: WithGradient) -> None:
        values = as_rows(tensor.kept(watched.value), tensor.dim)
        gradients = as_rows(watched.gradient, tensor.dim)
        squares = gradients.square()
        if (sums := self.channels.get(tensor.name)) is None:
            sums = self.channels[tensor.name] = ChannelSums(
                Peaks(values.shape[1], tensor.limits), *torch.zeros(2, values.shape[1])
            )
        sums.peaks.add(values)
        sums.sensitivity += squares.sum(0) + _COHERENCE * gradients.sum(0).square()
        by_row = squares.sum(1)
        weights = position_weights(by_row)
        sums.squares += weights @ values.square()
        sums.weight += weights.sum().item()
        if tensor.is_static:
            error = tensor.round(watched.value) - tensor.kept(watched.value)
            sums.loss += (error * watched.gradient).square().sum().item()
        elif tensor.dim == -1:
            chosen = torch.randperm(len(values))[: self._rows_in_call]
            sums.rows.append((values[chosen], by_row[chosen]))


class Grams:
    """The mean products of layers' inputs."""

    def __init__(self, layers: Collection[WeightedLayer]) -> None:
        self._members = {e for e in layers if e.weight[0].numel() <= _WIDEST_GRAM}
        self._layers = {layer.gram_key: layer for layer in layers if layer in self._members}
        self._sums: dict[str, Tensor] = {}
        self._weights = dict.fromkeys(self._layers, 0.0)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, layer: WeightedLayer) -> bool:
        return layer in self._members

    def add(self, rounded: Mapping[str, WithGradient]) -> None:
        for key, layer in self._layers.items():
            if (watched := rounded.get(layer.source)) is None:
                continue
            if layer.dim == -1:
                weights = position_weights(as_rows(watched.gradient, -1).square().sum(1))
                vectors = (as_rows(watched.value, -1) * weights.sqrt()[:, None])[None]
            elif (patches := layer.patches(watched.value)) is not None:
                vectors, weights = patches, torch.ones(patches.shape[1])
            else:
                continue
            if key not in self._sums:
                self._sums[key] = keep(torch.zeros(len(vectors), *[vectors.shape[2]] * 2))
            self._sums[key].baddbmm_(vectors.mT, vectors)
            self._weights[key] += weights.sum().item()

    def of(self, layer: WeightedLayer) -> Tensor | None:
        if not self._weights.get(layer.gram_key):
            return None
        gram = self._sums[layer.gram_key] / self._weights[layer.gram_key]
        return gram if gram.isfinite().all() else None


def position_weights(squared_gradients: Tensor) -> Tensor:
    """A position counts by its gradient's length. By its square, a few would decide alone."""
    return squared_gradients.sqrt()


def as_rows(tensor: Tensor, dim: int | None) -> Tensor:
    """A row for each position, and a column for each channel."""
    if dim is None:
        return tensor.reshape(-1, 1)
    return tensor.movedim(dim, -1).reshape(-1, tensor.shape[dim])
