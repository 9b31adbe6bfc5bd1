"""What a watched training run records."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from numgap.results.source.provenance import SourceLine

Direction = Literal["forward", "backward"]
Origin = Literal["layer", "code", "input", "weight", "loss"]


@dataclass(frozen=True, slots=True)
class Row:
    step: int
    layer: str
    """The path in `named_modules()`; empty for the root."""
    tensor: str
    stat: str
    value: float
    rank: int | None = None
    """Set only for a value that one of several ranks logged by itself, unpooled."""

    @property
    def metric(self) -> str:
        """The name that Transformer Engine gives it."""
        return "_".join(part for part in (self.layer, self.tensor, self.stat) if part)


@dataclass
class FirstNan:
    """Where a run's first harmful NaN or infinity arose."""

    step: int
    layer: str
    tensor: str
    direction: Direction
    origin: Origin
    """What made it: the layer, its code between child layers, or something before or after it."""
    value: Literal["nan", "inf", "-inf"]
    dtype: str
    source: SourceLine | None
    explanation: str
    op: str | None = None
    rank: int | None = None
    history: list[Row] = field(default_factory=list)
    """The layer's statistics in the steps up to this one."""
