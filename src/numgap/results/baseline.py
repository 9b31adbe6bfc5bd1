"""How a comparison stands against a stored one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from numgap.results.source.provenance import SourceLine

Worsening = Literal["fault", "overflow", "error", "new"]


@dataclass
class SiteChange:
    site: str
    module: str
    kind: str
    ops: list[str]
    lines: list[SourceLine]
    before_snr_db: float | None
    after_snr_db: float | None
    """The SNRs of its local error. None in the run that does not have the site."""
    reason: Worsening | None = None


@dataclass
class OutputChange:
    index: int
    """Its position among the flattened outputs."""
    before_snr_db: float
    after_snr_db: float


@dataclass
class Baseline:
    folder: str
    snr_db: float
    """The SNR of the stored run's output."""
    output_worse: bool
    """Whether the output as a whole fell, or one in `worse_outputs`."""
    worse: list[SiteChange]
    matched: int
    added: list[SiteChange]
    """The sites that only this run has. Those that matter are in `worse` too."""
    removed: list[SiteChange]
    notes: list[str]
    worse_outputs: list[OutputChange] = field(default_factory=list)
    """The outputs that fell, if the model has several."""
    stored_in: str | None = None
    """Where this run went, if that is a folder below `out` because `out` holds the baseline."""

    @property
    def holds(self) -> bool:
        return not self.output_worse and not self.worse
