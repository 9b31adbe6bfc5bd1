"""Takes a model through the stages up to the files of a probe folder."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from numgap.graph.program import Program
from numgap.loading.subject import Subject
from numgap.pipeline.export_check import ExportCheck
from numgap.pipeline.options import Options
from numgap.pipeline.own_samples import OwnSamples
from numgap.pipeline.stages import StagedRun
from numgap.targets.base import Target
from numgap.targets.executorch.device.manifest import Manifest
from numgap.targets.executorch.device.packing import Files, Origin, pack
from numgap.targets.executorch.device.selection import operators_in


class ProbeRun(StagedRun):
    def __init__(
        self, subject: Subject, target: Target, options: Options, modules: Sequence[str]
    ) -> None:
        super().__init__(subject, target, options)
        self._modules = modules

    def prepare(self, *, compares: bool) -> tuple[ExportCheck, Program]:
        check, program = super().prepare(compares=compares)
        # A build folds the weights, which changes this. And a mistyped module must not cost one.
        self._fingerprint = program.fingerprint()
        self._chosen = operators_in(program.graph, self._modules) if self._modules else None
        return check, program

    @contextlib.contextmanager
    def packed(self) -> Iterator[tuple[Manifest, Files]]:
        """The files last while it is open."""
        with self.built(None, compares=True) as (check, job, _):
            # Those that a comparison would run.
            samples = [s for s in check.samples if s.exported is not None] or [check.example]
            origin = Origin(self.model_name, self._target.name, self._scheme, self._fingerprint)
            flat = [sample.flat for sample in samples]
            manifest, files = pack(self._target, job, flat, self._chosen, origin)
            own = OwnSamples()
            own.require_varied([sample.inputs for sample in samples])
            manifest.notes[:0] = [*self._subject.notes, *self._notes, *own.unchecked]
            yield manifest, files
