"""A capture is all that the analysis gets: a graph, its samples and the target's trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.utils import _pytree as pytree

from numgap.analysis.attribute.stages import EarlierRuns
from numgap.analysis.detect.checks import check_all
from numgap.analysis.measurement import Measurement
from numgap.analysis.padding import Masks
from numgap.ir.graph import Role
from numgap.ir.trace import Trace
from numgap.loading.model_spec import ModelSpec
from numgap.numerics.closeness import SHORT_INTEGERS
from numgap.passes.program import Reference
from numgap.pipeline.assess.output_kinds import index_outputs
from numgap.pipeline.export.check import ExportCheck, Sample
from numgap.results.comparison import Comparison
from numgap.targets.base import Job


@dataclass(frozen=True)
class Capture:
    spec: ModelSpec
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
    """The runs of earlier stages, which are made only if they are asked for."""
    nesting: pytree.TreeSpec | None = None
    """How the model's outputs are nested, if it was not exported."""
    unchecked: Sequence[str] = ()
    """What these samples cannot show. Any entry makes the verdict inconclusive."""

    def __post_init__(self) -> None:
        # Short integers may be pixels, which can be near. In int64 they are right or wrong.
        for position in index_outputs(self.program.graph):
            for reference in (sample.reference for sample in self.samples):
                if position < len(reference) and reference[position].dtype in SHORT_INTEGERS:
                    reference[position] = reference[position].long()

    def before(self, number: int) -> Capture:
        """The same run, cut short before the sample with this number."""
        count = sum(sample.number < number for sample in self.samples)

        def cut(trace: Trace) -> Trace:
            return replace(trace, calls=trace.calls[:count])

        return replace(
            self,
            samples=self.samples[:count],
            trace=cut(self.trace),
            earlier=((stage, cut(trace)) for stage, trace in self.earlier),
        )

    def wrong_operators(self) -> set[str]:
        """Returns the operators with a fault, or with a value that does not fit their format."""
        flat = [sample.flat for sample in self.samples]
        checks = check_all(Measurement(self.program.graph, flat, self.trace))
        return {
            name
            for name, check in checks.items()
            if any(each.is_fault or each.is_beyond_range for each in check.judgements)
        }

    @property
    def own_outputs(self) -> int:
        """How many of the outputs are the model's. The rest are gradients."""
        return self.program.graph.output_count - len(self.program.graph.gradients)

    @property
    def rounds(self) -> bool:
        """Whether anything is quantized or in a low-precision format."""
        is_low_precision = any(kernel.precision for kernel in self.trace.kernels.values())
        return is_low_precision or bool(self.program.graph.with_role(Role.QDQ))

    @property
    def masks(self) -> Masks:
        return [sample.mask for sample in self.samples]


@dataclass(frozen=True)
class AnalysedRun:
    result: Comparison
    runs: list[Capture]
    """A capture for each control-flow path. `result` covers the first."""
    job: Job
