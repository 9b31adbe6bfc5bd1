"""The target `onnxruntime`. Imports stay lazy: a cached build does not need the exporter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import TargetError, require
from numgap.ir.trace import Trace
from numgap.results.recipe import REWRITING
from numgap.targets.base import Job, StockCode, Target
from numgap.targets.child import Child, RunsInChild
from numgap.targets.onnx.plan import CONVERTED, OPTIMIZED, WEIGHTS
from numgap.targets.plan_file import store_plan

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from numgap.results.comparison import StageName

_EARLIER: tuple[tuple[StageName, str, str], ...] = (
    ("converted", CONVERTED, "the exporter's"),
    ("optimized", OPTIMIZED, "the optimizer's"),
)


class OnnxRuntimeTarget(RunsInChild, Target):
    name = "onnxruntime"
    stock_code = StockCode("ONNX Runtime")
    packages = ("onnx", "onnx-ir", "onnxscript", "onnxruntime")
    remedies = ("keep_float", *REWRITING)
    ships_as = (OPTIMIZED, WEIGHTS)

    def __init__(self) -> None:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            require(module, extra="onnxruntime", purpose=f"The target {self.name}")
        self._child = Child("numgap.targets.onnx.runner")

    def export(self, *arguments: Any, **options: Any) -> ExportedProgram:
        from numgap.targets.onnx.conversion import export_for_onnx

        return export_for_onnx(*arguments, **options)

    def with_own_quantizer(self, scheme: str) -> Target:
        """ONNX Runtime quantizes the exported file, whose tensors are then matched by value."""
        from numgap.targets.onnx.given.quantizing import SCHEMES, QuantizedExport

        return QuantizedExport(scheme) if scheme in SCHEMES else self

    def build(self, job: Job) -> None:
        from numgap.targets.onnx.conversion import convert

        store_plan(job.folder, convert(job.program, job.folder))

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        from numgap.targets.onnx.observe import OnnxObserver

        return OnnxObserver(self._child, job, OPTIMIZED, samples).on_runtime()

    def artefact(self, folder: Path) -> dict[str, Path]:
        return {name: folder / name for name in self.ships_as if (folder / name).exists()}

    def latency(self, job: Job, sample: Sequence[Any]) -> float | None:
        from numgap.targets.onnx.observe import OnnxObserver

        return OnnxObserver(self._child, job, OPTIMIZED, [sample]).latency()

    def earlier_runs(
        self, job: Job, samples: Sequence[Sequence[Any]]
    ) -> Iterator[tuple[StageName, Trace]]:
        """These avoid ONNX Runtime, whose own faults would else seem to be the exporter's."""
        from numgap.targets.onnx.observe import OnnxObserver

        for stage, file, whose in _EARLIER:
            try:
                trace = OnnxObserver(self._child, job, file, samples).evaluated()
            except TargetError as error:
                problem = str(error).splitlines()[0].replace("the runtime", "it", 1)
                note = (
                    f"ONNX's reference evaluator cannot run the {stage} model, so a fault that is "
                    f"given to a later stage may be {whose}. {problem}"
                )
                trace = Trace([], notes=[note])
            yield stage, trace
