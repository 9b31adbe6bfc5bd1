"""A site's tensors and a training log, reduced to what can be drawn."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Mark(NamedTuple):
    label: str
    value: float


@dataclass
class Histogram:
    low: float
    high: float
    is_logarithmic: bool
    """The bins are even in the logarithm of the magnitude, and zeros are in none."""
    reference: list[int]
    target: list[int]
    zeros: tuple[int, int]
    nonfinite: tuple[int, int]
    """Each pair has the reference's count and the target's."""
    limits: list[Mark]


@dataclass
class Channels:
    dim: int
    count: int
    errors: list[float]
    """The local RMS error of the worst channel in each run of `width` neighbours."""
    width: int
    worst: int


class Element(NamedTuple):
    sample: int
    position: list[int]
    reference: float
    expected: float
    target: float


@dataclass
class Picture:
    shape: list[int]
    samples: int
    floor_db: float | None
    """The SNR that an error as large as the noise floor would leave."""
    histogram: Histogram | None
    channels: Channels | None
    worst: list[Element]


@dataclass
class LogGrid:
    """A training log, with its steps in few enough columns to draw."""

    spans: list[tuple[int, int]]
    """The first and the last step of each column."""
    layers: list[str]
    series: dict[str, dict[int, list[float | None]]]
    """By tensor and statistic, then by the layer's index: each column's most extreme value."""
    first_nan: tuple[int, int | None] | None
    """Its column and its layer."""
    leading: tuple[str, int] | None
    """The series and the layer to show first."""


def layer_label(layer: str, rank: int | None) -> str:
    return layer if rank is None else f"{layer} (rank {rank})".strip()


def series_label(tensor: str, stat: str) -> str:
    return f"{tensor} {stat}".strip()
