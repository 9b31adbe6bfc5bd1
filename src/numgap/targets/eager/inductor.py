"""The target `inductor`: the model under `torch.compile`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numgap.targets.base import Job, StockCode, Target

if TYPE_CHECKING:
    from numgap.ir.trace import Trace


class InductorTarget(Target):
    name = "inductor"
    stock_code = StockCode("torch.compile")
    compiles = True
    exports = False
    differentiates = True
    takes = ("autocast", "device")
    remedies = ("run_eagerly",)

    def traces(self, job: Job) -> list[Trace]:
        from numgap.targets.eager.compiled_run import CompiledRun

        return CompiledRun(job).traces()

    def outputs(self, job: Job) -> list[list[Any]]:
        from numgap.targets.eager.compiled_run import CompiledRun

        return CompiledRun(job).outputs()

    def size(self, job: Job) -> int | None:
        from numgap.targets.eager.costs import held_bytes

        return held_bytes(job.traced.model)

    def latency(self, job: Job, sample: Sequence[Any]) -> float | None:
        from numgap.targets.eager.compiled_run import CompiledRun

        return CompiledRun(job).latency()
