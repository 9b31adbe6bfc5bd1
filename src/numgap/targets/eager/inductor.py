"""The target `inductor`: the model under `torch.compile`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numgap.targets.base import ModuleJob, ModuleTarget

if TYPE_CHECKING:
    from numgap.results.trace import Trace


class InductorTarget(ModuleTarget):
    name = "inductor"
    takes = ("device",)

    def run(self, job: ModuleJob) -> list[Trace]:
        from numgap.targets.eager.compiled_run import CompiledRun

        return CompiledRun(job).traces()
