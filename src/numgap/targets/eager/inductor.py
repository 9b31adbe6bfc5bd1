"""The target `inductor`: the model under `torch.compile`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numgap.targets.base import ModuleJob, ModuleTarget

if TYPE_CHECKING:
    from numgap.ir.trace import Trace


class InductorTarget(ModuleTarget):
    name = "inductor"
    compiles = True
    takes = ("device",)
    remedies = ("run_eagerly",)

    def run(self, job: ModuleJob) -> list[Trace]:
        from numgap.targets.eager.compiled_run import CompiledRun

        return CompiledRun(job).traces()

    def outputs(self, job: ModuleJob) -> list[list[Any]]:
        from numgap.targets.eager.compiled_run import CompiledRun

        return CompiledRun(job).outputs()

    def size(self, job: ModuleJob) -> int | None:
        from numgap.targets.eager.costs import held_bytes

        return held_bytes(job.model)

    def latency(self, job: ModuleJob) -> float | None:
        from numgap.targets.eager.compiled_run import CompiledRun

        return CompiledRun(job).latency()
