"""One step's statistics, pooled over micro-batches and then over ranks."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.numerics.statistics.passes import Pending, finish
from numgap.numerics.statistics.summary import HISTOGRAM, Summary, merged
from numgap.results.training.rows import Row, role_of
from numgap.training.vocabulary import OF_OPTIMIZER

Scalar = Tensor | float
_RankPart = list[Any]
"""A settled reading without its names: `is_own`, `stats`, the summary and the scalars."""


@dataclass
class TensorReading:
    """One tensor of one layer, on one rank. The lists have an entry for each micro-batch."""

    layer: str
    tensor: str
    is_own: bool = False
    """Known to be no copy of another rank's."""
    first_peer: int | None = None
    """The first rank of those that hold its parts, if they are not the tensor-parallel group."""
    stats: list[str] = field(default_factory=list)
    summaries: list[Pending] = field(default_factory=list)
    scalars: dict[str, tuple[str, list[tuple[Scalar, int]]]] = field(default_factory=dict)
    """By name: how it pools, and each value with the size of its tensor."""


class Readings:
    """Holds values where they were computed, so that nothing waits for a device before `settle`."""

    def __init__(self) -> None:
        self._readings: dict[tuple[str, str], TensorReading] = {}
        self._unpooled: list[tuple[int, str, str, str, Scalar]] = []

    def __bool__(self) -> bool:
        return bool(self._readings or self._unpooled)

    def of(self, layer: str, tensor: str) -> TensorReading:
        if (layer, tensor) not in self._readings:
            self._readings[layer, tensor] = TensorReading(layer, tensor)
        return self._readings[layer, tensor]

    def add_unpooled(self, step: int, layer: str, tensor: str, stat: str, value: Scalar) -> None:
        self._unpooled.append((step, layer, tensor, stat, value))

    def fold(self) -> None:
        """Merges the micro-batches so far, for a step that has very many."""
        for reading in self._readings.values():
            reading.summaries = [merged(finish(reading.summaries))] if reading.summaries else []
            for how, values in reading.scalars.values():
                numbers = as_floats(value for value, _ in values)
                values[:] = [
                    _pooled(how, [(x, n) for x, (_, n) in zip(numbers, values, strict=True)])
                ]

    def settle(self) -> dict[str, Any]:
        """Returns this rank's part of the step, as JSON data."""
        readings = self._readings.values()
        summaries = iter(finish([pending for r in readings for pending in r.summaries]))
        scalars = [v for r in readings for _, values in r.scalars.values() for v, _ in values]
        numbers = iter(as_floats(scalars + [row[-1] for row in self._unpooled]))
        settled = []
        for r in readings:
            parts = [next(summaries) for _ in r.summaries]
            pooled = {
                name: [how, *_pooled(how, [(next(numbers), size) for _, size in values])]
                for name, (how, values) in r.scalars.items()
            }
            summary = merged(parts).to_list() if parts else None
            settled.append([r.layer, r.tensor, r.first_peer, r.is_own, r.stats, summary, pooled])
        unpooled = [[*row[:-1], next(numbers)] for row in self._unpooled]
        return {"readings": settled, "unpooled": unpooled}


@dataclass(frozen=True)
class RankReadings:
    rank: int | None
    first_peer: int
    """The same on all ranks of a tensor-parallel group."""
    settled: dict[str, Any]


def weights_in(settled: dict[str, Any]) -> list[Any]:
    return [reading for reading in settled["readings"] if role_of(reading[1]) == "weight"]


def pooled_rows(step: int, ranks: Sequence[RankReadings], pools_weights: bool = True) -> list[Row]:
    """Returns the step's rows, in the order in which the tensors were first seen."""
    by_tensor: dict[tuple[str, str], dict[int | None, list[_RankPart]]] = defaultdict(dict)
    for rank in ranks:
        for layer, tensor, first_peer, *part in rank.settled["readings"]:
            is_apart = role_of(tensor) == "weight" and not pools_weights
            first_peer = rank.first_peer if first_peer is None else first_peer
            group = rank.rank if is_apart else first_peer
            peers = by_tensor[layer, tensor].setdefault(group, [])
            # Unless it is known to be a shard, a part that equals a peer's is a copy of it.
            if part[0] or all(repr(part) != repr(other) for other in peers):
                peers.append(part)
    rows = [
        Row(step, layer, tensor, stat, float(value), owner)
        for (layer, tensor), groups in by_tensor.items()
        for owner, parts in _wholes(groups, role_of(tensor), pools_weights).items()
        for stat, value in _statistics(parts)
    ]
    own = ((Row(*row), rank.rank) for rank in ranks for row in rank.settled["unpooled"])
    return rows + [dataclasses.replace(row, rank=rank) for row, rank in own]


def _wholes(
    groups: dict[int | None, list[_RankPart]], role: str, pools_weights: bool
) -> dict[int | None, list[_RankPart]]:
    """Returns the parts that pool into each row.

    Data pools over all groups. A weight, and what the optimizer has of it, counts once unless it
    differs, as experts do.
    """
    if role != "weight" and role not in OF_OPTIMIZER:
        return {None: [part for parts in groups.values() for part in parts]}
    is_apart = role == "weight" and not pools_weights
    if is_apart or (len(groups) > 1 and len(set(map(repr, groups.values()))) > 1):
        return groups
    return {None: next(iter(groups.values()))}


def _statistics(parts: list[_RankPart]) -> Iterator[tuple[str, float]]:
    summaries = [Summary.from_list(summary) for _, _, summary, _ in parts if summary]
    if not summaries and len(parts) == 1:
        yield from ((name, value) for name, (_, value, _) in parts[0][3].items())
        return
    whole = merged(summaries)
    for name in dict.fromkeys(name for _, names, _, _ in parts for name in names):
        if name == HISTOGRAM:
            yield from ((f"{name}[{e}]", count) for e, count in sorted(whole.exponents.items()))
        else:
            yield name, whole.statistic(name)
    scalars: dict[tuple[str, str], list[tuple[float, int]]] = defaultdict(list)
    for *_, pooled in parts:
        for name, (how, value, size) in pooled.items():
            scalars[name, how].append((value, size))
    for (name, how), values in scalars.items():
        yield name, _pooled(how, values)[0]


def _pooled(how: str, parts: list[tuple[float, int]]) -> tuple[float, int]:
    values, size = [value for value, _ in parts], sum(size for _, size in parts)
    if len(parts) == 1:
        return parts[0]
    if how == "mean":
        return sum(value * (count / size) for value, count in parts), size
    if how == "rms":
        return math.sqrt(sum(value * value * (count / size) for value, count in parts)), size
    if how == "sum":
        return sum(values), size
    if how == "min_nonzero":
        how, values = "min", [value for value in values if value] or values
    # Python's min and max keep or drop a NaN by its position.
    has_nan = any(map(math.isnan, values))
    return math.nan if has_nan else (min if how == "min" else max)(values), size


def as_floats(values: Iterable[Scalar]) -> list[float]:
    """Reads the values with one transfer for each device and dtype."""
    numbers: list[Any] = list(values)
    places = defaultdict(list)
    for index, value in enumerate(numbers):
        if isinstance(value, Tensor):
            places[value.device, value.dtype].append(index)
    for indices in places.values():
        stacked = torch.stack([numbers[index] for index in indices]).tolist()
        for index, number in zip(indices, stacked, strict=True):
            numbers[index] = number
    return [float(number) for number in numbers]
