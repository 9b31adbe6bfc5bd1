"""Targets that stand for what was built, or even run, elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numgap.errors import InputError
from numgap.ir.trace import Trace
from numgap.targets.base import Job, Target
from numgap.targets.executorch.device.manifest import read_manifest
from numgap.targets.executorch.device.target import RecordedTarget
from numgap.targets.executorch.prebuilt.given_file import GivenFile
from numgap.targets.executorch.prebuilt.target import PrebuiltTarget
from numgap.targets.executorch.target import PortableTarget, XnnpackTarget
from numgap.targets.registry import delegate_targets, find_target

_CAVEAT = (
    "Where the results differ, the file has the model's operators, arguments and weights. What "
    "lowering dropped cannot be checked: if that changed after the build, build again."
)


class CheckedPteTarget(PrebuiltTarget):
    """The user's own `.pte`. It passes on no fault unless the file is shown to be the model's."""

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


def standing_in(
    name: str | None, *, pte: Path | None, recorded: Path | None, method: str | None
) -> Target:
    """Without a `name`, the target is the manifest's, or that of the file's delegates."""
    if pte is not None and recorded is not None:
        raise InputError("Both --pte and --recorded are given. Leave one out.")
    if recorded is not None:
        return _recorded(name, Path(recorded).expanduser())
    if pte is None:
        raise InputError("There is no built program. Give one with --pte or --recorded.")
    file = GivenFile(Path(pte).expanduser(), method)
    # XNNPACK often takes what another delegate leaves.
    kinds = sorted(delegate_targets().items(), key=lambda item: item[1] is XnnpackTarget)
    own = next((kind.name for delegate, kind in kinds if delegate in file.backends), "portable")
    return CheckedPteTarget(file, executorch_target(name or own, "--pte"))


def executorch_target(name: str, purpose: str) -> PortableTarget:
    target = find_target(name)
    if not isinstance(target, PortableTarget):
        names = ", ".join(sorted(kind.name for kind in delegate_targets().values()))
        raise InputError(
            f"{purpose} is not for the target {target.name}. Choose {names} or portable; "
            "with the last, the model file's lower() may use any of ExecuTorch's back ends."
        )
    return target


def _recorded(name: str | None, folder: Path) -> Target:
    manifest = read_manifest(folder)
    if name not in (None, manifest.target):
        raise InputError(f"{folder} was made for {manifest.target}. Leave out --target.")
    return RecordedTarget(folder, manifest, executorch_target(manifest.target, "--recorded"))
