"""What a comparison says of a task, of a data set and of a language model's steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

Task = Literal["classify", "embed", "generate"]
TASKS: tuple[Task, ...] = get_args(Task)


@dataclass(frozen=True, order=True)
class Disagreement:
    """A prediction in which the target parts from the float model."""

    step: int
    sample: int
    reference: int
    target: int
    """The class or the token that each chose."""


@dataclass(frozen=True)
class ScoredCall:
    sample: int
    step: int
    predictions: int
    agreeing: int
    loss: float
    """The sum over its predictions."""


@dataclass
class TaskDamage:
    kind: Task
    predictions: int
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    """The mean, in nats, of the target's distribution from the float model's."""
    first_difference: Disagreement | None = None
    cosine: float | None = None
    worst_cosine: float | None = None


@dataclass
class DecodeStep:
    """One call of a language model. Step 0 is the prefill."""

    step: int
    snr_db: float
    kl_divergence: float
    agrees: bool
    layers: dict[str, float]
    """The accumulated SNR at the end of each repeated block."""


@dataclass
class WorstSample:
    sample: int
    name: str
    snr_db: float


@dataclass
class DataSummary:
    worst: list[WorstSample]
    examined: list[int]
    """The samples from which the causes were found, and whose tensors are kept."""
