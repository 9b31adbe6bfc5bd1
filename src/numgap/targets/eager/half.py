"""The targets `fp16` and `bf16`: the model cast to a narrow format, or run under autocast."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numgap.targets.base import ModuleJob, ModuleTarget

if TYPE_CHECKING:
    from numgap.ir.trace import Trace


class Float16Target(ModuleTarget):
    name = "fp16"
    takes = ("autocast", "device")
    remedies = ("keep_fp32",)
    lowers_precision = True
    _format = "float16"

    def run(self, job: ModuleJob) -> list[Trace]:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, self._format).traces()

    def outputs(self, job: ModuleJob) -> list[list[Any]]:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, self._format).outputs()

    def size(self, job: ModuleJob) -> int | None:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, self._format).size()

    def latency(self, job: ModuleJob) -> float | None:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, self._format).latency()


class BFloat16Target(Float16Target):
    name = "bf16"
    _format = "bfloat16"
