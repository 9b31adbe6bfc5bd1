"""The result of a search for a repair."""

from __future__ import annotations

from dataclasses import dataclass, field

from numgap.results.base import Displayed, Document
from numgap.results.comparison import Cause
from numgap.results.recipe import Action, Recipe, Side
from numgap.results.source.provenance import SourceLine
from numgap.results.verdict import Verdict

FORMAT = 1


@dataclass
class AppliedChange:
    module: str
    action: Action
    ops: list[str]
    lines: list[SourceLine]
    reason: str
    tensor: Side | None
    percentile: float | None


@dataclass
class TradeOff:
    """A set of changes that the search passed."""

    changes: int
    snr_db: float
    metric: float | None
    added_bytes: int | None
    built: bool
    """If false, the figures are simulated or estimated."""
    top1_agreement: float | None = None
    kl_divergence: float | None = None


@dataclass
class TaskScore:
    """The task on samples that the search did not see. The intervals are of 95%."""

    predictions: int
    top1_agreement: float
    top1_interval: tuple[float, float]
    kl_divergence: float
    kl_interval: tuple[float, float]


@dataclass
class Unresolved:
    """A fault or an overflow that is still there."""

    module: str
    lines: list[SourceLine]
    cause: Cause
    explanation: str
    tried: list[Action]
    advice: str


@dataclass
class Repair(Document, Displayed):
    format: int
    model: str
    target: str
    quantize: str | None
    repaired: bool
    """No fault or overflow is left, and the bar is met, on the target."""
    summary: str
    simulated: bool
    """The target itself is a simulation on this computer."""
    before_verdict: Verdict
    after_verdict: Verdict
    before_snr_db: float
    after_snr_db: float
    before_metric: float | None
    after_metric: float | None
    before_bytes: int | None
    after_bytes: int | None
    before_latency_ms: float | None
    after_latency_ms: float | None
    samples: int
    held_out: list[int]
    """If there are any, the quality is that of these samples alone."""
    builds: int
    evaluations: int
    changes: list[AppliedChange]
    trade_offs: list[TradeOff]
    unresolved: list[Unresolved]
    files: list[str]
    notes: list[str]
    versions: dict[str, str]
    before_task: TaskScore | None = None
    after_task: TaskScore | None = None
    limit: str | None = None
    """If the bar was not reached: what stands in the way."""
    _recipe: Recipe = field(init=False, repr=False, compare=False)

    def __repr__(self) -> str:
        state = "repaired" if self.repaired else "not repaired"
        return (
            f"<Repair on {self.target}: {state}, {self.before_snr_db:.1f} to "
            f"{self.after_snr_db:.1f} dB, {len(self.changes)} changes>"
        )

    @property
    def recipe(self) -> Recipe:
        """What `apply_recipe` and `compare` take in place of the file."""
        return self._recipe
