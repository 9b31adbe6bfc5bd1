"""A model's run on a target, before and after its analysis."""

from __future__ import annotations

from dataclasses import dataclass

from torch.utils import _pytree as pytree

from numgap.analysis.inheritance import EarlierRuns
from numgap.analysis.padding import Masks
from numgap.graph.program import Reference
from numgap.loading.subject import Subject
from numgap.pipeline.export_check import ExportCheck, Sample
from numgap.results.comparison import Comparison
from numgap.results.trace import Trace
from numgap.targets.base import Job, ModuleJob


@dataclass(frozen=True)
class FinishedRun:
    subject: Subject
    target: str
    scheme: str | None
    """How numgap quantized the model, if it did."""
    check: ExportCheck | None
    """None if the target ran the module itself."""
    program: Reference
    samples: list[Sample]
    trace: Trace
    cached: bool
    notes: list[str]
    versions: dict[str, str]
    earlier: EarlierRuns = ()
    """Run only if they are asked for."""
    nesting: pytree.TreeSpec | None = None
    """Of the model's outputs, where no export tells."""

    @property
    def masks(self) -> Masks:
        return [sample.mask for sample in self.samples]


@dataclass(frozen=True)
class Examined:
    result: Comparison
    runs: list[FinishedRun]
    """One for each way through the model's code. The first is the one that `result` covers."""
    job: Job | ModuleJob
