"""A cause with its evidence."""

from __future__ import annotations

from dataclasses import dataclass, field

from numgap.ir.graph import Op
from numgap.ir.raw_trace import RawValue
from numgap.results.comparison import Cause, StageName
from numgap.results.source.provenance import SourceLine


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    text: str
    evidence: dict[str, float] = field(default_factory=dict)
    culprit: Op | None = None
    """The operator that the evidence singles out among the site's."""
    stage: StageName | None = None
    """Set if an earlier stage made the fault that shows here."""
    may_be_harmless: bool = False
    """An overflow, as of an attention mask, that is no finding unless it changes the output."""
    number: float | None = None
    """The value that the target was found to use in place of the model's."""
    mistake: tuple[str, ...] | None = None
    """In a second implementation: the kind of mistake, which is the same in every layer."""
    other_operators: tuple[str, ...] = ()
    other_weight: RawValue | None = None
    """In a second implementation: what would make this mistake, and the weight that has it."""
    lines: tuple[SourceLine, ...] = ()
    """Further lines to show after the culprit's."""
