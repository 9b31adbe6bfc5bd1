"""What a watched training run records."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from numgap.results.source.provenance import SourceLine

Direction = Literal["forward", "backward", "update"]
Origin = Literal["layer", "code", "input", "weight", "loss", "optimizer"]
EventKind = Literal["nonfinite", "spike", "lost_updates", "replicas_differ"]

STATES = (
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf"),
    *("momentum_buffer", "square_avg", "grad_avg", "acc_delta"),
)
"""The running averages that PyTorch's optimizers keep for each element of a parameter."""
LOSS, RATE, GRAD, UPDATE, BACKWARD = "loss", "lr", "grad", "update", "backward"
LOSS_SCALE = "loss_scale"
VALUE_NAMES = {"nan": "NaN", "inf": "infinity", "-inf": "negative infinity"}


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


@dataclass(frozen=True)
class TrainingEvent:
    """Something that went wrong in a run, at the step and the layer where it began."""

    kind: EventKind
    step: int
    layer: str
    tensor: str
    explanation: str


@dataclass
class FirstNan:
    """Where a harmful NaN or infinity first arose."""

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

    def as_event(self) -> TrainingEvent:
        by = f" in {self.op}" if self.op else ""
        at = f", at {Path(self.source.file).name}:{self.source.line}" if self.source else ""
        on = "" if self.rank is None else f", on rank {self.rank}"
        text = f"{VALUE_NAMES[self.value]}{by}{at}{on}. {self.explanation}"
        text = text[0].upper() + text[1:]
        return TrainingEvent("nonfinite", self.step, self.layer, self.tensor, text)


def role_of(tensor: str) -> str:
    """Returns a tensor's name without its suffix.

    A module's further tensors have names such as `output.1` and `weight.bias_k`.
    """
    return tensor.partition(".")[0]
