"""Where two training runs part."""

from __future__ import annotations

from dataclasses import dataclass

from numgap.results.base import Displayed, Document

FORMAT = 1
DEFAULT_RTOL = 1e-3
TOLERANCES = {"float16": 5e-3, "bfloat16": 3e-2}
"""A few roundings of the format."""


@dataclass(frozen=True)
class Difference:
    step: int
    layer: str
    tensor: str
    stat: str
    rank: int | None
    first: float
    second: float
    gap: float
    """The distance between the values over their scale; infinite if one is not finite."""


@dataclass
class DiffSide:
    """One run, and what of it could not be compared."""

    path: str
    simulated: list[str]
    first_nan_step: int | None
    unmatched_steps: list[int]
    unmatched_series: list[str]
    """Those that were compared at no step, by their metric names."""
    unmatched_rows: int


@dataclass(repr=False)
class LogDiff(Document, Displayed):
    format: int
    rtol: float
    parting: Difference | None
    """The first row, in the order of execution, whose gap is above `rtol`."""
    following: list[Difference]
    """The next few tensors to part, each by its first such row."""
    last_agreeing_step: int | None
    """The last step that both runs logged before they part."""
    first_inexact: Difference | None
    """The first row that differs at all."""
    explanation: str
    notes: list[str]
    compared_steps: int
    compared_rows: int
    first: DiffSide
    second: DiffSide

    def __repr__(self) -> str:
        simulated = " (simulated)" if self.first.simulated or self.second.simulated else ""
        if (at := self.parting) is None:
            return f"<LogDiff: the runs agree within {self.rtol:g}{simulated}>"
        where = " ".join(part for part in (at.layer, at.tensor, at.stat) if part)
        return f"<LogDiff: the runs part at step {at.step}, in {where}{simulated}>"
