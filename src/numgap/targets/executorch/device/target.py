"""A target whose run has already happened, on a device."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError
from numgap.targets.base import Job, Target
from numgap.targets.executorch.device.manifest import ProbeManifest

if TYPE_CHECKING:
    from numgap.ir.trace import Trace


class RecordedTarget(Target):
    is_prebuilt = True
    # The probed build has followed any lower().
    takes = ("lower",)

    def __init__(self, folder: Path, manifest: ProbeManifest, original: Target) -> None:
        self._folder, self._manifest, self._original = folder, manifest, original
        self.name, self.packages, self.schemes = original.name, original.packages, original.schemes
        self.folds_weights, self.recorded_samples = original.folds_weights, manifest.data_samples
        self.stock_code = original.stock_code

    def quantizer(self, scheme: str) -> Any:
        return self._original.quantizer(scheme)

    def build(self, job: Job) -> None:
        from numgap.targets.executorch.device.returns import Returns

        manifest = self._manifest
        if job.program.fingerprint() != manifest.fingerprint:
            scheme = {None: "no quantization", "custom": "the model's own quantizer"}.get(
                manifest.quantize, f"--quantize {manifest.quantize}"
            )
            raise InputError(
                f"{self._folder} was made from another graph, other weights or other calibration: "
                f"from {manifest.model} with {scheme}. Give the same model, options and data as to "
                "numgap probe, or probe again."
            )
        self._returns = Returns(self._folder, manifest)

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        from numgap.ir.graph import Role
        from numgap.targets.executorch.closed_delegates import describe_delegates

        outputs = job.program.graph.with_role(Role.OUTPUT)
        trace = self._returns.trace(samples, [bool(op.inputs) for op in outputs])
        describe_delegates(job.program.graph, trace, ran_here=False)
        return trace
