"""Takes a model through the stages up to the files of a probe folder."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from numgap.loading.model_spec import ModelSpec
from numgap.passes.program import Program
from numgap.pipeline.export.check import ExportCheck
from numgap.pipeline.exported_run import ExportedRun
from numgap.pipeline.options import Options
from numgap.pipeline.samples.generated import GeneratedSamples
from numgap.storage.scratch import scratch_folder
from numgap.targets.base import Target
from numgap.targets.executorch.device.manifest import ProbeManifest
from numgap.targets.executorch.device.packing import BuildOrigin, Files, pack
from numgap.targets.executorch.device.selection import operators_in


class ProbeRun(ExportedRun):
    def __init__(
        self, spec: ModelSpec, target: Target, options: Options, modules: Sequence[str]
    ) -> None:
        super().__init__(spec, target, options)
        self._modules = modules

    def prepare(self, *, compares: bool) -> tuple[ExportCheck, Program]:
        check, program = super().prepare(compares=compares)
        # A build folds the weights, which changes this. And a mistyped module must not cost one.
        self._fingerprint = program.fingerprint()
        self._chosen = operators_in(program.graph, self._modules) if self._modules else None
        return check, program

    @contextlib.contextmanager
    def packed(self) -> Iterator[tuple[ProbeManifest, Files]]:
        """The files last while it is open."""
        with scratch_folder() as folder, self.started(folder):
            check, job = self._check, self.job
            # Those that a comparison would run.
            samples = [s for s in check.samples if s.exported is not None] or [check.example]
            origin = BuildOrigin(
                self.model_name, self._target.name, self._scheme, self._fingerprint
            )
            flat = [sample.flat for sample in samples]
            manifest, files = pack(self._target, job, flat, self._chosen, origin)
            own = GeneratedSamples()
            own.require_varied([sample.inputs for sample in samples])
            manifest.notes[:0] = [*self._spec.notes, *self._notes, *own.unchecked]
            yield manifest, files
