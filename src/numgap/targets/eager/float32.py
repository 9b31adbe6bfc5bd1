"""The target `eager`: PyTorch itself in float32, held to float64."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numgap.targets.base import Job, Target

if TYPE_CHECKING:
    from numgap.ir.trace import Trace


class EagerTarget(Target):
    name = "eager"
    exports = False
    takes = ("device",)
    differentiates = traces_backward = True
    widens_reference = True

    def traces(self, job: Job) -> list[Trace]:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, "float32").traces()

    def outputs(self, job: Job) -> list[list[Any]]:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, "float32").outputs()
