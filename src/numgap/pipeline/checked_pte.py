"""The user's own `.pte` as a target that passes on no fault unless the file is the model's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numgap.targets.base import Job
from numgap.targets.executorch.prebuilt.target import PrebuiltTarget

if TYPE_CHECKING:
    from numgap.ir.trace import Trace

_CAVEAT = (
    "Where the results differ, the file has the model's operators, arguments and weights. What "
    "lowering dropped cannot be checked: if that changed after the build, build again."
)


class CheckedPteTarget(PrebuiltTarget):
    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        import torch

        from numgap.analysis.detect.checks import check_all
        from numgap.analysis.measurement import Measurement

        trace = super().run(job, samples)
        with torch.no_grad():
            measurement = Measurement(job.program.graph, samples, trace)
            wrong = [check for check in check_all(measurement).values() if check.faulty_calls]
        for check in wrong:
            values = measurement.actual[check.faulty_calls[0]]
            self.require_same(job, check.subgraph.ops, values, measurement.observed)
        trace.notes += [_CAVEAT] if wrong else []
        return trace
